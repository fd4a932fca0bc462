"""Slices, gathers and running totals across rows: whole rows are copied, and lanes are picked by `TGATHER`."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.lanes import long_axes, origin
from tilewright.analysis.ranges import Ranges
from tilewright.backends.ascend.lowering.context import Index, label, with_axis
from tilewright.backends.ascend.lowering.vector import VectorLowering, as_bits
from tilewright.ir import Op, Value, types
from tilewright.ir.ops import sliced_axes
from tilewright.onchip.steps import Number, Ref, round_up


def _parts(op: Op) -> tuple[Value, Value, list[Value]]:
    """The whole tile, the slice, and where that starts."""
    if op.name == "extract_slice":
        return op.operands[0], op.result, op.operands[1:]
    return op.operands[0], op.operands[1], op.operands[2:]


def is_in_rows(op: Op, ranges: Ranges, alignment: int) -> bool:
    """Whether a slice is one lane that is taken out, or else aligned stretches of rows that lie within the tile."""
    whole, part, starts = _parts(op)
    if part.type.size == 1:
        return op.name == "extract_slice"
    last, size = long_axes(whole.shape)[-1], whole.dtype.itemsize
    if last not in sliced_axes(op):
        return True
    count, start = part.shape[last], ranges[starts[last]]
    fits = start.low >= 0 and start.high + count <= whole.shape[last]
    is_exact = op.name == "extract_slice" or count * size % alignment == 0 or size in (2, 4)
    is_aligned = ranges.multiple(starts[last]) * size % alignment == 0
    return count > 1 and op.attrs["steps"][last] == 1 and fits and is_aligned and is_exact


def _clamped(c: VectorLowering, position: Number, extent: int) -> Number:
    return c.compute("min", c.compute("max", position, 0), extent - 1)


def _row(c: VectorLowering, ref: Ref, shape: tuple[int, ...], index: Index) -> Ref:
    return c.row(ref, c.linear(shape, index, long_axes(shape)[:-1]))


def _places(c: VectorLowering, op: Op, index: Index) -> dict[int, Number]:
    """Where a lane of the slice lies in the whole tile, along each axis that is sliced."""
    starts, steps = _parts(op)[2], op.attrs["steps"]
    return {
        axis: c.compute("add", c.scalars[starts[axis]], c.compute("mul", index[axis], steps[axis]))
        for axis in sliced_axes(op)
    }


def _stretch(c: VectorLowering, ref: Ref, shape: tuple[int, ...], index: Index, like: Ref) -> Ref:
    row = _row(c, ref, shape, index)
    at = c.compute("add", row.at, index[long_axes(shape)[-1]])
    return replace(row, at=at, cols=like.cols, pitch=round_up(like.cols, 32 // ref.dtype.itemsize))


def _copy_row(c: VectorLowering, dst: Ref, src: Ref) -> None:
    """With the padding up to a whole block."""
    c.step("copy", _in_words(c, dst), _in_words(c, src))


def _in_words(c: VectorLowering, ref: Ref) -> Ref:
    return replace(as_bits(ref), at=c.compute("mul", ref.at, max(ref.dtype.itemsize // 4, 1)))


def extract_slice(c: VectorLowering, op: Op) -> Ref | Value:
    whole, part, _ = _parts(op)

    def source(index: Index) -> Index:
        places = {axis: _clamped(c, at, whole.shape[axis]) for axis, at in _places(c, op, index).items()}
        return tuple(places.get(axis, at) for axis, at in enumerate(index))

    if part.type.size == 1:
        return c.lane(whole, source((0,) * len(whole.shape)))
    src, dst = c.tile(whole), c.allocate(label(part), part.dtype, part.shape)

    def one_row(index: Index) -> None:
        _copy_row(c, _row(c, dst, part.shape, index), _stretch(c, src, whole.shape, source(index), dst))

    c.each(part.shape, long_axes(part.shape)[:-1], one_row)
    return dst


def insert_slice(c: VectorLowering, op: Op) -> Ref:
    whole, part, _ = _parts(op)
    src, last = c.tile(part), long_axes(whole.shape)[-1]
    dst = c.copy(c.allocate(label(op.result), whole.dtype, whole.shape), c.tile(whole))
    is_ragged = last in sliced_axes(op) and src.cols != src.pitch

    def one_row(index: Index) -> None:
        places, inside = _places(c, op, index), c.number(True, types.i1)
        for axis in places.keys() - {last}:
            holds = c.value(
                "eq", *map(c.number, (places[axis], _clamped(c, places[axis], whole.shape[axis])))
            )
            inside = c.value("and", inside, holds)
        at = tuple(places.get(axis, position) for axis, position in enumerate(index))
        to, row = _stretch(c, dst, whole.shape, at, src), _row(c, src, part.shape, index)
        if is_ragged:
            c.when(inside, lambda: c.step("move", as_bits(to), as_bits(row)))
        else:
            c.when(inside, lambda: _copy_row(c, to, row))

    c.each(part.shape, long_axes(part.shape)[:-1], one_row)
    return dst


def gather(c: VectorLowering, op: Op) -> Ref | None:
    (x, index), axis, shape = op.operands, op.attrs["axis"], op.result.shape
    long, (line, varying) = long_axes(shape), origin(index)
    if long_axes(x.shape)[-1:] != long[-1:] or (
        long[-1] in varying if axis != long[-1] else not picks(index, x)
    ):
        return None
    src, dst = c.tile(x), c.allocate(label(op.result), x.dtype, shape)
    if axis != long[-1]:

        def chosen_row(at: Index) -> None:
            wide = c.compute(
                "min", c.compute("max", c.lane(index, at), 0, types.i64), x.shape[axis] - 1, types.i64
            )
            _copy_row(c, _row(c, dst, shape, at), _row(c, src, x.shape, with_axis(at, axis, c.number(wide))))

        c.each(shape, long[:-1], chosen_row)
        return dst
    is_shared = varying == (axis,)
    wanted = c.tile(line if is_shared else index)
    for name, bound in (("max", 0), ("min", x.shape[axis] - 1)):
        wanted, before = c.like(wanted, "(gather)"), wanted
        c.step(name, wanted, before, scalars=[c.number(bound)], in_place=True)

    def one_row(at: Index) -> None:
        lanes = wanted if is_shared else _row(c, wanted, shape, at)
        c.pick(_row(c, dst, shape, at), _row(c, src, x.shape, at), lanes)

    c.each(shape, long[:-1], one_row)
    return dst


def picks(index: Value, x: Value) -> bool:
    return index.dtype is types.i32 and x.dtype.itemsize in (2, 4)


def scan_across_rows(c: VectorLowering, op: Op) -> Ref | None:
    """Each row is combined with the one before it."""
    (x,), kind, axis = op.operands, op.attrs["kind"], op.attrs["axis"]
    long = long_axes(x.shape)
    is_plain = kind in ("add", "mul") or not x.dtype.is_floating()  # an extreme must not meet NaN
    if axis not in long[:-1] or not is_plain or kind in ("and", "or") or not c.has(kind, x.dtype):
        return None
    dst = c.copy(c.allocate(label(op.result), x.dtype, x.shape), c.tile(x))

    def one_row(index: Index) -> None:
        row = _row(c, dst, x.shape, with_axis(index, axis, c.compute("add", index[axis], 1)))
        c.step(kind, row, row, _row(c, dst, x.shape, index))

    c.each((*x.shape[:axis], x.shape[axis] - 1, *x.shape[axis + 1 :]), long[:-1], one_row)
    return dst
