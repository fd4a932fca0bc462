"""Finds the user's line that led to a call into tilewright."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from types import CodeType, FrameType

from tilewright.errors import SourceLine

_PACKAGE = os.path.dirname(__file__) + os.sep


def calling_frame() -> FrameType:
    frame = sys._getframe(1)
    # A dataclass's __init__ has no file, but it has its module's globals.
    while frame.f_back is not None and str(frame.f_globals.get("__file__")).startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def calling_line() -> SourceLine:
    frame = calling_frame()
    return _line(frame.f_code.co_filename, frame.f_code, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _line(file: str, code: CodeType, line: int) -> SourceLine:
    function = "" if code.co_name == "<module>" else code.co_name
    return SourceLine(file, line, linecache.getline(file, line).rstrip(), function)


def warn_at(loc: SourceLine | None, message: str) -> None:
    warnings.warn_explicit(message, UserWarning, loc.file if loc else "<builder>", loc.line if loc else 0)
