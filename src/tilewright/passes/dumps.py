"""TILEWRIGHT_DUMP: a folder for each compile, with the IR after each pass and the generated code."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from tilewright.errors import CompileError
from tilewright.ir import Function, Names, format_function


class _Dump:
    def __init__(self, root: str, name: str) -> None:
        self.root, self.name, self.folder = root, Names().fresh(name)[:100], ""
        self.numbers = itertools.count()

    def write(self, name: str, text: str) -> None:
        try:
            os.makedirs(self.root, exist_ok=True)
            self.folder = self.folder or tempfile.mkdtemp(prefix=f"{self.name}-", dir=self.root)
            Path(self.folder, name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise CompileError(f"TILEWRIGHT_DUMP names a folder that cannot be written: {error}") from None


_current: ContextVar[_Dump | None] = ContextVar("tilewright_dump", default=None)


@contextmanager
def dumping(name: str | None) -> Iterator[None]:
    """Around one compile, or a part of it; or with None, around trials whose IR is of no interest."""
    root = os.environ.get("TILEWRIGHT_DUMP")
    token = _current.set((_current.get() or _Dump(root, name)) if root and name else None)
    try:
        yield
    finally:
        _current.reset(token)


def write_ir(stage: str, function: Function) -> None:
    if dump := _current.get():
        dump.write(f"{next(dump.numbers):02}-{stage}.ir", format_function(function))


def write_files(files: Callable[[], Mapping[str, str]]) -> None:
    if dump := _current.get():
        for name, text in files().items():
            dump.write(name, text)
