"""Functions that combine or order the lanes along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import TileType, Value, types
from tilewright.language.constants import PropagateNan, static_axis, static_int
from tilewright.language.context import builder, setting
from tilewright.language.math import exp, fdiv, lift_bfloat16, where
from tilewright.language.releases import Change
from tilewright.language.shapes import expand_dims, flip, lane_index, ravel, reshape
from tilewright.language.tensor import Tensor, cast, emit, method, to_tensor
from tilewright.notes import Note


def _kept(result: Tensor, x: Tensor, axis: int | None, keep_dims: bool) -> Tensor:
    if not keep_dims:
        return result
    return reshape(result, (1,) * len(x.shape)) if axis is None else expand_dims(result, axis)


def _reduce(kind: str, x: Tensor, axis: int | None, keep_dims: bool) -> Tensor:
    axes = range(len(x.shape)) if axis is None else [static_axis(axis, len(x.shape))]
    kind = "xor" if kind == "add" and x.dtype.is_bool() else kind
    result = x
    if len(axes) > 1 and x.dtype.is_floating() and x.dtype.bits < 32:
        result = cast(x, types.fp32)  # so that it is rounded once
    for each in reversed(axes):
        result = emit("reduce", result, kind=kind, axis=each)
    return _kept(cast(result, x.dtype), x, axis, keep_dims)


def _summable(input: Any, dtype: Any) -> Tensor:
    x = to_tensor(input)
    if dtype is None and x.dtype.is_int() and x.dtype.bits < 32:
        dtype = types.integer_type(32, x.dtype.is_int_signed())
    return x if dtype is None else cast(x, dtype)


@method
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> Tensor:
    """Adds up an axis, or the whole tile, in any order. Narrow integers widen to 32 bits unless given `dtype`."""
    return _reduce("add", _summable(input, dtype), axis, keep_dims)


@method
def xor_sum(input: Tensor, axis: int | None = None, keep_dims: bool = False) -> Tensor:
    """The exclusive or of the integers along an axis, or in the whole tile."""
    return _reduce("xor", input, axis, keep_dims)


@method
def reduce_or(input: Tensor, axis: int | None = None, keep_dims: bool = False) -> Tensor:
    """The bitwise or of the integers along an axis, or in the whole tile."""
    return _reduce("or", input, axis, keep_dims)


def _comparable(x: Tensor) -> Tensor:
    return x if x.dtype.bits >= 32 else cast(x, types.fp32 if x.dtype.is_floating() else types.i32)


def _extreme(kind: str, input: Any, axis: int | None, with_index: bool, keep_dims: bool) -> Any:
    x = lift_bfloat16(to_tensor(input))
    wide = _comparable(x)
    if not with_index:
        return _reduce(kind, wide, axis, keep_dims)
    lanes, along = (ravel(wide), 0) if axis is None else (wide, static_axis(axis, len(x.shape)))
    best, extent = _reduce(kind, lanes, along, False), lanes.shape[along]
    places = where(lanes == expand_dims(best, along), lane_index(lanes.shape, along), extent)
    index = _reduce("min", places, along, False)
    index = where(index < extent, index, 0)  # no lane is the best where all are NaN
    return _kept(cast(best, x.dtype), x, axis, keep_dims), _kept(index, x, axis, keep_dims)


def _with_nan(kind: str, input: Any, axis: int | None, with_index: bool, keep_dims: bool, nan: Any) -> Any:
    result, x = _extreme(kind, input, axis, with_index, keep_dims), to_tensor(input)
    if nan in (False, None, PropagateNan.NONE) or not x.dtype.is_floating():
        return result
    found = _extreme("max", x != x, axis, with_index, keep_dims)
    if not with_index:
        return where(found, math.nan, result)
    return where(found[0], math.nan, result[0]), where(found[0], found[1], result[1])


@method
def max(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    propagate_nan: Any = False,
) -> Any:
    """The largest lane along an axis, or of the tile, ignoring NaN by default; with `return_indices`, also where."""
    return _with_nan("max", input, axis, return_indices, keep_dims, propagate_nan)


@method
def min(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
    propagate_nan: Any = False,
) -> Any:
    """The smallest lane along an axis, or of the tile, ignoring NaN by default; with `return_indices`, also where."""
    return _with_nan("min", input, axis, return_indices, keep_dims, propagate_nan)


@method
def argmax(input: Tensor, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> Tensor:
    """The int32 position of the largest lane along an axis. The first one wins a tie."""
    return _extreme("max", input, axis, True, keep_dims)[1]


@method
def argmin(input: Tensor, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> Tensor:
    """The int32 position of the smallest lane along an axis. The first one wins a tie."""
    return _extreme("min", input, axis, True, keep_dims)[1]


@method
def softmax(
    x: Tensor, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False
) -> Tensor:
    """exp(x), scaled so that it sums to 1 along `dim`, which is the first axis by default."""
    axis = static_axis(dim or 0, len(x.shape))
    if axis and not keep_dims and Change.SOFTMAX_AXIS.is_awaited:
        problem = "before 3.9, Triton's softmax is wrong along any axis but the first; pass keep_dims=True"
        setting().unlike_triton.append(Note(problem, builder().loc))
    powers = exp(x - max(x, axis, keep_dims=True))
    return fdiv(powers, sum(powers, axis, keep_dims=True), ieee_rounding)


def _scan(kind: str, x: Tensor, axis: int, reverse: bool) -> Tensor:
    if x.dtype.is_bool():
        return cast(_scan(kind, cast(x, types.i32), axis, reverse) & 1, types.i1)
    if reverse:
        return flip(_scan(kind, flip(x, axis), axis, False), axis)
    return emit("scan", x, kind=kind, axis=static_axis(axis, len(x.shape)))


@method
def cumsum(input: Tensor, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Tensor:
    """Running totals along an axis, each including its own lane. `reverse` starts at the far end."""
    return _scan("add", _summable(lift_bfloat16(input), dtype), axis, reverse)


@method
def cumprod(input: Tensor, axis: int = 0, reverse: bool = False, dtype: Any = None) -> Tensor:
    """Running products along an axis, each including its own lane. `reverse` starts at the far end."""
    x = lift_bfloat16(input)
    return _scan("mul", _summable(x, dtype) if dtype or Change.WIDE_CUMPROD.applies else x, axis, reverse)


def _combined(name: str, xs: Sequence[Tensor], axis: int, combine_fn: Callable[..., Any]) -> list[Tensor]:
    def combine(*scalars: Value) -> list[Value]:
        result = combine_fn(*map(Tensor, scalars))
        return [to_tensor(x).value for x in (result if isinstance(result, tuple) else [result])]

    region = builder().region([TileType(x.dtype) for x in xs] * 2, combine)
    op = builder().append(name, [x.value for x in xs], [region], axis=static_axis(axis, len(xs[0].shape)))
    return [Tensor(result) for result in op.results]


@method
def reduce(input: Any, axis: int | None, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    """Folds an axis of a tile, or of a tuple of tiles, with the associative jit function `combine_fn`."""
    if isinstance(input, Tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    xs = [ravel(x) for x in input] if axis is None else input
    results = _combined("reduce_with", xs, axis or 0, combine_fn)
    return tuple(_kept(result, input[0], axis, keep_dims) for result in results)


@method
def associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    """Like `reduce`, but each lane keeps the fold of the lanes up to itself."""
    if isinstance(input, Tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    if reverse:
        return tuple(
            flip(x, axis) for x in associative_scan([flip(x, axis) for x in input], axis, combine_fn)
        )
    return tuple(_combined("scan_with", input, axis, combine_fn))


@method
def sort(x: Tensor, dim: int | None = None, descending: bool = False) -> Tensor:
    """Orders each row along the last axis, smallest first unless `descending`."""
    if dim is not None and static_axis(dim, len(x.shape)) != len(x.shape) - 1:
        raise CompileError("only the last axis can be sorted")
    lanes = cast(x, types.i32) if x.dtype.is_bool() else x
    return cast(emit("sort", lanes, descending=bool(descending)), x.dtype)


def topk(x: Tensor, k: int, dim: int | None = None, descending: bool = True) -> Tensor:
    """The `k` largest lanes of each row along the last axis, largest first; or the smallest, smallest first."""
    if not 0 < static_int(k, "k") <= x.shape[-1]:
        raise CompileError(f"cannot take the top {k} of {x.shape[-1]} lanes")
    top = sort(x, dim, descending)[..., :k]
    return _comparable(top) if k < x.shape[-1] and Change.TRITONS_OWN_TYPES.applies else top


@method
def histogram(input: Tensor, num_bins: int, mask: Tensor | None = None) -> Tensor:
    """Counts how often each of 0 to num_bins - 1 occurs among the lanes that `mask` selects."""
    if not input.dtype.is_int():
        raise CompileError(f"histogram needs integers, not {input.dtype}")
    x = cast(input, types.i32)
    return emit("histogram", x if mask is None else where(mask, x, -1), bins=static_int(num_bins, "num_bins"))
