"""Each elementwise op on vectors, as a C expression over the headers. The rare ones loop over scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import COMPARISONS, INFIX
from tilewright.ir import ElementType, Op, ScalarType, constant_of, types
from tilewright.ir.arithmetic import is_narrow_float

# These differ from libm's in the last bits, so scalars use them too: a value is the same wherever it is computed.
APPROXIMATED = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "erf"}
APPROXIMATED |= {"asinh", "acosh", "atanh", "erfc", "hypot"}
APPROXIMATED |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"}
SPECIAL = {"lgamma", "tgamma", "j0", "j1", "y0", "y1", "nextafter"}  # those of special.h
APPROXIMATED |= SPECIAL
_OF_FLOATS = {*APPROXIMATED, "sqrt", "rsqrt", "floor", "ceil", "trunc", "rint", "round", "fma", "rem"}
_OF_FLOATS |= {"abs", "copysign", "max", "min", "max_nan", "min_nan"}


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
    return f"(widen_u8({x}) != 0)" if dtype.is_bool() else x


def to_memory(x: str, dtype: ElementType) -> str:
    return f"narrow_8((vu32){x} >> 31)" if dtype.is_bool() else x


def load_where(address: str, dtype: ElementType, mask: str, other: str = "") -> str:
    """This and the next three take and give vectors as they lie in memory."""
    bits = 8 * dtype.itemsize
    return f"({memory_type(dtype)})load_where_{bits}({address}, {mask}, (vu{bits}){other or '{0}'})"


def store_where(address: str, dtype: ElementType, mask: str, x: str) -> str:
    return f"store_where_{8 * dtype.itemsize}({address}, {mask}, (vu{8 * dtype.itemsize}){x});"


def load(address: str, dtype: ElementType, count: str | None) -> str:
    if count == "W":
        return f"LOAD({memory_type(dtype)}, {address})"
    if count in ("4", "8") and dtype.itemsize == 4:
        return f"({memory_type(dtype)})load_first({address}, {count})"
    return load_where(address, dtype, f"first_lanes({count})")


def store(address: str, dtype: ElementType, count: str | None, x: str) -> str:
    if count in ("1", "2", "4", "8"):  # a load soon after a masked store to the same vector would wait for it
        return f"STORE_FIRST({count}, {address}, {x});"
    return (
        f"STORE({address}, {x});" if count == "W" else store_where(address, dtype, f"first_lanes({count})", x)
    )


def splat(x: str, dtype: ElementType) -> str:
    return f"SPLAT({vector_type(dtype)}, {'-' * dtype.is_bool()}{x})"


def select(dtype: ElementType, mask: str, a: str, b: str) -> str:
    return f"SELECT({vector_type(dtype)}, {bits_type(dtype)}, {mask}, {a}, {b})"


def compare(name: str, dtype: ElementType, a: str, b: str) -> str:
    if dtype.bits == 64:
        return f"COMPARE_64({vector_type(dtype)}, {a}, {COMPARISONS[name]}, {b})"
    if dtype.bits in (8, 16):
        a, b = (resize(x, dtype, types.i32) for x in (a, b))
    return f"({a} {COMPARISONS[name]} {b})"


def combine(name: str, dtype: ScalarType, a: str, total: str) -> str:
    """One step of a reduction. A running maximum or minimum is never NaN, which saves a test."""
    if name in INFIX:
        return f"({a} {INFIX[name]} {total})"
    if dtype.is_floating() or dtype.bits == 32:
        return f"{'greater' if name == 'max' else 'lesser'}_{dtype.name}({a}, {total})"
    if dtype.bits < 32:
        return f"({total} ^ (({a} ^ {total}) & ({vector_type(dtype)})({a} {'>' if name == 'max' else '<'} {total})))"
    return select(dtype, compare("gt" if name == "max" else "lt", dtype, a, total), a, total)


def arithmetic(name: str, dtype: ScalarType, a: str, b: str) -> str:
    """One of the ops that scans and atomics combine with."""
    if is_narrow_float(dtype):
        wide = arithmetic(name, types.fp32, *(f"vector_from_{dtype.name}({x})" for x in (a, b)))
        return f"vector_to_{dtype.name}({wide})"
    return (
        f"{name}_{dtype.name}({a}, {b})"
        if dtype.is_floating() and name not in INFIX
        else combine(name, dtype, a, b)
    )


def lane_by_lane(op: Op, operands: Sequence[str]) -> str:
    lanes = [f"({x}[l] != 0)" if v.dtype.is_bool() else f"{x}[l]" for x, v in zip(operands, op.operands)]
    sign = "-" * op.result.dtype.is_bool()
    return f"LANEWISE({vector_type(op.result.dtype)}, W, {sign}{scalars.expression(op, lanes)})"


def whole(op: Op, operands: Sequence[str], reciprocal: str = "", is_natural: bool = False) -> str | None:
    """`operands` are the names of vectors. A divisor that is the same in every lane comes with its `reciprocal`.

    `is_natural` says that the first operand is never negative.
    """
    name, dtype, a, b = op.name, op.operands[0].dtype, operands[0], operands[-1]
    if name in INFIX:
        return f"({a} {INFIX[name]} {b})"
    if name in COMPARISONS:
        return compare(name, dtype, a, b)
    match name:
        case "select":
            return select(op.result.dtype, *operands)
        case "addptr":
            return f"({a} + {resize(b, op.operands[1].dtype, types.i64)} * {dtype.element_ty.itemsize})"
        case "bitcast":
            return f"({vector_type(op.result.dtype)}){a}"
        case "cast":
            return _convert(op, a)
        case "quot" | "rem" if dtype.is_int():
            return _divide(op, a, b, reciprocal, is_natural)
    if dtype.is_int():
        return _integer(name, dtype, a, b, constant_of(op.operands[-1]))
    return f"{name}_{dtype.name}({', '.join(operands)})" if name in _OF_FLOATS else None


def _integer(name: str, dtype: ScalarType, a: str, b: str, number: Any) -> str | None:
    if name in ("max", "min"):
        return combine(name, dtype, a, b)
    if name == "abs":
        return combine("max", dtype, f"(-{a})", a) if dtype.is_int_signed() else a
    if name in ("shl", "shr"):
        return (
            f"({a} {'<<' if name == 'shl' else '>>'} {number})"
            if number in range(dtype.bits)
            else _shift(name, dtype, a, b)
        )
    if name == "umulhi" and dtype.bits == 32:
        return f"({vector_type(dtype)})high_products((vu32){a}, (vu32){b})"
    return None


def _shift(name: str, dtype: ScalarType, a: str, b: str) -> str:
    if dtype.bits < 32:
        wide = types.integer_type(32, dtype.is_int_signed())
        return resize(_shift(name, wide, resize(a, dtype, wide), resize(b, dtype, wide)), wide, dtype)
    unsigned, last = types.integer_type(dtype.bits, signed=False), dtype.bits - 1
    own, bits = vector_type(dtype), vector_type(unsigned)
    is_in_range = compare("le", unsigned, f"({bits}){b}", splat(str(last), unsigned))
    if name == "shr" and dtype.is_int_signed():
        return f"({a} >> {select(dtype, is_in_range, b, splat(str(last), dtype))})"
    shifted = f"(({bits}){a} {'<<' if name == 'shl' else '>>'} (({bits}){b} & {last}))"
    return select(dtype, is_in_range, shifted, f"({own}){{0}}")


def _divide(op: Op, a: str, b: str, reciprocal: str, is_natural: bool) -> str:
    dtype, number = op.result.dtype, constant_of(op.operands[1])
    if number and number > 0 and not number & (number - 1):
        own, shift = vector_type(dtype), number.bit_length() - 1
        if is_natural:
            return f"({own})((vu{dtype.bits}){a} {f'>> {shift}' if op.name == 'quot' else f'& {number - 1}'})"
        if dtype is types.i64:  # GCC would go lane by lane
            toward_zero = f"({a} + ({a} >> 63 & {number - 1}))"
            return (
                f"({toward_zero} >> {shift})" if op.name == "quot" else f"({a} - ({toward_zero} & {-number}))"
            )
    if number and number > 0 and (not number & (number - 1) or dtype is types.u32):
        return f"({a} {'/' if op.name == 'quot' else '%'} {scalars.literal(number, dtype)})"
    x, y = (resize(v, dtype, types.i32) for v in (a, b))
    result = resize(divide_words(op.name, x, y, reciprocal), types.i32, dtype)
    if dtype.highest <= types.i32.highest:
        return result
    fits = f"FITS_31_BITS({a} | {b})" if dtype.bits == 64 else f"!ANY((vi32)({a} | {b}) < 0)"
    return f"({fits} ? {result} : {lane_by_lane(op, [a, b])})"


def divide_words(name: str, a: str, b: str, reciprocal: str) -> str:
    quotient = f"quot_by({a}, {reciprocal})" if reciprocal else f"quot_i32({a}, {b})"
    return quotient if name == "quot" else f"what_is_left({a}, {b}, {quotient})"


def resize(x: str, source: Any, target: Any) -> str:
    """Converts integers, by way of 32 bits: GCC takes longer steps lane by lane."""
    if source.bits != target.bits:
        if source.bits < 32:
            x = f"widen_{source.name}({x})"
        elif source.bits == 64:
            x = f"CONVERT({x}, vu32)"
        if target.bits < 32:
            x = f"narrow_{target.bits}((vu32){x})"
        elif target.bits == 64:
            x = f"CONVERT({x}, vi64)"
    return f"(({vector_type(target)}){x})"


def _convert(op: Op, x: str) -> str:
    source, target = op.operands[0].dtype, op.result.dtype
    if is_narrow_float(source) or is_narrow_float(target):
        return f"vector_from_{source.name}({x})" if target is types.fp32 else f"vector_to_{target.name}({x})"
    if target.is_bool():
        return compare("ne", source, x, splat("0", source))
    if source.is_bool():
        x, source = f"(-{x})", types.i32
    if target.is_int():
        return resize(x, source, target) if source.is_int() else _truncate(op, x)
    return f"CONVERT({resize(x, source, types.i32) if source.bits < 32 else x}, {vector_type(target)})"


def _truncate(op: Op, x: str) -> str:
    source, target = op.operands[0].dtype, op.result.dtype
    low, high = (splat(str(n), source) for n in (max(target.lowest, -(2**31)), min(target.highest, 2**31)))
    if source is types.fp32 and target.highest <= types.i32.highest:
        clamped = x if target is types.i32 else f"lesser_fp32({high}, greater_fp32({low}, {x}))"
        return resize(f"vector_to_i32({clamped})", types.i32, target)
    fits = f"ALL({compare('ge', source, x, low)} & {compare('lt', source, x, high)})"
    return f"({fits} ? {resize(f'CONVERT({x}, vi32)', types.i32, target)} : {lane_by_lane(op, [x])})"
