"""Places buffers in one address range so that no two that are live at once overlap."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence

Interval = tuple[int, int, int]  # first step, last step (inclusive), bytes
_EXHAUSTIVE_LIMIT = 400  # placing by size is quadratic


def pack(intervals: Sequence[Interval], alignment: int) -> list[int]:
    """An offset for each buffer."""
    padded = [(first, last, -(-size // alignment) * alignment) for first, last, size in intervals]
    plans = [_in_time_order(padded)] + ([_largest_first(padded)] if len(padded) <= _EXHAUSTIVE_LIMIT else [])
    return min(plans, key=lambda offsets: extent_of(padded, offsets))


def extent_of(intervals: Sequence[Interval], offsets: Sequence[int]) -> int:
    return max((offset + size for (_, _, size), offset in zip(intervals, offsets)), default=0)


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in taken:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset


def _in_time_order(intervals: Sequence[Interval]) -> list[int]:
    offsets = [0] * len(intervals)
    taken: list[tuple[int, int]] = []
    expiring: list[tuple[int, tuple[int, int]]] = []
    for k in sorted(range(len(intervals)), key=lambda k: (intervals[k][0], -intervals[k][2])):
        first, last, size = intervals[k]
        while expiring and expiring[0][0] < first:
            taken.pop(bisect.bisect_left(taken, heapq.heappop(expiring)[1]))
        offsets[k] = _first_gap(taken, size)
        bisect.insort(taken, (offsets[k], offsets[k] + size))
        heapq.heappush(expiring, (last, (offsets[k], offsets[k] + size)))
    return offsets


def _largest_first(intervals: Sequence[Interval]) -> list[int]:
    placed: dict[int, int] = {}
    for k in sorted(range(len(intervals)), key=lambda k: (-intervals[k][2], intervals[k][0])):
        first, last, size = intervals[k]
        rivals = (j for j in placed if intervals[j][0] <= last and first <= intervals[j][1])
        placed[k] = _first_gap(sorted((placed[j], placed[j] + intervals[j][2]) for j in rivals), size)
    return [placed[k] for k in range(len(intervals))]
