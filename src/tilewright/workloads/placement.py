"""Evaluates a schedule's keys, and turns them into workers and streams."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tilewright.errors import located
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import Expr, Known
from tilewright.workloads.limits import MOST_UNROLLED, check_count
from tilewright.workloads.schedule import Key, Schedule, scattered
from tilewright.workloads.series import Number, Series, bits
from tilewright.workloads.sites import Site


class Placement:
    """With a keyed policy each worker has its own streams; otherwise any idle worker serves any stream."""

    def __init__(self, schedule: Schedule, cores: int) -> None:
        policy = schedule.policy
        self.schedule = schedule
        self.workers = policy.workers if policy and policy.workers else cores
        self.worker_key = policy.key if policy else None
        self.hashed = policy is not None and policy.kind == "hash"
        self.has_streams = bool(schedule.streams or schedule.stream_key)
        self.streams = schedule.streams or (self.workers if schedule.stream_key else 1)
        # Tasks are dealt to the streams in turn, or in rounds, which round robin would otherwise cancel.
        self.stream_divisor = self.workers if self.worker_key and not schedule.stream_key else 1
        self._numbers: dict[Any, int] = {}

    def keys(self, site: Site) -> tuple[Number, Number]:
        """What decides the worker of each task, and what decides its stream."""
        worker = self._evaluate(self.worker_key, site) if self.worker_key else 0
        if self.schedule.stream_key:
            return worker, self._evaluate(self.schedule.stream_key, site)
        return worker, site.ids if self.streams > 1 else 0

    def worker(self, key: int) -> int:
        return (scattered(key) if self.hashed else key) % self.workers

    def stream(self, key: int) -> int:
        return key // self.stream_divisor % self.streams

    def _evaluate(self, key: Key, site: Site) -> Number:
        if site.shape and (found := _evaluate_once(key, site)) is not None:
            return found
        if not site.count:
            return 0
        with located(key.loc):
            check_count(site.count, MOST_UNROLLED, "this key function must be called for each task")
            keys = [self._number(key.function(site.task(index))) for index in np.ndindex(site.shape)]
        return Series.of(site.shape, np.reshape(keys, site.shape)) if site.shape else keys[0]

    def _number(self, key: Any) -> int:
        """Keys that are not integers are numbered as they appear."""
        if isinstance(key, numbers.Integral):
            return (int(key) + 2**63) % 2**64 - 2**63
        if key is None or getattr(key, "__hash__", None) is None:
            raise WorkloadError(f"a key must be an integer or another hashable value, not {key!r}")
        return self._numbers.setdefault(key, len(self._numbers))


def _evaluate_once(key: Key, site: Site) -> Number | None:
    """All tasks' keys from one call, if the function does no more than arithmetic."""
    try:
        found = key.function(site.describe(lambda x: Known(site.scope(x)), Known(site.ids), None))  # type: ignore[arg-type]
        found = site.scope(found) if isinstance(found, Expr) else found
    except Exception:  # it needs real values; if it is wrong, it fails again on those
        return None
    return found if isinstance(found, Series | int) and bits(found) <= 62 else None
