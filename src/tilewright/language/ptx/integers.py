"""PTX's instructions on integers and bits, and those that only move or compare a value of any type."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import constant_of, types
from tilewright.language import bits
from tilewright.language.math import abs, clamp, maximum, minimum, where
from tilewright.language.ptx.instruction import Instruction, Unknown
from tilewright.language.ptx.registers import PAIRS, TYPES, packed, unpacked, word
from tilewright.language.tensor import Tensor, binary, cast, constant

_U32 = types.u32
# For each, how many operands of the instruction's type it takes, and what it gives.
_PLAIN: dict[str, tuple[int, Callable[..., Tensor]]] = {
    **{"mov": (1, lambda x: x), "not": (1, operator.invert), "neg": (1, operator.neg), "abs": (1, abs)},
    **{"and": (2, operator.and_), "or": (2, operator.or_), "xor": (2, operator.xor)},
    **{
        "add": (2, operator.add),
        "sub": (2, operator.sub),
        "div": (2, operator.floordiv),
        "rem": (2, operator.mod),
    },
    **{"min": (2, minimum), "max": (2, maximum), "sad": (3, bits.sad), "prmt": (3, bits.permute_bytes)},
    **{"popc": (1, bits.popc), "clz": (1, bits.clz), "brev": (1, bits.brev)},
    "cnot": (1, lambda x: cast(x == 0, x.dtype)),
}
_ORDERS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": "lt",
    "ls": "le",
    "hi": "gt",
    "hs": "ge",
}


def compute(i: Instruction) -> list[Tensor]:
    if i.opcode in ("dp4a", "set", "slct"):
        return [_TWO_TYPES[i.opcode](i, *(TYPES[name] for name in i.type_names(TYPES, 2)))]
    if i.opcode not in _PLAIN and i.opcode not in _OTHERS and i.opcode != "setp":
        raise Unknown
    (name,) = i.type_names(TYPES | PAIRS)
    dtype = TYPES.get(name) or PAIRS[name]
    if i.opcode == "setp":
        return _set_predicates(i, dtype, name in PAIRS)
    if name in PAIRS and i.opcode in ("add", "min", "max"):
        halves = (unpacked(x, dtype, 2) for x in i.sources(_U32, _U32))
        return [packed([*map(_PLAIN[i.opcode][1], *halves)])]
    dtype = word(2 * dtype.bits) if name in PAIRS else dtype
    if i.opcode in _OTHERS:
        return [_OTHERS[i.opcode](i, dtype)]
    count, function = _PLAIN[i.opcode]
    xs = i.sources(*[dtype] * count)
    if i.opcode in ("add", "sub") and i.has("sat"):
        return [cast(clamp(function(*(cast(x, types.i64) for x in xs)), dtype.lowest, dtype.highest), dtype)]
    return [maximum(function(*xs), 0) if i.opcode in ("min", "max") and i.has("relu") else function(*xs)]


def _multiply(i: Instruction, dtype: Any) -> Tensor:
    part = i.has("lo", "hi", "wide") if "24" not in i.opcode else i.has("lo")
    if not part or (part == "wide" and dtype.bits == 64):
        raise Unknown
    result = types.integer_type(2 * dtype.bits, dtype.is_int_signed()) if part == "wide" else dtype
    a, b, *addend = i.sources(dtype, dtype, *[result] * i.opcode.startswith("mad"))
    multiply = bits.mul24 if "24" in i.opcode else bits.mulhi if part == "hi" else operator.mul
    return functools.reduce(operator.add, addend, multiply(cast(a, result), cast(b, result)))


def _shift(i: Instruction, dtype: Any) -> Tensor:
    x, count = i.sources(dtype, _U32)
    return binary(i.opcode, x, cast(minimum(count, constant(dtype.bits, _U32)), dtype))


def _funnel_shift(i: Instruction, dtype: Any) -> Tensor:
    low, high, count = i.sources(_U32, _U32, _U32)
    side, mode = i.has("l", "r"), i.has("wrap", "clamp")
    if not side or not mode:
        raise Unknown
    n = count & 31 if mode == "wrap" else minimum(count, constant(32, _U32))
    return high << n | low >> 32 - n if side == "l" else high << 32 - n | low >> n


def _logic(i: Instruction, dtype: Any) -> Tensor:
    """Bit 4a + 2b + c of the table is the result for those bits of the operands."""
    *xs, given = i.sources(_U32, _U32, _U32, _U32)
    if (table := constant_of(given.value)) is None:
        raise CompileError("the table of lop3 must be a constant")
    result = constant(0, _U32)
    for row in (row for row in range(8) if table >> row & 1):
        a, b, c = (x if row >> 2 - k & 1 else ~x for k, x in enumerate(xs))
        result |= a & b & c
    return result


def _field(dtype: Any, start: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Where a bit field starts and ends, within the word."""
    start, length = (cast(x & 255, types.i32) for x in (start, length))
    return cast(minimum(start, dtype.bits), dtype), cast(minimum(start + length, dtype.bits), dtype)


def _extract(i: Instruction, dtype: Any) -> Tensor:
    x, position, length = i.sources(dtype, _U32, _U32)
    start, end = _field(dtype, position, length)
    return where((length & 255) == 0, 0, x << dtype.bits - end >> dtype.bits - end + start)


def _insert(i: Instruction, dtype: Any) -> Tensor:
    field, into, position, length = i.sources(dtype, dtype, _U32, _U32)
    start, end = _field(dtype, position, length)
    mask = (constant(1, dtype) << end) - (constant(1, dtype) << start)
    return into & ~mask | field << start & mask


def _find_highest(i: Instruction, dtype: Any) -> Tensor:
    (x,) = i.sources(dtype)
    zeros = bits.clz(where(x < 0, ~x, x))
    return where(zeros == dtype.bits, -1, zeros if i.has("shiftamt") else dtype.bits - 1 - zeros)


def _select(i: Instruction, dtype: Any) -> Tensor:
    a, b, choice = i.sources(dtype, dtype, types.i1)
    return where(choice, a, b)


def _holds(i: Instruction, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating():
        a, b = (flushed(i, x) for x in (a, b))
        unordered = (a != a) | (b != b)
        if kind := i.has("num", "nan"):
            return unordered if kind == "nan" else ~unordered
        if order := i.has("equ", "neu", "ltu", "leu", "gtu", "geu"):
            return binary(order[:2], a, b) | unordered
        if i.has("ne"):
            return (a != b) & ~unordered
    if not (order := i.has(*_ORDERS)):
        raise Unknown
    return binary(_ORDERS[order], a, b)


def _set_predicates(i: Instruction, dtype: Any, is_pair: bool = False) -> list[Tensor]:
    joiner, count = i.has("and", "or", "xor"), 1 + is_pair
    a, b, *third = i.sources(*[word(2 * dtype.bits) if is_pair else dtype] * 2, *[types.i1] * bool(joiner))
    first, *second = (_holds(i, x, y) for x, y in zip(unpacked(a, dtype, count), unpacked(b, dtype, count)))
    return [binary(joiner, p, third[0]) if joiner else p for p in (first, *(second or [~first]))]


def flushed(i: Instruction, x: Tensor) -> Tensor:
    """With .ftz, a subnormal counts as zero."""
    if not i.has("ftz") or x.dtype is types.fp64:
        return x
    return where(abs(x) < constant(2.0 ** (1 - x.dtype.exponent_bias), x.dtype), x * 0, x)


def _set(i: Instruction, to: Any, dtype: Any) -> Tensor:
    return where(_set_predicates(i, dtype)[0], constant(1 if to.is_floating() else -1, to), 0)


def _select_by_sign(i: Instruction, dtype: Any, sign: Any) -> Tensor:
    a, b, choice = i.sources(dtype, dtype, sign)
    return where((flushed(i, choice) if sign.is_floating() else choice) >= 0, a, b)


def _dot_of_bytes(i: Instruction, left: Any, right: Any) -> Tensor:
    a, b, total = i.sources(left, right, types.i32)
    sides = (unpacked(x, types.integer_type(8, x.dtype.is_int_signed()), 4) for x in (a, b))
    return functools.reduce(
        operator.add, (cast(x, types.i32) * cast(y, types.i32) for x, y in zip(*sides)), total
    )


def _generic_address(i: Instruction, dtype: Any) -> Tensor:
    i.has("to", "global")
    return i.sources(dtype)[0]


_TWO_TYPES = {"dp4a": _dot_of_bytes, "set": _set, "slct": _select_by_sign}
_OTHERS = {
    **dict.fromkeys(("mul", "mad", "mul24", "mad24"), _multiply),
    **{"shl": _shift, "shr": _shift, "shf": _funnel_shift, "lop3": _logic, "bfe": _extract, "bfi": _insert},
    **{"bfind": _find_highest, "selp": _select, "cvta": _generic_address},
}
