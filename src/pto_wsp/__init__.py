"""Kernels and workloads under PTO-WSP's import path. These are tilewright's own objects."""

# ruff: noqa: F403, F405
from tilewright import jit_kernel, tl
from tilewright import tl as pto
from tilewright.builder import *
from tilewright.memory import TileBufferAnalyzer
from tilewright.workloads import *

kernel = jit_kernel

__all__ = [
    "CompiledModule", "ConflictError", "Constexpr", "DType", "Dense", "DenseDyn", "DispatchPolicy", "In",
    "InOut", "KernelHandle", "KernelSignature", "Location", "NPUFunction", "NPUFunctionBuilder",
    "NPUModule", "Out", "P", "Program", "Ragged", "Scalar", "ScheduleHints", "Sparse", "Symbol", "Task",
    "TaskError", "TaskWindow", "Tensor", "Tile", "TileBufferAnalyzer", "WindowMode", "Workload",
    "WorkloadError", "combine", "cond", "for_each", "host_task", "jit_kernel", "kernel", "parallel_for",
    "pto", "select", "sequential", "task", "tl", "workload",
]  # fmt: skip
