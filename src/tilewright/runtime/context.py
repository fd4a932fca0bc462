"""What surrounds a launch on this thread: the chosen target, and whether it is being recorded."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright.backends import get_target
from tilewright.errors import BindingError

Hook = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # (kernel, grid, args, kwargs)

chosen_target: ContextVar[str | None] = ContextVar("tilewright_target", default=None)
recorder: ContextVar[Hook | None] = ContextVar("tilewright_recorder", default=None)

# While a configuration is being tried, it takes the compiled kernel and its launch record in place of a launch.
trial: ContextVar[Callable[[Any, Any], None] | None] = ContextVar("tilewright_trial", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def target(name: str) -> AbstractContextManager[None]:
    """A context manager in which this thread's launches run on the named target."""
    return _setting(chosen_target, sys.intern(get_target(name).name))


def recording(hook: Hook | None) -> Any:
    """A context manager in which `kernel[grid](...)` calls `hook` instead, before reading any argument."""
    return _setting(recorder, hook)


def warming_up(*launch: Any) -> None:
    """A recorder under which tuning may compile, but runs nothing and keeps no choice."""


def has_arguments() -> bool:
    """Whether a launch's arguments can be read. While a workload is recorded, they are symbols."""
    return recorder.get() in (None, warming_up)


def choose_target(device: str) -> str:
    """The target in force, or else the one for arrays on this device."""
    if name := chosen_target.get() or os.environ.get("TILEWRIGHT_TARGET"):
        return name
    if device == "cpu":
        return "cpu"
    torch = sys.modules.get("torch")
    return "rocm" if torch is not None and torch.version.hip else "cuda"


def usual_device() -> str:
    """Where an argument is taken to be if nothing else tells."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available() or get_target(choose_target("cuda")).device == "cpu":
        return "cpu"
    return f"cuda:{torch.cuda.current_device()}"


def target_for(requested: str | None, device: str | None) -> str:
    """The requested target, or else the one that follows from the arrays' device; it must take those arrays."""
    name = requested or choose_target(device or "cpu")
    wanted = get_target(name).device
    if device and device.partition(":")[0] != wanted:
        raise BindingError(f"the target '{name}' needs arrays on '{wanted}', but these are on '{device}'")
    return name
