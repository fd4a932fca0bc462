"""Which changes in the order of memory operations keep a kernel's results."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.analysis.dependence import Dependence
from tilewright.analysis.facts import Facts
from tilewright.errors import CompileError
from tilewright.ir import Op
from tilewright.onchip.retiling.assumptions import Assumption, named


class Refusal(CompileError):
    """An axis cannot become a loop."""


@dataclass(frozen=True)
class CutAccess:
    """A memory operation, cut along one of its axes, or whole."""

    op: Op
    axis: int | None = None


class MemoryOrder:
    """Refuses what the analysis cannot prove, unless a launch can: that is then among the `assumptions`."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.dependence, self.position = facts, Dependence(facts), facts.order.start
        self.writers = [op for op in facts.footprint.accesses if op.traits.writes]
        self.assumptions: dict[Assumption, None] = {}

    def may_meet(self, a: Op, b: Op) -> bool:
        """Whether their order matters: for one argument, or for two that a caller may well make the same."""
        if not (a.traits.writes or b.traits.writes):
            return False
        if self.dependence.share_argument(a, b):
            return not self.dependence.apart(a, b)
        return a.pointer.type == b.pointer.type

    def require_own_lanes(self, store: Op, load: Op) -> None:
        """Raises if a stored tile is read back by other lanes than wrote it."""
        if store.pointer.type.size == load.result.type.size and self.position[store] < self.position[load]:
            if self.facts.view(store).offset != self.facts.view(load).offset and not self.dependence.apart(
                store, load
            ):
                raise Refusal(f"{named(store)} may feed {named(load)} at other offsets", load.loc)

    def require_movable(self, a: Op, b: Op, what: str) -> None:
        """Two accesses are about to swap places."""
        if a.traits.writes or b.traits.writes:
            if not self.dependence.apart(a, b):
                raise Refusal(f"{named(a)} {what} {named(b)}, which may touch the same elements", b.loc)
            self._assume(Assumption(self.facts.function, a, b))

    def _commute(self, a: Op, b: Op) -> bool:
        """Atomics of one kind do, if nothing looks at what they found."""
        if a.name != "atomic" or b.name != "atomic" or a.attrs["kind"] == "xchg":
            return False
        is_alike = a.attrs["kind"] == b.attrs["kind"] and a.result.dtype is b.result.dtype
        return is_alike and not any(self.facts.uses.count(op.result) for op in (a, b))

    def may_collide(self, a: CutAccess, b: CutAccess, loops: Collection[Op] = ()) -> bool:
        """Whether a piece of one may reach what another piece of the other does, whatever the launch."""
        if self._commute(a.op, b.op) or self.dependence.apart(a.op, b.op, loops):
            return False
        if a.axis is None or a.axis != b.axis:
            return True
        return not self.dependence.lanes_apart(a.op, b.op, a.axis, loops, hoping=True)

    def require_interleavable(self, a: CutAccess, b: CutAccess, loops: tuple[Op, ...]) -> None:
        """Pieces of both are about to alternate, and each piece is to run these loops from start to end."""
        if not (a.op.traits.writes or b.op.traits.writes) or self._commute(a.op, b.op):
            return
        if self.may_collide(a, b, loops):
            who = f"iterations of {named(a.op)}" if a == b else f"{named(a.op)} and {named(b.op)}"
            harm = "so one piece would see what another has stored"
            raise Refusal(f"{who} may reach the same elements at other offsets, {harm}", b.op.loc)
        self._assume(Assumption(self.facts.function, a.op, b.op, a.axis if a.axis == b.axis else None, loops))

    def _assume(self, assumption: Assumption) -> None:
        if not self.dependence.share_argument(assumption.a, assumption.b) or not assumption.holds(
            self.dependence
        ):
            self.assumptions[assumption] = None

    def writers_between(self, load: Op, sink: Op) -> list[Op]:
        """The stores that can run after `load` and before `sink`, in the same iteration of the loops around both."""
        return [w for w in self.writers if self.position[load] < self.position[w] < self.position[sink]]

    def writers_in_loops_around(self, load: Op, sink: Op) -> list[Op]:
        """The stores of the loops that are around `sink` but not `load`. They run between the two at once."""
        order = self.facts.order
        entered = set(order.loops(sink)) - set(order.loops(load))
        return [w for w in self.writers if entered.intersection(order.loops(w))]
