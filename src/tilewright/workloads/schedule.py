"""Where and when tasks run. No schedule changes a result."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.callsite import calling_line
from tilewright.errors import SourceLine
from tilewright.workloads.errors import WorkloadError

MOST_QUEUES = 1024  # workers or streams
_GOLDEN = 0x9E3779B97F4A7C15


def checked_count(number: Any, what: str, least: int = 1, most: int = MOST_QUEUES) -> int:
    if not isinstance(number, numbers.Integral) or not least <= int(number) <= most:
        raise WorkloadError(
            f"{what} must be an integer from {least} to {most}, not {number!r}", calling_line()
        )
    return int(number)


@dataclass(frozen=True)
class Key:
    """A function of a task, and the line that gave it."""

    function: Callable[[Any], Any]
    loc: SourceLine

    @staticmethod
    def of(function: Any) -> Key:
        if not callable(function):
            raise WorkloadError(f"a key is a function of the task, not {function!r}", calling_line())
        return Key(function, calling_line())


def scattered(key: int) -> int:
    """The hash of `DispatchPolicy.hash`; scheduler.c has the same."""
    mixed = key * _GOLDEN % 2**64
    return (mixed ^ mixed >> 32) * _GOLDEN % 2**64 >> 33


@dataclass(frozen=True)
class DispatchPolicy:
    """Gives each task a worker. A count of 0 means one worker for each of the target's cores."""

    kind: str
    workers: int = 0
    key: Key | None = None

    @staticmethod
    def round_robin(num_aicpus: int = 0) -> DispatchPolicy:
        """The workers take the tasks in turn, in program order."""
        return DispatchPolicy("round_robin", _workers(num_aicpus), Key.of(lambda task: task.id))

    @staticmethod
    def affinity(key_fn: Callable[[Any], Any], num_aicpus: int = 0) -> DispatchPolicy:
        """The worker is the key modulo their number, so tasks with equal keys share one."""
        return DispatchPolicy("affinity", _workers(num_aicpus), Key.of(key_fn))

    @staticmethod
    def hash(key_fn: Callable[[Any], Any], num_aicpus: int = 0) -> DispatchPolicy:
        """Like `affinity`, but spreads keys that are all multiples of one number."""
        return DispatchPolicy("hash", _workers(num_aicpus), Key.of(key_fn))

    @staticmethod
    def work_steal(num_aicpus: int = 0) -> DispatchPolicy:
        """An idle worker takes whatever is ready, down to part of a task's grid."""
        return DispatchPolicy("work_steal", _workers(num_aicpus))


def _workers(count: Any) -> int:
    return checked_count(count, "the number of workers", least=0)


class WindowMode(enum.Enum):
    """What happens when the window is full: STALL waits for a task to end."""

    STALL = "stall"


@dataclass(frozen=True)
class TaskWindow:
    """Tasks are issued `size` at a time, and the next ones wait until those have finished."""

    size: int
    unit: str = "tasks"
    mode: WindowMode = WindowMode.STALL

    def __post_init__(self) -> None:
        checked_count(self.size, "a window's size", most=2**62)
        if self.unit != "tasks" or self.mode is not WindowMode.STALL:
            raise WorkloadError("a window counts unit='tasks', with mode=WindowMode.STALL", calling_line())


@dataclass(frozen=True)
class Schedule:
    policy: DispatchPolicy | None = None
    streams: int = 0
    stream_key: Key | None = None
    window: int = 0
