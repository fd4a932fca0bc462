"""PTX's floating-point arithmetic. What PTX calls approximate is as accurate here as the language's own."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir import types
from tilewright.language import math as tl
from tilewright.language import roundings
from tilewright.language.math import where
from tilewright.language.ptx.instruction import Instruction, Unknown
from tilewright.language.ptx.integers import flushed
from tilewright.language.ptx.registers import PAIRS, TYPES, packed, unpacked, viewed, word
from tilewright.language.tensor import Tensor, binary, cast, emit, negated

_FLOATS = {name: dtype for name, dtype in (TYPES | PAIRS).items() if dtype.is_floating()}
_ROUNDED: dict[str, tuple[int, Callable[..., Tensor]]] = {
    **{name: (2, getattr(roundings, name)) for name in ("add", "sub", "mul", "div")},
    **{
        "fma": (3, roundings.fused),
        "mad": (3, roundings.fused),
        "rcp": (1, roundings.rcp),
        "sqrt": (1, roundings.sqrt),
    },
}
_UNARY = {"ex2": tl.exp2, "lg2": tl.log2, "sin": tl.sin, "cos": tl.cos, "tanh": tl.tanh, "rsqrt": tl.rsqrt}
_UNARY |= {"abs": tl.abs, "neg": negated}
_ARITIES = {name: count for name, (count, _) in _ROUNDED.items()} | dict.fromkeys((*_UNARY, "testp"), 1)
_ARITIES |= {"min": 2, "max": 2, "copysign": 2}


def takes(i: Instruction) -> bool:
    return i.opcode in _ARITIES and any(suffix in _FLOATS for suffix in i.suffixes)


def compute(i: Instruction) -> list[Tensor]:
    (name,) = i.type_names(_FLOATS)
    dtype, count = _FLOATS[name], 2 if name in PAIRS else 1
    arity = 3 if i.opcode in ("min", "max") and len(i.operands) == 3 else _ARITIES[i.opcode]
    registers = i.sources(*[word(2 * dtype.bits) if name in PAIRS else dtype] * arity)
    lanes = zip(*(unpacked(x, dtype, count) for x in registers))
    if i.opcode == "testp":
        return [_classified(i, registers[0])]
    return [packed([finished(i, flushed(i, _lane(i, *(flushed(i, x) for x in xs)))) for xs in lanes])]


def _lane(i: Instruction, *xs: Tensor) -> Tensor:
    dtype = xs[0].dtype
    wide = [cast(x, types.fp32) if dtype.bits < 32 else x for x in xs]
    i.has("approx", "full")
    if i.opcode in _UNARY:
        return cast(_UNARY[i.opcode](*wide), dtype)
    if i.opcode == "copysign":
        return emit("copysign", xs[1], xs[0])
    if i.opcode in ("min", "max"):
        return cast(_extreme(i, *wide), dtype)
    mode, function = i.rounding() or "rn", _ROUNDED[i.opcode][1]
    if dtype.bits >= 32:
        return function(*xs, mode)
    if mode != "rn":
        raise Unknown
    if len(xs) < 3:  # float32 has the digits for two roundings to act as one
        return cast(function(*wide, mode), dtype)
    down, up = (viewed(function(*wide, side), types.i32) for side in ("rd", "ru"))
    odd = where((down & 1) == 1, down, up)  # and this has them for any sum
    return cast(viewed(odd, types.fp32), dtype)


def _extreme(i: Instruction, a: Tensor, *others: Tensor) -> Tensor:
    for b in others:
        sign = viewed(viewed(a, word(a.dtype.bits)) ^ viewed(b, word(a.dtype.bits)), a.dtype)
        a, b = (tl.abs(a), tl.abs(b)) if i.has("abs") else (a, b)
        both = binary("or" if i.opcode == "min" else "and", *(viewed(x, word(a.dtype.bits)) for x in (a, b)))
        a = where(
            a == b, viewed(both, a.dtype), binary(f"{i.opcode}_nan" if i.has("NaN") else i.opcode, a, b)
        )
        a = emit("copysign", a, sign) if i.has("xorsign") else a
    return a


def finished(i: Instruction, x: Tensor) -> Tensor:
    """Applies .sat and .relu to a result."""
    if i.has("sat"):
        return where(x > 1, 1, where(x > 0, x, 0))
    return where(x <= 0, 0, x) if i.has("relu") else x


def _classified(i: Instruction, x: Tensor) -> Tensor:
    size, smallest = tl.abs(x), 2.0 ** (1 - x.dtype.exponent_bias)
    is_subnormal = (size > 0) & (size < smallest)
    classes = {
        "finite": size < math.inf,
        "infinite": size == math.inf,
        "number": x == x,
        "notanumber": x != x,
    }
    classes |= {"subnormal": is_subnormal, "normal": classes["finite"] & ~is_subnormal}
    if not (asked := i.has(*classes)):
        raise Unknown
    return classes[asked]
