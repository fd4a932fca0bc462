"""What a builder kernel is made of: declarations, statements and schedule hints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import SourceLine
from tilewright.workloads.dtypes import DType, Location


@dataclass(frozen=True)
class TileDecl:
    name: str
    rows: int
    cols: int
    dtype: DType
    location: Location = Location.UB
    loc: SourceLine | None = field(default=None, compare=False, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    def __str__(self) -> str:
        return f"'{self.name}' ({self.rows}×{self.cols} {self.dtype})"


@dataclass(frozen=True)
class ScalarDecl:
    name: str
    dtype: DType
    immediate: int | float | None = None
    loc: SourceLine | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class MemrefDecl:
    name: str
    dtype: DType
    location: Location = Location.Global
    shape: tuple[int, ...] | None = None
    is_input: bool = False
    is_output: bool = False
    loc: SourceLine | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Statement:
    """One builder call, named as its method. `target` is what it writes; `sources` is what it reads."""

    kind: str
    target: str = ""
    sources: tuple[Any, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    loc: SourceLine | None = field(default=None, compare=False, repr=False)
    body: tuple[Statement, ...] = ()  # of a for_loop or an if_then
    orelse: tuple[Statement, ...] = ()

    def walk(self) -> list[Statement]:
        """This statement, then those nested in it."""
        return [self, *walk((*self.body, *self.orelse))]


def walk(statements: tuple[Statement, ...]) -> list[Statement]:
    return [nested for statement in statements for nested in statement.walk()]


@dataclass(frozen=True)
class ScheduleHints:
    """How a back end may run the kernel. No hint changes a result."""

    tile_policy: Mapping[str, Any] = field(default_factory=dict, hash=False)
    double_buffer: Mapping[str, int] = field(default_factory=dict, hash=False)
    pipeline: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    sram_budget_kb: int | None = None
    use_cube: bool = True


@dataclass(frozen=True)
class KernelSignature:
    """The names of a kernel's scalars, and of the memrefs that it reads and writes."""

    params: list[str] = field(hash=False)
    inputs: list[str] = field(hash=False)
    outputs: list[str] = field(hash=False)
