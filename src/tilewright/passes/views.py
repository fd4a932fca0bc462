"""Writes views out as pointer arithmetic and comparisons, for whatever has no use for the view itself."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tilewright.analysis.ranges import Ranges
from tilewright.ir import Function, Op, Rewriter, Value, types


def expand_views(function: Function, keep: Collection[Op] = ()) -> Function:
    expanded = {op for op in function.walk() if op.name in ("view", "view_mask") and op not in keep}
    return _Expander(expanded, Ranges(function)).run(function) if expanded else function


class _Expander(Rewriter):
    def __init__(self, expanded: set[Op], ranges: Ranges) -> None:
        super().__init__()
        self.expanded, self.ranges = expanded, ranges

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.expanded:
            return self.copy(op, operands)
        block, rank = op.attrs["block"], len(op.attrs["block"])
        lines = [tuple(n if k == axis else 1 for k, n in enumerate(block)) for axis in range(rank)]
        indices = [
            self.value("add", self.broadcast(at, line), self.cast(self.iota(line, axis), types.i64))
            for axis, (at, line) in enumerate(zip(operands[-rank:], lines))
        ]
        if op.name == "view":
            steps = [
                self.binary("mul", index, stride) for index, stride in zip(indices, operands[1 + rank :])
            ]
            return [functools.reduce(functools.partial(self._grown, "addptr"), steps, operands[0])]
        tests = [self._inside(indices[a], op.operands[rank + a], operands[a]) for a in op.attrs["axes"]]
        return [self.broadcast(functools.reduce(functools.partial(self._grown, "and"), tests), block)]

    def _grown(self, name: str, a: Value, b: Value) -> Value:
        shape = tuple(map(max, a.shape or b.shape, b.shape))
        return self.value(name, self.broadcast(a, shape), self.broadcast(b, shape))

    def _inside(self, index: Value, offset: Value, extent: Value) -> Value:
        below = self.binary("lt", index, extent)
        if self.ranges[offset].low >= 0:
            return below
        # A block that starts at a multiple of its size lies wholly on one side of 0.
        is_whole = self.ranges.multiple(offset) >= index.type.size
        return self.binary("and", below, self.binary("ge", self.new[offset] if is_whole else index, 0))
