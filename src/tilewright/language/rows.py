"""Operations on two-dimensional tiles, under the names that tile-style kernels use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language import reductions
from tilewright.language.math import erf, maximum, sigmoid
from tilewright.language.products import dot
from tilewright.language.shapes import full
from tilewright.language.tensor import Tensor, binary, cast, to_tensor


def widened(x: Any) -> Tensor:
    """A narrow float as fp32."""
    tile = to_tensor(x)
    return cast(tile, types.fp32) if tile.dtype.is_floating() and tile.dtype.bits < 32 else tile


def _matrix(x: Any, function: str) -> Tensor:
    tile = to_tensor(x)
    if len(tile.shape) != 2 or tile.dtype.is_ptr():
        raise CompileError(f"{function} needs a two-dimensional tile of numbers, not {tile.value.type}")
    return tile


def rowsum(x: Any) -> Tensor:
    """The R×1 sums of a matrix's rows. Narrow floats widen to float32."""
    return reductions.sum(widened(_matrix(x, "rowsum")), 1, keep_dims=True)


def colsum(x: Any) -> Tensor:
    """The 1×C sums of a matrix's columns. Narrow floats widen to float32."""
    return reductions.sum(widened(_matrix(x, "colsum")), 0, keep_dims=True)


def rowmax(x: Any) -> Tensor:
    """The R×1 maxima of a matrix's rows. Narrow floats widen to float32."""
    return reductions.max(widened(_matrix(x, "rowmax")), 1, keep_dims=True)


def colmax(x: Any) -> Tensor:
    """The 1×C maxima of a matrix's columns. Narrow floats widen to float32."""
    return reductions.max(widened(_matrix(x, "colmax")), 0, keep_dims=True)


def rowmean(x: Any) -> Tensor:
    """The R×1 means of a matrix's rows. Narrow floats widen to float32."""
    return rowsum(x) / x.shape[1]


def _expanded(name: str, x: Any, line: Any) -> Tensor:
    rows, cols = _matrix(x, name).shape
    wanted = (rows, 1) if name.startswith("row") else (1, cols)
    if to_tensor(line).shape != wanted:
        raise CompileError(f"{name} needs a {wanted[0]}×{wanted[1]} tile, not {to_tensor(line).value.type}")
    return binary(name[3:], x, line)


def rowadd(x: Any, line: Any) -> Tensor:
    """x[i, j] + line[i, 0]."""
    return _expanded("rowadd", x, line)


def rowsub(x: Any, line: Any) -> Tensor:
    """x[i, j] - line[i, 0]."""
    return _expanded("rowsub", x, line)


def rowmul(x: Any, line: Any) -> Tensor:
    """x[i, j] * line[i, 0]."""
    return _expanded("rowmul", x, line)


def rowdiv(x: Any, line: Any) -> Tensor:
    """x[i, j] / line[i, 0]."""
    return _expanded("rowdiv", x, line)


def coladd(x: Any, line: Any) -> Tensor:
    """x[i, j] + line[0, j]."""
    return _expanded("coladd", x, line)


def colmul(x: Any, line: Any) -> Tensor:
    """x[i, j] * line[0, j]."""
    return _expanded("colmul", x, line)


def matmul(a: Any, b: Any, acc: Any = None) -> Tensor:
    """acc + a @ b, as accurate as fp32 on every target."""
    return dot(_matrix(a, "matmul"), _matrix(b, "matmul"), acc if acc is None else widened(acc), "tf32x3")


def div(x: Any, y: Any) -> Tensor:
    """x / y. Integers give float32."""
    return binary("div", x, y)


def neg(x: Any) -> Tensor:
    """-x."""
    return -to_tensor(x)


def relu(x: Any) -> Tensor:
    """x, with 0 in place of what is negative."""
    return cast(maximum(x, 0), to_tensor(x).dtype)


def silu(x: Any) -> Tensor:
    """x * sigmoid(x), computed in at least float32."""
    wide = widened(x)
    return cast(wide * sigmoid(wide), to_tensor(x).dtype)


def gelu(x: Any) -> Tensor:
    """The exact GELU, by way of erf, computed in at least float32."""
    wide = widened(x)
    return cast(wide * 0.5 * (1 + erf(wide * math.sqrt(0.5))), to_tensor(x).dtype)


def constant(value: Any, dtype: Any = types.fp32) -> Tensor:
    """A scalar of this dtype."""
    return full((), value, getattr(dtype, "element", dtype))


def alloc(shape: Sequence[int], dtype: Any = types.fp32, location: Any = None) -> Tensor:
    """A tile of zeros. Tiles are values, so the back end decides where it lives."""
    return full(shape, 0, getattr(dtype, "element", dtype))
