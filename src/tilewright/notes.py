"""What the compiler tells an author about a line: why it runs slowly, or that a hint did nothing."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tilewright.errors import SourceLine


def place_of(source: SourceLine | None) -> str:
    return f"{os.path.basename(source.file)}:{source.line}  {source.text.strip()}" if source else ""


@dataclass(frozen=True)
class Note:
    message: str
    source: SourceLine | None = None

    @property
    def line(self) -> int | None:
        return self.source.line if self.source else None

    def __str__(self) -> str:
        return f"{self.message}: {place_of(self.source)}" if self.source else self.message
