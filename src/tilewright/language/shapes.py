"""Functions that make tiles and rearrange their lanes."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import static_axis, static_int, static_ints
from tilewright.language.context import builder
from tilewright.language.tensor import (
    Tensor,
    broadcast_all,
    cast,
    check_dtype,
    constant,
    emit,
    method,
    promote,
    stretch,
    to_tensor,
)


def program_id(axis: int) -> Tensor:
    return emit("program_id", axis=static_int(axis, "the axis"))


def num_programs(axis: int) -> Tensor:
    return emit("num_programs", axis=static_int(axis, "the axis"))


def arange(start: int, end: int) -> Tensor:
    start, end = (static_int(bound, "a bound of arange") for bound in (start, end))
    if not types.i32.lowest <= start < end <= types.i32.highest:
        raise CompileError(f"arange({start}, {end}) must be a non-empty range of 32-bit integers")
    return emit("arange", start=start, end=end)


def full(shape: Any, value: Any, dtype: Any) -> Tensor:
    extents = static_ints([shape], "the shape")
    if isinstance(value, int | float):
        return constant(value, check_dtype(dtype), extents)
    if to_tensor(value).numel != 1:
        raise CompileError(f"a tile is filled with one number, not with {value!r}")
    return stretch(cast(reshape(value, ()), dtype), extents)


def zeros(shape: Any, dtype: Any) -> Tensor:
    return full(shape, 0, dtype)


def zeros_like(input: Tensor) -> Tensor:
    return zeros(input.shape, input.dtype)


def broadcast(input: Any, other: Any) -> tuple[Tensor, ...]:
    return tuple(broadcast_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Any, *shape: Any) -> Tensor:
    return stretch(to_tensor(input), static_ints(shape, "the shape"))


@method
def reshape(input: Any, *extents: Any, shape: Any = None, can_reorder: bool = False) -> Tensor:
    wanted = static_ints(extents if shape is None else [shape], "the shape")
    return Tensor(builder().reshape(to_tensor(input).value, wanted))


@method
def view(input: Tensor, *shape: Any) -> Tensor:
    return reshape(input, *shape)


@method
def ravel(x: Tensor, can_reorder: bool = False) -> Tensor:
    return reshape(x, x.numel)


@method
def item(input: Tensor) -> Tensor:
    return reshape(input, ())


@method
def expand_dims(input: Any, axis: Any) -> Tensor:
    x, axes = to_tensor(input), static_ints([axis], "the axes")
    shape = list(x.shape)
    for position in sorted({static_axis(a, len(x.shape) + len(axes)) for a in axes}):
        shape.insert(position, 1)
    return reshape(x, shape)


@method
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    return emit("permute", input, order=static_ints(order if dims is None else [dims], "the order"))


@method
def trans(input: Tensor, *dims: Any) -> Tensor:
    rank = len(input.shape)
    if not dims and rank < 2:
        raise CompileError(f"cannot transpose {input!r}")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))


def join(a: Any, b: Any) -> Tensor:
    return emit("join", *promote(a, b))


@method
def split(a: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(Tensor, builder().append("split", [a.value]).results))


def interleave(a: Tensor, b: Tensor) -> Tensor:
    pairs = join(a, b)
    return pairs if len(pairs.shape) == 1 else reshape(pairs, *pairs.shape[:-2], 2 * pairs.shape[-2])


def cat(input: Tensor, other: Tensor, can_reorder: bool = False) -> Tensor:
    if len(input.shape) != 1:
        raise CompileError(f"cat needs one-dimensional tiles, not {input!r}")
    return ravel(trans(join(input, other)))


@method
def gather(src: Tensor, index: Tensor, axis: int) -> Tensor:
    return emit("gather", src, index, axis=static_axis(axis, len(src.shape)))


def lane_index(shape: tuple[int, ...], axis: int) -> Tensor:
    return Tensor(builder().iota(shape, axis))


@method
def flip(x: Tensor, dim: int | None = None) -> Tensor:
    axis = static_axis(-1 if dim is None else dim, len(x.shape))
    return gather(x, x.shape[axis] - 1 - lane_index(x.shape, axis), axis)
