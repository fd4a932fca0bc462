"""Makes a pointer-style kernel of a Python function, or of one of Triton's with its wrappers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tilewright.frontend import KernelSource, device_function_of
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.tuning import Autotuner, Heuristics, Wrapper


def kernel_of(
    fn: Any, unspecialized: Collection[str | int] = (), unaligned: Collection[str | int] = ()
) -> Kernel | Wrapper:
    if isinstance(fn, Kernel | Wrapper):
        return fn
    source = device_function_of(fn)
    if source is None:
        return Kernel(KernelSource(fn), unspecialized, unaligned)
    if hasattr(fn, "configs"):
        return Autotuner(kernel_of(fn.fn), fn.configs, fn.keys, fn.early_config_prune, fn.reset_to_zero, fn)
    if hasattr(fn, "values"):
        return Heuristics(kernel_of(fn.fn), fn.values)
    theirs = getattr(fn, "kwargs", None) or vars(fn)  # Triton's interpreter keeps its options in `kwargs`
    return Kernel(
        source,
        unspecialized or theirs.get("do_not_specialize") or (),
        unaligned or theirs.get("do_not_specialize_on_alignment") or (),
    )
