"""The annotations of a tile-style kernel's parameters."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from tilewright.callsite import calling_line
from tilewright.errors import BuildError
from tilewright.ir import ScalarType
from tilewright.workloads.dtypes import DType


def _element(dtype: Any) -> ScalarType:
    element = dtype.element if isinstance(dtype, DType) else dtype
    if not isinstance(element, ScalarType):
        raise BuildError(f"expected a dtype, such as DType.F32 or tl.float32, not {dtype!r}", calling_line())
    return element


@dataclass(frozen=True)
class Tile:
    """`Tile[rows, cols, dtype]`, of F16 by default. An extent may be the name of a Constexpr parameter."""

    shape: tuple[int | str, ...]
    dtype: ScalarType

    def __class_getitem__(cls, given: Any) -> Tile:
        parts = given if isinstance(given, tuple) else (given,)
        extents = [
            n for n in parts[:2] if isinstance(n, str) or (isinstance(n, numbers.Integral) and int(n) > 0)
        ]
        if len(extents) != 2 or len(parts) > 3:
            raise BuildError("write Tile[rows, cols, dtype], with extents of at least 1", calling_line())
        shape = tuple(n if isinstance(n, str) else int(n) for n in extents)
        return cls(shape, _element(parts[2] if parts[2:] else DType.F16))


class Direction:
    reads = writes = False

    def __init__(self, tile: Tile) -> None:
        self.tile = tile

    def __class_getitem__(cls, tile: Any) -> Direction:
        if not isinstance(tile, Tile):
            raise BuildError(f"write {cls.__name__}[Tile[rows, cols, dtype]]", calling_line())
        return cls(tile)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tile}]"


class In(Direction):
    """`In[Tile[...]]`: a parameter that the kernel only reads."""

    reads = True


class Out(Direction):
    """`Out[Tile[...]]`: a parameter that the kernel only writes."""

    writes = True


class InOut(Direction):
    """`InOut[Tile[...]]`: a parameter that the kernel reads and writes."""

    reads = writes = True


@dataclass(frozen=True)
class Scalar:
    """`Scalar[dtype]`: a number that each task binds."""

    dtype: ScalarType

    def __class_getitem__(cls, dtype: Any) -> Scalar:
        return cls(_element({int: DType.I32, float: DType.F32}.get(dtype, dtype)))


class Constexpr:
    """`Constexpr[int]`: a value that the kernel is compiled for."""

    def __class_getitem__(cls, kind: Any) -> type[Constexpr]:
        return cls
