"""Which lane of its operand a lane of a broadcast, reshape or permute is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tilewright.ir import Op, Value

Index = TypeVar("Index")  # however a client names a position along one axis


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


def axis_mapping(op: Op) -> dict[int, int] | None:
    """Where a layout op puts its operand's axes of extent over 1.

    None for a reshape that regroups lanes instead of only adding or dropping axes of extent 1.
    """
    before, after = op.operands[0].shape, op.result.shape
    if op.name == "permute":
        return {old: new for new, old in enumerate(op.attrs["order"]) if before[old] > 1}
    if op.name == "broadcast":
        return {axis: axis for axis in long_axes(before)}
    if [before[a] for a in long_axes(before)] != [after[a] for a in long_axes(after)]:
        return None
    return dict(zip(long_axes(before), long_axes(after)))


def regroups(op: Op) -> bool:
    return op.traits.layout and axis_mapping(op) is None


def source_position(op: Op, position: Sequence[Index], zero: Index) -> list[Index]:
    """For a layout op that does not regroup: the position in its operand of this one in its result."""
    moves = axis_mapping(op) or {}
    return [position[moves[axis]] if axis in moves else zero for axis in range(len(op.operands[0].shape))]


def origin(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The value that this one only rearranges or repeats, and the axis here of each of its long axes."""
    place = {axis: axis for axis in long_axes(value.shape)}
    while (op := value.rearranged_by) and (moves := axis_mapping(op)) is not None:
        value, place = op.operands[0], {old: place[new] for old, new in moves.items()}
    return value, tuple(place[axis] for axis in long_axes(value.shape))
