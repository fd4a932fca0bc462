"""What a Tensor and a builder kernel's declarations say of their data: its type and its place."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from tilewright.ir import ScalarType, types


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
