"""Elementwise maths."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import PropagateNan
from tilewright.language.context import setting
from tilewright.language.releases import Change
from tilewright.language.tensor import (
    Tensor,
    binary,
    broadcast_all,
    cast,
    emit,
    method,
    promote,
    promote_all,
    to_tensor,
    truth,
    typed,
)


def wide_float(x: Any, function: str) -> Tensor:
    tile = to_tensor(x)
    if tile.dtype not in (types.fp32, types.fp64):
        raise CompileError(f"{function} needs fp32 or fp64, not {tile.dtype}; cast with .to(tl.float32)")
    return tile


def _is_narrow_on_ascend(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (types.fp16, types.bf16) and setting().is_triton_ascend


def unary(name: str, x: Any, **hints: bool) -> Tensor:
    if _is_narrow_on_ascend(x):
        return cast(unary(name, cast(x, types.fp32), **hints), x.dtype)
    return emit(name, wide_float(x, name), **hints)


@method
def exp(x: Any) -> Tensor:
    """e ** x. It takes float32 or float64."""
    return unary("exp", x)


@method
def exp2(x: Any) -> Tensor:
    """2 ** x. It takes float32 or float64."""
    return unary("exp2", x)


@method
def log(x: Any) -> Tensor:
    """The natural logarithm. It takes float32 or float64."""
    return unary("log", x)


@method
def log2(x: Any) -> Tensor:
    """The logarithm to base 2. It takes float32 or float64."""
    return unary("log2", x)


@method
def sin(x: Any) -> Tensor:
    """The sine of an angle in radians. It takes float32 or float64."""
    return unary("sin", x)


@method
def cos(x: Any) -> Tensor:
    """The cosine of an angle in radians. It takes float32 or float64."""
    return unary("cos", x)


@method
def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent. It takes float32 or float64."""
    return unary("tanh", x)


@method
def erf(x: Any) -> Tensor:
    """Gauss's error function. It takes float32 or float64."""
    return unary("erf", x)


@method
def sqrt(x: Any) -> Tensor:
    """The square root, which a GPU may approximate. It takes float32 or float64."""
    return unary("sqrt", x)


@method
def rsqrt(x: Any) -> Tensor:
    """1 / sqrt(x). It takes float32 or float64."""
    return unary("rsqrt", x)


@method
def floor(x: Any) -> Tensor:
    """Rounds down to a whole number. It takes float32 or float64."""
    return unary("floor", x)


@method
def ceil(x: Any) -> Tensor:
    """Rounds up to a whole number. It takes float32 or float64."""
    return unary("ceil", x)


@method
def sqrt_rn(x: Any) -> Tensor:
    """The square root, correctly rounded on every target."""
    return unary("sqrt", x, precise=True)


@method
def abs(x: Any) -> Tensor:
    """The magnitude of each lane, in the same dtype."""
    tile = to_tensor(x)
    return tile if tile.dtype.is_int_unsigned() else emit("abs", tile)


@method
def sigmoid(x: Any) -> Tensor:
    """1 / (1 + e ** -x). It takes float32 or float64."""
    if _is_narrow_on_ascend(x):
        return cast(sigmoid(cast(x, types.fp32)), x.dtype)
    return 1 / (1 + exp(-wide_float(x, "sigmoid")))


def div_rn(x: Any, y: Any) -> Tensor:
    """x / y, correctly rounded on every target."""
    return emit("div", *(wide_float(v, "div_rn") for v in promote(*typed(x, y))), precise=True)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> Tensor:
    """x / y, which a GPU may approximate unless `ieee_rounding` is set. `approx` only says so again."""
    if ieee_rounding and approx:
        raise CompileError("fdiv takes ieee_rounding or approx, not both")
    a, b = typed(x, y)
    quotient = div_rn(*promote(a, b, divides=True)) if ieee_rounding else binary("div", a, b)
    is_narrow = Change.WIDE_FDIV.is_awaited and a.dtype is b.dtype and a.dtype.is_floating()
    return cast(quotient, a.dtype) if is_narrow else quotient


def fma(x: Any, y: Any, z: Any) -> Tensor:
    """x * y + z, rounded once."""
    return emit("fma", *promote_all(*typed(x, y, z)))


def umulhi(x: Any, y: Any) -> Tensor:
    """The upper half of the double-width product of two integers, read as unsigned."""
    return emit("umulhi", *promote(*typed(x, y)))


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    """x + y. Integers wrap, whatever `sanitize_overflow` says."""
    return binary("add", x, y)


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    """x - y. Integers wrap, whatever `sanitize_overflow` says."""
    return binary("sub", x, y)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    """x * y. Integers wrap, whatever `sanitize_overflow` says."""
    return binary("mul", x, y)


@method
def cdiv(x: Any, div: Any) -> Any:
    """How many blocks of `div` cover `x`. It is a compile-time constant if both are."""
    return (x + (div - 1)) // div


@method
def logical_and(x: Any, other: Any) -> Tensor:
    """True where neither operand is zero."""
    return truth(x) & truth(other)


@method
def logical_or(x: Any, other: Any) -> Tensor:
    """True where either operand is not zero."""
    return truth(x) | truth(other)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` in the lanes where `condition` holds, and `y` in the rest. Both are computed, so it guards no load."""
    return emit("select", *broadcast_all(truth(condition), *promote(x, y)))


def lift_bfloat16(x: Any) -> Any:
    widens = isinstance(x, Tensor) and x.dtype is types.bf16 and not Change.NARROW_BFLOAT16.applies
    return cast(x, types.fp32) if widens else x


def _extremum(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> Tensor:
    a, b = promote(*map(lift_bfloat16, typed(x, y)))
    keeps_nan = propagate_nan is PropagateNan.ALL and a.dtype.is_floating()
    return binary(f"{name}_nan" if keeps_nan else name, a, b)


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
    """The larger operand in each lane. A NaN loses, unless `propagate_nan` is ALL."""
    return _extremum("max", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
    """The smaller operand in each lane. A NaN loses, unless `propagate_nan` is ALL."""
    return _extremum("min", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
    """minimum(maximum(x, min), max)."""
    if Change.WEAK_LITERALS.applies:
        x, min, max = promote_all(x, min, max)
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that it runs down the columns of each group of `size_g` rows."""
    position, per_group = i * size_j + j, size_g * size_j
    first_row = position // per_group * size_g
    rows = minimum(size_i - first_row, size_g)
    return first_row + position % per_group % rows, position % per_group // rows
