"""Follows one axis of a tile forwards: the tiles whose lanes along some axis come from just these lanes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import axis_mapping
from tilewright.analysis.runs import Line
from tilewright.ir import Block, Op, Value


@dataclass
class Reach:
    lines: set[Line] = field(default_factory=set)
    writes: set[tuple[Op, int]] = field(default_factory=set)  # that take it as their value, along this axis
    carriers: set[Op] = field(default_factory=set)  # the loops and branches that hand it on
    mixed: bool = False  # whether a lane also bears on other lanes, on an address or on a mask


def reach_of(roots: Iterable[Line], facts: Facts) -> Reach:
    found = Reach()

    def following(line: Line) -> list[Line]:
        value, axis = line
        lines: list[Line] = []
        for user in facts.uses.users(value):
            op = facts.order.owner(user) if isinstance(user, Block) else user
            if op.traits.control:
                found.carriers.add(op)
                lines += [(name, axis) for sources, names in op.slots if value in sources for name in names]
            elif op.traits.writes and op.operands.count(value) == 1 and op.operands[1] is value:
                found.writes.add((op, axis))
                lines += [(result, axis) for result in op.results]
            elif (onward := _onward(op, value, axis)) is None:
                found.mixed = True
            else:
                lines += [(result, onward) for result in op.results]
        return lines

    found.lines = closure(roots, following)
    return found


def _onward(op: Op, value: Value, axis: int) -> int | None:
    """The axis of the op's results that an operand's axis becomes, lane for lane."""
    if op.traits.layout:
        return (axis_mapping(op) or {}).get(axis)
    if op.traits.reduces or op.traits.scans:
        along = op.attrs["axis"]
        return None if axis == along else axis - (op.traits.reduces and axis > along)
    if op.name == "dot":
        a, b, _ = op.operands
        summed = [(a, len(a.shape) - 1), (b, len(b.shape) - 2)]
        return None if (value, axis) in summed else axis
    return axis if op.traits.elementwise else None
