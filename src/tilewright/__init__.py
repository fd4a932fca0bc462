"""Tile kernels for LLM serving: written once, run on CPU, GPU and NPU."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tilewright import language as tl
from tilewright.decorator import jit, jit_kernel
from tilewright.errors import CompileError, Error, KernelFault, LaunchError, MemoryOverflowError
from tilewright.runtime.compiler import cache_info
from tilewright.runtime.context import target
from tilewright.runtime.interception import intercept_triton
from tilewright.runtime.sizes import cdiv, next_power_of_2
from tilewright.runtime.tuning import Config, autotune, heuristics

__version__ = "0.1.0"

# The names that are imported on first use, by the module that has them.
_LAZY: dict[str, tuple[str, ...]] = {
    "tilewright.memory": ("TileBufferAnalyzer", "analyze", "retile"),
    "tilewright.runtime.loader": ("load_kernels",),
    "tilewright.builder": (
        "CompiledModule", "Constexpr", "DType", "In", "InOut", "KernelHandle", "KernelSignature",
        "Location", "NPUFunction", "NPUFunctionBuilder", "NPUModule", "Out", "Scalar", "ScheduleHints",
        "Tile",
    ),
    "tilewright.workloads": (
        "ConflictError", "Dense", "DenseDyn", "DispatchPolicy", "P", "Program", "Ragged", "Sparse",
        "Symbol", "Task", "TaskError", "TaskWindow", "Tensor", "WindowMode", "Workload", "WorkloadError",
        "combine", "cond", "for_each", "host_task", "parallel_for", "scratch", "select", "sequential",
        "task", "workload",
    ),
}  # fmt: skip
_HOMES = {name: module for module, names in _LAZY.items() for name in names}
_SUBPACKAGES = ("ops", "serving")

__all__ = [
    "CompileError", "CompiledModule", "Config", "ConflictError", "Constexpr", "DType", "Dense", "DenseDyn",
    "DispatchPolicy", "Error", "In", "InOut", "KernelFault", "KernelHandle", "KernelSignature",
    "LaunchError", "Location", "MemoryOverflowError", "NPUFunction", "NPUFunctionBuilder", "NPUModule",
    "Out", "P", "Program", "Ragged", "Scalar", "ScheduleHints", "Sparse", "Symbol", "Task", "TaskError",
    "TaskWindow", "Tensor", "Tile", "TileBufferAnalyzer", "WindowMode", "Workload", "WorkloadError",
    "analyze", "autotune", "cache_info", "cdiv", "combine", "cond", "for_each", "heuristics", "host_task",
    "intercept_triton", "jit", "jit_kernel", "load_kernels", "next_power_of_2", "parallel_for", "retile",
    "scratch", "select", "sequential", "target", "task", "tl", "workload",
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


if TYPE_CHECKING:  # what `__getattr__` gives, spelled out for editors
    from tilewright import ops as ops
    from tilewright import serving as serving
    from tilewright.builder import (
        CompiledModule,
        Constexpr,
        DType,
        In,
        InOut,
        KernelHandle,
        KernelSignature,
        Location,
        NPUFunction,
        NPUFunctionBuilder,
        NPUModule,
        Out,
        Scalar,
        ScheduleHints,
        Tile,
    )
    from tilewright.memory import TileBufferAnalyzer, analyze, retile
    from tilewright.runtime.loader import load_kernels
    from tilewright.workloads import (
        ConflictError,
        Dense,
        DenseDyn,
        DispatchPolicy,
        P,
        Program,
        Ragged,
        Sparse,
        Symbol,
        Task,
        TaskError,
        TaskWindow,
        Tensor,
        WindowMode,
        Workload,
        WorkloadError,
        combine,
        cond,
        for_each,
        host_task,
        parallel_for,
        scratch,
        select,
        sequential,
        task,
        workload,
    )
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"tilewright.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tilewright' has no attribute '{name}'")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]


if sys.modules.get("torch"):  # registers torch.ops.tilewright
    importlib.import_module("tilewright.ops")
