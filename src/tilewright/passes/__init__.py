"""Rewrites of the IR. A pass is a function from one `Function` to another."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from tilewright.ir import Function, verify
from tilewright.passes import dumps

Pass = Callable[[Function], Function]


def run_passes(function: Function, *passes: Pass) -> Function:
    """Applies the passes in order. With TILEWRIGHT_VERIFY=1, as in the tests, each result is verified."""
    checking = os.environ.get("TILEWRIGHT_VERIFY") == "1"
    for step in passes:
        function = step(function)
        dumps.write_ir((step.func if isinstance(step, functools.partial) else step).__name__, function)
        if checking:
            verify(function)
    return function
