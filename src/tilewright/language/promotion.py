"""Triton's typing rules: the type of a literal, and the type in which two operands meet."""

from __future__ import annotations

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import ScalarType, types
from tilewright.language.releases import Change

_RANK = {"bool": 0, "int": 1, "uint": 1, "float": 2}
_SMALLEST_NORMAL, _LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127


def literal_type(number: Any) -> ScalarType:
    if isinstance(number, bool):
        return types.i1
    if isinstance(number, int):
        for dtype in (types.i32, types.u32, types.i64, types.u64):
            if dtype.lowest <= number <= dtype.highest:
                return dtype
        raise CompileError(f"the integer {number} does not fit in 64 bits")
    if isinstance(number, float):
        single = number == 0 or not math.isfinite(number) or _SMALLEST_NORMAL <= abs(number) <= _LARGEST
        return types.fp32 if single else types.fp64
    raise CompileError(f"expected a number or a tile, not {number!r}")


def with_literal(dtype: ScalarType, number: Any, divides: bool) -> ScalarType:
    """A literal of equal or lower kind adopts the tile's dtype."""
    literal = literal_type(number)
    if _RANK[literal.kind] > _RANK[dtype.kind]:
        return common_type(dtype, literal, divides)
    if dtype.is_int() and not dtype.lowest <= number <= dtype.highest:
        raise CompileError(f"the constant {number} is out of range for {dtype}; cast the tile first")
    return common_type(dtype, dtype, divides)


def common_type(a: ScalarType, b: ScalarType, divides: bool = False) -> ScalarType:
    pair = (a, b)
    if types.fp64 in pair:
        return types.fp64
    if types.fp32 in pair or (divides and (types.fp16 in pair or types.bf16 in pair)):
        return types.fp32
    if divides and (a.is_fp8() or b.is_fp8()) and Change.WIDE_FLOAT8_DIVISION.applies:
        return types.fp32
    if types.fp16 in pair:
        return types.fp16
    if types.bf16 in pair:
        return types.bf16 if a is b else types.fp32
    if a.is_fp8() and b.is_fp8():
        return a if a is b else types.fp16
    if not (a.is_int() and b.is_int()):
        raise CompileError(f"{a} and {b} cannot be combined; cast one of them")
    if divides and a.is_int_signed() != b.is_int_signed():
        raise CompileError(f"cannot divide {a} by {b}: one is signed and the other is not; cast one of them")
    return max(pair, key=lambda dtype: (dtype.bits, dtype.is_int_unsigned()))


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = [set(column) - {1} for column in zip(*((1,) * (rank - len(s)) + s for s in shapes))]
    if any(len(column) > 1 for column in columns):
        raise CompileError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(column.pop() if column else 1 for column in columns)
