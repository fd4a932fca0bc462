"""Runs the tasks one after another through their executables, which every back end allows."""

from __future__ import annotations

import time

from tilewright.errors import Error
from tilewright.workloads.dispatching import placed_tasks
from tilewright.workloads.executors.base import Executor, call_host, failure
from tilewright.workloads.timeline import Span


class SerialExecutor(Executor):
    def run(self, spans: list[Span] | None) -> None:
        began, issued = time.perf_counter(), 0
        for batch in self.plan.batches:
            for position, task in enumerate(placed_tasks(self.plan, batch, issued)):
                start = time.perf_counter()
                if task.record is None:
                    call_host(batch, position)
                else:
                    try:
                        task.record.run()
                    except Error as error:
                        raise failure(batch, position, error) from None
                if spans is not None:
                    times = (start - began) * 1e6, (time.perf_counter() - began) * 1e6
                    spans.append(Span(batch, position, task.worker, task.stream, *times))
            issued += batch.count
