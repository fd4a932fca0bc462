"""Finds which of many footprints meet, without comparing every pair."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from tilewright.footprints import Footprint, overlap

_SMALL_CLUSTER = 16


class TooManyPairs(Exception):
    """n footprints may make n² pairs. The caller takes a coarser way."""


class Budget:
    """Keeps the time and the memory that pairs take in proportion to the number of footprints."""

    def __init__(self, footprints: float) -> None:
        self._left = 32 * footprints + (1 << 18)

    def spend(self, pairs: float) -> None:
        self._left -= pairs
        if self._left < 0:
            raise TooManyPairs


def overlapping_pairs(
    footprints: Sequence[Footprint], written: Sequence[bool], budget: Budget | None = None
) -> Iterator[tuple[int, int]]:
    """The pairs of positions whose footprints may meet, and of which at least one is written."""
    budget = budget or Budget(len(footprints))
    for cluster in _clusters(footprints):
        readers: list[tuple[int, int]] = []  # heaps, by where each interval ends
        writers: list[tuple[int, int]] = []
        for start, end, k in sorted(_intervals(footprints, cluster)):
            for active in (writers, readers) if written[k] else (writers,):
                while active and active[0][0] <= start:
                    heapq.heappop(active)
                met = [(j, k) for _, j in active if overlap(footprints[j], footprints[k]) is not False]
                budget.spend(len(met) + len(active) / 16)  # a pair that is ruled out costs little
                yield from met
            heapq.heappush(writers if written[k] else readers, (end, k))


def _clusters(footprints: Sequence[Footprint]) -> Iterator[list[int]]:
    """Groups whose address ranges chain together."""
    cluster: list[int] = []
    end = 0
    for k in sorted(range(len(footprints)), key=lambda k: footprints[k].low):
        if footprints[k].low >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(k)
        end = max(end, footprints[k].high)
    if len(cluster) > 1:
        yield cluster


def _intervals(footprints: Sequence[Footprint], cluster: list[int]) -> list[tuple[int, int, int]]:
    """An interval for each footprint, such that two which meet have intervals that meet.

    The address ranges of a matrix's columns all overlap, but modulo the row stride they don't.
    """
    members = [footprints[k] for k in cluster]
    origin = members[0].low
    best = [(f.low, f.high, k) for f, k in zip(members, cluster)]
    if len(cluster) <= _SMALL_CLUSTER:
        return best
    crowding = sum(f.high - f.low for f in members) / (max(f.high for f in members) - origin)
    for period in sorted({stride for f in members for stride, _ in f.dims})[-4:]:
        starts = [(f.low - origin) % period for f in members]
        widths = [1 + sum(stride * last for stride, last in f.dims if stride % period) for f in members]
        if sum(widths) / period < crowding and all(s + w <= period for s, w in zip(starts, widths)):
            best, crowding = [(s, s + w, k) for s, w, k in zip(starts, widths, cluster)], sum(widths) / period
    return best
