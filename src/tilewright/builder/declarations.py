"""What a builder kernel is made of: declarations, statements and schedule hints."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import CompileError, SourceLine
from tilewright.ir import ScalarType, types


class BuildError(CompileError, ValueError):
    """A builder call is wrong."""


class DType(enum.Enum):
    """The element type of a tile, a scalar or a memref."""

    F16 = "fp16"
    BF16 = "bf16"
    F32 = "fp32"
    F64 = "fp64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"

    @property
    def element(self) -> ScalarType:
        """The same type in the IR and the language."""
        element = types.scalar_type_named(self.value)
        assert element is not None
        return element

    @property
    def numpy(self) -> np.dtype[Any]:
        return self.element.numpy

    def __str__(self) -> str:
        return self.name


class Location(enum.Enum):
    """Where data lives: in global memory, or in one of the chip's own buffers."""

    Global = "Global"
    L2 = "L2"  # a cache: a hint on a memref, and no place for a tile
    UB = "UB"
    L1 = "L1"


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
