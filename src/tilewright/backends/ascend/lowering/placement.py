"""Decides which matrix products the matrix core can run.

That core repeats the kernel's scalar code, but sees nothing of what the vector core holds or has written.
"""

from __future__ import annotations

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import depending_on
from tilewright.backends.ascend.lowering.context import VECTOR_ONLY
from tilewright.ir import Op, Value
from tilewright.targets import ChipTarget


class Placement:
    def __init__(self, facts: Facts, target: ChipTarget) -> None:
        self.unit, self.facts, self.uses, self.block_of = (
            target.matrix,
            facts,
            facts.uses,
            facts.order.block_of,
        )
        dots = [op for op in facts.order.start if op.name == "dot"]
        self._writers = [op for op in facts.footprint.accesses if op.traits.writes]
        own = (v for op in facts.order.start if dots for v in self._of_vector_core(op))
        self.hidden = depending_on(
            facts.function.body, own
        )  # what only the vector core can compute, or steer
        self.on_vector_core = {op: reason for op in dots if (reason := self._obstacle(op))}
        self.on_matrix_core = {op for op in dots if op not in self.on_vector_core}

    def _of_vector_core(self, op: Op) -> list[Value]:
        if op.traits.control:
            return [name for slot in op.slots for name in slot.names if name.type.size > 1]
        if op.name == "load":
            order, footprint = self.facts.order, self.facts.footprint
            hidden = op.result.type.size > 1 or any(
                order.may_follow(op, w) or footprint.through(op) & footprint.through(w) for w in self._writers
            )
        elif op.traits.elementwise:
            hidden = op.name in VECTOR_ONLY or (op.result.type.size > 1 and op.result.dtype.is_floating())
        else:
            hidden = not (op.traits.layout or op.traits.asks_grid or op.name in ("const", "arange"))
        return op.results if hidden else []

    def _obstacle(self, dot: Op) -> str:
        a, _, acc = dot.operands
        if self.unit is None:
            return "the target has no matrix unit"
        if not dot.attrs.get("use_cube", True):
            return "as asked"
        if self.unit.types.get(a.dtype.name) != acc.dtype.name:
            return f"the matrix unit does not multiply {a.dtype} into {acc.dtype}"
        if len(a.shape) == 3:
            return "it has a batch axis"
        return "the vector core steers the loop or branch around it" if dot in self.hidden else ""

    def is_consumed_by(self, value: Value, user: Op) -> bool:
        """Whether `user` may overwrite the value, being its only use and running once for each."""
        return self.uses.count(value) == 1 and self.block_of.get(value) is self.block_of.get(user)

    def accumulates(self, loop: Op, slot: int) -> bool:
        """Whether a loop does nothing to a carried tile but add products of the matrix core to it."""
        if loop.name != "for":
            return False
        body = loop.body
        value = body.yields[slot]
        while (op := value.op) and self.uses.count(value) == 1 and self.block_of.get(value) is body:
            if op in self.on_matrix_core:
                value = op.operands[2]
            elif op.name == "for" and self.accumulates(op, op.results.index(value)):
                value = op.initial[op.results.index(value)]
            else:
                return False
        return value is loop.carried[slot] and value is not body.yields[slot] and self.uses.count(value) == 1

    def as_operand(self, loaded: Value) -> Value | None:
        """What the matrix core multiplies, if that is all that becomes of this load: itself, or its transpose."""
        users = self.uses.users(loaded)
        if len(users) == 1 and isinstance(users[0], Op) and users[0].attrs.get("order") == (1, 0):
            loaded, users = users[0].result, self.uses.users(users[0].result)
        multiplied = all(
            isinstance(u, Op) and u in self.on_matrix_core and u.operands[2] is not loaded for u in users
        )
        return loaded if users and multiplied else None
