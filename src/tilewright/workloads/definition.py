"""A traced workload with its schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec

import numpy as np

from tilewright.callsite import calling_line
from tilewright.errors import located
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import CURRENT
from tilewright.workloads.limits import MOST_UNROLLED, check_count, refusing_deep_nests
from tilewright.workloads.nodes import Node
from tilewright.workloads.program import Program
from tilewright.workloads.schedule import DispatchPolicy, Key, Schedule, TaskWindow, checked_count
from tilewright.workloads.sites import Task, find_sites

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, eq=False)
class Workload:
    """Means what running its tasks in program order means. Each schedule method returns a new one."""

    node: Node = field(repr=False)
    name: str = "workload"
    schedule: Schedule = field(default_factory=Schedule)

    def named(self, name: str) -> Workload:
        return replace(self, name=name)

    def _scheduled(self, **changes: Any) -> Workload:
        return replace(self, schedule=replace(self.schedule, **changes))

    def dispatch(self, policy: DispatchPolicy) -> Workload:
        """The same workload, with its tasks given to workers by this policy."""
        if not isinstance(policy, DispatchPolicy):
            problem = f"dispatch takes a policy, such as DispatchPolicy.work_steal(), not {policy!r}"
            raise WorkloadError(problem, calling_line())
        return self._scheduled(policy=policy)

    def streams(self, count: int) -> Workload:
        """Issues the tasks through this many ordered queues."""
        return self._scheduled(streams=checked_count(count, "the number of streams"))

    def stream_by(self, key_fn: Callable[[Task], Any]) -> Workload:
        """A task's stream is its key modulo the number of streams."""
        return self._scheduled(stream_key=Key.of(key_fn))

    def task_graph(self, window: TaskWindow | int | None = None) -> Workload:
        """Caps the tasks in flight."""
        window = window if isinstance(window, TaskWindow | None) else TaskWindow(window)
        return self._scheduled(window=window.size if window else 0)

    def enumerate(self) -> list[Task]:
        """The tasks in program order."""
        with refusing_deep_nests(loc := calling_line()), located(loc):
            sites = [site for site in find_sites(self.node, CURRENT.read).sites if site.count]
            check_count(sum(site.count for site in sites), MOST_UNROLLED, "enumerate() lists each task")
        return sorted(
            (s.task(index) for s in sites for index in np.ndindex(s.shape)), key=lambda task: task.id
        )

    def compile(self, target: str | None = None, **options: Any) -> Program:
        """Without a target, follows `tw.target` or else the arrays' device."""
        return Program(self.node, self.name, self.schedule, target, **options)

    def as_part(self) -> Node:
        """Its tasks, to go inside another workload."""
        if self.schedule != Schedule():
            raise WorkloadError("only a whole workload has a schedule, not a part of one", calling_line())
        return self.node
