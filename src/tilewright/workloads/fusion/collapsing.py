"""Sees a parallel loop's tasks as the programs of one launch, so that they can fuse with tasks outside that loop."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.workloads.batches import Batch
from tilewright.workloads.batching import for_all_tasks
from tilewright.workloads.binding import Bound, view_uses
from tilewright.workloads.fusion.launches import NotFused
from tilewright.workloads.regions import Region
from tilewright.workloads.series import is_affine, settled, steps_of, value_at

_MOST_PROGRAMS = 1 << 16  # since the proofs go through each


def collapsed(batch: Batch) -> Batch:
    """It has one task, which stands in the place of the loop's first."""
    if not batch.shape:
        return batch
    bound, origin = batch.bound, (0,) * len(batch.shape)
    grid = [extent for extent in map(settled, bound.grid) if isinstance(extent, int)]
    if (
        not isinstance(batch.selection, tuple)
        or not all(map(_steps_evenly, bound.arguments))
        or len(grid) < 3
    ):
        raise NotFused(
            f"they are in different loops, and the tasks of {batch.title} are not evenly spaced and alike"
        )
    if batch.count * grid[0] * grid[1] * grid[2] > _MOST_PROGRAMS:
        raise NotFused(f"they are in different loops, and {batch.title} has over {_MOST_PROGRAMS:,} programs")
    function, more = for_all_tasks(batch)
    given = [
        _of_all(x, batch.shape) if isinstance(x, Region) else value_at(x, origin) for x in bound.arguments
    ]
    arguments = [*given, *more, 0]
    whole = Bound(
        view_uses(function, arguments),
        None,
        function,
        bound.options,
        (batch.count * grid[0], *grid[1:]),
        arguments,
    )
    first = tuple(at or 0 for at in batch.selection)
    keys = {name: value_at(getattr(batch, name), origin) for name in ("worker_key", "stream_key")}
    return replace(batch, selection=first, shape=(), bound=whole, serial=False, members=batch.calls, **keys)


def _steps_evenly(argument: Any) -> bool:
    if isinstance(argument, Region):
        return argument.has_one_shape and is_affine(argument.address)
    return is_affine(argument)


def _of_all(view: Region, shape: tuple[int, ...]) -> Region:
    """The views of all tasks, as one with an axis for each loop."""
    strides = (step // view.array.dtype.itemsize for step in steps_of(view.address, len(shape)))
    return Region(
        view.array,
        value_at(view.address, (0,) * len(shape)),
        (*shape, *view.shape),
        (*strides, *view.strides),
    )
