"""PTX's `cvt`."""

from __future__ import annotations

from typing import Any

from tilewright.ir import types
from tilewright.language import minifloats, roundings
from tilewright.language.math import abs, clamp, maximum, minimum, where
from tilewright.language.ptx.floats import finished
from tilewright.language.ptx.instruction import ROUNDINGS, Instruction, Unknown
from tilewright.language.ptx.integers import flushed
from tilewright.language.ptx.registers import TYPES, packed, unpacked, viewed, word
from tilewright.language.tensor import Tensor, cast, constant

_PAIRS = {"f16x2": types.fp16, "bf16x2": types.bf16, "e4m3x2": types.fp8e4nv, "e5m2x2": types.fp8e5}
_NAMES = (*TYPES, *_PAIRS, "e2m1x2", "ue8m0x2", "tf32", "s4", "u4", "s2", "u2")


def convert(i: Instruction) -> list[Tensor]:
    if i.has("pack"):
        return [_pack_integers(i)]
    to, source = i.type_names(_NAMES, 2)
    lanes = _lanes(i, source, to.endswith("x2"))
    if to == "e2m1x2":
        _require(i.has("rn") and i.has("satfinite"))
        low, high = (minifloats.to_e2m1(finished(i, cast(x, types.fp32))) for x in lanes)
        return [cast(high << 4 | low, types.u8)]
    if to == "ue8m0x2":
        return [packed([_to_power_of_two(i, cast(x, types.fp32)) for x in lanes])]
    if to == "tf32":
        return [_to_tf32(i, lanes[0])]
    _require(len(lanes) == 1 + (to in _PAIRS) and (to in TYPES or to in _PAIRS))
    return [packed([_lane(i, x, TYPES.get(to) or _PAIRS[to]) for x in lanes])]


def _require(condition: Any) -> None:
    if not condition:
        raise Unknown


def _lanes(i: Instruction, source: str, to_pair: bool) -> list[Tensor]:
    """The lowest first, though the first of two operands makes the upper half."""
    if source == "e2m1x2":
        (byte,) = i.sources(types.u8)
        return [minifloats.from_e2m1(byte), minifloats.from_e2m1(byte >> 4)]
    if source == "ue8m0x2":
        return [*map(minifloats.from_e8m0, unpacked(i.sources(types.u16)[0], types.u8, 2))]
    if source in _PAIRS:
        return unpacked(i.sources(word(2 * _PAIRS[source].bits))[0], _PAIRS[source], 2)
    _require(source in TYPES and not i.has("rs"))
    return i.sources(*[TYPES[source]] * (1 + to_pair))[::-1]


def _lane(i: Instruction, x: Tensor, to: Any) -> Tensor:
    if x.dtype.is_int() and to.is_int():
        return _saturated(x, to.lowest, to.highest, to) if i.has("sat") else cast(x, to)
    x = flushed(i, x) if x.dtype is types.fp32 else x
    if whole := i.has(*(f"{name}i" for name in ROUNDINGS)):
        _require(x.dtype.is_floating())
        x = roundings.whole(cast(x, types.fp32) if x.dtype.bits < 32 else x, ROUNDINGS[whole[:2]])
    if to.is_int():
        i.has("sat", "ftz")  # it saturates anyway
        _require(whole)
        return cast(x, to)
    mode = i.rounding() or "rn"
    _require(not to.is_fp8() or (mode == "rn" and i.has("satfinite")))
    if i.has("satfinite") and not to.is_fp8():
        x = _finite(x, to)
    if to.is_fp8():
        return cast(finished(i, cast(x, types.fp32)), to)
    result = roundings.convert(x, to, mode)
    return finished(i, flushed(i, result) if to is types.fp32 else result)


def _finite(x: Tensor, to: Any, digits: int | None = None) -> Tensor:
    largest = (2 - 2.0 ** -(digits or to.fp_mantissa_width)) * 2.0**to.exponent_bias
    return where(x == x, clamp(cast(x, types.fp32), -largest, largest), x)


def _saturated(x: Tensor, lowest: int, highest: int, to: Any) -> Tensor:
    low, high = (constant(n, x.dtype) for n in (max(lowest, x.dtype.lowest), min(highest, x.dtype.highest)))
    return cast(minimum(maximum(x, low), high), to)


def _to_tf32(i: Instruction, x: Tensor) -> Tensor:
    mode = i.has("rna", "rn", "rz")
    _require(mode and x.dtype is types.fp32)
    bits = viewed(_finite(x, types.fp32, 10) if i.has("satfinite") else x, types.u32)
    bits += {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[str(mode)]
    return finished(i, where(x == x, viewed(bits >> 13 << 13, types.fp32), x))


def _to_power_of_two(i: Instruction, x: Tensor) -> Tensor:
    mode, bits = i.has("rz", "rp"), viewed(abs(x), types.i32)
    _require(mode)
    code = (bits >> 23) + (where(bits > 1 << 22, (bits & 0x7FFFFF) != 0, False) if mode == "rp" else 0)
    return cast(where(x != x, 255, minimum(code, 254 if i.has("satfinite") else 255)), types.u8)


def _pack_integers(i: Instruction) -> Tensor:
    """Two saturated integers, the first one higher, below the low bits of a third."""
    to, *rest = i.type_names(_NAMES, 3 if "b32" in i.suffixes else 2)
    _require(i.has("sat") and rest[0] == "s32" and to[0] in "su")
    width, signed = int(to[1:]), to[0] == "s"
    high, low, *above = i.sources(types.i32, types.i32, *[types.u32] * len(rest[1:]))
    lowest = -(1 << width - 1) if signed else 0
    high, low = (
        _saturated(x, lowest, lowest + (1 << width) - 1, types.u32) & (1 << width) - 1 for x in (high, low)
    )
    return (above[0] << 2 * width if above else 0) | high << width | low
