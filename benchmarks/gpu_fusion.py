"""Fused chains on a GPU. Each array is 256 MB."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import chains
from benchmarks.harness import Row, kernel_times


def run() -> Iterator[Row]:
    return chains.rows_of(32768, "cuda", kernel_times)
