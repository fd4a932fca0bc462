"""The NumPy meaning of the operations whose edge cases NumPy defines otherwise, or not at all."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir import types
from tilewright.ir.types import ElementType, ScalarType

Array = Any  # an ndarray, or a NumPy scalar for the shape ()


def is_narrow_float(dtype: ElementType) -> bool:
    return dtype.kind == "float" and dtype.bits < 32


def convert(x: Array, source: ElementType, target: ElementType) -> Array:
    """The meaning of `cast`. Out-of-range floats saturate in an integer or fp8; NaN becomes the integer 0."""
    if is_narrow_float(source):
        x = x.astype(np.float32)
    if target.kind == "bool":
        return x != 0
    if source.kind == "float" and isinstance(target, ScalarType) and target.is_int():
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        too_high = wide >= float(target.highest)
        inside = np.where(too_high, 0.0, np.maximum(wide, float(target.lowest)))
        return np.where(too_high, target.numpy.type(target.highest), inside.astype(target.numpy))
    if is_narrow_float(target):
        x = x.astype(np.float32)
        if target.is_fp8():
            limit = np.float32(448 if target is types.fp8e4nv else 57344)
            x = np.clip(x, -limit, limit)
    return x.astype(target.numpy)


def bfloat16_bits(number: float) -> int:
    """Rounds to float32, and then to the nearest even upper half."""
    bits = int(np.float32(number).view(np.uint32))
    return 0x7FC0 if math.isnan(number) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def as_number(value: Any, dtype: ElementType) -> Any:
    """A Python number as the Python number that `dtype` holds for it: rounded, or wrapped."""
    if dtype.kind == "bool":
        return bool(value)
    if dtype in types.CODED_FLOATS:
        return float(value)  # it is rounded when it becomes a byte
    if dtype.kind == "float":
        with np.errstate(all="ignore"):
            if dtype is types.bf16:
                return float(np.uint32(bfloat16_bits(value) << 16).view(np.float32))
            return float(convert(np.float64(value), types.fp64, dtype))
    wrapped = int(value) & ((1 << dtype.bits) - 1)
    negative = dtype.kind in ("int", "pointer") and wrapped >> (dtype.bits - 1)
    return wrapped - (1 << dtype.bits) if negative else wrapped


def remainder(a: Array, b: Array) -> Array:
    """Has the dividend's sign. An integer remainder by 0 is 0."""
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    harmless = (b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0
    return np.fmod(a, np.where(harmless, b.dtype.type(1), b))


def quotient(a: Array, b: Array) -> Array:
    """Truncates. A quotient by 0 is 0, and the lowest integer over -1 wraps."""
    return np.floor_divide(a - remainder(a, b), b)


def _shift_count(b: Array) -> tuple[Array, Array]:
    bits = b.dtype.itemsize * 8
    oversized = (b < 0) | (b >= bits)
    return np.where(oversized, b.dtype.type(bits - 1), b), oversized


def shift_left(a: Array, b: Array) -> Array:
    """A negative or oversized count shifts every bit out."""
    count, oversized = _shift_count(b)
    return np.where(oversized, a.dtype.type(0), a << count)


def shift_right(a: Array, b: Array) -> Array:
    count, oversized = _shift_count(b)
    return a >> count if a.dtype.kind == "i" else np.where(oversized, a.dtype.type(0), a >> count)


def high_product(a: Array, b: Array) -> Array:
    """The upper half of the product of the operands' bits, read as unsigned."""
    unsigned = np.dtype(f"u{a.dtype.itemsize}")
    x, y = (np.atleast_1d(v).astype(unsigned).astype(object) for v in (a, b))
    return ((x * y) >> (8 * unsigned.itemsize)).astype(unsigned).astype(a.dtype).reshape(np.shape(a))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float32:
        return from_libm("fma", "ddd")(a, b, c)
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = np.asarray(product + addend)
    lost = (product - (total - (total - product))) + (addend - (total - product))
    # An inexact sum is made odd, so that rounding it again gives what one rounding would.
    nudged = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudged, np.nextafter(total, lost * np.inf), total).astype(np.float32)


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@functools.cache
def from_libm(name: str, parameters: str = "d") -> Callable[..., Array]:
    """A function of the C library that NumPy lacks, computed in double. A parameter is "d" or, if an int, "i"."""

    def apply(*xs: Array) -> Array:
        kinds = [ctypes.c_int if kind == "i" else ctypes.c_double for kind in parameters]
        function = ctypes.CFUNCTYPE(ctypes.c_double, *kinds)((name, ctypes.pythonapi))
        given = (np.asarray(x).astype(kind) for x, kind in zip(xs, kinds))
        return np.vectorize(function, otypes=[np.float64])(*given).astype(xs[-1].dtype)

    return apply


def ordered_by_bits(x: Array) -> Array:
    """Integers that order floats totally."""
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def identity_of(kind: str, dtype: ScalarType) -> Any:
    """The number that a reduction or scan of this kind ignores."""
    if kind in ("max", "min"):
        if dtype.is_floating():
            return -math.inf if kind == "max" else math.inf
        return as_number(dtype.lowest if kind == "max" else dtype.highest, dtype)
    return as_number({"mul": 1, "and": -1}.get(kind, 0), dtype)
