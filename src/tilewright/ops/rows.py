"""Sees strided arrays of one shape as rows: merges their axes on the host, and finds a row in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.arrays import Shape

Axis = tuple[int, Shape]  # an extent, and each array's stride along it


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """Joins the neighbours that every array steps through evenly.

    A first axis of extent 1 is kept unless it joins, so that one token takes the same kernel as many.
    """
    merged = list(axes[:1])
    for extent, strides in (axis for axis in axes[1:] if axis[0] != 1):
        outer, outer_strides = merged[-1]
        if all(big == extent * small for big, small in zip(outer_strides, strides)):
            merged[-1] = (outer * extent, strides)
        else:
            merged.append((extent, strides))
    return merged


def by_array(axes: Sequence[Axis]) -> tuple[Shape, tuple[Shape, ...]]:
    """The arguments of `row_starts`: the extents but the first, and each array's strides."""
    return tuple(extent for extent, _ in axes[1:]), tuple(zip(*(strides for _, strides in axes)))


@jit
def row_starts(pointer: Any, rows: Any, extents: Any, strides: Any) -> Any:
    """The address of each numbered row, as a column."""
    for axis in tl.static_range(len(extents), 0, -1):
        pointer += rows % extents[axis - 1] * strides[axis]
        rows //= extents[axis - 1]
    return (pointer + rows * strides[0])[:, None]


@jit
def widened(x: Any) -> Any:
    """Narrow floats compute in fp32."""
    return x if x.dtype == tl.float64 else x.to(tl.float32)
