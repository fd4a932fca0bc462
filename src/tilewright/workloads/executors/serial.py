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
        run_together = getattr(self.plan.backend, "run_together", None)
        for batch in self.plan.batches:
            numbered = enumerate(placed_tasks(self.plan, batch, issued))
            together = run_together if batch.count and batch.bound.executable else None
            for group in [list(numbered)] if together else ([pair] for pair in numbered):
                start, (position, first) = time.perf_counter(), group[0]
                if first.record is None:
                    call_host(batch, position)
                else:
                    try:
                        together(
                            [task for _, task in group], batch.serial
                        ) if together else first.record.run()
                    except Error as error:
                        raise failure(batch, position, error) from None
                if spans is not None:
                    times = (start - began) * 1e6, (time.perf_counter() - began) * 1e6
                    spans += [Span(batch, k, task.worker, task.stream, *times) for k, task in group]
            issued += batch.count
