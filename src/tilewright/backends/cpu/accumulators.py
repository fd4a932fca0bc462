"""Reduces inside a loop what a kernel gathers in a whole tile, only to reduce it afterwards.

A GPU keeps that tile in registers. A CPU would read and write it in every iteration.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.backends.cpu.storage import adjacent_axis, last_long_axis
from tilewright.ir import Function, Op, Rewriter, Value, constant_of, types
from tilewright.ir.arithmetic import identity_of

_KINDS = ("add", "max", "min", "and", "or")
_WORTH_A_FOLD = 128  # lanes of a row


@dataclass(frozen=True)
class _Accumulator:
    reduction: Op
    part: Value  # what an iteration brings
    mask: Value | None


def reduce_early(function: Function, reorders_floats: bool) -> Function:
    facts = Facts(function)
    loops = (op for op in function.walk() if op.name == "for")
    found = {
        (loop, slot): accumulator
        for loop in loops
        for slot, result in enumerate(loop.results)
        if (accumulator := _accumulator(loop, slot, facts))
        and (
            reorders_floats or not result.dtype.is_floating() or accumulator.reduction.attrs["kind"] != "add"
        )
    }
    return _Reducer(found).run(function) if found else function


def _lane_axis(loop: Op, shape: tuple[int, ...], facts: Facts) -> int:
    loads = [op for op in loop.body.ops if op.name == "load" and op.result.shape == shape]
    return adjacent_axis(facts.view(loads[0])) if loads else last_long_axis(shape)


def _accumulator(loop: Op, slot: int, facts: Facts) -> _Accumulator | None:
    uses = facts.uses
    carried, updated, users = loop.carried[slot], loop.body.yields[slot], uses.users(loop.results[slot])
    if len(users) != 1 or not isinstance(reduction := users[0], Op) or reduction.name != "reduce":
        return None
    kind, axis, mask = reduction.attrs["kind"], reduction.attrs["axis"], None
    if axis == _lane_axis(loop, carried.shape, facts) and carried.shape[axis] < _WORTH_A_FOLD:
        return None
    if (select := updated.made_by("select")) and select.operands[2] is carried and uses.count(updated) == 1:
        mask, updated = select.operands[:2]
    step = updated.made_by(kind)
    if kind not in _KINDS or not step or step.attrs.get("rounded") or carried not in step.operands:
        return None
    if uses.count(updated) != 1 or uses.count(carried) != 1 + (mask is not None):
        return None
    return _Accumulator(reduction, step.operands[step.operands[0] is carried], mask)


class _Reducer(Rewriter):
    def __init__(self, found: dict[tuple[Op, int], _Accumulator]) -> None:
        super().__init__()
        self.found, self.done = found, {accumulator.reduction for accumulator in found.values()}

    def _reduced(self, tile: Value, like: Op) -> Value:
        number, is_sum = constant_of(tile), like.attrs["kind"] == "add"
        if number == 0 or (number is not None and number == number and not is_sum):
            total = self.const(number, tile.dtype, like.result.shape)
        else:
            total = self.value("reduce", tile, **like.attrs)
        # One sum takes what many lanes shared, so it needs more bits.
        return (
            self.cast(total, types.fp64)
            if is_sum and total.dtype is types.fp32 and not total.shape
            else total
        )

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.done:
            return [self.cast(operands[0], op.result.dtype)]
        slots = {k: self.found[op, k] for k in range(len(op.results)) if (op, k) in self.found}
        if not slots:
            return self.copy(op, operands)
        initial = operands[3:]

        def iteration(index: Value, *carried: Value) -> list[Value]:
            # The old update is left without a use.
            stand_ins = [initial[k] if k in slots else now for k, now in enumerate(carried)]
            following = self.inline(op.body, [index, *stand_ins])
            for k, accumulator in slots.items():
                part, kind = self.new[accumulator.part], accumulator.reduction.attrs["kind"]
                if accumulator.mask:
                    nothing = self.const(identity_of(kind, part.dtype), part.dtype, part.shape)
                    part = self.value("select", self.new[accumulator.mask], part, nothing)
                following[k] = self.value(kind, carried[k], self._reduced(part, accumulator.reduction))
            return following

        start = [self._reduced(x, slots[k].reduction) if k in slots else x for k, x in enumerate(initial)]
        results = self.loop(operands[:3], start, iteration, **op.attrs)
        self.block.ops[-1].loc = self.loc = op.loc
        return results
