"""Reads a mask as the number of leading lanes that it keeps in each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import Value, types
from tilewright.onchip.lowering.context import Context, Index
from tilewright.onchip.steps import Number
from tilewright.passes.addresses import Condition


def is_prefix(condition: Condition, axis: int) -> bool:
    """Whether it keeps a prefix of each row along `axis`, if only the whole row or none of it."""
    if condition.slack is not None and condition.slack.constant_stride(axis) == -1:
        return True
    return not condition.varies_along(axis)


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
        c = self.c
        count: Number = self.shape[axis]
        for condition in conditions:
            if condition.varies_along(axis):
                assert condition.slack is not None
                limit = c.compute("max", c.evaluate(condition.slack, index), 0, types.i64)
                count = c.compute("min", limit, count, types.i64)
            else:
                value = condition.value
                at = tuple(
                    index[condition.axes[a]] if a in condition.axes else 0 for a in range(len(value.shape))
                )
                count = c.value(
                    "select", c.lane(value, at), c.number(count, types.i64), c.number(0, types.i64)
                )
        return c.number(count) if isinstance(count, Value) else count
