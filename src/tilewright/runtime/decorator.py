"""`tw.jit`, for Python functions and for Triton's kernels."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Any

from tilewright.frontend import KernelSource, device_function_of
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.tuning import Autotuner, Heuristics, Wrapper


def jit(
    fn: Any = None,
    *,
    do_not_specialize: Collection[str | int] | None = None,
    do_not_specialize_on_alignment: Collection[str | int] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
    launch_metadata: Any = None,
    repr: Any = None,
) -> Any:
    """Makes a kernel of a Python function, or of a `@triton.jit` one with its autotune and heuristics.

    `debug` and those after it are accepted for Triton's sake, and have no effect.
    """
    if fn is None:
        return functools.partial(
            jit,
            do_not_specialize=do_not_specialize,
            do_not_specialize_on_alignment=do_not_specialize_on_alignment,
        )
    if isinstance(fn, Kernel | Wrapper):
        return fn
    source = device_function_of(fn)
    if source is None and _takes_tiles(fn):
        from tilewright.builder.tile_style import TileKernel

        return TileKernel.of(fn)
    if source is None:
        return Kernel(KernelSource(fn), do_not_specialize or (), do_not_specialize_on_alignment or ())
    if hasattr(fn, "configs"):
        return Autotuner(jit(fn.fn), fn.configs, fn.keys, fn.early_config_prune, fn.reset_to_zero, fn)
    if hasattr(fn, "values"):
        return Heuristics(jit(fn.fn), fn.values)
    theirs = getattr(fn, "kwargs", None) or vars(fn)  # Triton's interpreter keeps its options in `kwargs`
    return Kernel(
        source,
        do_not_specialize or theirs.get("do_not_specialize") or (),
        do_not_specialize_on_alignment or theirs.get("do_not_specialize_on_alignment") or (),
    )


def _takes_tiles(fn: Any) -> bool:
    annotations = getattr(fn, "__annotations__", {}).values()
    return any(re.search(r"\b(In|Out|InOut|Tile)[\[(]", str(annotation)) for annotation in annotations)
