"""What the executors share: their interface, calling a host task, and naming a task that failed."""

from __future__ import annotations

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.errors import Error
from tilewright.workloads.batches import Batch
from tilewright.workloads.dispatching import dispatch_of, modelled_cycles
from tilewright.workloads.errors import TaskError
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.timeline import Span


class Executor(ABC):
    launches: int  # how many times a run enters a kernel or a host function
    dependent_launches = 0  # those of them that may start before the last has ended

    def __init__(self, plan: BatchPlan) -> None:
        self.plan = plan
        self.launches = sum(batch.count for batch in plan.batches)

    @abstractmethod
    def run(self, spans: list[Span] | None) -> None:
        """Runs every task, and fills `spans` if there is a list."""

    @functools.cached_property
    def cycles(self) -> int | None:
        return modelled_cycles(dispatch_of(self.plan, ""))

    def device_time_ms(self) -> float | None:
        """Waits for the last run and returns its time, where `run` only enqueues it."""
        return None

    def is_complete(self) -> bool:
        return True


def call_host(batch: Batch, position: int) -> None:
    call = batch.host_call
    assert call is not None
    scope = batch.site.scope_at(batch.site_index(batch.index(position)))
    try:
        call.function(*(x.array_at(scope) if isinstance(x, Tensor) else scope(x) for x in call.args))
    except Exception as error:
        problem = TaskError(f"{type(error).__name__}: {error}")
        raise _named(batch, position, problem) from error


@contextmanager
def naming_failures(batch: Batch, position: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _named(batch, position, error) from None


def _named(batch: Batch, position: int, error: Error) -> Error:
    """The same kind of error, naming the task."""
    site, named = batch.site, copy.copy(error)
    where = f", made at {site.call.loc}," if error.loc else ""
    tasks = " and ".join(call.site.label(next(batch.indices_in(call, position))) for call in batch.calls)
    named.message = f"{tasks}{where} failed: {error.message}"
    named.args, named.loc = (named.message,), error.loc or site.call.loc
    return named
