"""Lets a loop carry one scalar where it carried a pointer or offset tile that moves as a whole.

The tile is then its first value plus that scalar, which the address analysis can see through.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Op, Rewriter, Value, splat_source, types

Steps = list[tuple[str, Value]]  # "add" or "sub", and a scalar


def carry_offsets(function: Function) -> Function:
    """Takes simplified IR. Each round frees one more level of nested loops."""
    while any(_moving_slots(op) for op in function.walk()):
        function = _Carrier().run(function)
    return function


def _steps(last: Value, first: Value) -> Steps | None:
    """The uniform amounts that take `first` to `last`."""
    steps: Steps = []
    while last is not first:
        op = last.made_by("addptr", "add", "sub")
        if op is None:
            return None
        swapped = op.name == "add" and splat_source(op.operands[1]) is None
        last, amount = reversed(op.operands) if swapped else op.operands
        if (scalar := splat_source(amount)) is None:
            return None
        steps.append(("sub" if op.name == "sub" else "add", scalar))
    return steps


def _moving_slots(op: Op) -> dict[int, Steps]:
    if op.name != "for":
        return {}
    slots = enumerate(zip(op.carried, op.body.yields))
    found = {
        k: _steps(last, first) for k, (first, last) in slots if first.shape and not first.dtype.is_floating()
    }
    return {slot: steps for slot, steps in found.items() if steps}


class _Carrier(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        moving = _moving_slots(op)
        if not moving:
            return self.copy(op, operands)
        body, initial = op.body, operands[3:]

        def restored(carried: Sequence[Value]) -> list[Value]:
            return [
                self.binary("addptr" if first.dtype.is_ptr() else "add", first, now) if k in moving else now
                for k, (first, now) in enumerate(zip(initial, carried))
            ]

        def iteration(index: Value, *carried: Value) -> list[Value]:
            following = self.inline(body, [index, *restored(carried)])
            for slot, steps in moving.items():
                following[slot] = carried[slot]
                for name, scalar in steps:
                    step = self.cast(self.new[scalar], carried[slot].dtype)
                    following[slot] = self.value(name, following[slot], step)
            return following

        start = [
            self.const(0, types.i64 if v.dtype.is_ptr() else v.dtype) if k in moving else v
            for k, v in enumerate(initial)
        ]
        results = self.loop(operands[:3], start, iteration, **op.attrs)
        self.block.ops[-1].loc = self.loc = op.loc
        return restored(results)
