"""Functions that make tiles and rearrange their lanes."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import static_axis, static_int, static_ints
from tilewright.language.context import builder
from tilewright.language.dtypes import check_dtype
from tilewright.language.releases import Change
from tilewright.language.tensor import (
    Tensor,
    broadcast_all,
    cast,
    constant,
    emit,
    method,
    promote,
    stretch,
    to_tensor,
)


def program_id(axis: int) -> Tensor:
    """This program's int32 position along axis 0, 1 or 2 of the grid."""
    return emit("program_id", axis=static_int(axis, "the axis"))


def num_programs(axis: int) -> Tensor:
    """The grid's int32 extent along axis 0, 1 or 2."""
    return emit("num_programs", axis=static_int(axis, "the axis"))


def arange(start: int, end: int) -> Tensor:
    """The int32 tile start, start + 1, ..., end - 1. Both bounds are compile-time constants."""
    start, end = (static_int(bound, "a bound of arange") for bound in (start, end))
    if not types.i32.lowest <= start < end <= types.i32.highest:
        raise CompileError(f"arange({start}, {end}) must be a non-empty range of 32-bit integers")
    return emit("arange", start=start, end=end)


def full(shape: Any, value: Any, dtype: Any) -> Tensor:
    """A tile with one number, constant or not, in every lane."""
    extents = static_ints([shape], "the shape")
    if isinstance(value, int | float):
        return constant(value, check_dtype(dtype), extents)
    if to_tensor(value).numel != 1:
        raise CompileError(f"a tile is filled with one number, not with {value!r}")
    return stretch(cast(reshape(value, ()), dtype), extents)


def zeros(shape: Any, dtype: Any) -> Tensor:
    """A tile with 0 in every lane."""
    return full(shape, 0, dtype)


def zeros_like(input: Tensor) -> Tensor:
    """Zeros in the shape and dtype of `input`."""
    return zeros(input.shape, input.dtype)


def broadcast(input: Any, other: Any) -> tuple[Tensor, ...]:
    """Both operands, repeated to their common shape by NumPy's rule."""
    return tuple(broadcast_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Any, *shape: Any) -> Tensor:
    """Repeats `input` along new leading axes and axes of extent 1."""
    return stretch(to_tensor(input), static_ints(shape, "the shape"))


@method
def reshape(input: Any, *extents: Any, shape: Any = None, can_reorder: bool = False) -> Tensor:
    """The same lanes in another shape. Their row-major order is kept, even with `can_reorder`."""
    wanted = static_ints(extents if shape is None else [shape], "the shape")
    return Tensor(builder().reshape(to_tensor(input).value, wanted))


@method
def view(input: Tensor, *shape: Any) -> Tensor:
    """Another name for `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: Tensor, can_reorder: bool = False) -> Tensor:
    """The lanes along one axis, in row-major order."""
    return reshape(x, x.numel)


@method
def item(input: Tensor) -> Tensor:
    """The scalar in a tile of one lane."""
    return reshape(input, ())


@method
def expand_dims(input: Any, axis: Any) -> Tensor:
    """Adds an axis of extent 1 at each given position of the result."""
    x, axes = to_tensor(input), static_ints([axis], "the axes")
    shape, positions = list(x.shape), {static_axis(a, len(x.shape) + len(axes)) for a in axes}
    if len(positions) < len(axes):
        raise CompileError(f"the axes {list(axes)} name one position twice")
    for position in sorted(positions):
        shape.insert(position, 1)
    return reshape(x, shape)


@method
def unsqueeze(x: Any, dim: int) -> Tensor:
    """Adds an axis of extent 1 at this position of the result."""
    return expand_dims(x, static_int(dim, "the axis"))


@method
def squeeze(x: Tensor, dim: int) -> Tensor:
    """Drops an axis of extent 1."""
    axis = static_axis(dim, len(x.shape))
    if x.shape[axis] != 1:
        raise CompileError(f"only an axis of extent 1 can be squeezed, not axis {dim} of {list(x.shape)}")
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


@method
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    """Reorders the axes: axis k of the result is the input's axis order[k]."""
    return emit("permute", input, order=static_ints(order if dims is None else [dims], "the order"))


@method
def trans(input: Tensor, *dims: Any) -> Tensor:
    """Swaps the last two axes or, given `dims`, does as `permute` does."""
    rank = len(input.shape)
    if not dims and rank < 2:
        raise CompileError(f"cannot transpose {input!r}")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))


def join(a: Any, b: Any) -> Tensor:
    """Pairs two tiles' lanes along a new last axis of extent 2."""
    pairs = emit("join", *promote(a, b))
    is_as_wide = (
        isinstance(a, Tensor)
        and a.dtype.is_int()
        and pairs.dtype.is_int()
        and a.dtype.bits == pairs.dtype.bits
    )
    return cast(pairs, a.dtype) if is_as_wide and Change.TRITONS_OWN_TYPES.applies else pairs


@method
def split(a: Tensor) -> tuple[Tensor, ...]:
    """Undoes `join`: the two tiles along a last axis of extent 2."""
    return tuple(map(Tensor, builder().append("split", [a.value]).results))


def interleave(a: Tensor, b: Tensor) -> Tensor:
    """Takes lanes from `a` and `b` in turn along the last axis, which doubles."""
    pairs = join(a, b)
    return pairs if len(pairs.shape) == 1 else reshape(pairs, *pairs.shape[:-2], 2 * pairs.shape[-2])


def cat(input: Tensor, other: Tensor, can_reorder: bool = False, dim: int = 0) -> Tensor:
    """The lanes of `input` along `dim`, and then those of `other`."""
    rank, axis = len(input.shape), static_axis(dim, len(input.shape))
    before, after = input.shape[:axis], input.shape[axis + 1 :]
    if len(other.shape) != rank or (other.shape[:axis], other.shape[axis + 1 :]) != (before, after):
        raise CompileError(f"cannot cat {list(input.shape)} and {list(other.shape)} along axis {dim}")
    shape = (*before, input.shape[axis] + other.shape[axis], *after)
    if input.shape == other.shape:
        return reshape(permute(join(input, other), *range(axis), rank, *range(axis, rank)), shape)
    at, first = lane_index(shape, axis), input.shape[axis]
    return emit("select", at < first, *promote(gather(input, at, axis), gather(other, at - first, axis)))


@method
def gather(src: Tensor, index: Tensor, axis: int) -> Tensor:
    """Picks lanes of `src` by their positions along `axis`. The result has the shape of `index`."""
    return emit("gather", src, index, axis=static_axis(axis, len(src.shape)))


def lane_index(shape: tuple[int, ...], axis: int) -> Tensor:
    return Tensor(builder().iota(shape, axis))


@method
def flip(x: Tensor, dim: int | None = None) -> Tensor:
    """Reverses the lanes along `dim`, which is the last axis by default."""
    axis = static_axis(-1 if dim is None else dim, len(x.shape))
    return gather(x, x.shape[axis] - 1 - lane_index(x.shape, axis), axis)
