"""Stores. A value is computed inside the loop that stores it, unless its row goes out in runs."""

from __future__ import annotations

from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.gathers import scatter_row
from tilewright.backends.cpu.loads import Loads
from tilewright.backends.cpu.rows import RowAccess, Stretch, adjacent_axis
from tilewright.backends.cpu.runs import Run
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.ir import Op, TileType, Value


def store(loads: Loads, op: Op) -> None:
    tiles, code, value = loads.tiles, loads.code, op.operands[1]
    if not value.shape:
        pointer, number, *mask = (tiles.scalars[v] for v in op.operands)
        loads.protect(pointer, f"{pointer} + {value.dtype.itemsize}")
        return code.line(
            f"{f'if ({mask[0]}) ' if mask else ''}*({c_type(value.dtype)} *){pointer} = {number};"
        )
    access = RowAccess(tiles, op)
    staged = stage(loads, access, value) if access.walks and not access.has_rows else None
    if not staged:
        loads.protect_from(access)
    short = _interleaved_axis(access)
    with tiles.nest() if staged else access.nest():
        adjacent = access.test_contiguity()
        with tiles.each(
            [1 if axis == short else n for axis, n in enumerate(access.shape)], but=access.axis
        ) as row:
            if not access.has_rows:
                return _distribute(access, row, value, staged)
            stretch = access.stretch_of(row, adjacent)
            if access.is_certain:
                return _store_stretch(access, row, value, stretch, short)
            with code.block(f"if ({stretch.is_whole_story})"):
                _store_stretch(access, row, value, stretch, short)
            with code.block("else"):
                _distribute(access, row, value, staged)


def _interleaved_axis(access: RowAccess) -> int | None:
    """A short axis whose rows fill the gaps between each other's lanes, so that they are stored together."""
    view, short = access.view, adjacent_axis(access.view)
    fills = (
        short != access.axis and view.offset.constant_stride(short) == 1 and view.shape[short] == access.step
    )
    return short if fills and not any(c.varies_along(short) for c in view.conditions) else None


def stage(loads: Loads, access: RowAccess, value: Value) -> Dense:
    """Computes the whole value before any of it is stored, which spares copying the tiles that it reads."""
    tiles = loads.tiles
    staged = tiles.allocate(value.type, "staged", inner=access.axis)
    tiles.fill(staged, value)
    leaves = tiles.plan.leaves([(x, True) for x in (access.pointer, access.mask) if x])
    addressing = {tiles.storage.get(leaf) for leaf, _ in leaves}
    loads.protect(
        done_with={rows for rows, last in loads.endangered().items() if last == tiles.now} - addressing
    )
    return staged


def _distribute(access: RowAccess, row: Position, value: Value, staged: Dense | None) -> None:
    """Stores a row that is not one stretch."""
    tiles, size = access.tiles, access.dtype.itemsize
    if access.walks and not staged:
        line = tiles.allocate(TileType(value.dtype, (access.extent,)), "staged")
        staged = Dense(line.pointer, value.type, tuple(int(a == access.axis) for a in range(len(row))))
        for chunk in tiles.chunks(access.extent, unroll=False):
            position = moved_to(row, access.axis, chunk)
            tiles.write(staged, position, tiles.vector(value, position))

    def move(run: Run) -> None:
        assert staged is not None
        source = staged.address(moved_to(row, access.axis, run.first))
        access.code.line(
            f"if ({run.active}) {access.copy_run(run.address, run.step, source, size, run.count)}"
        )

    with access.otherwise(row, move) as is_left:
        if is_left:
            if staged:
                value = Value(value.type, value.name)
                tiles.storage[value] = staged
            scatter_row(access, row, value)


def _store_stretch(
    access: RowAccess, row: Position, value: Value, stretch: Stretch, short: int | None
) -> None:
    tiles, code, width, first, end = access.tiles, access.code, access.tiles.width, stretch.first, stretch.end

    def put(column: Index, count: str) -> None:
        vectors = tiles.side_by_side(value, moved_to(row, access.axis, column), short)
        to = f"({c_type(value.dtype)} *){stretch.address} + {column.code}" + f" * {access.step}" * (
            access.step != 1
        )
        tiles.shuffler(value.dtype).store(to, access.step, count, vectors)

    whole = code.declare(
        "int64_t", "whole", f"{first} + ({end} - {first} & -W)" if access.has_lower_bound else f"{end} & -W"
    )
    if access.extent >= width:
        with code.loop("j", whole, width, unroll_below=8, start=first) as j:
            put(Index(j, code.level, "W"), "W")
    if access.along or access.extent % width:
        with code.block(f"if ({whole} < {end})"):
            left = f"({end} - {whole})" if access.along else str(access.extent % width)
            may_overrun = access.extent % width or access.has_lower_bound
            put(Index(whole, code.level, left if may_overrun else "W"), left)
