"""Elementwise maths and the matrix product."""

from __future__ import annotations

from collections.abc import Callable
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


def unary(name: str, **hints: bool) -> Callable[..., Tensor]:
    def apply(x: Any) -> Tensor:
        return emit(name, wide_float(x, name), **hints)

    apply.__name__ = apply.__qualname__ = name
    return apply


exp, exp2, log, log2 = (method(unary(name)) for name in ("exp", "exp2", "log", "log2"))
sin, cos, tanh, erf = (method(unary(name)) for name in ("sin", "cos", "tanh", "erf"))
sqrt, rsqrt, floor, ceil = (method(unary(name)) for name in ("sqrt", "rsqrt", "floor", "ceil"))


@method
def sqrt_rn(x: Any) -> Tensor:
    return emit("sqrt", wide_float(x, "sqrt_rn"), precise=True)


@method
def abs(x: Any) -> Tensor:
    tile = to_tensor(x)
    return tile if tile.dtype.is_int_unsigned() else emit("abs", tile)


@method
def sigmoid(x: Any) -> Tensor:
    return 1 / (1 + exp(-wide_float(x, "sigmoid")))


def div_rn(x: Any, y: Any) -> Tensor:
    return emit("div", *(wide_float(v, "div_rn") for v in promote(to_tensor(x), to_tensor(y))), precise=True)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False) -> Tensor:
    return div_rn(x, y) if ieee_rounding else binary("div", to_tensor(x), to_tensor(y))


def fma(x: Any, y: Any, z: Any) -> Tensor:
    a, b = promote(to_tensor(x), to_tensor(y))
    b, c = promote(b, to_tensor(z))
    return emit("fma", promote(a, c)[0], b, c)


def umulhi(x: Any, y: Any) -> Tensor:
    return emit("umulhi", *promote(to_tensor(x), to_tensor(y)))


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    return binary("add", x, y)


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    return binary("sub", x, y)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
    return binary("mul", x, y)


@method
def cdiv(x: Any, div: Any) -> Any:
    return (x + (div - 1)) // div


@method
def logical_and(x: Any, other: Any) -> Tensor:
    return truth(x) & truth(other)


@method
def logical_or(x: Any, other: Any) -> Tensor:
    return truth(x) | truth(other)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    return emit("select", *broadcast_all(truth(condition), *promote(x, y)))


def lift_bfloat16(x: Any) -> Tensor:
    tile = to_tensor(x)
    return cast(tile, types.fp32) if tile.dtype is types.bf16 else tile


def _extremum(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> Tensor:
    a, b = promote(lift_bfloat16(x), lift_bfloat16(y))
    keeps_nan = propagate_nan is PropagateNan.ALL and a.dtype.is_floating()
    return binary(f"{name}_nan" if keeps_nan else name, a, b)


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
    return _extremum("max", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
    return _extremum("min", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> Tensor:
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
