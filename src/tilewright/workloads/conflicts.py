"""Decides whether the iterations of a parallel loop may run at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.footprints import EVERYWHERE, Footprint, Summand, overlap, solution, solvable
from tilewright.workloads.binding import Bound, ViewUse
from tilewright.workloads.errors import ConflictError
from tilewright.workloads.nodes import Loop
from tilewright.workloads.overlap import Budget, TooManyPairs, overlapping_pairs
from tilewright.workloads.regions import Region
from tilewright.workloads.series import Shape, base_of, flatten, is_affine, steps_of
from tilewright.workloads.sites import Nest, Site
from tilewright.workloads.touches import surely_collide

_MOST_COMPARED = 1 << 21  # tasks whose views are compared one by one
_MOST_EXAMINED = 16  # overlaps that are examined for a proof


class _Use(NamedTuple):
    site: Site
    access: ViewUse
    at: Shape = ()  # the task's index


class _Undecided(Exception):
    pass


def runs_in_parallel(nest: Nest, bound: Mapping[Site, Bound]) -> bool:
    """False if two iterations may conflict; raises if two surely do."""
    loop = nest.node
    assert isinstance(loop, Loop)
    uses = [(_Use(s, a), f) for s in nest.sites if s.count for a in bound[s].accesses if (f := a.footprint())]
    pairs = [(k, k) for k, (use, _) in enumerate(uses) if use.access.writes]
    doubtful = False
    try:
        pairs += list(overlapping_pairs([f for _, f in uses], [use.access.writes for use, _ in uses]))
    except TooManyPairs:
        doubtful = True
    for j, k in pairs:
        if EVERYWHERE in (uses[j][1], uses[k][1]):
            doubtful = True
            continue
        try:
            for a, b in itertools.islice(_overlaps(uses[j][0], uses[k][0], nest.depth), _MOST_EXAMINED):
                doubtful = True
                if surely_collide(bound[a.site], a.access, a.at, bound[b.site], b.access, b.at):
                    raise _conflict(a, b, loop)
        except (_Undecided, TooManyPairs):
            doubtful = True
    return loop.independent or not doubtful


def _conflict(a: _Use, b: _Use, loop: Loop) -> ConflictError:
    a, b = sorted((a, b), key=lambda use: use.site.task(use.at).id)
    first, second = (
        f"{use.site.label(use.at)} {'writes' if use.access.writes else 'reads'} '{use.access.name}'"
        for use in (a, b)
    )
    elsewhere = f", at {a.site.call.loc}" if a.site is not b.site else ""
    return ConflictError(
        f"two iterations of the parallel loop at {loop.loc} conflict: {first}{elsewhere}, and {second}, "
        "in the same memory; use P.seq if they are meant to follow each other",
        b.site.call.loc,
    )


def _overlaps(a: _Use, b: _Use, depth: int) -> Iterator[tuple[_Use, _Use]]:
    """Tasks whose views meet, from two iterations of the loop at `depth` and one of each loop around it."""
    if _is_regular(a) and _is_regular(b):
        try:
            return iter([pair for x, y in ((a, b), (b, a)) if (pair := _solve(x, y, depth))])
        except _Undecided:
            pass
    return _compare_each(a, b, depth)


def _is_regular(use: _Use) -> bool:
    region = use.access.region
    return use.site.regular and region is not None and is_affine(region.address) and region.has_one_shape


def _solve(a: _Use, b: _Use, depth: int) -> tuple[_Use, _Use] | None:
    """Solves for an address that `a` has in some iteration, and `b` in one that is `ahead` of it."""
    ours, theirs, count = a.access.region, b.access.region, a.site.shape[depth]
    assert ours is not None and theirs is not None
    if count < 2:
        return None
    mine, other = steps_of(ours.address, len(a.site.shape)), steps_of(theirs.address, len(b.site.shape))
    terms: list[Summand] = [
        (mine[k] - other[k], 0, a.site.shape[k] - 1 - (k == depth)) for k in range(depth + 1)
    ]
    terms.append((-other[depth], 1, count - 1))
    terms += [(step, 0, n - 1) for step, n in zip(mine, a.site.shape)][depth + 1 :]
    terms += [(-step, 0, n - 1) for step, n in zip(other, b.site.shape)][depth + 1 :]
    wanted, distance = len(terms), base_of(theirs.address) - base_of(ours.address)
    terms += [*(ours.terms() or ()), *((-stride, low, high) for stride, low, high in theirs.terms() or ())]
    if solvable(terms, distance) is False:
        return None
    values = solution(terms, distance, wanted)
    if values is None or values[depth] + values[depth + 1] >= count:
        raise _Undecided
    outer, (own, ahead), inner = values[:depth], values[depth : depth + 2], values[depth + 2 :]
    split = len(a.site.shape) - depth - 1
    return a._replace(at=(*outer, own, *inner[:split])), b._replace(at=(*outer, own + ahead, *inner[split:]))


def _compare_each(a: _Use, b: _Use, depth: int) -> Iterator[tuple[_Use, _Use]]:
    if a.site.count + b.site.count > _MOST_COMPARED:
        raise _Undecided
    uses = (a,) if a.access is b.access else (a, b)
    groups: dict[Any, dict[tuple[int, Footprint, int], int]] = {}  # by the iteration of the loops around
    for side, (use, tasks) in enumerate(zip(uses, _crowded(uses, depth))):
        counters = [flatten(use.site.counter(k), use.site.shape)[tasks].tolist() for k in range(depth + 1)]
        for task, footprint, *outer, own in zip(tasks.tolist(), _footprints(use, tasks), *counters):
            if footprint:
                groups.setdefault(tuple(outer), {}).setdefault((own, footprint, side), task)
    budget = Budget(a.site.count + b.site.count)
    for group in groups.values():
        keys = list(group)
        written = [uses[side].access.writes for _, _, side in keys]
        for j, k in overlapping_pairs([footprint for _, footprint, _ in keys], written, budget):
            if keys[j][0] != keys[k][0]:
                if overlap(keys[j][1], keys[k][1]) is None:
                    raise _Undecided
                x, y = (_task(uses[key[2]], group[key]) for key in (keys[j], keys[k]))
                yield x, y


def _crowded(uses: Sequence[_Use], depth: int) -> list[Any]:
    """For each use, the tasks whose address ranges chain up with those of another iteration."""
    columns = []
    for site, access, _ in uses:
        region = access.region
        assert region is not None
        size = region.array.dtype.itemsize
        low, high = region.address, region.address + size
        for extent, stride in zip(region.shape, region.strides):
            low, high = (
                low + (extent - 1) * (min(stride, 0) * size),
                high + (extent - 1) * (max(stride, 0) * size),
            )
        columns.append([flatten(x, site.shape) for x in (low, high, site.counter(depth))])
    lows, highs, iterations = np.concatenate(columns, axis=1)
    order = np.argsort(lows, kind="stable")
    reached = np.maximum.accumulate(highs[order])
    chain = np.cumsum(np.append(False, lows[order][1:] >= reached[:-1]))
    mixed = chain[1:][(np.diff(chain) == 0) & (np.diff(iterations[order]) != 0)]
    crowded = np.empty(len(order), bool)
    crowded[order] = np.isin(chain, mixed)
    return [np.flatnonzero(part) for part in np.split(crowded, [uses[0].site.count])]


def _task(use: _Use, position: int) -> _Use:
    return use._replace(at=tuple(map(int, np.unravel_index(position, use.site.shape))))


def _footprints(use: _Use, tasks: Any) -> Iterator[Footprint | None]:
    region, shape = use.access.region, use.site.shape
    assert region is not None
    at_zero: dict[Any, Footprint | None] = {}
    columns = (flatten(x, shape)[tasks].tolist() for x in (region.address, *region.shape))
    for address, *extents in zip(*columns):
        if (key := tuple(extents)) not in at_zero:
            at_zero[key] = Region(region.array, 0, key, region.strides).footprint()
        f = at_zero[key]
        yield f and Footprint(f.low + address, f.high + address, f.dims)
