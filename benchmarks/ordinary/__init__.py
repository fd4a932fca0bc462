"""Kernels as they are written for a GPU, with no thought for a CPU, and torch's ways of doing the same."""

from benchmarks.ordinary import elementwise, indexing, layouts, products, reductions  # noqa: F401
from benchmarks.ordinary.cases import CASES

__all__ = ["CASES"]
