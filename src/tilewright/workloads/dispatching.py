"""Describes a plan to a back end whose tasks are placed ahead of time, and models its cycles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from tilewright.backends.dispatch import Dispatch, PlacedTask, TaskGroup
from tilewright.workloads.batches import Batch
from tilewright.workloads.limits import MOST_UNROLLED, check_count
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.series import select, value_at


def placed_tasks(plan: BatchPlan, batch: Batch, issued: int) -> Iterator[PlacedTask]:
    """`issued` counts the tasks of earlier batches. Where no key names a worker, they take turns."""
    if not batch.count:
        return
    check_count(
        batch.count, MOST_UNROLLED, f"'{plan.target}' takes a call's tasks one by one", batch.site.call.loc
    )
    placement, ids = plan.placement, select(batch.site.ids, batch.selection)
    for turn, index in enumerate(batch.indices(), issued):
        stream = placement.stream(value_at(batch.stream_key, index))
        key = (
            value_at(batch.worker_key, index)
            if placement.worker_key
            else stream
            if placement.has_streams
            else turn
        )
        record = batch.bound.record(index) if batch.bound.executable else None
        yield PlacedTask(value_at(ids, index), placement.worker(key), stream, record)


def dispatch_of(plan: BatchPlan, name: str) -> Dispatch:
    starts = itertools.accumulate((batch.count for batch in plan.batches), initial=0)
    groups = tuple(
        TaskGroup(
            b.title,
            b.bound.executable,
            b.count,
            b.serial,
            b.after,
            functools.partial(placed_tasks, plan, b, start),
        )
        for b, start in zip(plan.batches, starts)
    )
    return Dispatch(name, plan.placement.workers, plan.placement.streams, plan.window, groups)


def modelled_cycles(dispatch: Dispatch) -> int | None:
    """When the last task ends, if each worker keeps its order; None unless every kernel has a model."""
    costs = [group.executable.cycles if group.executable else 0 for group in dispatch.groups]
    if None in costs or not any(costs):
        return None
    free = [0] * dispatch.workers
    ends: list[int] = []
    issued = window_opens = 0
    for group, cost in zip(dispatch.groups, costs):
        ready = end = max((ends[k] for k in group.after), default=0)
        for task in group.tasks():
            if dispatch.window and issued % dispatch.window == 0:
                window_opens = max(free)
            start = max(free[task.worker], window_opens, end if group.serial else ready)
            free[task.worker] = start + (cost or 0) * (math.prod(task.record.grid) if task.record else 0)
            end, issued = max(end, free[task.worker]), issued + 1
        ends.append(end)
    return max(free)
