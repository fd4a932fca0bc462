"""Runs the tasks one after another through their executables, which every back end allows."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from tilewright.backends.dispatch import PlacedTask, TaskGroup
from tilewright.workloads.batches import Batch
from tilewright.workloads.dispatching import dispatch_of
from tilewright.workloads.executors.base import Executor, call_host, naming_failures
from tilewright.workloads.timeline import Span


class SerialExecutor(Executor):
    def run(self, spans: list[Span] | None) -> None:
        began, start = time.perf_counter(), 0.0
        for batch, group in zip(self.plan.batches, dispatch_of(self.plan, "").groups):
            for tasks in self._run_group(batch, group):
                if spans is not None:
                    end = (time.perf_counter() - began) * 1e6
                    spans += [Span(batch, k, task.worker, task.stream, start, end) for k, task in tasks]
                    start = end

    def _run_group(self, batch: Batch, group: TaskGroup) -> Iterator[Iterable[tuple[int, PlacedTask]]]:
        """After each launch or call, yields the tasks that it ran, with their positions."""
        with naming_failures(batch, 0):
            ran_together = group.executable is not None and self.plan.backend.run_together(group)
        if ran_together:
            yield enumerate(group.tasks())
            return
        for position, task in enumerate(group.tasks()):
            if task.record is None:
                call_host(batch, position)
            else:
                with naming_failures(batch, position):
                    task.record.run()
            yield [(position, task)]
