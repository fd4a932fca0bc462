"""`tw.analyze`, `tw.retile` and `TileBufferAnalyzer`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from tilewright.backends import get_target
from tilewright.backends.gpu.pipeline import as_written
from tilewright.backends.gpu.printer import triton_module
from tilewright.builder.function import KernelHandle
from tilewright.builder.task_kernel import TaskKernel
from tilewright.decorator import jit
from tilewright.errors import CompileError
from tilewright.ir import Function
from tilewright.onchip.declared import plan_as_declared
from tilewright.onchip.planning import analyze_function
from tilewright.onchip.report import MemoryReport
from tilewright.onchip.retiling import fit
from tilewright.onchip.retiling.assumptions import describe_all
from tilewright.passes.slices import has_slices
from tilewright.targets import TARGETS, ChipTarget


def chip_target(name: str) -> ChipTarget:
    target = get_target(name)
    if not isinstance(target, ChipTarget):
        planned = ", ".join(name for name, each in TARGETS.items() if isinstance(each, ChipTarget))
        raise CompileError(f"the target '{name}' has no on-chip memory to plan; pass one of {planned}")
    return target


def _lowered(
    kernel: Any, signature: Mapping[str, Any] | None, constexprs: Mapping[str, Any] | None, target: str
) -> Function:
    kernel = kernel.function if isinstance(kernel, KernelHandle) else kernel
    if not isinstance(kernel, TaskKernel):
        return jit(kernel).lower(signature or {}, constexprs, target)
    if signature or constexprs:
        raise CompileError(f"'{kernel.name}' declares its own types, so it takes no signature or constexprs")
    return kernel.lower()


def analyze(
    kernel: Any,
    target: str = "ascend_npu",
    signature: Mapping[str, Any] | None = None,
    constexprs: Mapping[str, Any] | None = None,
    multibuffer: bool = False,
) -> MemoryReport:
    """What a kernel needs of the target's on-chip memory as it is written, without re-tiling."""
    return analyze_function(_lowered(kernel, signature, constexprs, target), chip_target(target), multibuffer)


def retile(
    kernel: Any,
    target: str = "ascend_npu",
    signature: Mapping[str, Any] | None = None,
    constexprs: Mapping[str, Any] | None = None,
    multibuffer: bool = False,
) -> str:
    """A Triton module whose kernel fits, with the same name, run-time arguments and grid.

    Raises MemoryOverflowError, with the reason, where splitting an axis could change the result.
    """
    return retiled_source(_lowered(kernel, signature, constexprs, target), chip_target(target), multibuffer)


def retiled_source(function: Function, target: ChipTarget, multibuffer: bool) -> str:
    fitted = fit(function, target, multibuffer, for_vendor=True)
    if not fitted.loops:
        paragraphs = [f"{function.name} fits {target.name} as it is."]
    else:
        changes = "; ".join(dict.fromkeys(note.message for note in fitted.loops))
        paragraphs = [f"{function.name}, re-tiled to fit {target.name}: {changes}."]
        paragraphs += describe_all(fitted.assumptions)
    header = (textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") for text in paragraphs)
    result = fitted.planned.function  # with slices it is for Triton-Ascend alone, which takes any extent
    return "\n".join([*header, "", triton_module(as_written(result, pad=not has_slices(result))).text])


class TileBufferAnalyzer:
    """Plans a builder kernel's tiles in the locations that it declares, reusing the space of dead ones."""

    def __init__(self, func: Any, target: str = "ascend_npu") -> None:
        if not isinstance(func, TaskKernel | KernelHandle):
            raise CompileError(f"TileBufferAnalyzer takes what build() returns, not {func!r}; use tw.analyze")
        self.func, self.target = func, chip_target(target)

    def analyze(self, multibuffer: bool = False) -> MemoryReport:
        """Where each tile lives and whether all fit. `multibuffer` doubles what a loop loads or stores."""
        return plan_as_declared(_lowered(self.func, None, None, self.target.name), self.target, multibuffer)
