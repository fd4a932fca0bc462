"""The builder that the language's functions emit into while a kernel is being compiled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilewright.errors import CompileError
from tilewright.ir import OpBuilder

_current: ContextVar[OpBuilder | None] = ContextVar("tilewright_builder", default=None)


@contextmanager
def building(builder: OpBuilder) -> Iterator[OpBuilder]:
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)


def builder() -> OpBuilder:
    current = _current.get()
    if current is None:
        raise CompileError("tilewright.language can only be used inside a @tw.jit function")
    return current
