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


def feeds(first: Batch, second: Batch) -> bool:
    written = [footprint for footprint, writes in first.footprints if writes]
    return any(meet(ours, theirs) for ours in written for theirs in second.read)


def launches_of(*batches: Batch) -> list[Launch]:
    """The first task of each."""
    origin = (0,) * len(batches[0].shape)
    spots = {
        x: (address := value_at(x.address, origin), Region(x.array, address, x.shape, x.strides).footprint())
        for batch in batches
        for x in batch.bound.arguments
        if isinstance(x, Region)
    }
    starts, end = [], -1  # of each stretch of overlapping arrays
    stretch_of: dict[Region, int] = {}
    for x in sorted(spots, key=lambda x: spots[x][1].low if spots[x][1] else spots[x][0]):  # type: ignore[union-attr]
        address, footprint = spots[x]
        low, high = (footprint.low, footprint.high) if footprint else (address, address)
        if low >= end:
            starts.append(low)
        stretch_of[x], end = len(starts) - 1, max(end, high)
    numbers: dict[int, int] = {}

    def argument(x: object, is_integer: bool) -> Place | int | None:
        if not isinstance(x, Region):
            return int(x) if is_integer and isinstance(x, int) else None
        address, footprint = spots[x]
        shift = (numbers.setdefault(stretch_of[x], len(numbers)) + 1) * _CLUSTER - starts[stretch_of[x]]
        low, high = x.array.storage
        is_wide = (high - low) // x.array.dtype.itemsize >= WIDE_SPAN
        return Place(
            address + shift,
            footprint and Footprint(footprint.low + shift, footprint.high + shift, footprint.dims),
            is_wide,
        )

    found = []
    for batch in batches:
        function, grid = batch.bound.function, tuple(settled(extent) for extent in batch.bound.grid)
        assert function is not None
        if any(isinstance(extent, Series) for extent in grid):
            raise NotFused("its grid differs between tasks")
        given = zip(batch.bound.arguments, function.params)
        found.append(Launch(function, tuple(argument(x, not p.dtype.is_floating()) for x, p in given), grid))  # type: ignore[arg-type]
    return found


def check_tasks_pair_up(first: Batch, second: Batch) -> None:
    """Each task of one may depend only on the same task of the other, and all in the same way."""
    if first.shape != second.shape:
        raise NotFused("they are in loops of different extents")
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
