"""Inserts the events that order the pipes.

Each block is treated by itself, with a nested loop or branch as one node. So an event is set and awaited
on the same paths, however often a loop runs. One that leads into a later iteration is also set before the
loop and awaited after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.backends.ascend.pipes import (
    Event,
    Touch,
    channel,
    meet_across_iterations,
    runs_in_order,
    touches,
    usable_ids,
)
from tilewright.ir import Block, Op
from tilewright.onchip.steps import Step

Clock = dict[str, int]  # the last node of each pipe that is known to have finished
Id = tuple[tuple[str, str], int]


@dataclass
class _Node:
    op: Op
    touches: dict[str, set[Touch]]  # by pipe
    ids: set[Id] = field(default_factory=set)  # that are used within it


@dataclass(eq=False)
class _Edge:
    first: int
    source: str
    then: int
    target: str
    distance: int = 0  # in iterations


def insert_events(body: Block, arch: str) -> None:
    _synchronize(body, None, arch)


def _overlap(a: Touch, b: Touch) -> bool:
    x, y = a.storage, b.storage
    if not (a.writes or b.writes) or x is None or y is None:
        return (a.writes or b.writes) and x is y
    return (
        x.space == y.space
        and x.offset < y.offset + y.nbytes * y.copies
        and y.offset < x.offset + x.nbytes * x.copies
    )


def _distance(a: Touch, b: Touch, loop: Op) -> int:
    """After how many iterations two touches first meet, or 0 if they never do."""
    if not _overlap(a, b):
        return 0
    if a.storage is None:
        return int(meet_across_iterations(a.through, b.through, loop))
    return loop.attrs["depth"] if a.storage is b.storage and a.storage.rotating_loop is loop else 1


def _synchronize(block: Block, loop: Op | None, arch: str) -> tuple[_Node, list[Op], list[Op]]:
    """Returns a summary of the block, and for a loop's body the events that go before and after the loop."""
    nodes: list[_Node] = []
    around: dict[Op, tuple[list[Op], list[Op]]] = {}
    for op in block.ops:
        node = _Node(op, defaultdict(set))
        for touch in touches(op) if isinstance(op, Step) else ():
            node.touches[touch.unit].add(touch)
        for region in op.regions:
            inner, *pair = _synchronize(region, op if op.traits.loop else None, arch)
            around[op] = (pair[0], pair[1])
            _absorb(node, inner)
        if node.touches:
            nodes.append(node)
    edges = _Ordering(nodes, arch).edges(loop)
    placer = _Placer(block, nodes, loop)
    for edge in sorted(edges, key=lambda e: (not e.distance, e.first)):
        placer.place(edge)
    block.ops = [
        each
        for op in block.ops
        for before, after in [around.get(op, ([], []))]
        for each in (*placer.before[op], *before, op, *after, *placer.after[op])
    ]
    summary = _Node(
        Op("block", []), defaultdict(set), {taken for taken, spans in placer.spans.items() if spans}
    )
    for node in nodes:
        _absorb(summary, node)
    return summary, placer.prologue, placer.epilogue


def _absorb(node: _Node, part: _Node) -> None:
    node.ids |= part.ids
    for unit, found in part.touches.items():
        node.touches[unit] |= found


class _Ordering:
    """Finds the dependencies that no chain of other events already orders."""

    def __init__(self, nodes: list[_Node], arch: str) -> None:
        self.nodes, self.arch = nodes, arch
        self.into: list[list[_Edge]] = [[] for _ in nodes]
        self.on_pipe: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            for unit in node.touches:
                self.on_pipe[unit].append(position)

    def edges(self, loop: Op | None) -> list[_Edge]:
        for position, clocks in self._run(1):
            for edge in sorted(self._earlier_conflicts(position, clocks), key=lambda e: -e.first):
                if clocks[edge.target].get(edge.source, -1) < edge.first:
                    self.into[position].append(edge)
                    self._apply(edge, position, clocks)
        if loop is not None:
            wanted = [list(self._later_conflicts(position, loop)) for position in range(len(self.nodes))]
            while missing := self._first_unordered(wanted, loop.attrs.get("depth", 1) + 1):
                self.into[missing.then].append(missing)
            self._drop_implied(wanted, loop.attrs.get("depth", 1) + 1)
        return [edge for edges in self.into for edge in edges]

    def _drop_implied(self, wanted: list[list[_Edge]], iterations: int) -> None:
        """An edge between iterations may be implied by those that were added after it."""
        for edge in [edge for edges in self.into for edge in edges if edge.distance]:
            others = self.into[edge.then]
            place = others.index(edge)
            del others[place]
            if self._first_unordered(wanted, iterations):
                others.insert(place, edge)

    def _run(self, iterations: int) -> Iterator[tuple[int, dict[str, Clock]]]:
        """Steps through the block so many times, with what each pipe knows as it reaches a node."""
        clocks: dict[str, Clock] = defaultdict(dict)
        self.history: list[dict[str, Clock]] = []
        for time in range(iterations * len(self.nodes)):
            for edge in self.into[time % len(self.nodes)]:
                self._apply(edge, time, clocks)
            yield time, clocks
            self.history.append(
                {unit: dict(clocks[unit]) for unit in self.nodes[time % len(self.nodes)].touches}
            )

    def _time_of_source(self, edge: _Edge, time: int) -> int:
        return time - edge.then + edge.first - edge.distance * len(self.nodes)

    def _apply(self, edge: _Edge, time: int, clocks: dict[str, Clock]) -> None:
        clock, then = clocks[edge.target], self._time_of_source(edge, time)
        if edge.source == edge.target:
            clock[edge.source] = time - 1
        elif then >= 0:
            for unit, done in (self.history[then][edge.source] | {edge.source: then}).items():
                clock[unit] = max(clock.get(unit, -1), done)

    def _pairs(self, position: int) -> Iterator[tuple[str, str, set[Touch]]]:
        for target, mine in self.nodes[position].touches.items():
            for source in self.on_pipe:
                if source != target or not runs_in_order(source, self.arch):
                    yield source, target, mine

    def _earlier_conflicts(self, position: int, clocks: dict[str, Clock]) -> Iterator[_Edge]:
        for source, target, mine in self._pairs(position):
            known = clocks[target].get(source, -1)
            for first in (p for p in range(position - 1, known, -1) if source in self.nodes[p].touches):
                if any(_overlap(a, b) for a in self.nodes[first].touches[source] for b in mine):
                    yield _Edge(first, source, position, target)
                    break

    def _later_conflicts(self, position: int, loop: Op) -> Iterator[_Edge]:
        for source, target, mine in self._pairs(position):
            seen = {0}
            for first in reversed(self.on_pipe[source]):
                if first < position or 1 in seen:
                    break
                found = {_distance(a, b, loop) for a in self.nodes[first].touches[source] for b in mine}
                yield from (_Edge(first, source, position, target, distance) for distance in found - seen)
                seen |= found

    def _first_unordered(self, wanted: list[list[_Edge]], iterations: int) -> _Edge | None:
        for time, clocks in self._run(iterations):
            if time >= (iterations - 1) * len(self.nodes):
                for edge in sorted(
                    wanted[time % len(self.nodes)], key=lambda e: -self._time_of_source(e, time)
                ):
                    if clocks[edge.target].get(edge.source, -1) < self._time_of_source(edge, time):
                        return edge
        return None


class _Placer:
    """Gives the edges their ids. Where none is free, the last id is set and awaited on the spot."""

    def __init__(self, block: Block, nodes: list[_Node], loop: Op | None) -> None:
        self.block, self.nodes, self.loop = block, nodes, loop
        self.before: dict[Op, list[Op]] = defaultdict(list)
        self.after: dict[Op, list[Op]] = defaultdict(list)
        self.prologue: list[Op] = []
        self.epilogue: list[Op] = []
        self.spans: dict[Id, list[tuple[int, int]]] = defaultdict(list)
        self.nested = [(position, node.ids) for position, node in enumerate(nodes) if node.ids]

    def _is_free(self, wanted: Id, low: int, high: int) -> bool:
        held = any(max(low, start) < min(high, end) for start, end in self.spans[wanted][-2:])
        return not held and not any(low < position < high and wanted in ids for position, ids in self.nested)

    def _waiting_place(self, edge: _Edge) -> Op:
        """The kernel's own `wait` for an asynchronous copy, or else the node that needs it."""
        first, then = self.nodes[edge.first].op, self.nodes[edge.then].op
        if "tag" in first.attrs and not edge.distance:
            for op in self.block.ops[self.block.ops.index(first) : self.block.ops.index(then)]:
                if op.name == "wait" and op.attrs["tag"] == first.attrs["tag"]:
                    return op
        return then

    def place(self, edge: _Edge) -> None:
        def event(name: str, id: int = 0, rotating_loop: Op | None = None) -> Event:
            return Event(
                name,
                [],
                {"dependency": edge},
                loc=then.loc,
                source=edge.source,
                target=edge.target,
                id=id,
                rotating_loop=rotating_loop,
            )

        first, then = self.nodes[edge.first].op, self.nodes[edge.then].op
        if edge.source == edge.target:
            self.before[then].append(event("fence"))
            return
        *usable, spare = usable_ids(edge.source, edge.target)
        low, high = (-1, len(self.nodes)) if edge.distance else (edge.first, edge.then)
        on = channel(edge.source, edge.target)
        free = {id for id in usable if self._is_free((on, id), low, high)}
        ids = next(
            (run for id in usable if free.issuperset(run := range(id, id + max(edge.distance, 1)))), None
        )
        if ids is None:
            self.before[then] += [event("set", spare), event("await", spare)]
            return
        for id in ids:
            self.spans[on, id].append((low, high))
        rotating_loop = self.loop if edge.distance > 1 else None
        self.after[first].append(event("set", ids[0], rotating_loop))
        self.before[self._waiting_place(edge)].append(event("await", ids[0], rotating_loop))
        if edge.distance:
            self.prologue += [event("set", id) for id in ids]
            self.epilogue += [event("await", id) for id in ids]
