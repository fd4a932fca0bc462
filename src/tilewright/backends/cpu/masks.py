"""Tests a mask once for a whole row, so that the loop over the row need not."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.analysis.masks import Condition, conditions_of
from tilewright.backends.cpu.storage import ZERO, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Value

_WORTH_TWO_LOOPS = 256  # lanes


def scalar_at(tiles: Tiles, value: Value, condition: Condition, position: Position) -> str:
    """The condition, or one of its sides, at a position of the mask."""
    return tiles.scalar(value, condition.position(position, ZERO))


def is_monotonic(condition: Condition, axis: int) -> bool:
    """Whether it holds between any two lanes where it holds, as long as its sides do not wrap."""
    return condition.slack is not None and abs(condition.slack.constant_stride(axis) or 1 << 30) < 1 << 30


def holds_up_to(tiles: Tiles, condition: Condition, row: Position, axis: int, last: Index) -> str:
    """A C test of a monotonic condition on all of a row's lanes up to `last`."""
    assert condition.slack and condition.value.op
    ends = [row, moved_to(row, axis, last)]
    tests = [scalar_at(tiles, condition.value, condition, end) for end in ends]
    own_axis = next(own for own, theirs in condition.axes.items() if theirs == axis)
    for side in condition.value.op.operands:
        first, final = (scalar_at(tiles, side, condition, end) for end in ends)
        stride = tiles.facts.forms[side].constant_stride(own_axis)
        tests.append(
            "0"
            if stride is None or abs(stride) >> 31
            else f"(__int128){final} - {first} == (__int128){last.code} * {stride}"
        )
    return " && ".join(tests)


def with_and_without_masks(tiles: Tiles, value: Value, row: Position, axis: int) -> Iterator[None]:
    """Yields once, or in both arms of a test that every `select` in this row takes its first choice."""
    tests, masks = [], set()
    for mask in _selecting_masks(tiles, value) if value.shape[axis] >= _WORTH_TWO_LOOPS else ():
        conditions = conditions_of(mask, tiles.facts.forms)
        if all(is_monotonic(c, axis) or not c.varies_along(axis) for c in conditions):
            masks.add(mask)
            last = Index(str(value.shape[axis] - 1))
            tests += [
                holds_up_to(tiles, c, row, axis, last)
                if c.varies_along(axis)
                else scalar_at(tiles, c.value, c, row)
                for c in conditions
            ]
    if not tests:
        yield
        return
    with tiles.code.block(f"if ({' && '.join(tests)})"), tiles.assuming(masks):
        yield
    with tiles.code.block("else"), tiles.assuming(set()):
        yield


def _selecting_masks(tiles: Tiles, value: Value) -> Iterator[Value]:
    """Those that are read lane for lane, and in no other way."""
    reads = set(tiles.plan.leaves([(value, True)]))
    selects = [v.op for v, aligned in reads if aligned and v.op in tiles.plan.lazy and v.op.name == "select"]
    masks = [op.operands[0] for op in sorted(selects, key=tiles.plan.start.__getitem__)]
    return (mask for mask in dict.fromkeys(masks) if (mask, False) not in reads)
