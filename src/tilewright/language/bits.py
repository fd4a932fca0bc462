"""Integer instructions that libdevice and PTX have, from the operators that every target has."""

from __future__ import annotations

from typing import Any

from tilewright.ir import types
from tilewright.language.math import umulhi, where
from tilewright.language.tensor import Tensor, cast, to_tensor


def unsigned(x: Any) -> Tensor:
    return cast(x, types.u64 if to_tensor(x).dtype.bits == 64 else types.u32)


def _fields(x: Tensor) -> list[tuple[int, int]]:
    """For each power of two below the width: that, and the mask of every other field of so many bits."""
    widths = [1 << k for k in range(x.dtype.bits.bit_length() - 1)]
    return [(width, x.dtype.highest // ((1 << width) + 1)) for width in widths]


def popc(x: Any) -> Tensor:
    """How many bits are set."""
    counts = unsigned(x)
    for width, fields in _fields(counts):
        counts = (counts & fields) + ((counts >> width) & fields)
    return cast(counts, types.i32)


def clz(x: Any) -> Tensor:
    """How many bits are clear above the highest set one."""
    smeared = unsigned(x)
    for width, _ in _fields(smeared):
        smeared |= smeared >> width
    return popc(~smeared)


def ffs(x: Any) -> Tensor:
    """The position of the lowest set bit, from 1; or 0."""
    bits = unsigned(x)
    return where(bits == 0, 0, popc(bits ^ (bits - 1)))


def brev(x: Tensor) -> Tensor:
    bits = unsigned(x)
    for width, fields in _fields(bits):
        bits = (bits & fields) << width | (bits >> width) & fields
    return cast(bits, x.dtype)


def mulhi(a: Tensor, b: Tensor) -> Tensor:
    high = umulhi(a, b)
    return high - where(a < 0, b, 0) - where(b < 0, a, 0) if a.dtype.is_int_signed() else high


def mul24(a: Tensor, b: Tensor) -> Tensor:
    return (a << 8 >> 8) * (b << 8 >> 8)


def sad(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return where(a > b, a - b, b - a) + cast(c, a.dtype)


def permute_bytes(low: Tensor, high: Tensor, selectors: Tensor) -> Tensor:
    """Each nibble picks one of the eight bytes or, if its top bit is set, fills a byte with that one's sign."""
    low, high, selectors = unsigned(low), unsigned(high), unsigned(selectors)
    result = low & 0
    for k in range(4):
        nibble = selectors >> 4 * k
        byte = where((nibble & 4) == 0, low, high) >> (nibble & 3) * 8 & 255
        result |= where((nibble & 8) == 0, byte, (byte >> 7) * 255) << 8 * k
    return result
