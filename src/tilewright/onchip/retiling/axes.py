"""Finds which axes of which tiles run together, so that they can only be split together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.lanes import axis_mapping, long_axes, regroups
from tilewright.ir import Function, Op, Value
from tilewright.ir.ops import sliced_axes

Place = tuple[Value | Op, int]  # an axis of a tile, or of the lanes of a sink

_FROM_SCALARS = ("arange", "view", "view_mask")
PICKS = ("gather", "extract_slice")


def leading_axis(reshape: Op, axis: int) -> int | None:
    """The operand's axis that has as many lanes before it. A stretch of one is then a stretch of the other."""
    shape, before = reshape.operands[0].shape, math.prod(reshape.result.shape[:axis])
    return next((k for k in long_axes(shape) if math.prod(shape[:k]) == before), None)


def operand_axes(op: Op, axis: int) -> list[int | None]:
    """For an axis of an op's result: the axis of each operand that runs with it, or None if it has none."""
    if regroups(op):
        found = leading_axis(op, axis)
        return [found if found is not None and op.operands[0].shape[found] == op.result.shape[axis] else None]
    if op.traits.layout:
        return [next((old for old, new in (axis_mapping(op) or {}).items() if new == axis), None)]
    if op.traits.reduces:
        return [axis + (axis >= op.attrs["axis"])] * len(op.operands)
    if op.name == "dot":
        rank = len(op.result.shape)
        return [None if axis == rank - 1 else axis, None if axis == rank - 2 else axis, axis]
    if op.name == "gather" and axis == op.attrs["axis"]:
        return [axis, None] if "backward" in op.attrs else [None, axis]
    if op.name in ("extract_slice", "insert_slice"):
        tiles = [axis] * (op.name == "insert_slice") + [None if axis in sliced_axes(op) else axis]
        return tiles + [None] * (len(op.operands) - len(tiles))
    if op.name in ("histogram", *_FROM_SCALARS) or (op.name == "join" and axis == len(op.result.shape) - 1):
        return [None] * len(op.operands)
    return [axis] * len(op.operands)


def taken_count(pick: Op, axis: int) -> int:
    return pick.result.shape[axis] if pick.result.shape else 1


def consumed_axes(op: Op) -> Iterator[list[int | None]]:
    """The axes that end in this op, each as an axis of every operand."""
    if op.traits.reduces:
        yield [op.attrs["axis"]] * len(op.operands)
    elif op.name == "dot":
        rank = len(op.result.shape)
        yield [rank - 1, rank - 2, None]
    elif op.name == "histogram":
        yield [0]
    elif op.name in PICKS:
        for axis in [op.attrs["axis"]] if op.name == "gather" else sliced_axes(op):
            if taken_count(op, axis) < op.operands[0].shape[axis]:
                yield [axis, *[None] * (len(op.operands) - 1)]
    elif (op.traits.writes or op.name == "assert") and op.operands[0].shape:
        for axis in long_axes(op.operands[0].shape):
            yield [axis] * len(op.operands)


@dataclass(eq=False)
class AxisClass:
    extent: int
    sinks: dict[Op, list[int | None]] = field(
        default_factory=dict
    )  # the axis of each operand, in program order
    roles: set[str] = field(default_factory=set)  # "tm", "tn" or "tk" of a dot, "last" and "reduced"


class AxisClasses:
    """Tiles made of indices alone cost nothing to make again, so they tie no axes together."""

    def __init__(self, function: Function) -> None:
        self._parent: dict[Place, Place] = {}
        self.data: set[Value] = set()
        ends: list[tuple[Op, list[int | None], Place]] = []
        self._mark_data(function)
        for op in function.walk():
            for sources, names in op.slots:
                for axis in long_axes(names[0].shape):
                    self._tie([(v, axis) for v in (*sources, *names) if v in self.data])
            if op.traits.control:
                continue
            for axis in long_axes(op.results[0].shape) if op.results and op.results[0] in self.data else ():
                self._tie([*((r, axis) for r in op.results), *self._places(op, operand_axes(op, axis))])
            for number, axes in enumerate(consumed_axes(op)):
                ends.append((op, axes, (op, number)))
                old_values = [(op.result, axes[0] or 0)] if op.traits.atomic else []
                self._tie([(op, number), *old_values, *self._places(op, axes)])
        self._tie_shared_indices(ends)
        self._classes: dict[Place, AxisClass] = {}
        self.tiles: list[list[AxisClass]] = []  # the classes of each tile's long axes
        self._collect(function, ends)

    def _mark_data(self, function: Function) -> None:
        for op in function.walk():
            for _, names in op.slots:
                self.data.update(names)
            derived = op.traits.elementwise or op.traits.layout or op.name in _FROM_SCALARS
            if not derived or any(x in self.data and x.type.size > 1 for x in op.operands):
                self.data.update(op.results)

    def _places(self, op: Op, axes: Sequence[int | None]) -> list[Place]:
        return [(x, axis) for x, axis in zip(op.operands, axes) if axis is not None and x in self.data]

    def _tie_shared_indices(self, ends: list[tuple[Op, list[int | None], Place]]) -> None:
        """Stores under one mask belong in one loop, even if they store unrelated values."""
        first: dict[tuple[Value, int | None], Place] = {}
        for op, axes, place in ends:
            if mask := op.mask:
                self._tie([first.setdefault((mask, axes[0]), place), place])

    def _find(self, place: Place) -> Place:
        root = place
        while (parent := self._parent.get(root, root)) != root:
            root = parent
        while place != root:
            self._parent[place], place = root, self._parent[place]
        return root

    def _tie(self, places: Sequence[Place]) -> None:
        for place in places[1:]:
            self._parent[self._find(place)] = self._find(places[0])

    def _class(self, place: Place, extent: int) -> AxisClass:
        return self._classes.setdefault(self._find(place), AxisClass(extent))

    def _collect(self, function: Function, ends: list[tuple[Op, list[int | None], Place]]) -> None:
        lanes: dict[Op, list[AxisClass]] = {}
        for op, axes, place in ends:
            assert axes[0] is not None
            found = self._class(place, op.operands[0].shape[axes[0]])
            found.sinks.setdefault(op, axes)
            found.roles.update(
                {"dot": ["tk", "reduced"]}.get(op.name, ["reduced"] * (op.traits.reduces or op.name in PICKS))
            )
            if op.name not in PICKS or op.operands[0] not in self.data:
                lanes.setdefault(op, []).append(found)
        self.tiles += lanes.values()
        for op in function.walk():
            for value in (r for r in op.results if r in self.data and r.type.size > 1):
                self.tiles.append([self._class((value, a), value.shape[a]) for a in long_axes(value.shape)])
            if op.name == "dot":
                for role, axis in (("tm", len(op.result.shape) - 2), ("tn", len(op.result.shape) - 1)):
                    self._class((op.result, axis), op.result.shape[axis]).roles.add(role)
        for tile in self.tiles:
            tile[-1].roles.add("last")

    @property
    def classes(self) -> list[AxisClass]:
        return list(self._classes.values())
