"""Elementwise maths and the matrix product."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import PropagateNan
from tilewright.language.tensor import (
    Tensor,
    binary,
    broadcast_all,
    cast,
    constant,
    emit,
    method,
    promote,
    to_tensor,
    truth,
)


def wide_float(x: Any, function: str) -> Tensor:
    tile = to_tensor(x)
    if tile.dtype not in (types.fp32, types.fp64):
        raise CompileError(f"{function} needs fp32 or fp64, not {tile.dtype}; cast with .to(tl.float32)")
    return tile


def unary(name: str, x: Any, **hints: bool) -> Tensor:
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
    return emit("sqrt", wide_float(x, "sqrt_rn"), precise=True)


@method
def abs(x: Any) -> Tensor:
    """The magnitude of each lane, in the same dtype."""
    tile = to_tensor(x)
    return tile if tile.dtype.is_int_unsigned() else emit("abs", tile)


@method
def sigmoid(x: Any) -> Tensor:
    """1 / (1 + e ** -x). It takes float32 or float64."""
    return 1 / (1 + exp(-wide_float(x, "sigmoid")))


def div_rn(x: Any, y: Any) -> Tensor:
    """x / y, correctly rounded on every target."""
    return emit("div", *(wide_float(v, "div_rn") for v in promote(to_tensor(x), to_tensor(y))), precise=True)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> Tensor:
    """x / y, which a GPU may approximate unless `ieee_rounding` is set."""
    return div_rn(x, y) if ieee_rounding else binary("div", to_tensor(x), to_tensor(y))


def fma(x: Any, y: Any, z: Any) -> Tensor:
    """x * y + z, rounded once."""
    a, b = promote(to_tensor(x), to_tensor(y))
    b, c = promote(b, to_tensor(z))
    return emit("fma", promote(a, c)[0], b, c)


def umulhi(x: Any, y: Any) -> Tensor:
    """The upper half of the double-width product of two integers, read as unsigned."""
    return emit("umulhi", *promote(to_tensor(x), to_tensor(y)))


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


def lift_bfloat16(x: Any) -> Tensor:
    tile = to_tensor(x)
    return cast(tile, types.fp32) if tile.dtype is types.bf16 else tile


def _extremum(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> Tensor:
    a, b = promote(lift_bfloat16(x), lift_bfloat16(y))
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
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that it runs down the columns of each group of `size_g` rows."""
    position, per_group = i * size_j + j, size_g * size_j
    first_row = position // per_group * size_g
    rows = minimum(size_i - first_row, size_g)
    return first_row + position % per_group % rows, position % per_group // rows


_PRECISIONS = {"tf32": "tf32", "tf32x3": "tf32x3", "bf16x3": "tf32x3", "bf16x6": "tf32x3", "ieee": "ieee"}


def dot(
    input: Tensor,
    other: Tensor,
    acc: Tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = types.fp32,
) -> Tensor:
    """acc + input @ other, where leading axes are a batch. Floats give float32 by default, and int8 gives int32.

    An NVIDIA GPU rounds float32 operands to TF32 unless `input_precision` is "ieee" or "tf32x3".
    """
    a, b = to_tensor(input), to_tensor(other)
    precision = _PRECISIONS.get((input_precision or ("ieee" if allow_tf32 is False else "tf32")).lower())
    if precision is None:
        raise CompileError(
            f"input_precision must be one of {', '.join(_PRECISIONS)}, not {input_precision!r}"
        )
    if a.dtype.is_int():
        dtype = types.i32
    elif out_dtype is types.bf16:
        raise CompileError("dot cannot give bf16; take fp32 and cast it")
    else:
        dtype = {types.fp64: types.fp64, types.fp32: types.fp32, types.bf16: types.fp32}.get(
            a.dtype, out_dtype
        )
    if acc is None:
        acc = constant(0, dtype, (*a.shape[:-1], *b.shape[-1:]))
    elif acc.dtype is not dtype:
        raise CompileError(f"the accumulator of this dot must be {dtype}, not {acc.dtype}")
    return emit("dot", a, b, acc, precision=precision)
