"""The IR's types. The scalar ones double as the language's dtypes (`tl.float32`)."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import CompileError

MAX_TILE_ELEMENTS = 1 << 20


class _DTypeQueries:
    """The questions that Triton kernels ask of a dtype."""

    name: str
    kind: str
    bits: int

    def is_floating(self) -> bool:
        return self.kind == "float"

    def is_int(self) -> bool:
        return self.kind in ("int", "uint", "bool")

    def is_int_signed(self) -> bool:
        return self.kind == "int"

    def is_int_unsigned(self) -> bool:
        return self.kind in ("uint", "bool")

    def is_bool(self) -> bool:
        return self.kind == "bool"

    def is_ptr(self) -> bool:
        return self.kind == "pointer"

    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8

    def is_standard_floating(self) -> bool:
        return self.kind == "float" and self.bits > 8

    def is_block(self) -> bool:
        return False

    is_const = is_block

    def with_element_ty(self, element_ty: Any) -> Any:
        return element_ty

    def __getattr__(self, attribute: str) -> Any:
        # Triton has one predicate per type: is_fp16, is_bf16, is_int64 and so on.
        if attribute.startswith("is_") and attribute[3:] in _BY_NAME:
            return lambda: self is _BY_NAME[attribute[3:]]
        raise AttributeError(f"a dtype has no attribute '{attribute}'")

    @property
    def itemsize(self) -> int:
        """Bytes in memory, where a bool takes one."""
        return max(self.bits // 8, 1)

    @property
    def primitive_bitwidth(self) -> int:
        return self.bits

    int_bitwidth = primitive_bitwidth

    @property
    def scalar(self) -> Any:
        """The type of one lane, which is this one."""
        return self

    def __repr__(self) -> str:
        return self.name


class ScalarType(_DTypeQueries):
    """A number type. Each exists once, so `is` compares them."""

    def __init__(self, name: str, long_name: str, kind: str, bits: int, array_name: str = "") -> None:
        self.name = name  # as in a signature: "fp32"
        self.long_name = long_name  # as in the language: "float32"
        self.kind = kind  # "bool", "int", "uint" or "float"
        self.bits = bits
        self.array_name = array_name or long_name  # as in NumPy and torch

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is fp8e4b15:
            return np.dtype(np.uint8)  # NumPy has nothing like it
        if not self.needs_ml_dtypes:
            return np.dtype(self.array_name)
        import ml_dtypes  # takes most of a second, so a kernel on torch's bf16 does without it

        return np.dtype(getattr(ml_dtypes, self.array_name))

    @property
    def needs_ml_dtypes(self) -> bool:
        return self is bf16 or self.is_fp8()

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_type, (self.name,)

    def codegen_name(self) -> str:
        return self.long_name

    @property
    def lowest(self) -> int:
        """The smallest value of an integer type."""
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> int:
        """The largest value of an integer type."""
        return (1 << (self.bits - (self.kind == "int"))) - 1

    def get_int_min_value(self) -> int:
        return self.lowest

    def get_int_max_value(self) -> int:
        return self.highest

    @property
    def fp_mantissa_width(self) -> int:
        return 7 - int(self.name[4]) if self.is_fp8() else {fp16: 10, bf16: 7, fp32: 23, fp64: 52}[self]

    @property
    def exponent_bias(self) -> int:
        return CODED_FLOATS.get(self) or (1 << (self.bits - self.fp_mantissa_width - 2)) - 1


class PointerType(_DTypeQueries):
    """The address of a number in global memory."""

    kind = "pointer"
    bits = 64
    numpy: np.dtype[Any] = np.dtype(np.int64)

    def __init__(self, element_ty: ScalarType) -> None:
        self.element_ty = element_ty
        self.name = f"*{element_ty.name}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PointerType) and other.element_ty is self.element_ty

    def __hash__(self) -> int:
        return hash(self.name)


ElementType = ScalarType | PointerType

i1 = ScalarType("i1", "int1", "bool", 1, "bool")
i8 = ScalarType("i8", "int8", "int", 8)
i16 = ScalarType("i16", "int16", "int", 16)
i32 = ScalarType("i32", "int32", "int", 32)
i64 = ScalarType("i64", "int64", "int", 64)
u8 = ScalarType("u8", "uint8", "uint", 8)
u16 = ScalarType("u16", "uint16", "uint", 16)
u32 = ScalarType("u32", "uint32", "uint", 32)
u64 = ScalarType("u64", "uint64", "uint", 64)
fp8e4nv = ScalarType("fp8e4nv", "float8e4nv", "float", 8, "float8_e4m3fn")
fp8e5 = ScalarType("fp8e5", "float8e5", "float", 8, "float8_e5m2")
fp16 = ScalarType("fp16", "float16", "float", 16)
bf16 = ScalarType("bf16", "bfloat16", "float", 16)
fp32 = ScalarType("fp32", "float32", "float", 32)
fp64 = ScalarType("fp64", "float64", "float", 64)

SCALAR_TYPES = (i1, i8, i16, i32, i64, u8, u16, u32, u64, fp8e4nv, fp8e5, fp16, bf16, fp32, fp64)
# The front end turns these into bytes, so no pass meets them.
fp8e4b15 = ScalarType("fp8e4b15", "float8e4b15", "float", 8)
fp8e4b8 = ScalarType("fp8e4b8", "float8e4b8", "float", 8, "float8_e4m3fnuz")
fp8e5b16 = ScalarType("fp8e5b16", "float8e5b16", "float", 8, "float8_e5m2fnuz")
CODED_FLOATS = {fp8e4b15: 15, fp8e4b8: 8, fp8e5b16: 16}  # with the bias of each one's exponent
_BY_NAME = {name: t for t in (*SCALAR_TYPES, *CODED_FLOATS) for name in (t.name, t.long_name, t.array_name)}
_BY_NAME |= {"u1": i1, "f16": fp16, "f32": fp32, "f64": fp64}


def parse_type(text: str) -> ElementType:
    """Reads "fp32", "float32", "*bf16" and the like."""
    name = text.strip()
    scalar = _BY_NAME.get(name.removeprefix("*").strip())
    if scalar is None:
        known = ", ".join(t.name for t in SCALAR_TYPES)
        raise CompileError(f"unknown type '{text}'; the types are {known}, with a leading * for a pointer")
    return PointerType(scalar) if name.startswith("*") else scalar


def scalar_type_named(name: str) -> ScalarType | None:
    """The type with this name in a signature, in the language or in NumPy."""
    return _BY_NAME.get(name)


def integer_type(bits: int, signed: bool) -> ScalarType:
    return _BY_NAME[f"{'i' if signed else 'u'}{bits}"]


@dataclass(frozen=True)
class TileType:
    """The type of every value. A scalar has the shape ()."""

    element: ElementType
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if any(extent < 1 for extent in self.shape):
            raise CompileError(f"a tile's extents must be positive, but its shape is {list(self.shape)}")
        if self.size > MAX_TILE_ELEMENTS:
            raise CompileError(
                f"a tile of shape {list(self.shape)} has {self.size} elements; "
                f"the limit is {MAX_TILE_ELEMENTS} (2**20)"
            )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.itemsize

    def __repr__(self) -> str:
        return f"{self.element}{list(self.shape)}" if self.shape else self.element.name
