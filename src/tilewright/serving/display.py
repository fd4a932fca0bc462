"""Shows on standard error how far loading has come."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import track


class Display:
    """`shown=None` shows it on a terminal only."""

    def __init__(self, shown: bool | None) -> None:
        self._console = Console(stderr=True)
        self._shown = self._console.is_terminal if shown is None else shown

    def track(self, layers: range) -> Iterable[int]:
        return track(layers, "Loading weights", console=self._console) if self._shown else layers

    def status(self, text: str) -> Any:
        return self._console.status(text) if self._shown else contextlib.nullcontext()
