"""Decides whether two strided sets of bytes meet. Ops check their outputs by it, and workloads order their tasks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Summand = tuple[int, int, int]  # coefficient × a variable that runs from low to high, inclusive
Dims = tuple[tuple[int, int], ...]

_EFFORT = 2000  # steps of the search


def byte_offsets(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> list[Summand] | None:
    """What sums to the offset of each byte of a view, whose strides count elements; None if it is empty."""
    if min(shape, default=1) < 1:
        return None
    return [(1, 0, itemsize - 1), *((stride * itemsize, 0, n - 1) for stride, n in zip(strides, shape))]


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


def solvable(terms: Iterable[Summand], total: int, effort: int = _EFFORT) -> bool | None:
    """Whether the terms can sum to `total`; None if a bounded search cannot tell."""
    shift, dims = _normalised(terms)

    def search(count: int, rest: int) -> bool | None:
        nonlocal effort
        if not count:
            return rest == 0
        if rest % math.gcd(*(stride for stride, _ in dims[:count])):
            return False
        stride, last = dims[count - 1]
        reach = sum(s * n for s, n in dims[: count - 1])
        first = max(0, -((reach - rest) // stride))
        # The smaller strides sum to multiples of their divisor, which leaves every `period`th k.
        divisor = math.gcd(*(s for s, _ in dims[: count - 1])) or stride
        common = math.gcd(stride, divisor)
        period = divisor // common
        first += (rest // common * pow(stride // common, -1, period) - first) % period
        for k in range(first, min(last, rest // stride) + 1, period):
            effort -= 1
            if (found := None if effort < 0 else search(count - 1, rest - k * stride)) is not False:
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


def overlap(a: Footprint, b: Footprint, shift: int = 0, effort: int = _EFFORT) -> bool | None:
    """Whether `a` shares a byte with `b` moved by `shift`; None if that is too hard to tell."""
    return (
        a.low < b.high + shift
        and b.low + shift < a.high
        and _meet(a.dims, b.dims, b.low + shift - a.low, effort)
    )


@functools.lru_cache(maxsize=1 << 14)
def _meet(a: Dims, b: Dims, distance: int, effort: int) -> bool | None:
    return solvable([*((s, 0, n) for s, n in a), *((-s, 0, n) for s, n in b)], distance, effort)
