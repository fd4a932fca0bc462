"""Kernels as they are written for a GPU, with no thought for a CPU, and torch's ways of doing the same."""

from benchmarks.ordinary import (  # noqa: F401
    elementwise,
    generated,
    indexing,
    inference,
    layouts,
    products,
    reductions,
    training,
)
from benchmarks.ordinary.cases import CASES

__all__ = ["CASES"]
