"""The launch path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def launcher_for(launchable: Any) -> Callable[..., Any]:
    return lambda grid, /, *args, **kwargs: launchable.launch(grid, args, kwargs)
