"""The functions of libdevice that kernels use, on every target."""

from __future__ import annotations

import math as _math
from collections.abc import Callable
from typing import Any

from tilewright.ir import types
from tilewright.language import math
from tilewright.language.math import where, wide_float
from tilewright.language.tensor import Tensor, binary, cast, emit, promote, to_tensor


def unary(name: str, **hints: bool) -> Callable[[Any], Tensor]:
    return lambda x: math.unary(name, x, **hints)


exp, exp2, expm1 = (unary(name, precise=True) for name in ("exp", "exp2", "expm1"))
log, log2, log10, log1p = (unary(name, precise=True) for name in ("log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh = (unary(name, precise=True) for name in ("sin", "cos", "tan", "sinh", "cosh"))
tanh, asin, acos, atan = (unary(name, precise=True) for name in ("tanh", "asin", "acos", "atan"))
sqrt, rsqrt, erf = (unary(name, precise=True) for name in ("sqrt", "rsqrt", "erf"))
floor, ceil, trunc, rint, round = (unary(name) for name in ("floor", "ceil", "trunc", "rint", "round"))
nearbyint, sqrt_rn, rsqrt_rn = rint, sqrt, rsqrt
fast_expf, fast_logf, fast_log2f, fast_sinf, fast_cosf = math.exp, math.log, math.log2, math.sin, math.cos
fast_tanhf, fast_dividef, div_rn = math.tanh, math.fdiv, math.div_rn
abs, fma, fma_rn, add_rn, sub_rn, mul_rn = math.abs, math.fma, math.fma, math.add, math.sub, math.mul
max, min, fmax, fmin = math.maximum, math.minimum, math.maximum, math.minimum


def _of_two(name: str, x: Any, y: Any) -> Tensor:
    return emit(name, *(wide_float(v, name) for v in promote(to_tensor(x), to_tensor(y))))


def pow(x: Any, y: Any) -> Tensor:
    return _of_two("pow", x, y)


fast_powf = pow


def atan2(y: Any, x: Any) -> Tensor:
    return _of_two("atan2", y, x)


def copysign(x: Any, y: Any) -> Tensor:
    return _of_two("copysign", x, y)


def fmod(x: Any, y: Any) -> Tensor:
    return _of_two("rem", x, y)


def exp10(x: Any) -> Tensor:
    return pow(10.0, x)


def rcp_rn(x: Any) -> Tensor:
    return div_rn(1.0, x)


def saturatef(x: Any) -> Tensor:
    return math.clamp(x, 0.0, 1.0)


def isnan(x: Any) -> Tensor:
    return binary("ne", x, x)


def isinf(x: Any) -> Tensor:
    return abs(x) == _math.inf


def finitef(x: Any) -> Tensor:
    return abs(x) < _math.inf


isfinited = finitef


def signbit(x: Any) -> Tensor:
    return cast(copysign(1.0, x) < 0, types.i32)


def llrint(x: Any) -> Tensor:
    return cast(rint(x), types.i64)


def float2int_rn(x: Any) -> Tensor:
    return cast(rint(x), types.i32)


def float_as_int(x: Any) -> Tensor:
    return cast(x, types.i32, bitcast=True)


def float_as_uint(x: Any) -> Tensor:
    return cast(x, types.u32, bitcast=True)


def int_as_float(x: Any) -> Tensor:
    return cast(x, types.fp32, bitcast=True)


uint_as_float = int_as_float


def _unsigned(x: Any) -> Tensor:
    return cast(x, types.u64 if to_tensor(x).dtype.bits == 64 else types.u32)


def popc(x: Any) -> Tensor:
    """Counts the set bits in ever wider fields."""
    counts, width = _unsigned(x), 1
    while width < counts.dtype.bits:
        fields = counts.dtype.highest // ((1 << width) + 1)
        counts, width = (counts & fields) + ((counts >> width) & fields), 2 * width
    return cast(counts, types.i32)


def clz(x: Any) -> Tensor:
    smeared, width = _unsigned(x), 1
    while width < smeared.dtype.bits:
        smeared, width = smeared | (smeared >> width), 2 * width
    return popc(~smeared)


def ffs(x: Any) -> Tensor:
    bits = _unsigned(x)
    return where(bits == 0, 0, popc(bits ^ (bits - 1)))
