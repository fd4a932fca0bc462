"""Finds addresses and masks that go in runs: stretches of lanes over which an address keeps one step.

`//`, `%`, `min`, `where` and comparisons of indices end a run and begin the next. Where that happens is known only
at run time, but one lane's values tell how long its run lasts.
"""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.analysis.lanes import axis_mapping
from tilewright.ir import Op, Value, constant_of, types

Line = tuple[Value, int]  # the lanes of a tile along one of its axes

_LARGEST = 64  # ops, past which working out a run costs more than it saves
_PIECEWISE = ("arange", "add", "sub", "mul", "addptr", "min", "max", "abs", "select", "cast", "hint")


def divisor_of(op: Op) -> int | None:
    """The power of two by which a shift or a bit mask divides, rounding down."""
    number = constant_of(op.operands[1]) if op.name in ("shr", "and") else None
    if number is None or op.result.dtype.is_bool():
        return None
    if op.name == "shr":
        return 1 << number if 0 <= number < op.result.dtype.bits - 1 else None
    return number + 1 if 0 <= number < op.result.dtype.highest and not number & (number + 1) else None


class Runs:
    def __init__(self) -> None:
        self._varies: dict[Line, bool] = {}

    def sources(self, value: Value, axis: int) -> list[Line]:
        """The lines of its operands from which a line is computed lane for lane. Empty if there are none."""
        op = value.op
        if op and op.traits.layout and (moves := axis_mapping(op)) is not None:
            return [(op.operands[0], old) for old, new in moves.items() if new == axis]
        return [(x, axis) for x in op.operands] if op and op.traits.elementwise else []

    def varies(self, value: Value, axis: int) -> bool:
        """False where the lanes along this axis are surely copies of each other."""
        pending = [(value, axis)]  # a stack, because unrolled kernels chain deeper than Python recurses
        while pending:
            tile, along = line = pending[-1]
            sources = self.sources(*line) if line not in self._varies else []
            if missing := [source for source in sources if source not in self._varies]:
                pending += missing
            elif pending.pop() not in self._varies:
                is_leaf = not sources and not tile.made_by("broadcast")
                self._varies[line] = tile.shape[along] > 1 and (
                    is_leaf or any(map(self._varies.get, sources))
                )
        return self._varies[value, axis]

    def cone(self, roots: Iterable[Value], axis: int) -> set[Line] | None:
        """The varying lines from which these tiles are computed, if each of them goes in runs."""
        found: set[Line] = set()
        pending = [(root, axis) for root in roots]
        while pending:
            line = pending.pop()
            if line not in found and self.varies(*line):
                if len(found) == _LARGEST or not self._keeps_runs(*line):
                    return None
                found.add(line)
                pending += self.sources(*line)
        return found

    def _keeps_runs(self, value: Value, axis: int) -> bool:
        op = value.op
        if op is None or not (value.dtype.is_ptr() or value.dtype in (types.i1, types.i32, types.i64)):
            return False
        if op.traits.layout:
            return axis_mapping(op) is not None
        if op.name in ("quot", "rem"):
            return not self.varies(op.operands[1], axis)
        if op.name == "shl":
            return constant_of(op.operands[1]) in range(value.dtype.bits)
        if op.name in ("and", "or", "xor", "shr"):
            return value.dtype.is_bool() or divisor_of(op) is not None
        return op.traits.compares or op.name in _PIECEWISE
