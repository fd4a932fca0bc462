"""Decides which tiles get memory, and for how long. The others are computed inside the loops that use them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import regroups
from tilewright.ir import Block, Op, Value
from tilewright.ir.ops import BINARY_MATH, UNARY_MATH

_COSTS = dict.fromkeys([*UNARY_MATH, *BINARY_MATH], 12) | {"div": 5, "quot": 6, "rem": 6, "umulhi": 6}
_WORTH_SHARING = 5  # between loops
_WORTH_HOISTING = 2  # out of a loop or a broadcast
_MAX_DEPTH = 60  # of the recursion that evaluates a lazy tile
_ASSUMED_TRIPS = 16
_NANOSECONDS_PER_STEP = 0.25


@dataclass(frozen=True)
class Sink:
    """A place where tiles are evaluated: an op that is not lazy, or one yield of a block."""

    owner: Op | tuple[Block, int]
    position: int
    loops: tuple[Op, ...]


def can_be_lazy(op: Op) -> bool:
    if not op.results or not op.results[0].shape:
        return False
    return op.traits.elementwise or (op.traits.layout and not regroups(op)) or op.name in ("arange", "split")


def _own_cost(op: Op) -> int:
    """Index arithmetic is free: an access evaluates it once a row, not once a lane."""
    is_float = op.traits.elementwise and any(v.dtype.is_floating() for v in (op.operands[-1], op.result))
    return _COSTS.get(op.name, int(is_float))


class TilePlan:
    def __init__(self, facts: Facts, always_lazy: Collection[Op] = (), kept: Collection[Op] = ()) -> None:
        """`always_lazy` may hold loads, if nothing is written between them and the ops in `kept` that they feed."""
        self.start, self.end, self._loops = facts.order.start, facts.order.end, facts.order.loops
        self.lazy: set[Op] = set()
        self.sinks: dict[Value, set[Sink]] = {}
        self._always_lazy, self._kept = always_lazy, kept
        self._cost: dict[Value, int] = {}
        self._stretched: set[Value] = set()
        self._weigh(op for op in self.start if op not in kept and (can_be_lazy(op) or op in always_lazy))
        self._decide(facts.function.body)

    def _weigh(self, ops: Iterable[Op]) -> None:
        depths: dict[Value, int] = {}
        for op in ops:
            depth = 1 + max((depths.get(v, 0) for v in op.operands), default=0)
            cost = min(_own_cost(op) + sum(self._cost.get(v, 0) for v in op.operands), 100)
            if depth < _MAX_DEPTH or op.name == "split":
                depths |= dict.fromkeys(op.results, depth)
                self._cost |= dict.fromkeys(op.results, cost)

    def _decide(self, block: Block) -> None:
        """Goes backwards, so that the last of several shared values is the one that is kept."""
        for slot, value in enumerate(block.yields):
            self.sinks.setdefault(value, set()).add(Sink((block, slot), self.end[block], self._loops(block)))
        for op in reversed(block.ops):
            for region in op.regions:
                self._decide(region)
            sinks = {Sink(op, self.start[op], self._loops(op))}
            if op.results and op.results[0] in self._cost and not self._worth_keeping(op):
                self.lazy.add(op)
                sinks = set().union(*(self.sinks.get(result, ()) for result in op.results))
                if op.name == "broadcast" or not self._stretched.isdisjoint(op.results):
                    self._stretched.update(op.operands)
            for operand in op.operands:
                if operand.shape:
                    self.sinks.setdefault(operand, set()).update(sinks)

    def _worth_keeping(self, op: Op) -> bool:
        if not _own_cost(op) or op in self._always_lazy:
            return False
        cost, sinks = self._cost[op.result], self.sinks.get(op.result, set())
        repeated = op.result in self._stretched or any(len(s.loops) > len(self._loops(op)) for s in sinks)
        if op.name == "cast" and op.result.dtype.bits > op.operands[0].dtype.bits:
            cost -= 1  # reading the narrow form again is as cheap as reading a copy
        return (repeated and cost >= _WORTH_HOISTING) or (len(sinks) > 1 and cost >= _WORTH_SHARING)

    def last_use(self, value: Value) -> int:
        """A use in a loop that began after the value was made lasts to that loop's end."""
        depth = len(self._loops(value))
        uses = (
            self.end[s.loops[depth]] if len(s.loops) > depth else s.position
            for s in self.sinks.get(value, ())
        )
        return max(uses, default=0)

    def producer(self, block: Block, slot: int) -> Op | None:
        """The op that may write a yielded tile straight to where it is going."""
        value = block.yields[slot]
        op = value.op
        if (
            op is None
            or op in self.lazy
            or op in self._kept
            or not (op.name == "dot" or op.traits.elementwise)
        ):
            return None
        return op if block.yields.count(value) == 1 and op in block.ops else None

    def updates_in_place(self, block: Block, slot: int, current: Value) -> bool:
        """Whether each lane of a carried tile is dead once that lane of its successor is written."""
        producer, value = self.producer(block, slot), block.yields[slot]
        owner = producer or (block, slot)
        position = self.start[producer] if producer else self.end[block]
        sinks = self.sinks.get(current, ())
        if any(sink.owner != owner and sink.position >= position for sink in sinks):
            return False
        is_dot = producer is not None and producer.name == "dot"
        roots = [(v, not is_dot or k == 2) for k, v in enumerate(producer.operands if producer else [value])]
        return (current, False) not in self.leaves(roots)

    def leaves(self, roots: list[tuple[Value, bool]]) -> Iterator[tuple[Value, bool]]:
        """The tiles that evaluating the roots reads, and whether each is read lane for lane."""
        seen = set()
        while roots:
            value, aligned = item = roots.pop()
            if item not in seen and value.shape:
                seen.add(item)
                yield item
                if value.op in self.lazy:
                    roots += [(v, aligned and value.op.traits.elementwise) for v in value.op.operands]


def estimate_nanoseconds(block: Block, lanes: int, counts: Callable[[Op], bool] = lambda op: True) -> float:
    """A rough time for one program, to tell grids that are worth a second thread."""
    total = 0.0
    for op in block.ops:
        size = max((v.type.size for v in (*op.operands, *op.results)), default=1)
        if op.regions:
            trips = _ASSUMED_TRIPS if op.trip_count is None else op.trip_count
            repeats = trips if op.traits.loop else 1 if op.traits.control else size
            total += repeats * max(estimate_nanoseconds(region, lanes, counts) for region in op.regions)
        elif not counts(op):
            continue
        elif op.name == "dot":
            total += op.result.type.size * op.operands[0].shape[-1] / lanes * _NANOSECONDS_PER_STEP
        else:
            steps = _own_cost(op) if can_be_lazy(op) else 4
            total += max(steps * size / lanes, 1) * _NANOSECONDS_PER_STEP
    return total
