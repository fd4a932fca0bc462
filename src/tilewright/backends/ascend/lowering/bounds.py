"""Reads a mask as the number of leading lanes that it keeps in each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.masks import Condition
from tilewright.backends.ascend.lowering.context import Context, Index
from tilewright.ir import Value, types
from tilewright.ir.arithmetic import as_number
from tilewright.onchip.steps import Number


def is_prefix(condition: Condition, axis: int) -> bool:
    """Whether it keeps a prefix of each row along `axis`, if only the whole row or none of it."""
    return condition.ends(axis) or not condition.varies_along(axis)


@dataclass(frozen=True)
class Bounds:
    c: Context
    conditions: Sequence[Condition]  # each a prefix along the last of the axes
    shape: tuple[int, ...]
    axes: Sequence[int]  # the long ones, in the order in which they are stored

    @property
    def is_rectangle(self) -> bool:
        def bounds_one_axis(condition: Condition) -> bool:
            varying = [axis for axis in self.axes if condition.varies_along(axis)]
            return len(varying) <= 1 and all(is_prefix(condition, axis) for axis in varying)

        return len(self.axes) <= 2 and all(map(bounds_one_axis, self.conditions))

    def rectangle(self) -> tuple[Number, Number]:
        """The rows and columns that are kept."""
        corner = (0,) * len(self.shape)
        of_rows = [c for c in self.conditions if len(self.axes) == 2 and c.varies_along(self.axes[0])]
        of_columns = [c for c in self.conditions if not any(c is other for other in of_rows)]
        rows = self._kept(of_rows, self.axes[0], corner) if len(self.axes) == 2 else 1
        return rows, self._kept(of_columns, self.axes[-1], corner)

    def in_row(self, index: Index) -> Number:
        return self._kept(self.conditions, self.axes[-1], index)

    def _kept(self, conditions: Sequence[Condition], axis: int, index: Index) -> Number:
        c, i64 = self.c, types.i64
        count: Number = self.shape[axis]
        for condition in conditions:
            if condition.varies_along(axis):
                sides = condition.comparison
                assert sides is not None
                low, high = (self._side(x, condition, index) for x in (sides.low, sides.high))
                if isinstance(low, int) and isinstance(high, int):
                    count = c.compute(
                        "min", min(max(high - low + sides.inclusive, 0), self.shape[axis]), count, i64
                    )
                    continue
                low, high = c.number(low, i64), c.number(high, i64)
                # The difference of two ordered numbers always fits an unsigned one.
                room = c.compute("min", c.value("sub", high, low), self.shape[axis], types.u64)
                count = c.compute("min", c.compute("add", room, int(sides.inclusive), i64), count, i64)
                holds = c.value("le", low, high)
            else:
                holds = lane_of(c, condition.value, condition, index)
            count = c.value("select", holds, c.number(count, i64), c.number(0, i64))
        return c.number(count) if isinstance(count, Value) else count

    def _side(self, side: Value, condition: Condition, index: Index) -> Number:
        """In its own type. One that is computed from stored tiles comes from its form, and so need not be stored."""
        c = self.c
        exact = c.evaluate(c.facts.forms[side].moved(condition.axes), index)
        if isinstance(exact, int):
            return as_number(exact, side.dtype)
        return lane_of(c, side, condition, index) if side in c.indexlike else c.number(exact, side.dtype)


def lane_of(c: Context, value: Value, condition: Condition, index: Index) -> Value:
    """The condition, or one of its sides, at a position of the mask."""
    return c.lane(value, tuple(condition.position(index, 0)))
