"""Kernels and workloads under PTO-WSP's import path. These are tilewright's own objects."""

from tilewright import builder, jit_kernel, tl, workloads
from tilewright.builder import *  # noqa: F403
from tilewright.memory import TileBufferAnalyzer
from tilewright.workloads import *  # noqa: F403

kernel = jit_kernel
pto = tl

__all__ = ["TileBufferAnalyzer", "jit_kernel", "kernel", "pto", "tl"]
__all__ += builder.__all__
__all__ += workloads.__all__
