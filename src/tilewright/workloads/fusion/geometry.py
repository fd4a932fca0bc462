"""Describes batches as launches. Their tasks are fused one with one, so the first must stand for them all."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.buffers import WIDE_SPAN
from tilewright.footprints import Footprint, overlap, solvable
from tilewright.workloads.batches import Batch
from tilewright.workloads.fusion.launches import Launch, NotFused, Place
from tilewright.workloads.regions import Region
from tilewright.workloads.series import Series, is_affine, settled, steps_of, value_at

_CLUSTER = 1 << 48  # between the made-up addresses of arrays that do not overlap


def meet(ours: Footprint | None, theirs: Footprint | None) -> bool:
    return bool(ours and theirs and overlap(ours, theirs) is not False)


def depend(first: Batch, second: Batch) -> bool:
    return any(
        (a or b) and meet(ours, theirs) for ours, a in first.footprints for theirs, b in second.footprints
    )


def fed_by(first: Batch, read: Sequence[Footprint]) -> list[Footprint]:
    """Those of these that it writes to."""
    return [
        theirs for theirs in read if any(writes and meet(ours, theirs) for ours, writes in first.footprints)
    ]


def launches_of(*batches: Batch) -> tuple[Launch, ...]:
    """The first task of each."""
    regions = [x for batch in batches for x in batch.bound.arguments if isinstance(x, Region)]
    places, found = _places(regions, (0,) * len(batches[0].shape)), []
    for batch in batches:
        function, grid = batch.bound.function, [*map(settled, batch.bound.grid)]
        assert function is not None
        extents = tuple(extent for extent in grid if isinstance(extent, int))
        if len(extents) < len(grid):
            raise NotFused("a grid differs between tasks")
        arguments = tuple(
            places[x]
            if isinstance(x, Region)
            else x
            if isinstance(x, int) and not p.dtype.is_floating()
            else None
            for x, p in zip(batch.bound.arguments, function.params)
        )
        found.append(Launch(function, arguments, extents))
    return tuple(found)


def _places(regions: Sequence[Region], task: Sequence[int]) -> dict[Region, Place]:
    """Each stretch of overlapping arrays moves to an address of its own, in the order in which they are given."""
    footprints = {x: x.footprint_at(task) for x in regions}
    stretches, start, end = {}, 0, 0
    for x, footprint in sorted(((x, f) for x, f in footprints.items() if f), key=lambda pair: pair[1]):
        start = start if footprint.low < end else footprint.low
        stretches[x], end = start, max(end, footprint.high)
    shifts: dict[int, int] = {}
    places = dict.fromkeys(regions, Place(0, None, False))
    for x, own in footprints.items():
        if own:
            shift = shifts.setdefault(stretches[x], (len(shifts) + 1) * _CLUSTER - stretches[x])
            is_wide = own.high - own.low >= WIDE_SPAN * x.array.dtype.itemsize
            moved = Footprint(own.low + shift, own.high + shift, own.dims)
            twins = (y for y, theirs in footprints.items() if theirs == own)
            path = next(k for k, y in enumerate(twins) if y is x or move_together(x, y))
            places[x] = Place(value_at(x.address, task) + shift, moved, is_wide, path)
    return places


def move_together(a: Region, b: Region) -> bool:
    """Whether they lie equally far apart in every task."""
    return not isinstance(settled(b.address - a.address), Series)


def check_tasks_pair_up(first: Batch, second: Batch) -> None:
    """Each task of one may depend only on the same task of the other, and all in the same way."""
    if first.count == 1:
        return
    in_one_loop = all(
        call.site.scope is first.site.scope and call.site.regular and call.selection == first.selection
        for call in (*first.calls, *second.calls)
    )
    uses = [(use, batch) for batch in (first, second) for use in batch.bound.accesses]
    for (a, ours), (b, theirs) in itertools.combinations(uses, 2):
        if (a.writes or b.writes) and a.region and b.region and meet(a.footprint(), b.footprint()):
            gap = settled(b.region.address - a.region.address)
            if isinstance(gap, Series):
                raise NotFused(f"'{a.name}' and '{b.name}' lie differently to each other in each task")
            if ours is not theirs and not in_one_loop and _others_meet(a.region, b.region, gap, first.shape):
                raise NotFused("a task depends on several tasks of the producer")


def _others_meet(ours: Region, theirs: Region, gap: int, shape: Sequence[int]) -> bool:
    """Whether the views of two different tasks may meet."""
    if not is_affine(ours.address):
        return True
    steps = steps_of(ours.address, len(shape))
    terms = [*(ours.terms() or ()), *((-stride, low, high) for stride, low, high in theirs.terms() or ())]
    for axis, extent in enumerate(shape):
        rest = [(step, 1 - n, n - 1) for step, n in zip(steps[axis + 1 :], shape[axis + 1 :])]
        for sign in (1, -1) if extent > 1 else ():
            if solvable([(sign * steps[axis], 1, extent - 1), *rest, *terms], gap) is not False:
                return True
    return False
