"""Turns a plan into launches on GPU streams, with the waits between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.backends.base import LaunchRecord
from tilewright.ir import Function
from tilewright.workloads.batches import Batch
from tilewright.workloads.batching import BatchLaunch
from tilewright.workloads.executors.base import call_host, naming_failures
from tilewright.workloads.limits import MOST_UNROLLED, check_count
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.series import value_at

_DEFAULT_STREAMS = 4
_ONE_BY_ONE = "on a GPU, each window, each host task and each task of an ordered loop is a launch"


@dataclass(eq=False)
class Step:
    """One launch, or one call of a host task; with no tasks, it only waits."""

    batch: Batch
    position: int
    tasks: int
    record: LaunchRecord | None
    function: Function | None = None  # that the record's executable was compiled from
    stream: int = 0
    waits: tuple[Step, ...] = ()  # on other streams

    @property
    def capturable(self) -> bool:
        return self.batch.host_call is None or self.batch.host_call.capturable

    def issue(self) -> None:
        if self.record is None:
            return call_host(self.batch, self.position) if self.tasks else None
        with naming_failures(self.batch, self.position):
            self.record.run()


def steps_of(plan: BatchPlan) -> list[Step]:
    """A batch continues a stream whose last batch it waits for, or else takes the one unused for longest."""
    placement = plan.placement
    count = placement.schedule.streams or _DEFAULT_STREAMS
    latest = [-1] * (1 if plan.window else count)  # the last batch on each stream
    steps: list[Step] = []
    ends: list[Step] = []
    for k, batch in enumerate(plan.batches):
        if placement.schedule.stream_key and batch.count:
            stream = value_at(batch.stream_key, batch.index(0)) % len(latest)
        else:
            stream = latest.index(max(set(latest).intersection(batch.after), default=min(latest)))
        own = list(_launches(plan, batch)) or [Step(batch, 0, 0, None)]
        for step in own:
            step.stream = stream
        own[0].waits = tuple(ends[earlier] for earlier in batch.after if ends[earlier].stream != stream)
        latest[stream] = k
        steps += own
        ends.append(own[-1])
    return steps


def _launches(plan: BatchPlan, batch: Batch) -> Iterator[Step]:
    if batch.bound.executable is None or batch.serial or not batch.shape:
        check_count(batch.count, MOST_UNROLLED, _ONE_BY_ONE, batch.site.call.loc)
        for position, index in enumerate(batch.indices()):
            record = batch.bound.record(index) if batch.bound.executable else None
            yield Step(batch, position, 1, record, batch.bound.function)
        return
    fused = BatchLaunch(batch, plan.target, plan.upload)
    most = min(plan.window or fused.most_tasks, fused.most_tasks)
    check_count(-(-batch.count // most), MOST_UNROLLED, _ONE_BY_ONE, batch.site.call.loc)
    for first in range(0, batch.count, most):
        tasks = min(most, batch.count - first)
        yield Step(batch, first, tasks, fused.record(first, tasks), fused.function)
