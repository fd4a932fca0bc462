"""The microscaling formats, which have no dtype: their codes travel in integers."""

from __future__ import annotations

import math

from tilewright.ir import types
from tilewright.language.math import abs, where
from tilewright.language.tensor import Tensor, cast


def from_e2m1(code: Tensor) -> Tensor:
    """The float32 for the low four bits. The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    bits = cast(code, types.u32)
    size = bits & 7
    magnitude = where(size > 1, (size + 252) << 22, size * (126 << 23))
    return cast(magnitude | (bits & 8) << 28, types.fp32, bitcast=True)


def to_e2m1(x: Tensor) -> Tensor:
    """The uint32 code nearest to a float32, with ties to the even one. NaN and what is too large become 6."""
    size, code = abs(x), cast(x, types.u32, bitcast=True) >> 28 & 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code += cast(size >= midpoint if below % 2 else size > midpoint, types.u32)
    return where(x != x, 7, code)


def from_e8m0(code: Tensor) -> Tensor:
    """The float32 2 ** (code - 127) for the low eight bits. 255 is NaN."""
    bits = cast(code, types.u32) & 255
    power = cast(where(bits == 0, 1 << 22, bits << 23), types.fp32, bitcast=True)
    return where(bits == 255, math.nan, power)
