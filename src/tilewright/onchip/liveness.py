"""When each storage is live, and which storages can be one."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

from tilewright.analysis.order import Order
from tilewright.ir import Block, Op
from tilewright.onchip.steps import WORKSPACE, Ref, Step, Storage, steps_in


@dataclass
class Loop:
    op: Op
    start: int
    end: int


@dataclass
class Life:
    """Times count steps in program order, and both ends are included."""

    first: int
    last: int
    loops: tuple[Loop, ...]  # those that hold every access, outermost first
    times: list[int] = field(default_factory=list)
    moved_by: set[str] = field(default_factory=set)  # "load" and "store"
    members: list[Storage] = field(default_factory=list)


class Liveness:
    def __init__(self, body: Block) -> None:
        order = Order(body)
        self.steps = list(steps_in(body))
        self.lives: dict[Storage, Life] = {}  # by root
        positions = [order.start[step] for step in self.steps]

        def time_at(position: int) -> int:
            return bisect.bisect_left(positions, position)

        loops = {
            op: Loop(op, time_at(order.start[op]), time_at(order.end[op]) - 1)
            for op in order.start
            if op.regions
        }
        self._loops = [
            tuple(loops[op] for op in order.loops(step)) for step in self.steps
        ]  # around each step
        self._block_starts = [time_at(order.start[order.block_of[step].ops[0]]) for step in self.steps]
        for time, step in enumerate(self.steps):
            for ref in step.refs:
                life = self.lives.get(ref.storage)
                if life is None:
                    life = self.lives[ref.storage] = Life(
                        time, time, self._loops[time], members=[ref.storage]
                    )
                life.times.append(time)
                if step.name in ("load", "store") and all(r.storage.space != WORKSPACE for r in step.refs):
                    life.moved_by.add(step.name)
        for life in self.lives.values():
            self._cover_loops(life)

    def _cover_loops(self, life: Life) -> None:
        """What is used both inside and outside a loop stays live through all its iterations."""
        early, late = self._loops[life.times[0]], self._loops[life.times[-1]]
        shared = sum(a is b for a, b in zip(early, late))
        life.loops = early[:shared]
        life.first = early[shared].start if len(early) > shared else life.times[0]
        life.last = late[shared].end if len(late) > shared else life.times[-1]

    def of(self, ref: Ref) -> Life:
        return self.lives[ref.storage.root]

    def dies_at(self, ref: Ref, time: int) -> bool:
        life = self.of(ref)
        return life.last == time and len(life.loops) == len(self._loops[time])

    def merge(self, into: Ref, other: Ref) -> None:
        root, gone = into.storage.root, other.storage.root
        life, part = self.lives[root], self.lives.pop(gone)
        gone.merged = root
        root.nbytes, root.copies = max(root.nbytes, gone.nbytes), max(root.copies, gone.copies)
        life.first, life.last = min(life.first, part.first), max(life.last, part.last)
        life.loops = tuple(a for a, b in zip(life.loops, part.loops) if a is b)
        for time in part.times:
            bisect.insort(life.times, time)
        life.moved_by |= part.moved_by
        life.members += part.members

    def coalesce(self) -> None:
        """Lets each result that may overwrite an operand do so, where that operand dies."""
        for time in reversed(range(len(self.steps))):
            dst = self.steps[time].dst
            if self.steps[time].name == "copy" and dst and self.of(dst).first < time:
                self._compute_into(dst, time)
        for time, step in enumerate(self.steps):
            if step.dst and self.of(step.dst).first == time:
                for source in self._overwritable(step, time)[:1]:
                    self.merge(source, step.dst)

    def _overwritable(self, step: Step, time: int) -> list[Ref]:
        if not step.in_place or step.dst is None:
            return []
        dst = step.dst.storage
        return [
            ref
            for ref in step.srcs
            if self.dies_at(ref, time)
            and ref.storage.root is not dst.root
            and ref.storage.space == dst.space
            and ref.storage.nbytes >= dst.nbytes
            and ref.storage.kind == "tile"
            and (ref.rows, ref.cols) == (step.dst.rows, step.dst.cols)
        ]

    def _compute_into(self, carried: Ref, time: int) -> None:
        """Makes the steps that lead to a loop's or branch's result write it where it belongs."""
        while True:
            step, times = self.steps[time], self.of(carried).times
            if any(ref.storage.root is carried.storage.root for ref in step.srcs):
                return
            for source in self._overwritable(step, time):
                life = self.of(source)
                before = bisect.bisect_left(times, time)
                previous = times[before - 1] if before else -1
                free = previous < life.first or (previous == life.first and self._updates(previous, carried))
                if free and life.first >= self._block_starts[time] and "load" not in life.moved_by:
                    time = life.first
                    self.merge(carried, source)
                    break
            else:
                return

    def _updates(self, time: int, carried: Ref) -> bool:
        """Whether this step reads `carried` only lane for lane with what it writes."""
        step = self.steps[time]
        if not step.in_place or step.dst is None:
            return False
        shapes = {(r.rows, r.cols) for r in step.srcs if r.storage.root is carried.storage.root}
        return shapes == {(step.dst.rows, step.dst.cols)}
