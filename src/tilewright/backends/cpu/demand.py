"""Finds the lanes that nothing needs. A tile's size is rounded up to a power of two, so up to half are masked off.

A store needs the lanes that its mask lets through. A reduction needs one more: past the mask all lanes are alike,
so that one stands for the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import axis_mapping, long_axes
from tilewright.analysis.masks import Comparison, conditions_of
from tilewright.analysis.runs import Line
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu.foresight import Foresight
from tilewright.ir import Op, Value

_LONG_ROW, _SHORTEST = 128, 16  # lanes
_MOST_BOUNDS = 4

Bounds = frozenset[Line]  # comparisons that each hold for the first lanes of an axis, and for no others


@dataclass(frozen=True)
class Demand:
    """Of one axis of a tile: the lanes for which any of `bounds` holds."""

    bounds: Bounds
    with_tail: bool = False  # and the next
    is_strict: bool = True  # the others are never read; or else they are, and must be harmless numbers

    def joined(self, other: Demand | None) -> Demand | None:
        if other is None or len(bounds := self.bounds | other.bounds) > _MOST_BOUNDS:
            return None
        return Demand(bounds, self.with_tail or other.with_tail, self.is_strict and other.is_strict)


class Demands:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.foresight = facts, Foresight(facts.order)
        self._alike_past: dict[Line, Bounds] = {}  # all lanes past these bounds are equal
        self._false_past: dict[Line, Line] = {}
        self._needed: dict[Line, Demand | None] = {}  # None for every lane
        for op in facts.order.start:
            for axis in long_axes(op.result.shape) if len(op.results) == 1 else ():
                self._follow(op, axis)
        before = None
        while before != self._needed:  # what a loop carries goes round
            before = dict(self._needed)
            for op in reversed(facts.order.start):
                for line, demand in self._asked_by(op):
                    self._ask(line, demand)

    def of(self, value: Value, axis: int) -> Demand | None:
        return self._needed.get((value, axis))

    def of_reduction(self, op: Op) -> Demand | None:
        """The lanes along its axis that a reduction reads."""
        x, axis = op.operands[0], op.attrs["axis"]
        bounds = self._alike_past.get((x, axis))
        if (
            not bounds
            or not _is_long_row(x, axis)
            or op.attrs["kind"] not in ("add", "max", "min", "and", "or")
        ):
            return None
        return Demand(bounds, with_tail=True)

    def _follow(self, op: Op, axis: int) -> None:
        runs, line, false = self.facts.runs, (op.result, axis), self._false_past
        sources = runs.sources(*line)
        if op.name == "load" and op.mask and op.other and (op.mask, axis) in false:
            sources, bounds = [(op.other, axis)], {false[op.mask, axis]}
        elif op.name == "select" and sources[0] in false:
            sources, bounds = sources[2:], {false[sources[0]]}
        elif self._is_bound(*line):
            false[line], sources, bounds = line, [], {line}
        elif (op.name == "and" or op.traits.layout) and (ended := [false[x] for x in sources if x in false]):
            false[line], sources, bounds = ended[0], [], {ended[0]}
        elif sources:
            bounds = set()
        else:
            return
        varying = [source for source in sources if runs.varies(*source)]
        if all(source in self._alike_past for source in varying):
            bounds = bounds.union(*(self._alike_past[source] for source in varying))
            if len(bounds) <= _MOST_BOUNDS:
                self._alike_past[line] = frozenset(bounds)

    def _is_bound(self, value: Value, axis: int) -> bool:
        if value.shape[axis] < _SHORTEST or not Comparison.of(value):
            return False
        others = (other for other in long_axes(value.shape) if other != axis)
        return (
            not any(self.facts.runs.varies(value, other) for other in others)
            and any(condition.ends(axis) for condition in conditions_of(value, self.facts.forms))
            and value.op is not None
            and self.foresight.knows(value, value.op)
        )

    def _ask(self, line: Line, demand: Demand | None) -> None:
        value = line[0]
        made_at = value.op or self.facts.order.parent(value)
        assert made_at is not None
        if demand and not all(self.foresight.knows(bound, made_at) for bound, _ in demand.bounds):
            demand = None
        if demand and not (_is_long_row(*line) and value.op and not value.op.traits.control):
            demand = replace(demand, is_strict=False)
        self._needed[line] = demand and demand.joined(self._needed.get(line, demand))

    def _asked_by(self, op: Op) -> Iterator[tuple[Line, Demand | None]]:
        """A line that is left out is not needed by this op, as far as is known yet."""
        if op.traits.control:
            yield from self._through_slots(op)
        elif op.name == "store":
            for axis in long_axes(op.pointer.shape):
                bound = op.mask and self._false_past.get((op.mask, axis))
                for k, x in enumerate(op.operands):
                    yield (x, axis), Demand(frozenset([bound])) if bound and k == 1 else None
        elif op.traits.elementwise or (op.traits.layout and axis_mapping(op) is not None):
            for axis in long_axes(op.result.shape):
                for source in self.facts.runs.sources(op.result, axis):
                    yield from self._passed((op.result, axis), source, op.name != "permute")
        elif op.name == "scan":  # a lane needs only those before it
            for axis in long_axes(op.result.shape):
                yield from self._passed((op.result, axis), (op.operands[0], axis), axis == op.attrs["axis"])
        elif op.name == "reduce":
            x, reduced = op.operands[0], op.attrs["axis"]
            yield (x, reduced), self.of_reduction(op)
            for axis in (axis for axis in long_axes(x.shape) if axis != reduced):
                yield from self._passed((op.result, axis - (axis > reduced)), (x, axis))
        else:
            shared = len(op.operands[0].shape) - 2 if op.name == "dot" else 0
            kept = {(0, shared), (2, shared), (1, shared + 1), (2, shared + 1)} if op.name == "dot" else ()
            for k, x in enumerate([*op.operands, *(x for region in op.regions for x in region.yields)]):
                for axis in long_axes(x.shape):
                    yield from (
                        self._passed((op.result, axis), (x, axis))
                        if (k, axis) in kept
                        else [((x, axis), None)]
                    )

    def _through_slots(self, op: Op) -> Iterator[tuple[Line, Demand | None]]:
        for sources, names in op.slots:
            for axis in long_axes(names[0].shape):
                for source in sources:
                    for name in names:
                        yield from self._passed((name, axis), (source, axis))

    def _passed(self, line: Line, to: Line, is_strict: bool = False) -> Iterator[tuple[Line, Demand | None]]:
        if line in self._needed:
            demand = self._needed[line]
            yield to, demand and replace(demand, is_strict=demand.is_strict and is_strict)

    def count(self, code: Writer, demand: Demand, at: Op, known: Mapping[Value, str]) -> str:
        """Declares how many lanes a demand is for."""
        count = code.declare("int64_t", "needed", "0")
        with code.block():
            for bound, axis in sorted(demand.bounds, key=lambda x: self.facts.order.start[x[0].op]):  # type: ignore[index]
                sides, extent = Comparison.of(bound), bound.shape[axis]
                assert sides is not None
                ends = [[str(j * (k == axis)) for k in range(len(bound.shape))] for j in (0, extent - 1)]
                given = ", ".join(
                    self.foresight.lane(code, side, end, at, known)
                    for side in (sides.low, sides.high)
                    for end in ends
                )
                code.line(f"{count} = lanes_needed({count}, {given}, {int(sides.inclusive)}, {extent});")
            if demand.with_tail:
                code.line(f"{count} = {count} < {extent} ? ({count} + W) & -W : {extent};")
        return count


def _is_long_row(value: Value, axis: int) -> bool:
    extent = value.shape[axis]
    return extent >= _LONG_ROW and not extent % _SHORTEST and axis == long_axes(value.shape)[-1]
