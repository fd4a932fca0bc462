"""`tile[...]`, as in NumPy: new axes, slices with constant bounds, and indices."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import static_int
from tilewright.language.context import builder, setting
from tilewright.language.math import where
from tilewright.language.shapes import arange, gather, reshape
from tilewright.language.tensor import Tensor, cast, constant, method, stretch


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None


def _subscript(x: Tensor, index: Any) -> Tensor:
    entries = list(index) if isinstance(index, tuple) else [index]
    gaps = [k for k, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1 or sum(isinstance(entry, Tensor) and bool(entry.shape) for entry in entries) > 1:
        raise CompileError("an index may hold one '...' and one tile; tl.gather takes more")
    if gaps:
        named = sum(entry is not None for entry in entries) - 1
        entries[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(x.shape) - named)
    shape: list[int] = []
    axis = 0
    for entry in entries:
        if entry is None:
            shape.append(1)
        elif axis < len(x.shape):
            x, extents = _select(x, axis, entry)
            shape, axis = [*shape, *extents], axis + 1
        elif not _is_whole(entry):  # Triton lets a spare ':' pass, as in scalar[:, None]
            raise CompileError(f"unsupported tensor index {entry!r}: {x.value.type} has no axis {axis}")
    return reshape(x, [*shape, *x.shape[axis:]])


method(_subscript, "__getitem__")


def _select(x: Tensor, axis: int, entry: Any) -> tuple[Tensor, tuple[int, ...]]:
    """The chosen lanes, still along `axis`, and the extents that this axis is to become."""
    extent = x.shape[axis]
    if isinstance(entry, Tensor):
        return take(x, axis, _checked(entry, extent)), entry.shape
    if isinstance(entry, slice):
        for bound in (b for b in (entry.start, entry.stop, entry.step) if b is not None):
            static_int(bound, "a bound of a tile's slice")
        if entry.step == 0 or not (chosen := range(extent)[entry]):
            raise CompileError(f"this slice of {extent} lanes is empty, and a tile cannot be")
        if chosen != range(extent):
            x = take(x, axis, arange(0, len(chosen)) * (chosen.step if chosen[1:] else 1) + chosen.start)
        return x, (len(chosen),)
    if type(entry) is not int:
        raise CompileError(f"a tile is indexed by integers, slices, None and '...', not by {entry!r}")
    if not -extent <= entry < extent:
        raise CompileError(f"the index {entry} is out of range for an axis of {extent} lanes")
    return x if extent == 1 else take(x, axis, constant(entry % extent, types.i32)), ()


def _checked(index: Tensor, extent: int) -> Tensor:
    if index.dtype.kind not in ("int", "uint"):
        raise CompileError(f"a tile's index must be of integers, not of {index.dtype}; tl.where takes a mask")
    at = cast(index, types.i64 if index.dtype.bits > 32 or index.dtype is types.u32 else types.i32)
    at = where(at < 0, at + extent, at)
    if setting().debugs:
        inside = (at >= 0) & (at < extent)
        builder().append("assert", [inside.value], message=f"the index is within {extent} lanes")
    return at


def take(x: Tensor, axis: int, at: Tensor) -> Tensor:
    """The lanes at these positions along one axis."""
    line = [at.numel if k == axis else 1 for k in range(len(x.shape))]
    return gather(x, stretch(reshape(at, line), (*x.shape[:axis], at.numel, *x.shape[axis + 1 :])), axis)
