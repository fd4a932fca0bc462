"""Computes chosen lanes of a tile afresh, without the tile."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import regroups, source_position
from tilewright.ir import Block, Op, Rewriter, Value, types

_LARGEST = 256  # tiles in one computation


def _repeatable(op: Op | None) -> bool:
    if op is None or op.traits.writes or op.attrs.get("volatile"):
        return False
    is_lanewise = op.traits.elementwise or op.traits.reads or op.name == "arange"
    return is_lanewise or (op.traits.layout and not regroups(op))


def can_recompute(tiles: Sequence[Value]) -> bool:
    """Their loads are made again, so nothing may write what those read."""
    cone = closure(tiles, lambda v: v.op.operands if v.shape and v.op and _repeatable(v.op) else ())
    return len(cone) <= _LARGEST and all(not v.shape or _repeatable(v.op) for v in cone)


class LaneReader:
    """Reads lanes of the input's tiles into what a rewriter is building."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.b = rewriter
        self._numbers: dict[tuple[Block, int], Value] = {}
        self._known: dict[tuple[Block, Value, tuple[int, ...], tuple[Value | None, ...]], Value] = {}

    def index(self, n: Value | int) -> Value | None:
        """A number as part of a position, such that reads there are shared."""
        if isinstance(n, Value) or not n:
            return n or None
        if (self.b.block, n) not in self._numbers:
            self._numbers[self.b.block, n] = self.b.const(n, types.i32)
        return self._numbers[self.b.block, n]

    def at(self, value: Value, position: Sequence[Value | None], shape: tuple[int, ...] = ()) -> Value:
        """`position` has the index on each axis, as i32 values of this shape. None stands for 0."""
        position = tuple(index if extent > 1 else None for index, extent in zip(position, value.shape))
        key = (self.b.block, value, shape, position)
        if key not in self._known:
            self._known[key] = self._compute(value, position, shape)
        return self._known[key]

    def _compute(self, value: Value, position: Sequence[Value | None], shape: tuple[int, ...]) -> Value:
        b, op = self.b, value.op
        if not value.shape or op is None:
            return b.broadcast(b.new[value], shape)
        if op.name == "arange":
            start = b.const(op.attrs["start"], value.dtype, shape)
            return b.value("add", position[0], start) if position[0] else start
        if op.traits.layout:
            return self.at(op.operands[0], source_position(op, position, None), shape)
        return b.value(op.name, *(self.at(x, position, shape) for x in op.operands), **op.attrs)
