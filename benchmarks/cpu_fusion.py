"""Fused chains on a CPU. Each array is 128 MB."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import chains
from benchmarks.harness import Row, wall_times


def run() -> Iterator[Row]:
    return chains.rows_of(16384, "cpu", lambda contenders: wall_times(contenders, 9))
