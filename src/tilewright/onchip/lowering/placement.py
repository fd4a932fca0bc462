"""Decides which matrix products the matrix core can run.

That core repeats the kernel's scalar code, but sees nothing of what the vector core holds or has written.
"""

from __future__ import annotations

from tilewright.ir import OPS, Block, Function, Op, Value, carried_slots
from tilewright.onchip.legalize import count_uses
from tilewright.onchip.lowering.context import VECTOR_ONLY
from tilewright.passes.addresses import accessed_parameters, pointer_origins
from tilewright.targets import ChipTarget


class Placement:
    def __init__(self, function: Function, target: ChipTarget) -> None:
        self.unit = target.matrix
        self.on_vector_core: dict[Op, str] = {}  # the other products, with the reason
        self.on_matrix_core: set[Op] = set()
        self.hidden: set[Value | Op] = set()  # what only the vector core can compute, or steer
        self.users: dict[Value, list[Op]] = {}
        self.block_of: dict[Value | Op, Block] = {}
        self.uses = count_uses(function.body)
        if any(op.name == "dot" for op in function.walk()):
            self._written, self._origins = accessed_parameters(function)[1], pointer_origins(function)
            count = -1
            while count != len(self.hidden):
                count = len(self.hidden)
                self._hide(function.body, steered=False, after_store=False)
            self._place(function.body)

    def _hide(self, block: Block, steered: bool, after_store: bool) -> None:
        for op in block.ops:
            stores = any(OPS[inner.name].writes for inner in op.walk())
            if op.name in ("for", "while", "if"):
                steering = op.regions[0].yields if op.name == "while" else op.operands[:3]
                hidden = steered or not self.hidden.isdisjoint(steering)
                for region in op.regions:
                    self._hide(region, hidden, after_store or (stores and op.name != "if"))
                for sources, names in carried_slots(op):
                    if hidden or names[0].type.size > 1 or not self.hidden.isdisjoint(sources):
                        self.hidden.update(names)
            elif (
                steered or self._needs_vector_core(op, after_store) or not self.hidden.isdisjoint(op.operands)
            ):
                self.hidden.update(op.results)
            if steered:
                self.hidden.add(op)
            after_store |= stores

    def _needs_vector_core(self, op: Op, after_store: bool) -> bool:
        if op.name == "load":
            stale = after_store or not self._written.isdisjoint(self._origins[op.operands[0]])
            return stale or op.result.type.size > 1
        if OPS[op.name].elementwise:
            return op.name in VECTOR_ONLY or (op.result.type.size > 1 and op.result.dtype.is_floating())
        return op.name not in (
            "const",
            "arange",
            "program_id",
            "num_programs",
            "broadcast",
            "reshape",
            "permute",
        )

    def _place(self, block: Block) -> None:
        self.block_of.update(dict.fromkeys(block.params, block))
        for op in block.ops:
            self.block_of[op] = block
            self.block_of.update(dict.fromkeys(op.results, block))
            for operand in op.operands:
                self.users.setdefault(operand, []).append(op)
            for region in op.regions:
                self._place(region)
            if op.name == "dot":
                if reason := self._obstacle(op):
                    self.on_vector_core[op] = reason
                else:
                    self.on_matrix_core.add(op)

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
        return self.uses[value] == 1 and self.block_of.get(value) is self.block_of.get(user)

    def accumulates(self, loop: Op, slot: int) -> bool:
        """Whether a loop does nothing to a carried tile but add products of the matrix core to it."""
        if loop.name != "for":
            return False
        body = loop.regions[0]
        value = body.yields[slot]
        while (op := value.op) and self.uses[value] == 1 and self.block_of.get(value) is body:
            if op in self.on_matrix_core:
                value = op.operands[2]
            elif op.name == "for" and self.accumulates(op, op.results.index(value)):
                value = op.operands[3 + op.results.index(value)]
            else:
                return False
        return value is body.params[1 + slot] and value is not body.yields[slot] and self.uses[value] == 1

    def as_operand(self, loaded: Value) -> Value | None:
        """What the matrix core multiplies, if that is all that becomes of this load: itself, or its transpose."""
        users = self.users.get(loaded, [])
        if len(users) == 1 == self.uses[loaded] and users[0].attrs.get("order") == (1, 0):
            loaded, users = users[0].result, self.users.get(users[0].result, [])
        multiplied = all(op in self.on_matrix_core and op.operands[2] is not loaded for op in users)
        return loaded if users and multiplied and len(users) == self.uses[loaded] else None
