"""Turns one class of axes into loops over pieces.

Each reduction along it gets a loop with an accumulator, and its stores share one loop after those.
A loop loads and computes again whatever it needs; the whole tiles are then dead, and dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import slot_owners
from tilewright.ir import Block, Function, Op, Rewriter, Value, constant_of, types
from tilewright.ir.arithmetic import identity_of
from tilewright.onchip.retiling.assumptions import Assumption
from tilewright.onchip.retiling.axes import PICKS, AxisClass
from tilewright.onchip.retiling.ordering import CutAccess, MemoryOrder, Refusal
from tilewright.onchip.retiling.picks import Pick
from tilewright.onchip.retiling.pieces import Cone, Piece, neutral_start
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify


def split_axis(function: Function, axis: AxisClass, size: int) -> tuple[Function, list[Assumption]]:
    """The new function, and what it needs of a launch."""
    splitter = _Splitter(function, axis, size)
    result = run_passes(function, splitter.run, simplify)
    for op in result.walk():
        if op.attrs.get("superseded"):
            raise Refusal(
                f"this {op.name} has effects, and what it computes is needed whole afterwards", op.loc
            )
    return result, list(splitter.order.assumptions)


class _Splitter(Rewriter):
    def __init__(self, function: Function, axis: AxisClass, size: int) -> None:
        super().__init__()
        self.axis, self.size = axis, size
        facts = Facts(function)
        self.order, self._ancestors = MemoryOrder(facts), facts.order.ancestors
        self.slots = slot_owners(function.body)
        self.pending: list[Op] = []  # the stores of the current block that wait for their loop
        self.splitting = True
        self.scans_backward = any("backward" in op.attrs for op in facts.order.start)

    def _cone(self, ops: Sequence[Op]) -> Cone:
        """A loop or branch among `ops` is cut as a whole, with the stores in it."""
        inner = [o for op in ops for o in op.walk() if o is op or o.has_effects]
        cone = Cone({op: self.axis.sinks[op] for op in inner if op in self.axis.sinks}, self.slots)
        cone.carried.update((op, []) for op in inner if op.traits.control)
        return cone.grow()

    def _is_cut_whole(self, op: Op) -> bool:
        """Whether a loop stores pieces of what it carries, or both carries the axis and has effects."""
        stores = [o for o in op.walk() if o in self.axis.sinks and o.has_effects]
        everything = (
            self._cone([o for o in self.axis.sinks if o.has_effects]) if stores and op.results else None
        )
        return everything is not None and op in everything.carried

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        outer, self.pending = self.pending, []
        yields = super().inline(block, arguments)
        self._flush(block.ops[-1] if block.ops else None)
        self.pending = outer
        return yields

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not self.splitting:
            return self._without_effects(op, operands)
        if (op in self.axis.sinks and op.has_effects) or (op.regions and self._is_cut_whole(op)):
            if not self._can_share_loop(op):
                self._flush(op, before=True)
                self.loc = op.loc
            self.pending.append(op)
            self.splitting = False
            results = self._without_effects(op, operands)
            self.splitting = True
            return results
        if op in self.axis.sinks:
            return self._reduction(op, operands)
        # A whole load that only feeds the pending loop dies, so that is settled when the loop is made.
        if op.name != "load" or not self._is_cut(op):
            self._flush_before([o for o in op.walk() if o.traits.accesses], op, op.name == "print")
        elif self._meets_pending([op]):
            return self.append(op.name, operands, superseded=True).results
        return self.copy(op, operands)

    def _can_share_loop(self, op: Op) -> bool:
        """Stores that may overwrite each other keep their order in loops of their own, and a loop has one direction."""
        ours, theirs = (
            [CutAccess(o, self.axis.sinks[o][0]) for o in ops if o in self.axis.sinks and o.traits.writes]
            for ops in (op.walk(), self._stores_pending())
        )
        if any(self.order.may_collide(a, b) for a in theirs for b in ours):
            return False
        return not (
            self.scans_backward and self.pending and len(self._cone([*self.pending, op]).directions) > 1
        )

    def _is_cut(self, load: Op) -> bool:
        return bool(self.pending) and load in self._cone([o for o in self.axis.sinks if o.has_effects]).cuts

    def _without_effects(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Stands in for an op that has moved into a loop. Its results must turn out to be unused."""
        if not op.has_effects:
            return self.copy(op, operands)
        marks = (self.value("program_id", axis=0, superseded=id(r)) for r in op.results)
        return [self.broadcast(self._as_type(mark, r), r.shape) for mark, r in zip(marks, op.results)]

    def _as_type(self, mark: Value, like: Value) -> Value:
        return (
            self.value("bitcast", self.cast(mark, types.i64), to=like.dtype)
            if like.dtype.is_ptr()
            else self.cast(mark, like.dtype)
        )

    def _stores_pending(self) -> list[Op]:
        return [o for op in self.pending for o in op.walk() if o.traits.accesses]

    def _meets_pending(self, accesses: Sequence[Op]) -> bool:
        return any(
            self.order.may_meet(store, access) for store in self._stores_pending() for access in accesses
        )

    def _flush_before(self, accesses: Sequence[Op], op: Op, always: bool = False) -> None:
        if always or self._meets_pending(accesses):
            self._flush(op, before=True)
            self.loc = op.loc
        for store, access in itertools.product(self._stores_pending(), accesses):
            self.order.require_movable(access, store, "would run before")

    def _check(self, cone: Cone, at: Op, included: bool) -> list[Op]:
        """Raises unless the cone can run piece by piece at this op. Returns its outermost ops in order."""
        order, around = self.order, self._ancestors(at)
        if len(cone.directions) > 1:
            raise Refusal("one value needs both a scan and a reverse scan along the axis", cone.scans[0].loc)
        for control in cone.carried:
            if control in around:
                raise Refusal(
                    "the loop here carries the axis and needs all of it in each iteration", control.loc
                )
            if control.has_effects and not any(control in op.walk() for op in self.pending if included):
                raise Refusal(
                    f"this {control.name} has effects, so it cannot run again for each piece", control.loc
                )
        accesses = sorted(
            (CutAccess(*found) for found in cone.accesses()), key=lambda a: order.position[a.op]
        )
        own, waiting = {access.op for access in accesses}, set(self._stores_pending())
        for access in (a for a in accesses if a.op.name == "load"):
            for store in order.writers_between(access.op, at):
                if store not in own and store not in waiting and store is not at:
                    order.require_movable(access.op, store, "would have to run again after")
            for store in order.writers_in_loops_around(access.op, at):
                order.require_movable(access.op, store, "would have to run again, in each iteration, after")
        loads = [op for op in order.position if op.name == "load"]
        for store, load in itertools.product(order.writers, loads):
            if store in own or load in own:
                order.require_own_lanes(store, load)
        loops = tuple(control for control in cone.carried if control.traits.loop)
        for first, second in itertools.combinations_with_replacement(accesses, 2):
            if first != second or not set(loops).isdisjoint(self._ancestors(first.op)):
                order.require_interleavable(first, second, loops)
        outermost: dict[Op, None] = {}
        for op in (*cone.cuts, *cone.carried, *cone.sinks):
            within = [a for a in self._ancestors(op) if a in cone.carried]
            if within and op in cone.scans:
                raise Refusal("a scan inside a loop needs the whole axis in each iteration", op.loc)
            outermost[within[-1] if within else op] = None
        return sorted(outermost, key=order.position.__getitem__)

    def _loop(self, cone: Cone, ops: list[Op], sink: Op | None, initial: Sequence[Value]) -> list[Value]:
        scans = cone.scans
        starts = [neutral_start(self, op, _without(op.results[0].shape, op.attrs["axis"])) for op in scans]
        loc, splitting, self.splitting = self.loc, self.splitting, False

        def iteration(start: Value, *carried: Value) -> list[Value]:
            if True in cone.directions:
                start.name = "done"
                start = self.value("sub", self.const(self.axis.extent - self.size, types.i32), start)
            start.name, rest = "start", iter(carried[len(initial) :])
            piece = Piece(self, cone, start, self.size, self.axis.extent)
            piece.carries = {op: [next(rest) for _ in values] for op, values in zip(scans, starts)}
            for value in itertools.chain(*piece.carries.values()):
                value.name = "carry"
            piece.emit(ops)
            self.loc = loc
            totals = self._accumulate(piece, sink, carried[: len(initial)]) if sink else []
            return [*totals, *itertools.chain(*(piece.carries[op] for op in scans))]

        known, marks = dict(self.new), {"collects": True} if sink and sink.name in PICKS else {}
        bounds = [self.const(n, types.i32) for n in (0, self.axis.extent, self.size)]
        results = self.loop(bounds, [*initial, *itertools.chain(*starts)], iteration, **marks)
        self.new, self.splitting = known, splitting
        return results[: len(initial)]

    def _flush(self, at: Op | None, before: bool = False) -> None:
        if self.pending and at is not None:
            cone = self._cone(self.pending)
            ops = self._check(cone, at, included=True)
            if not before:  # the block's last op has run too
                for load, _ in cone.accesses():
                    for store in (o for o in at.walk() if o in self.order.writers and o not in cone.sinks):
                        self.order.require_movable(load, store, "would have to run after")
            self.loc, self.pending = self.pending[0].loc, []
            self._loop(cone, ops, None, [])

    def _reduction(self, op: Op, operands: list[Value]) -> list[Value]:
        cone = self._cone([op])
        self._flush_before([load for load, _ in cone.accesses() if self._follows_pending(load)], op)
        ops = self._check(cone, op, included=False)
        if op.name in PICKS:
            pick = self._pick(op)
            splitting, self.splitting = self.splitting, False
            part, self.splitting = pick.alone(cone, ops), splitting
            if part is None and any("collects" in loop.attrs for loop in self._ancestors(op)):
                raise Refusal(
                    f"each piece of this {op.name} would need loops within loops over its axis", op.loc
                )
            if part is None:
                (part,) = self._loop(cone, ops, op, [self.const(0, op.result.dtype, pick.shape)])
            return [pick.result(part)]
        initial = operands[2:] if op.name == "dot" else neutral_start(self, op, op.results[0].shape)
        return [self.cast(x, r.dtype) for x, r in zip(self._loop(cone, ops, op, initial), op.results)]

    def _pick(self, op: Op) -> Pick:
        return Pick(self, self.order.facts, op, self.axis.sinks[op][0] or 0)

    def _follows_pending(self, load: Op) -> bool:
        return bool(self.pending) and self.order.position[load] > self.order.position[self.pending[0]]

    def _accumulate(self, piece: Piece, op: Op, totals: Sequence[Value]) -> list[Value]:
        axes = self.axis.sinks[op]
        operands = piece.operands(op, axes)
        for total, result in zip(totals, op.results):
            total.name = result.name or "total"
        if op.name in PICKS:
            return [self._pick(op).collect(piece, totals[0])]
        if op.name == "dot":
            factors = [
                x if _is_zero_padded(x) else piece.padded(x, axis or 0, 0)
                for x, axis in zip(operands[:2], axes)
            ]
            return self.copy(op, [*factors, *totals])
        if op.name == "histogram":
            return [self.value("add", totals[0], self.copy(op, [piece.padded(operands[0], 0, -1)])[0])]
        if op.name == "reduce_with":
            if self.axis.extent % self.size:
                raise Refusal(f"its own combining function needs {self.axis.extent} to divide evenly", op.loc)
            if piece.backward:
                raise Refusal(
                    "its own combining function would meet a reverse scan's pieces in reverse", op.loc
                )
            return piece.combined(op, totals, self.copy(op, operands))
        kind, x = op.attrs["kind"], self.cast(operands[0], totals[0].dtype)
        (part,) = self.copy(op, [piece.padded(x, op.attrs["axis"], identity_of(kind, x.dtype))])
        return [self.value(kind, totals[0], part)]


def _is_zero_padded(x: Value) -> bool:
    load = x.made_by("load")
    return load is not None and len(load.operands) == 3 and constant_of(load.operands[2]) == 0


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]
