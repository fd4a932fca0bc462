"""Decides whether strided sets of bytes meet."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Summand = tuple[int, int, int]  # coefficient × a variable that runs from low to high, inclusive
Dims = tuple[tuple[int, int], ...]

_SEARCH_STEPS = 2000
_SMALL_CLUSTER = 16


class Footprint(NamedTuple):
    """The bytes low + Σ stride × k, for k up to each (stride, last) of `dims`. `high` is one past them."""

    low: int
    high: int
    dims: Dims

    @staticmethod
    def of(address: int, terms: Iterable[Summand]) -> Footprint:
        shift, dims = _normalised(terms)
        low = address + shift
        return Footprint(low, low + sum(stride * last for stride, last in dims) + 1, dims)


EVERYWHERE = Footprint(0, 2**64, ((1, 2**64 - 1),))


def _normalised(terms: Iterable[Summand]) -> tuple[int, Dims]:
    """The same set of sums as a constant plus rising positive strides, with gapless pairs run together."""
    shift, spans = 0, []
    for coefficient, low, high in terms:
        shift += coefficient * (low if coefficient > 0 else high)
        if coefficient and high > low:
            spans.append((abs(coefficient), high - low))
    dims: list[tuple[int, int]] = []
    for stride, last in sorted(spans):
        for k, (inner, reach) in enumerate(dims):
            if stride % inner == 0 and stride // inner <= reach + 1:
                dims[k] = inner, reach + last * (stride // inner)
                break
        else:
            dims.append((stride, last))
    return shift, tuple(dims)


def solvable(terms: Iterable[Summand], total: int) -> bool | None:
    """Whether the terms can sum to `total`; None if a bounded search cannot tell."""
    shift, dims = _normalised(terms)
    budget = _SEARCH_STEPS

    def search(count: int, rest: int) -> bool | None:
        nonlocal budget
        if not count:
            return rest == 0
        if rest % math.gcd(*(stride for stride, _ in dims[:count])):
            return False
        stride, last = dims[count - 1]
        reach = sum(s * n for s, n in dims[: count - 1])
        for k in range(max(0, -((reach - rest) // stride)), min(last, rest // stride) + 1):
            budget -= 1
            if (found := None if budget < 0 else search(count - 1, rest - k * stride)) is not False:
                return found
        return False

    return search(len(dims), total - shift)


def solution(terms: Sequence[Summand], total: int, wanted: int) -> list[int] | None:
    """Values for the first `wanted` variables of a solvable sum, each as low as it can be."""
    terms = list(terms)
    for k in range(wanted):
        coefficient, low, high = terms[k]
        while low < high:
            middle = (low + high) // 2
            terms[k] = coefficient, low, middle
            low, high = (low, middle) if solvable(terms, total) else (middle + 1, high)
        terms[k] = coefficient, low, low
    return [low for _, low, _ in terms[:wanted]] if solvable(terms, total) else None


def overlap(a: Footprint, b: Footprint) -> bool | None:
    """Whether two footprints share a byte; None if that is too hard to tell."""
    return a.low < b.high and b.low < a.high and _meet(a.dims, b.dims, b.low - a.low)


@functools.lru_cache(maxsize=1 << 14)
def _meet(a: Dims, b: Dims, distance: int) -> bool | None:
    return solvable([*((s, 0, n) for s, n in a), *((-s, 0, n) for s, n in b)], distance)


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
