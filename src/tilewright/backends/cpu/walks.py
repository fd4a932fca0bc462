"""Computes a tile run by run, together with the loads that only it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cpu.narrowing import narrow_or_not
from tilewright.backends.cpu.rows import RowAccess
from tilewright.backends.cpu.runs import by_runs_or_not, each_run
from tilewright.backends.cpu.slopes import Cone
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Extent, Tiles
from tilewright.ir import Op, Value


def loads_of(tiles: Tiles, op: Op) -> list[RowAccess]:
    """Those that are made in the walk that computes an op's result."""
    loads = [load for load in tiles.walks.shared.get(op, ()) if load in tiles.plan.lazy]
    return [RowAccess(tiles, load) for load in loads + [op] * (op.name == "load")]


def walk(tiles: Tiles, op: Op) -> None:
    result, loads, axis = op.result, loads_of(tiles, op), tiles.walks.of[tiles.walks.shared[op][0]].axis
    out = tiles.allocate(result.type, result.name, tiles.plan.last_use(result), axis)
    with tiles.nest([result], axis), tiles.each(result.shape, but=axis) as row:
        walk_row(tiles, loads, result, row, axis, out)
    tiles.storage[result] = out


def walk_row(
    tiles: Tiles,
    loads: Sequence[RowAccess],
    value: Value,
    row: Position,
    axis: int,
    out: Dense,
    end: str = "",
    is_update: str = "0",
) -> None:
    """Nothing is written from the lane `end` on. Where `is_update` holds, no lane is written before it is read."""
    extent, loads = end or value.shape[axis], [access for access in loads if access.cone]
    for has_runs in by_runs_or_not(tiles, [access.cone for access in loads if access.cone]):
        if not has_runs:
            for _ in narrow_or_not(tiles, [access.op for access in loads], row, axis):
                _by_vectors(tiles, out, value, row, axis, extent)
            continue
        with each_run(tiles, extent) as run:
            for access in loads:
                access.step_in(run, row)
            for twin in _twins(tiles, value, loads):
                if cone := Cone.of(tiles.facts, [twin], axis):
                    run.step(cone, twin, axis, moved_to(row, axis, run.start))
            for chunk in run.vectors():
                position = moved_to(row, axis, chunk)
                if chunk.count == "W":
                    tiles.write(out, position, tiles.vector(value, position))
                else:
                    end = f"({is_update} ? {chunk.code} + {chunk.count} : {extent})"
                    _put(tiles, out, value, position, axis, end)


def _by_vectors(tiles: Tiles, out: Dense, value: Value, row: Position, axis: int, extent: Extent) -> None:
    code, is_even = tiles.code, not value.shape[axis] % tiles.width
    with code.loop("j", extent, tiles.width) as j:
        count = "W" if is_even else code.declare("int", "count", f"lanes_below({j}, {extent}, 0, W)")
        _put(tiles, out, value, moved_to(row, axis, Index(j, code.level, count)), axis, extent)


def _put(tiles: Tiles, out: Dense, value: Value, position: Position, axis: int, extent: Extent) -> None:
    """Writes a whole vector where there is room. The next run overwrites what is too much."""
    vector, here = tiles.vector(value, position), position[axis]
    left = f"({extent} - {here.code})"
    for header, count in ((f"if ({left} >= W)", "W"), ("else", left)):
        with tiles.code.block(header):
            tiles.write(out, moved_to(position, axis, replace(here, count=count)), vector)


def _twins(tiles: Tiles, value: Value, loads: Sequence[RowAccess]) -> list[Value]:
    """The quotients and remainders that a tile takes as numbers, of divisions that its addresses make too."""
    cones = (access.cone for access in loads if access.cone)
    divisions = [op.operands for cone in cones for op in cone.ops if op.name in ("quot", "rem")]
    roots = [(x, True) for x in value.op.operands] if value.op and value.op.traits.elementwise else []
    parts = (x.made_by("quot", "rem") for x, aligned in tiles.plan.leaves(roots) if aligned)
    return [op.result for op in parts if op and op in tiles.plan.lazy and op.operands in divisions]
