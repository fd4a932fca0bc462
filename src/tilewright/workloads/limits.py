"""Refuses, before any memory is spent on it, a workload that is too large to lay out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from sys import getrecursionlimit

from tilewright.errors import SourceLine
from tilewright.workloads.errors import WorkloadError

MOST_TASKS = 2**48  # of a loop nest, which takes no memory for each
MOST_LISTED = 2**25  # rows of an array with one for each task: about 100 bytes each, all told
MOST_UNROLLED = 2**20  # things that Python makes one by one: up to 2 KB and 100 µs each


def check_count(count: int, limit: int, what: str, loc: SourceLine | None = None) -> None:
    if count > limit:
        raise WorkloadError(f"{what}: that makes {count:,} here, and the limit is {limit:,}", loc)


@contextmanager
def refusing_deep_nests(loc: SourceLine) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise WorkloadError(
            f"the workload's parts are nested too deeply for Python's recursion limit of {getrecursionlimit()}; "
            "give them all to one combine() or sequential(), instead of adding one at a time",
            loc,
        ) from None
