"""Loads and stores: one transfer for a rectangle, one for each row of a list of rows, or one for each lane."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import Op, Value, constant_of, mask_of, types
from tilewright.onchip.broadcasts import origin
from tilewright.onchip.lowering.bounds import Bounds, is_prefix
from tilewright.onchip.lowering.context import Index, label
from tilewright.onchip.lowering.selects import SelectLowering
from tilewright.onchip.lowering.vector import bit_pattern
from tilewright.onchip.steps import Number, Ref
from tilewright.passes.addresses import View, view_of
from tilewright.passes.affine import long_axes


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
    _move(c, op, replace(ref, valid=valid), c.lane(op.operands[0], corner), row_stride, unit)
    return valid


def _move(c: SelectLowering, op: Op, ref: Ref, address: Value, row_stride: Number, unit: str) -> None:
    scalars, through = [address, c.number(row_stride, types.i64)], c.origins[op.operands[0]]
    attrs = {"tag": op.attrs["tag"]} if "tag" in op.attrs else {}
    if op.name == "load":
        c.step("load", ref, scalars=scalars, unit=unit, reads=through, attrs=attrs)
    else:
        c.step("store", None, ref, scalars=scalars, unit=unit, writes=through, attrs=attrs)


def _move_rows(c: SelectLowering, op: Op, ref: Ref, view: View, bounds: Bounds, bits: int | None) -> None:
    """With `bits`, what is masked off is filled with them."""
    if is_block(view, bounds):
        valid = move_block(c, op, ref, view, bounds, op.name)
        if bits is not None:
            c.pad(ref, valid, bits)
        return

    def one_row(index: Index) -> None:
        row, valid = c.row(ref, c.linear(view.shape, index, bounds.axes[:-1])), (1, bounds.in_row(index))
        _move(c, op, replace(row, valid=valid), c.lane(op.operands[0], index), ref.cols, op.name)
        if bits is not None:
            c.pad(row, valid, bits)

    c.each(view.shape, bounds.axes[:-1], one_row)


def load_lane(c: SelectLowering, op: Op, index: Index) -> Value:
    def fetch() -> list[Value]:
        address, through = c.lane(op.operands[0], index), c.origins[op.operands[0]]
        return [
            c.returning(
                c.step("fetch", None, scalars=[address], unit="scalar", reads=through), op.result.dtype
            )
        ]

    if (mask := mask_of(op)) is None:
        return fetch()[0]
    return c.branch(c.lane(mask, index), fetch, lambda: [c.lane(op.operands[2], index)])[0]


def load(c: SelectLowering, op: Op) -> Ref:
    result, view = op.result, view_of(op, c.forms)
    bounds, long = contiguous_bounds(c, view), long_axes(view.shape)
    other = op.operands[2] if view.conditions else None
    bits = bit_pattern(constant_of(other), result.dtype) if other else None
    needs_select = other is not None and bits is None
    if bounds is None or (needs_select and not (c.has("select", result.dtype) and bounds.axes == long)):
        dst = c.allocate(label(result), result.dtype, result.shape)
        return c.lanewise(dst, result.shape, lambda index: load_lane(c, op, index), "gather")
    dst = c.allocate(label(result), result.dtype, [view.shape[axis] for axis in bounds.axes])
    _move_rows(c, op, dst, view, bounds, bits)
    if bounds.axes != long:
        return c.transposed(dst, label(result))
    return c.keep_prefix(view.conditions, dst, other) if other and needs_select else dst


def store(c: SelectLowering, op: Op) -> None:
    pointer, value, *_ = op.operands
    view, long, mask = view_of(op, c.forms), long_axes(value.shape), mask_of(op)
    if bounds := contiguous_bounds(c, view):
        source, axes = origin(value)
        src = (
            c.tile(value)
            if bounds.axes == long
            else c.spread(source, [bounds.axes[long.index(a)] for a in axes], _swapped(value.shape, long))
        )
        _move_rows(c, op, src, view, bounds, None)
        return

    def one_lane(index: Index) -> None:
        # Through a buffer: a scalar write would go to this core's cache, whose lines other cores share.
        lane = c.scratch("store", value.dtype, 1, 1)
        c.put(lane, 0, c.lane(value, index))
        _move(c, op, lane, c.lane(pointer, index), 1, "store")

    def if_kept(index: Index) -> None:
        c.when(c.lane(mask, index) if mask else None, lambda: one_lane(index))

    c.each(value.shape, long, if_kept, note="scalar loop (scatter)")


def _swapped(shape: tuple[int, ...], pair: list[int]) -> tuple[int, ...]:
    other = dict(zip(pair, pair[::-1]))
    return tuple(shape[other.get(axis, axis)] for axis in range(len(shape)))


def atomic_lane(c: SelectLowering, op: Op, index: Index) -> Value:
    through = c.origins[op.operands[0]]
    lanes = [c.lane(x, index) for x in op.operands]
    step = c.step(op.name, None, scalars=lanes, unit="scalar", reads=through, writes=through, attrs=op.attrs)
    return c.returning(step, op.result.dtype)
