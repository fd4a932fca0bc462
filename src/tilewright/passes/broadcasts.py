"""Moves broadcasts after elementwise work, so that no tile is larger than what varies in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.analysis.lanes import axis_mapping
from tilewright.ir import Function, Op, Rewriter, Value, splat_source


def delay_broadcasts(function: Function) -> Function:
    return _Delayer().run(function)


def _unrepeated(value: Value) -> Value:
    while op := value.made_by("broadcast"):
        value = op.operands[0]
    return splat_source(value) or value


class _Delayer(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "hint":
            return operands
        if op.traits.elementwise and op.name != "addptr":
            sources = [_unrepeated(x) for x in operands]
            shape = np.broadcast_shapes(*(x.shape for x in sources))
            if shape != op.result.shape:
                (small,) = self.copy(op, [self.broadcast(x, shape) for x in sources])
                small.name = op.result.name
                return [self.broadcast(small, op.result.shape)]
        elif op.name == "reshape" and (source := _unrepeated(operands[0])) is not operands[0]:
            if not source.shape:
                return [self.broadcast(source, op.result.shape)]
            if (moves := axis_mapping(op)) is not None:
                extents = {new: source.shape[old] for old, new in moves.items()}
                small = self.reshape(source, [extents.get(axis, 1) for axis in range(len(op.result.shape))])
                return [self.broadcast(small, op.result.shape)]
        return self.copy(op, operands)
