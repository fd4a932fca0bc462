"""Keeps a program's memory operations in order where several threads share the program.

A barrier goes between two accesses through one parameter, one of them a write, unless they
provably touch different elements, or one thread handles each element in both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.dependence import Dependence
from tilewright.analysis.facts import Facts
from tilewright.ir import Block, Function, Op, Rewriter, Value

_MAX_RIVALS = 64  # beyond this many earlier accesses, a barrier is cheaper than the proofs


def insert_barriers(function: Function, threads: int | None) -> Function:
    """`threads` share one program. Each tile with at least that many lanes is dealt out without copies.

    With None, nothing is known of which thread takes a lane.
    """
    hazards = _Hazards(function, threads)
    hazards.visit(function.body, [])
    return _Inserter(hazards.guarded).run(function) if hazards.guarded else function


@dataclass(frozen=True)
class _Unfenced:
    """An access that no barrier has followed yet."""

    op: Op
    loop: Op | None = None  # set if it ran in an earlier iteration of this loop


class _Hazards:
    def __init__(self, function: Function, threads: int | None) -> None:
        self.threads = threads
        self.guarded: set[Op] = set()  # the ops that need a barrier before them
        self.facts = Facts(function)
        self.dependence = Dependence(self.facts)

    def visit(self, block: Block, pending: list[_Unfenced]) -> list[_Unfenced]:
        for op in block.ops:
            # A loop is judged whole, so that its barrier stands before it, not in it.
            own = [] if op.name == "if" else [inner for inner in op.walk() if inner.traits.accesses]
            if op.name != "barrier" and any(self._must_wait(access, pending) for access in own):
                self.guarded.add(op)
            if op.name == "barrier" or op in self.guarded:
                pending = []
            if op.name == "if":
                arms = [access for region in op.regions for access in self.visit(region, pending)]
                pending = list(dict.fromkeys(arms))
            elif op.regions and own:
                pending = [*pending, *self._visit_loop(op)]
            else:
                pending = [*pending, *map(_Unfenced, own)]
        return pending

    def _visit_loop(self, loop: Op) -> list[_Unfenced]:
        pending: list[_Unfenced] = []
        for _ in range(2):
            pending = [replace(access, loop=loop) for access in pending]
            for region in loop.regions:
                pending = self.visit(region, pending)
        if loop.name == "while":
            pending = self.visit(loop.regions[0], [replace(access, loop=loop) for access in pending])
        return list(dict.fromkeys(_Unfenced(access.op) for access in pending))

    def _must_wait(self, op: Op, pending: Sequence[_Unfenced]) -> bool:
        rivals = [access for access in pending if self._may_clash(access.op, op)]
        return len(rivals) > _MAX_RIVALS or not all(self._is_safe(access, op) for access in rivals)

    def _may_clash(self, first: Op, second: Op) -> bool:
        if not first.traits.writes and not second.traits.writes:
            return False
        if not (first.traits.reads or second.traits.reads or first.pointer.shape or second.pointer.shape):
            return False  # the first thread stores every scalar
        alike = (
            first.name == second.name == "atomic" and first.attrs["kind"] == second.attrs["kind"] != "xchg"
        )
        if alike and first.result not in self.facts.uses and second.result not in self.facts.uses:
            return False  # they commute
        return self.dependence.share_argument(first, second)

    def _is_safe(self, earlier: _Unfenced, second: Op) -> bool:
        first, loop, forms = earlier.op, earlier.loop, self.facts.forms
        if forms[first.pointer] == forms[second.pointer] and self._same_threads(first, second):
            if loop is None or self.dependence.drift(first, loop) == 0:
                return True
        return (
            self.dependence.apart_later(first, second, loop) if loop else self.dependence.apart(first, second)
        )

    def _same_threads(self, first: Op, second: Op) -> bool:
        """For two accesses with equal addresses. A load after a store may be laid out otherwise."""
        if second.traits.reads or first.traits.atomic or first.pointer.type != second.pointer.type:
            return False
        return self.threads is not None and (first.traits.writes or first.pointer.type.size >= self.threads)


class _Inserter(Rewriter):
    def __init__(self, guarded: set[Op]) -> None:
        super().__init__()
        self.guarded = guarded

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.guarded:
            self.append("barrier", [])
        return self.copy(op, operands)
