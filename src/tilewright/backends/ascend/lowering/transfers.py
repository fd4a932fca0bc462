"""Loads and stores: one transfer for a rectangle, one for each row of a list of rows, or one for each lane."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright.analysis.lanes import long_axes, origin
from tilewright.analysis.masks import Condition
from tilewright.analysis.views import View
from tilewright.backends.ascend.lowering.bounds import Bounds, is_prefix, lane_of
from tilewright.backends.ascend.lowering.context import Index, label
from tilewright.backends.ascend.lowering.selects import SelectLowering
from tilewright.backends.ascend.lowering.vector import as_bits, as_column, bit_pattern
from tilewright.ir import ElementType, Op, Value, constant_of, types
from tilewright.onchip.steps import Number, Ref

_MOST_STRIDED = 1024  # lanes, each of which takes 32 bytes
_RARE = "in a tile that a lower bound cuts, a "


def contiguous_bounds(c: SelectLowering, view: View) -> Bounds | None:
    """The bounds of a view whose rows are contiguous and masked to a prefix, if need be once transposed."""
    long = long_axes(view.shape)
    for axes in (long, long[::-1]) if len(long) == 2 else (long,):
        contiguous = axes and view.offset.constant_stride(axes[-1]) == 1
        if contiguous and all(is_prefix(condition, axes[-1]) for condition in view.conditions):
            return Bounds(c, view.conditions, view.shape, axes)
    return None


def is_block(view: View, bounds: Bounds) -> bool:
    return bounds.is_rectangle and view.offset.stride(bounds.axes[0]) is not None


def move_block(
    c: SelectLowering, op: Op, ref: Ref, view: View, bounds: Bounds, unit: str
) -> tuple[Number, Number]:
    """Moves a rectangle between `ref` and global memory, and returns its size."""
    corner = (0,) * len(view.shape)
    stride = view.offset.stride(bounds.axes[0])
    row_stride = c.evaluate(stride, corner) if stride and len(bounds.axes) == 2 else ref.cols
    valid = bounds.rectangle()
    _move(c, op, replace(ref, valid=valid), c.lane(op.pointer, corner), row_stride, unit)
    return valid


def _move(
    c: SelectLowering, op: Op, ref: Ref, address: Value, row_stride: Number, unit: str, **attrs: Any
) -> None:
    scalars, through = [address, c.number(row_stride, types.i64)], c.facts.footprint.through(op)
    attrs |= {"tag": op.attrs["tag"]} if "tag" in op.attrs else {}
    attrs |= {"adds": True} if op.traits.atomic and "alone" not in attrs else {}
    if not op.traits.writes:
        c.step("load", ref, scalars=scalars, unit=unit, reads=through, attrs=attrs)
    else:
        c.step("store", None, ref, scalars=scalars, unit=unit, writes=through, attrs=attrs)


def _unit(op: Op) -> str:
    return "store" if op.traits.writes else "load"


def _move_rows(c: SelectLowering, op: Op, ref: Ref, view: View, bounds: Bounds, bits: int | None) -> None:
    """With `bits`, what is masked off is filled with them."""
    if is_block(view, bounds):
        valid = move_block(c, op, ref, view, bounds, _unit(op))
        if bits is not None:
            c.pad(ref, valid, bits)
        return

    def one_row(index: Index) -> None:
        row, valid = c.row(ref, c.linear(view.shape, index, bounds.axes[:-1])), (1, bounds.in_row(index))
        _move(c, op, replace(row, valid=valid), c.lane(op.pointer, index), ref.cols, _unit(op))
        if bits is not None:
            c.pad(row, valid, bits)

    c.each(view.shape, bounds.axes[:-1], one_row)


def fetch(c: SelectLowering, op: Op, index: Index) -> Value:
    address, through = c.lane(op.pointer, index), c.facts.footprint.through(op)
    return c.returning(
        c.step("fetch", None, scalars=[address], unit="scalar", reads=through), op.result.dtype
    )


def load_lane(c: SelectLowering, op: Op, index: Index) -> Value:
    if (mask := op.mask) is None:
        return fetch(c, op, index)
    return c.branch(
        c.lane(mask, index), lambda: [fetch(c, op, index)], lambda: [c.lane(op.operands[2], index)]
    )[0]


def store_lane(c: SelectLowering, op: Op, index: Index, value: Value, **attrs: Any) -> None:
    """Through a buffer: a scalar write would go to this core's cache, whose lines other cores share."""
    lane = c.scratch("store", value.dtype, 1, 1)
    c.put(lane, 0, value)
    _move(c, op, lane, c.lane(op.pointer, index), 1, "store", **attrs)


def _strided(c: SelectLowering, op: Op, view: View, dtype: ElementType) -> Callable[[Ref], None] | None:
    """A short line whose lanes lie a stride apart can move as rows of one lane, each in a block of its own."""
    long = long_axes(view.shape)
    if len(long) != 1 or view.shape[long[0]] > _MOST_STRIDED or dtype.itemsize not in (2, 4):
        return None
    stride = view.offset.stride(long[0])
    if (
        stride is None
        or stride.constant == 0
        or not all(is_prefix(each, long[0]) for each in view.conditions)
    ):
        return None

    def move(spaced: Ref) -> None:
        corner = (0,) * len(view.shape)
        kept = Bounds(c, view.conditions, view.shape, long).in_row(corner)
        rows = replace(spaced, cols=1, valid=(kept, 1))
        _move(c, op, rows, c.lane(op.pointer, corner), c.evaluate(stride, corner), _unit(op))

    return move


def _spaced(c: SelectLowering, like: Value) -> Ref:
    return c.scratch("stride", like.dtype, like.type.size, c.target.alignment // like.dtype.itemsize)


def _without_lower_bounds(view: View) -> tuple[View, list[Condition]]:
    """A transfer fills on-chip rows from their start, so it cannot skip the lanes that a lower bound does."""
    lower = [c for c in view.conditions if any(c.lower(axis) for axis in long_axes(view.shape))]
    return replace(
        view, conditions=tuple(c for c in view.conditions if not any(c is l for l in lower))
    ), lower


def _usually(
    c: SelectLowering, lower: list[Condition], rank: int, whole: Callable[[], Any], cut: Callable[[], Any]
) -> None:
    """Lower bounds that hold in a tile's first lane hold in all, as they do in most tiles."""
    if not lower:
        return whole()
    tests = [lane_of(c, condition.value, condition, (0,) * rank) for condition in lower]
    c.branch(
        functools.reduce(functools.partial(c.value, "and"), tests),
        *(lambda arm=arm: arm() or [] for arm in (whole, cut)),
    )
    c.block.ops[-1].attrs["usual"] = True


def load(c: SelectLowering, op: Op) -> Ref:
    result, other, long = op.result, op.other, long_axes(op.result.shape)
    bits = bit_pattern(constant_of(other), result.dtype) if other else None
    needs_select, masked = other is not None and bits is None, c.facts.view(op)
    view, lower = (masked, []) if needs_select else _without_lower_bounds(masked)
    bounds = contiguous_bounds(c, view)
    if bounds is None or (needs_select and not (c.has("select", result.dtype) and bounds.axes == long)):
        dst = c.allocate(label(result), result.dtype, result.shape)
        if bounds is None and (move := _strided(c, op, masked, result.dtype)):
            move(spaced := _spaced(c, result))
            c.every_nth(dst, spaced.flat, spaced.pitch)
            return c.keep_prefix(masked.conditions, dst, other) if other else dst
        return c.lanewise(dst, result.shape, lambda index: load_lane(c, op, index), "gather")
    stored = view.shape if bounds.axes == long else _swapped(view.shape, long)
    dst = c.allocate(label(result), result.dtype, stored)

    def cut() -> None:
        if by_rows := contiguous_bounds(c, masked):
            return _move_rows(c, op, dst, masked, by_rows, bits)
        c.lanewise(
            dst,
            stored,
            lambda at: load_lane(c, op, at if bounds.axes == long else _swapped(at, long)),
            "gather",
            _RARE,
        )

    _usually(c, lower, len(view.shape), lambda: _move_rows(c, op, dst, view, bounds, bits), cut)
    if bounds.axes != long:
        return c.transposed(dst, label(result))
    return c.keep_prefix(view.conditions, dst, other) if other and needs_select else dst


def store(c: SelectLowering, op: Op) -> None:
    value, masked = op.operands[1], c.facts.view(op)
    (view, lower), long = _without_lower_bounds(masked), long_axes(value.shape)
    if (bounds := contiguous_bounds(c, view)) is None:
        if move := _strided(c, op, masked, value.dtype):
            spaced = _spaced(c, value)
            c.step("repeat_column", as_bits(spaced), as_column(as_bits(c.tile(value)), spaced.rows))
            return move(spaced)
        return _scatter(c, op, lambda index: c.lane(value, index))
    source, axes = origin(value)
    stored = value.shape if bounds.axes == long else _swapped(value.shape, long)
    src = (
        c.tile(value)
        if bounds.axes == long
        else c.spread(source, [bounds.axes[long.index(a)] for a in axes], stored)
    )

    def cut() -> None:
        if by_rows := contiguous_bounds(c, masked):
            return _move_rows(c, op, src, masked, by_rows, None)
        _scatter(
            c,
            op,
            lambda at: c.get(src, c.position(src, stored, at if bounds.axes == long else _swapped(at, long))),
            _RARE,
        )

    _usually(c, lower, len(view.shape), lambda: _move_rows(c, op, src, view, bounds, None), cut)


def _scatter(c: SelectLowering, op: Op, value_at: Callable[[Index], Value], when: str = "") -> None:
    def if_kept(index: Index) -> None:
        c.when(c.lane(op.mask, index) if op.mask else None, lambda: store_lane(c, op, index, value_at(index)))

    c.each(op.pointer.shape, long_axes(op.pointer.shape), if_kept, note=f"{when}scalar loop (scatter)")


def _swapped(shape: tuple[Any, ...], pair: list[int]) -> tuple[Any, ...]:
    other = dict(zip(pair, pair[::-1]))
    return tuple(shape[other.get(axis, axis)] for axis in range(len(shape)))
