"""Operations on two-dimensional tiles, under the names that tile-style kernels use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language import reductions
from tilewright.language.math import dot, erf, maximum, sigmoid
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


def _reduction(name: str, reduce: Callable[..., Tensor], axis: int) -> Callable[[Any], Tensor]:
    return lambda x: reduce(widened(_matrix(x, name)), axis, keep_dims=True)


rowsum, colsum = _reduction("rowsum", reductions.sum, 1), _reduction("colsum", reductions.sum, 0)
rowmax, colmax = _reduction("rowmax", reductions.max, 1), _reduction("colmax", reductions.max, 0)


def rowmean(x: Any) -> Tensor:
    return rowsum(x) / x.shape[1]


def _expansion(name: str, operation: str) -> Callable[[Any, Any], Tensor]:
    def apply(x: Any, line: Any) -> Tensor:
        rows, cols = _matrix(x, name).shape
        wanted = (rows, 1) if name.startswith("row") else (1, cols)
        if to_tensor(line).shape != wanted:
            raise CompileError(
                f"{name} needs a {wanted[0]}×{wanted[1]} tile, not {to_tensor(line).value.type}"
            )
        return binary(operation, x, line)

    return apply


rowadd, rowsub, rowmul, rowdiv = (_expansion(f"row{name}", name) for name in ("add", "sub", "mul", "div"))
coladd, colmul = (_expansion(f"col{name}", name) for name in ("add", "mul"))


def matmul(a: Any, b: Any, acc: Any = None) -> Tensor:
    """acc + a @ b, as accurate as fp32 on every target."""
    return dot(_matrix(a, "matmul"), _matrix(b, "matmul"), acc if acc is None else widened(acc), "tf32x3")


def div(x: Any, y: Any) -> Tensor:
    return binary("div", x, y)


def neg(x: Any) -> Tensor:
    return -to_tensor(x)


def relu(x: Any) -> Tensor:
    return cast(maximum(x, 0), to_tensor(x).dtype)


def silu(x: Any) -> Tensor:
    wide = widened(x)
    return cast(wide * sigmoid(wide), to_tensor(x).dtype)


def gelu(x: Any) -> Tensor:
    wide = widened(x)
    return cast(wide * 0.5 * (1 + erf(wide * math.sqrt(0.5))), to_tensor(x).dtype)


def constant(value: Any, dtype: Any = types.fp32) -> Tensor:
    return full((), value, getattr(dtype, "element", dtype))


def alloc(shape: Sequence[int], dtype: Any = types.fp32, location: Any = None) -> Tensor:
    """A tile of zeros. Tiles are values, so the back end decides where it lives."""
    return full(shape, 0, getattr(dtype, "element", dtype))
