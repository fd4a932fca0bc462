"""The back ends, found by target name. Other packages add theirs through `tilewright.backends` entry points."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

from tilewright.backends.base import Backend
from tilewright.errors import LaunchError
from tilewright.targets import TARGETS, Target


def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {entry.name: entry for entry in entry_points(group="tilewright.backends")}


def target_names() -> list[str]:
    return [*TARGETS, *(name for name in _plugins() if name not in TARGETS)]


def get_target(name: str) -> Target:
    """A built-in target's record, or the `Target` that an entry point of this name loads."""
    if name in TARGETS:
        return TARGETS[name]
    if plugin := _plugins().get(name):
        return plugin.load()
    raise LaunchError(f"unknown target {name!r}; the targets are {', '.join(target_names())}")


@functools.cache
def get_backend(name: str) -> Backend:
    target = get_target(name)
    return pkgutil.resolve_name(target.backend)(target)
