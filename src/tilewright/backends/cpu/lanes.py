"""Each elementwise op on vectors, as a C expression over `vectors.h`. The rare ones loop over scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import COMPARISONS, INFIX
from tilewright.ir import ElementType, Op, ScalarType, constant_of, types
from tilewright.ir.arithmetic import is_narrow_float

# These differ from libm's in the last bits, so scalars use them too: a value is the same wherever it is computed.
APPROXIMATED = ("exp", "exp2", "log", "log2", "tanh")
_OF_FP32 = {*APPROXIMATED, "sqrt", "rsqrt", "floor", "ceil", "trunc", "rint", "fma", "abs", "copysign"}
_OF_FP32 |= {"max", "min", "max_nan", "min_nan"}


def vector_type(dtype: ElementType) -> str:
    if dtype.is_bool():
        return "vi32"
    return "vi64" if dtype.is_ptr() else f"vu{dtype.bits}" if is_narrow_float(dtype) else f"v{dtype.name}"


def bits_type(dtype: ElementType) -> str:
    return "vi32" if dtype.is_bool() else f"vi{dtype.bits}"


def memory_type(dtype: ElementType) -> str:
    """A vector as it lies in memory, where a bool is a byte."""
    return "vu8" if dtype.is_bool() else vector_type(dtype)


def from_memory(x: str, dtype: ElementType) -> str:
    return f"CONVERT({x} != 0, vi32)" if dtype.is_bool() else x


def to_memory(x: str, dtype: ElementType) -> str:
    return f"CONVERT(-{x}, vu8)" if dtype.is_bool() else x


def splat(x: str, dtype: ElementType) -> str:
    return f"SPLAT({vector_type(dtype)}, {'-' * dtype.is_bool()}{x})"


def select(dtype: ElementType, mask: str, a: str, b: str) -> str:
    return f"SELECT({vector_type(dtype)}, {bits_type(dtype)}, {mask}, {a}, {b})"


def compare(name: str, dtype: ElementType, a: str, b: str) -> str:
    if dtype.bits == 64:
        return f"COMPARE_HALVES({vector_type(dtype)}, {a}, {COMPARISONS[name]}, {b})"
    return f"CONVERT({a} {COMPARISONS[name]} {b}, vi32)"


def combine(name: str, dtype: ScalarType, a: str, total: str) -> str:
    """One step of a reduction. A running maximum or minimum is never NaN, which saves a test."""
    if name in INFIX:
        return f"({a} {INFIX[name]} {total})"
    if dtype is types.fp32:
        return f"{'greater' if name == 'max' else 'lesser'}({a}, {total})"
    return select(dtype, compare("gt" if name == "max" else "lt", dtype, a, total), a, total)


def lane_by_lane(op: Op, operands: Sequence[str]) -> str:
    lanes = [f"({x}[l] != 0)" if v.dtype.is_bool() else f"{x}[l]" for x, v in zip(operands, op.operands)]
    sign = "-" * op.result.dtype.is_bool()
    return f"LANEWISE({vector_type(op.result.dtype)}, W, {sign}{scalars.expression(op, lanes)})"


def whole(op: Op, operands: Sequence[str]) -> str | None:
    """`operands` are the names of vectors."""
    name, dtype, a, b = op.name, op.operands[0].dtype, operands[0], operands[-1]
    if name in INFIX:
        return f"({a} {INFIX[name]} {b})"
    if name in COMPARISONS:
        return compare(name, dtype, a, b)
    match name:
        case "select":
            return select(op.result.dtype, *operands)
        case "addptr":
            return f"({a} + CONVERT({b}, vi64) * {dtype.element_ty.itemsize})"
        case "bitcast":
            return f"({vector_type(op.result.dtype)}){a}"
        case "cast":
            return _convert(a, dtype, op.result.dtype)
    if dtype.is_int():
        return _integer(name, dtype, a, b, constant_of(op.operands[-1]))
    return f"vector_{name}({', '.join(operands)})" if dtype is types.fp32 and name in _OF_FP32 else None


def _integer(name: str, dtype: ScalarType, a: str, b: str, number: Any) -> str | None:
    if name in ("max", "min"):
        return combine(name, dtype, a, b)
    if name == "abs":
        return combine("max", dtype, f"(-{a})", a) if dtype.is_int_signed() else a
    if name in ("shl", "shr") and number in range(dtype.bits):
        return f"({a} {'<<' if name == 'shl' else '>>'} {number})"
    if name in ("quot", "rem") and number not in (None, 0, -1):
        return f"({a} {'/' if name == 'quot' else '%'} {scalars.literal(number, dtype)})"
    return f"vector_{name}({a}, {b})" if name in ("quot", "rem") and dtype is types.i32 else None


def _convert(x: str, source: Any, target: Any) -> str | None:
    if source.is_fp8() or target.is_fp8():
        return None
    if is_narrow_float(source) or is_narrow_float(target):
        return f"vector_from_{source.name}({x})" if target is types.fp32 else f"vector_to_{target.name}({x})"
    if target.is_bool():
        return compare("ne", source, x, splat("0", source))
    if source.is_floating() and target.is_int():
        if source is not types.fp32 or target.highest > types.i32.highest:
            return None
        if target is not types.i32:
            x = f"lesser(floats({target.highest}), greater(floats({target.lowest}), {x}))"
        x = f"vector_to_i32({x})"
    return f"CONVERT({'-' * source.is_bool()}{x}, {vector_type(target)})"
