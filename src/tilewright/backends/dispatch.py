"""A workload as a back end sees it: groups of launches, each with its worker, and the order among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.backends.base import Executable, LaunchRecord


@dataclass(frozen=True)
class PlacedTask:
    id: int  # its place in program order
    worker: int
    stream: int
    record: LaunchRecord | None  # None for a host task


@dataclass(frozen=True)
class TaskGroup:
    """The tasks of one call: one kernel on different views."""

    name: str  # the user's name for the kernel, which is not safe to emit as it is
    executable: Executable | None  # None for host tasks, and for an empty group, which only joins others
    count: int
    serial: bool  # each task follows the last; otherwise they are independent
    after: tuple[int, ...]  # the earlier groups that must finish first
    tasks: Callable[[], Iterator[PlacedTask]]


@dataclass(frozen=True)
class Dispatch:
    """Running the groups one by one, in this order, is always right."""

    name: str
    workers: int
    streams: int
    window: int  # the most tasks in flight, or 0
    groups: tuple[TaskGroup, ...]
