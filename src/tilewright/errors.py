"""The errors that tilewright raises, and the source locations that they show."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code. `caller` is the call that led there, for an inlined helper."""

    file: str
    line: int
    text: str = ""
    function: str = ""
    caller: SourceLine | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def trace(self) -> str:
        """This line and its callers, innermost first."""
        lines = []
        frame: SourceLine | None = self
        while frame is not None:
            lead = "at" if frame is self else "called from"
            inside = f", in {frame.function}" if frame.function else ""
            lines.append(f"  {lead} {frame}{inside}")
            if frame.text:
                lines.append(f"    {frame.text.strip()}")
            frame = frame.caller
        return "\n".join(lines)


class Error(Exception):
    """The base of tilewright's errors. One that arose in a kernel has `file`, `line` and `text`."""

    def __init__(self, message: str, loc: SourceLine | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        return f"{self.message}\n{self.loc.trace()}" if self.loc else self.message

    @property
    def file(self) -> str | None:
        """The path of the kernel's source file."""
        return self.loc.file if self.loc else None

    @property
    def line(self) -> int | None:
        """The number of the line at fault, from 1."""
        return self.loc.line if self.loc else None

    @property
    def text(self) -> str | None:
        """The source text of that line."""
        return self.loc.text if self.loc else None


class CompileError(Error):
    """A kernel is ill-formed, or asks for something that its target cannot do."""


class BuildError(CompileError, ValueError):
    """A builder call, an annotation or an option is wrong."""


def too_deep(loc: SourceLine | None) -> CompileError:
    """What a RecursionError during a compile becomes."""
    limit = f"Python's recursion limit of {sys.getrecursionlimit()}"
    return CompileError(f"this code is nested or chained too deeply to compile within {limit}", loc)


@contextmanager
def recursion_reported(loc: SourceLine | None) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise too_deep(loc) from None


class MemoryOverflowError(CompileError):
    """A kernel does not fit on-chip memory; `report` says what is live at the peak."""

    def __init__(self, message: str, loc: SourceLine | None = None, report: Any = None) -> None:
        super().__init__(message, loc)
        self.report = report


class LaunchError(Error):
    """The arguments or the grid are wrong, or a device or toolchain is missing."""


class BindingError(LaunchError, ValueError):
    """The arguments don't match the kernel."""


class KernelFault(Error):
    """A running kernel went out of bounds, raced with another program or failed an assertion."""

    def __init__(
        self,
        message: str,
        loc: SourceLine | None = None,
        program_id: tuple[int, ...] | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__(message, loc)
        self.program_id = program_id
        self.index = index


class KernelWarning(UserWarning):
    """A kernel runs, but surely not as its author meant."""


def warn(message: str, loc: SourceLine | None) -> None:
    """Each call warns: a launch that is wrong again is worth another word."""
    file, line, text = (loc.file, loc.line, f"\n{loc.trace()}") if loc else ("<kernel>", 0, "")
    warnings.warn_explicit(message + text, KernelWarning, file, line)


@contextmanager
def located(loc: SourceLine) -> Iterator[None]:
    """Gives this line to an error that has none."""
    try:
        yield
    except Error as error:
        error.loc = error.loc or loc
        raise
