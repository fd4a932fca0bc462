"""Slices and gathers of a part of an oversized axis: only that part is computed, or it is collected in a loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import origin, regroups
from tilewright.ir import Op, Rewriter, Value, types
from tilewright.onchip.retiling.axes import taken_count
from tilewright.onchip.retiling.pieces import Cone, Piece, flipped, resized
from tilewright.passes.slices import along


class Pick:
    def __init__(self, b: Rewriter, facts: Facts, op: Op, axis: int) -> None:
        self.b, self.facts, self.op, self.axis = b, facts, op, axis
        self.source, self.count = op.operands[0], taken_count(op, axis)
        self.extent, self.shape = self.source.shape[axis], resized(self.source.shape, axis, self.count)

    def alone(self, cone: Cone, ops: Sequence[Op]) -> Value | None:
        """The lanes that are taken, computed without the others, if they do not depend on those."""
        if cone.scans or cone.carried or any(op.name == "dot" for op in cone.cuts):
            return None
        b, step = self.b, 1
        if stretch := self._stretch():
            start, step = stretch
            piece = Piece(b, cone, start, self.count, extent=None)
            if self.op.name == "extract_slice" and self.count > 1:
                piece.multiple = self.facts.ranges.multiple(self.op.operands[1 + self.axis])
        elif (
            any(op.name in _NEED_A_START or regroups(op) for op in cone.cuts)
            or (line := self._line()) is None
        ):
            return None
        else:
            piece = Piece(b, cone, b.const(0, types.i32), self.count, extent=None, lanes=self._clamped(line))
        piece.emit(ops)
        b.loc, part = self.op.loc, piece.pieces[self.source, self.axis]
        return part if step == 1 else flipped(b, part, self.axis)

    def collect(self, piece: Piece, total: Value) -> Value:
        """Adds the lanes that lie in this piece to those found so far."""
        b, line = self.b, self._line()
        wanted = along(b, line, self.axis, self.shape) if line else b.new[self.op.operands[1]]
        at = b.value("sub", self._clamped(wanted), b.broadcast(piece.start, self.shape))
        found = b.value(
            "gather",
            piece.pieces[self.source, self.axis],
            b.binary("min", b.binary("max", at, 0), piece.size - 1),
            axis=self.axis,
        )
        is_here = b.value("and", b.binary("ge", at, 0), b.binary("lt", at, piece.size))
        return b.value("select", is_here, found, total)

    def result(self, part: Value) -> Value:
        """A slice may have other axes to cut."""
        b, op = self.b, self.op
        if op.name == "gather" or part.type.size == op.result.type.size:
            return b.reshape(part, op.result.shape)
        starts = [b.new[start] for start in op.operands[1:]]
        starts[self.axis] = b.const(0, types.i32)
        steps = resized(op.attrs["steps"], self.axis, 1)
        return b.value(op.name, part, *starts, **(op.attrs | {"steps": steps}))

    def _clamped(self, index: Value) -> Value:
        b = self.b
        wide = b.cast(index, types.i32) if index.dtype.bits < 32 else index
        return b.cast(b.binary("min", b.binary("max", wide, 0), self.extent - 1), types.i32)

    def _line(self) -> Value | None:
        """The positions along the axis, if they are the same in every row."""
        b, op = self.b, self.op
        if op.name == "gather":
            line, axes = origin(op.operands[1])
            is_shared = set(axes) <= {self.axis}
            return (
                b.broadcast(b.reshape(b.new[line], (line.type.size,)), (self.count,)) if is_shared else None
            )
        steps = b.binary("mul", b.arange(self.count), op.attrs["steps"][self.axis])
        return b.binary("add", steps, b.new[op.operands[1 + self.axis]])

    def _stretch(self) -> tuple[Value, int] | None:
        """The lowest position and the direction, if the positions are neighbours within the axis."""
        b, op, axis = self.b, self.op, self.axis
        given = op.operands[1 if op.name == "gather" else 1 + axis]
        low, high = self.facts.ranges[given]
        if op.name != "gather":
            if self.count == 1:
                return self._clamped(b.new[given]), 1
            fits = op.attrs["steps"][axis] == 1 and low >= 0 and high + self.count <= self.extent
            return (b.new[given], 1) if fits else None
        form, lane = self.facts.forms[given], Affine.index(given.shape, axis)
        for step in (1, -1):
            if (first := form - lane * Affine.number(step)).is_uniform and low >= 0 and high < self.extent:
                return self._evaluated(first + Affine.number(min(step * (self.count - 1), 0))), step
        return None

    def _evaluated(self, form: Affine) -> Value:
        b = self.b
        terms = (
            functools.reduce(
                functools.partial(b.value, "mul"),
                (b.cast(b.reshape(b.new[scalar], ()), types.i64) for scalar in scalars),
                b.const(coefficient, types.i64),
            )
            for (scalars, _), coefficient in form.terms.items()
        )
        return b.cast(
            functools.reduce(functools.partial(b.value, "add"), terms, b.const(0, types.i64)), types.i32
        )


_NEED_A_START = ("view", "view_mask", "extract_slice", "insert_slice")
