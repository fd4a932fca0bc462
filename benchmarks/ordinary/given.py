"""The kernels of `ordinary_kernels.py` in the reference data that TILEWRIGHT_SHARED names."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.ordinary.cases import Case


@functools.cache
def given_cases() -> dict[str, Callable[[], Case]]:
    """There are none without that file."""
    folder, threads = os.environ.get("TILEWRIGHT_SHARED"), torch.get_num_threads()
    if not folder or not Path(folder, "ordinary_kernels.py").exists():
        return {}
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", [*sys.path, folder]),
    ):  # it sets one thread
        cases = importlib.import_module("ordinary_kernels").CASES
    torch.set_num_threads(threads)
    return {name: functools.partial(_as_case, make) for name, make in cases.items()}


def _as_case(make: Callable[[], Any]) -> Case:
    launch, out, spellings, within = make()
    return Case(launch, out, *spellings, within=within)
