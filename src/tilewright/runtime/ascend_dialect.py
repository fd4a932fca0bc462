"""Gives an ordinary Triton the import paths and names that Triton-Ascend adds."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

from tilewright.frontend.foreign import ASCEND_NAMES
from tilewright.language.extra import cann


@contextlib.contextmanager
def offering_ascend_dialect() -> Iterator[None]:
    """For the whole process. Triton-Ascend itself is left as it is."""
    import triton.language as tl

    modules = {"": cann, ".extension": cann.extension, ".libdevice": cann.libdevice}
    with contextlib.ExitStack() as stack:
        for package in () if hasattr(tl.extra, "cann") else ("cann", "ascend"):
            stack.enter_context(mock.patch.object(tl.extra, package, cann, create=True))
            for suffix, module in modules.items():
                sys.modules[path := f"triton.language.extra.{package}{suffix}"] = module
                stack.callback(sys.modules.pop, path, None)
        for holder, names in ((tl, ASCEND_NAMES), (tl.math, {"tanh": cann.libdevice.tanh})):
            for name in names.keys() - vars(holder).keys():
                stack.enter_context(mock.patch.object(holder, name, names[name], create=True))
        yield
