"""Takes 64-bit indices apart in 32 bits, in rows where they turn out small. A vector of them fills two registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.analysis.lanes import source_position
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.slopes import Cone
from tilewright.backends.cpu.spans import span_of
from tilewright.backends.cpu.storage import ZERO, Position, lane_axis_of
from tilewright.backends.cpu.tiles import Tiles, Variable
from tilewright.ir import Op, Value, types

_SMALL = 1 << 28
_MOST_OFFSETS = 7  # whose sum still fits 32 bits
_DIVISIONS = ("quot", "rem")
_RING = ("add", "sub", "mul")  # whose low words depend on their operands' low words alone


def narrow_or_not(tiles: Tiles, accesses: Sequence[Op], row: Position, axis: int) -> Iterator[None]:
    """Yields once; or in each arm of a test, the first of which has some of the accesses in `tiles.narrow`."""
    small = {op: spans for op in accesses if (spans := _spans_to_test(tiles, op, row, axis))}
    if not small:
        yield
        return
    tests = {f"{x}.low >= -{_SMALL} && {x}.high <= {_SMALL}": None for xs in small.values() for x in xs}
    for header, narrow in ((f"if ({' && '.join(tests)})", set(small)), ("else", set())):
        with tiles.code.block(header):
            tiles.narrow = narrow
            yield


def _is_long_division(op: Op) -> bool:
    return op.name in _DIVISIONS and op.result.dtype is types.i64


def _spans_to_test(tiles: Tiles, access: Op, row: Position, axis: int) -> list[str]:
    """Those of its offsets and of the operands of their divisions; or none, if there is nothing to gain."""
    cone = Cone.of(tiles.facts, [access.pointer], axis)
    ops = cone.ops if cone else []
    if (
        not any(map(_is_long_division, ops))
        or not all(op in tiles.plan.lazy and op.name != "load" for op in ops)
        or sum(op.name == "addptr" for op in ops) > _MOST_OFFSETS
    ):
        return []
    runs, spans, pending, seen = tiles.facts.runs, [], [(access.pointer, axis, row)], set()
    while pending:
        value, along, position = pending.pop()
        if (key := (value, along, *position)) in seen or not value.op or not runs.varies(value, along):
            continue
        op = value.op
        seen.add(key)
        if _is_long_division(op):
            spans += [span_of(tiles, x, position, along) for x in op.operands]
        elif op.name == "addptr" and runs.varies(op.operands[1], along):
            spans.append(span_of(tiles, op.operands[1], position, along))
        inner = source_position(op, position, ZERO) if op.traits.layout else position
        pending += [(x, k, inner) for x, k in runs.sources(value, along)]
    return spans


def low_words(tiles: Tiles, value: Value, position: Position) -> Variable:
    """An offset of an access in `tiles.narrow`, or a part of one, as int32."""
    position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
    known, key = tiles.code.scopes[-1].known, (low_words, value, *position)
    if key not in known:
        known[key] = _low_words(tiles, value, position)
    return known[key]


def _low_words(tiles: Tiles, value: Value, position: Position) -> Variable:
    op, code, axis = value.op, tiles.code, lane_axis_of(position)
    if op and value.dtype is types.i64 and axis is not None and tiles.facts.runs.varies(value, axis):
        if op.traits.layout:
            return low_words(tiles, op.operands[0], source_position(op, position, ZERO))
        if op.name == "cast" and op.operands[0].dtype is types.i32:
            return tiles.variable(op.operands[0], position)
        if op.name in _RING or op.name in _DIVISIONS:
            parts = [low_words(tiles, x, position) for x in op.operands]
            a, b = (tiles.as_vector(part, types.i32).code for part in parts)
            if op.name in _RING:
                found = lanes.combine(op.name, types.i32, a, b)
            else:
                found = lanes.divide_words(op.name, a, b, tiles.reciprocal(parts[1]))
            return Variable(code.declare("vi32", value.name, found), code.level, True)
    whole = tiles.variable(value, position)
    if not whole.is_vector:
        return Variable(f"(int32_t){whole.code}", whole.level)
    found = lanes.resize(whole.code, value.dtype, types.i32)
    return Variable(code.declare("vi32", value.name, found), code.level, True)
