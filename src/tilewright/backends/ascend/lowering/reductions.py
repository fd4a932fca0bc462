"""Operations along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.analysis.lanes import long_axes
from tilewright.backends.ascend.lowering.context import Index, label, with_axis
from tilewright.backends.ascend.lowering.vector import VectorLowering, as_column
from tilewright.ir import Op, Value, types
from tilewright.ir.arithmetic import identity_of
from tilewright.onchip.steps import Number, Ref, round_up

Combine = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


def reduce_on_vector_unit(c: VectorLowering, op: Op) -> Ref | None:
    (x,), kind, axis = op.operands, op.attrs["kind"], op.attrs["axis"]
    long, dst = long_axes(x.shape), c.allocate(label(op.result), x.dtype, op.result.shape)
    if kind not in ("add", "max", "min") or axis not in long:
        return None
    if axis == long[-1]:
        if not (c.has("reduce_rows", x.dtype) and dst.dense):
            return None
        src = c.tile(x)
        scratch = c.scratch("reduction", x.dtype, *_scratch_shape(c, kind, src))
        if src.rows * x.dtype.itemsize % c.target.alignment == 0:
            c.step(f"{kind}_of_rows", as_column(dst, src.rows), src, scratch=[scratch])
            return dst
        # A column must fill whole blocks, so here each result gets a block of its own first.
        spaced = dst if src.rows == 1 else c.scratch("reduction", x.dtype, src.rows, 2)
        c.step(f"{kind}_of_rows", replace(spaced, cols=1), src, scratch=[scratch])
        if spaced is not dst:
            c.repeat(src.rows, lambda i: c.put(dst, i, c.get(spaced, c.compute("mul", i, spaced.pitch))))
        return dst
    if not c.has("reduce_columns", x.dtype):
        return None
    src, extent = c.tile(x), x.shape[axis]
    groups = math.prod(x.shape[:axis])
    width = src.rows // (groups * extent) * src.pitch

    def one_group(group: Number) -> None:
        out = c.row(replace(dst, cols=width, pitch=width), group)
        lines = replace(src, rows=extent, cols=width, pitch=width, at=c.compute("mul", group, extent * width))
        c.step(f"{kind}_of_columns", out, lines)

    c.repeat(groups, one_group)
    return dst


def _scratch_shape(c: VectorLowering, kind: str, src: Ref) -> tuple[int, int]:
    """A sum first adds the halves of each row; an extreme folds each row into one vector."""
    lanes = c.target.vector_bytes // src.dtype.itemsize
    if src.cols <= lanes or not src.dtype.is_floating():
        return 1, lanes
    return src.rows, round_up(src.cols // 2, lanes) if kind == "add" or src.rows >= 8 else lanes


def fold_lane_by_lane(c: VectorLowering, op: Op, combine: Combine) -> list[Ref]:
    """Any reduction or scan."""
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    outputs = [c.allocate(label(r), r.dtype, r.shape) for r in op.results]
    scans, note = op.name.startswith("scan"), f"scalar loop ({op.name} on {op.operands[0].dtype})"

    def write(index: Index, values: Sequence[Value]) -> None:
        for ref, value in zip(outputs, values):
            c.put(ref, c.position(ref, op.results[0].shape, index), value)

    def one_line(index: Index) -> None:
        def next_lane(i: Value, *so_far: Value) -> list[Value]:
            i.name, at = "i", with_axis(index, axis, i)
            values = combine(so_far, [c.lane(x, at) for x in op.operands])
            if scans:
                write(at, values)
            return values

        first = [c.lane(x, index) for x in op.operands]
        if op.name == "reduce":
            first = combine([c.number(identity_of(op.attrs["kind"], first[0].dtype), first[0].dtype)], first)
        if scans:
            write(index, first)
        if shape[axis] > 1:
            first = c.loop(
                [c.number(n) for n in (1, shape[axis], 1)], first, next_lane, per_lane=True, note=note
            )
        if not scans:
            write(index[:axis] + index[axis + 1 :], first)

    c.each(shape, [a for a in long_axes(shape) if a != axis], one_line)
    return outputs


def sort(c: VectorLowering, op: Op) -> Ref:
    """Counts the lanes that go before each lane."""
    (x,), shape = op.operands, op.result.shape
    dst, last = c.allocate(label(op.result), x.dtype, shape), shape[-1] - 1

    def key(index: Index) -> Value:
        lane = c.lane(x, index)
        return c.cast(lane, types.fp32) if x.dtype.is_floating() and x.dtype.bits < 32 else lane

    def precedes(a: Value, b: Value) -> Value:  # NaN goes last
        return c.value("or", c.value("lt", a, b), c.value("and", c.value("eq", a, a), c.value("ne", b, b)))

    def place(index: Index) -> None:
        own = key(index)

        def count(j: Value, rank: Value) -> list[Value]:
            other, earlier = key((*index[:-1], j)), c.value("lt", j, c.number(index[-1]))
            tie = c.value("select", precedes(own, other), c.number(False, types.i1), earlier)
            return [c.value("add", rank, c.cast(c.value("or", precedes(other, own), tie), types.i32))]

        (rank,) = c.loop([c.number(n) for n in (0, shape[-1], 1)], [c.number(0)], count, per_lane=True)
        rank = c.value("sub", c.number(last), rank) if op.attrs["descending"] else rank
        c.put(dst, c.position(dst, shape, (*index[:-1], rank)), c.lane(x, index))

    c.each(shape, long_axes(shape), place, note="scalar loop (sort)")
    return dst


def histogram(c: VectorLowering, op: Op) -> Ref:
    (x,), dst = op.operands, c.allocate(label(op.result), types.i32, op.result.shape)
    c.fill(dst, c.number(0))

    def count(index: Index) -> None:
        found = c.lane(x, index)
        inside = c.value("and", c.binary("ge", found, 0), c.binary("lt", found, op.attrs["bins"]))
        c.when(inside, lambda: c.put(dst, found, c.binary("add", c.get(dst, found), 1)))

    c.each(x.shape, long_axes(x.shape), count, note="scalar loop (histogram)")
    return dst
