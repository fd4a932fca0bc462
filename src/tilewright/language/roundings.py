"""Arithmetic and conversions in each of IEEE's rounding modes: "rn" to nearest, "rz" to zero, "rd" down, "ru" up.

Each rounds to nearest, finds on which side the exact result lies, and steps to the next float if it must.
"""

from __future__ import annotations

import math

from tilewright.ir import ScalarType, types
from tilewright.language.math import abs, div_rn, fma, sqrt_rn, where
from tilewright.language.tensor import Tensor, cast, emit, negated

MODES = ("rn", "rz", "rd", "ru")


def _directed(nearest: Tensor, excess: Tensor, mode: str) -> Tensor:
    """`excess` has the sign of the exact result minus `nearest`, or is NaN where that is exact too."""
    bits = cast(nearest, types.integer_type(nearest.dtype.bits, signed=True), bitcast=True)
    goes_up = bits < 0 if mode == "rz" else mode == "ru"
    moves = where(goes_up, excess > 0, excess < 0)
    stepped = where((bits < 0) == goes_up, bits - 1, bits + 1)  # a float's bits count its magnitude
    return cast(where(moves, stepped, bits), nearest.dtype, bitcast=True)


def _lost(a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    """Exactly a + b - total, for their rounded sum."""
    first = abs(a) >= abs(b)
    return where(first, b, a) - (total - where(first, a, b))


def _product_beyond(a: Tensor, b: Tensor, near: Tensor) -> Tensor:
    """Has the sign of a * b - near. Tiny ones are scaled up, or their difference would underflow."""
    bias, digits = a.dtype.exponent_bias, a.dtype.fp_mantissa_width + 1
    tiny, first = abs(near) < 2.0 ** (digits + 9 - bias), abs(a) >= abs(b)
    lift = 2.0 ** ((bias + digits) // 2 + 1)
    small, near = (where(tiny, x * lift * lift, x) for x in (where(first, b, a), near))
    return fma(where(first, a, b), small, negated(near))


def add(a: Tensor, b: Tensor, mode: str) -> Tensor:
    if mode == "rd":  # where the sum is exactly zero, it is -0.0
        return negated(add(negated(a), negated(b), "ru"))
    total = emit("add", a, b, rounded=True)
    return total if mode == "rn" else _directed(total, _lost(a, b, total), mode)


def sub(a: Tensor, b: Tensor, mode: str) -> Tensor:
    return emit("sub", a, b, rounded=True) if mode == "rn" else add(a, negated(b), mode)


def mul(a: Tensor, b: Tensor, mode: str) -> Tensor:
    product = emit("mul", a, b, rounded=True)
    return product if mode == "rn" else _directed(product, _product_beyond(a, b, product), mode)


def div(a: Tensor, b: Tensor, mode: str) -> Tensor:
    quotient = div_rn(a, b)
    if mode == "rn":
        return quotient
    beyond = _product_beyond(quotient, b, a)
    return _directed(quotient, where(b < 0, beyond, -beyond), mode)


def rcp(x: Tensor, mode: str) -> Tensor:
    return div(where(True, 1, x), x, mode)


def sqrt(x: Tensor, mode: str) -> Tensor:
    root = sqrt_rn(x)
    return root if mode == "rn" else _directed(root, -_product_beyond(root, root, x), mode)


def fused(a: Tensor, b: Tensor, c: Tensor, mode: str) -> Tensor:
    if mode == "rd":
        return negated(fused(negated(a), b, negated(c), "ru"))
    nearest = fma(a, b, c)
    if mode == "rn":
        return nearest
    # Boldo and Muller's error of an fma. In float64, the product of two float32 has no low part.
    x, y, z = (cast(v, types.fp64) for v in (a, b, c))
    high = mul(x, y, "rn")
    low = fma(x, y, -high)
    partial = z + low
    total = high + partial
    excess = (total - cast(nearest, types.fp64)) + _lost(high, partial, total) + _lost(z, low, partial)
    overflowed = (abs(nearest) == math.inf) & (abs(a) < math.inf) & (abs(b) < math.inf) & (abs(c) < math.inf)
    return _directed(nearest, where(overflowed, -nearest, excess), mode)


def whole(x: Tensor, mode: str) -> Tensor:
    return emit({"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}[mode], x)


def convert(x: Tensor, to: ScalarType, mode: str) -> Tensor:
    """An integer result saturates, and is 0 for NaN."""
    if x.dtype.is_floating() and x.dtype.bits < 32:
        x = cast(x, types.fp32)
    if to.is_int():
        return cast(whole(x, mode), to)
    if to.bits < 32 and x.dtype is not types.fp32:
        x = _rounded_to_odd(x)
    nearest = cast(x, to)
    return nearest if mode == "rn" else _directed(nearest, _excess(x, nearest), mode)


def _excess(x: Tensor, near: Tensor) -> Tensor:
    back = cast(near, x.dtype)
    above = back > x if x.dtype.is_floating() else (back > x) | (near >= float(x.dtype.highest + 1))
    return where(above, -1, where(back < x, 1, 0))


def _rounded_to_odd(x: Tensor) -> Tensor:
    """The float32 from which a second rounding gives what one would."""
    cut = convert(x, types.fp32, "rz")
    sticky = cast(_excess(x, cut) != 0, types.i32)
    return cast(cast(cut, types.i32, bitcast=True) | sticky, types.fp32, bitcast=True)
