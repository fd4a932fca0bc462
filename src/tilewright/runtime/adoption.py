"""Makes a pointer-style kernel of a Python function, or of one of Triton's with its wrappers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend import KernelSource, device_function_of
from tilewright.ir.types import fp32
from tilewright.runtime.kernel import CompiledKernel, Kernel
from tilewright.runtime.triton_errors import as_tritons
from tilewright.runtime.triton_wrappers import Adopted
from tilewright.runtime.tuning import Wrapper


class _TritonKernel(Kernel):
    def variant(self, *args: Any, **kwargs: Any) -> CompiledKernel:
        try:
            return super().variant(*args, **kwargs)
        except CompileError as error:
            raise as_tritons(error) from error.__cause__


def kernel_of(
    fn: Any, unspecialized: Collection[str | int] = (), unaligned: Collection[str | int] = ()
) -> Kernel | Wrapper:
    if isinstance(fn, Kernel | Wrapper):
        return fn
    source = device_function_of(fn)
    if source is None:
        return Kernel(KernelSource(fn), unspecialized, unaligned)
    jitted = fn
    while hasattr(jitted, "configs") or hasattr(jitted, "values"):
        jitted = jitted.fn
    kernel = jitted if isinstance(jitted, Kernel) else bare_kernel(jitted, source, unspecialized, unaligned)
    return Adopted(fn, kernel) if jitted is not fn or getattr(fn, "pre_run_hooks", None) else kernel


def bare_kernel(
    jitted: Any,
    source: KernelSource,
    unspecialized: Collection[str | int] = (),
    unaligned: Collection[str | int] = (),
) -> Kernel:
    theirs = getattr(jitted, "kwargs", None) or vars(
        jitted
    )  # Triton's interpreter keeps its options in `kwargs`
    kernel = _TritonKernel(
        source,
        unspecialized or theirs.get("do_not_specialize") or (),
        unaligned or theirs.get("do_not_specialize_on_alignment") or (),
    )
    # To Triton, Python's `float` is a type, and an int that is given for it becomes one.
    floats = {name: fp32 for name, kind in source.fn.__annotations__.items() if kind in (float, "float")}
    kernel.policy = replace(kernel.policy, declared={**floats, **kernel.policy.declared})
    return kernel
