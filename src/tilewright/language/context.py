"""What the language's functions emit into, and what they know, while a kernel is being compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import OpBuilder
from tilewright.notes import Note
from tilewright.targets import Target

Release = tuple[int, int]


@dataclass
class Setting:
    """Without a target, a kernel is lowered to operations that every target has."""

    target: Target | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    is_watched: bool = False  # whether warnings are wanted of a target that does not debug
    triton: Release | None = None  # whose rules the current function follows, if not our own
    readings: dict[str, Callable[[], Any]] = field(default_factory=dict)  # if one changes, the code is stale
    notes: list[Note] = field(default_factory=list)
    unlike_triton: list[Note] = field(default_factory=list)

    @property
    def has_ptx(self) -> bool:
        return self.target is not None and self.target.has_ptx

    @property
    def is_triton_ascend(self) -> bool:
        """Whether the current function was written for Triton-Ascend, which takes more than Triton does."""
        is_for_ascend = bool(getattr(self.target, "vendor_model", ""))
        return self.triton is not None and (is_for_ascend or "triton.language.extra.cann" in sys.modules)

    @property
    def debugs(self) -> bool:
        return self.target is not None and self.target.debugs


_current: ContextVar[tuple[OpBuilder, Setting] | None] = ContextVar("tilewright_builder", default=None)


@contextmanager
def building(builder: OpBuilder, setting: Setting | None = None) -> Iterator[OpBuilder]:
    token = _current.set((builder, setting or Setting()))
    try:
        yield builder
    finally:
        _current.reset(token)


def builder() -> OpBuilder:
    current = _current.get()
    if current is None:
        raise CompileError("tilewright.language can only be used inside a @tw.jit function")
    return current[0]


def setting() -> Setting:
    current = _current.get()
    return current[1] if current else Setting()


@contextmanager
def following(release: Release | None) -> Iterator[None]:
    """Applies the rules of this release of Triton, or with None our own."""
    current = setting()
    outer, current.triton = current.triton, release
    try:
        yield
    finally:
        current.triton = outer
