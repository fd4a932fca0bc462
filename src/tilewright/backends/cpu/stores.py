"""Stores. A value is computed inside the loop that stores it."""

from __future__ import annotations

from tilewright.analysis.lanes import long_axes
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.gathers import down_the_columns, each_vector, scatter_vectors
from tilewright.backends.cpu.loads import Loads
from tilewright.backends.cpu.rows import RowAccess, Stretch
from tilewright.backends.cpu.runs import by_runs_or_not, each_run
from tilewright.backends.cpu.storage import ZERO, Index, Position, adjacent_axis, moved_to
from tilewright.backends.cpu.tiles import SHORT_ROW_BYTES
from tilewright.ir import Op, Value

_ROWS_AHEAD = 8


def store(loads: Loads, op: Op) -> None:
    tiles, code, value = loads.tiles, loads.code, op.operands[1]
    if not value.shape:
        pointer, number, *mask = (tiles.scalars[v] for v in op.operands)
        loads.protect(pointer, f"{pointer} + {value.dtype.itemsize}")
        return code.line(
            f"{f'if ({mask[0]}) ' if mask else ''}*({c_type(value.dtype)} *){pointer} = {number};"
        )
    access = RowAccess(tiles, op)
    loads.protect_from(access)
    for case in access.cases():
        with case.nest():
            _store_rows(case, value)


def _store_rows(access: RowAccess, value: Value) -> None:
    tiles, code, short = access.tiles, access.code, _interleaved_axis(access)
    if access.has_pattern:
        return scatter_vectors(access, value, down_the_columns(access))
    with tiles.each(
        [1 if axis == short else n for axis, n in enumerate(access.shape)], but=access.axis
    ) as row:
        if not access.has_rows:
            return _distribute(access, row, value)
        stretch = access.stretch_of(row)
        if access.is_certain:
            return _store_stretch(access, row, value, stretch, short)
        with code.block(f"if ({stretch.is_whole_story})"):
            _store_stretch(access, row, value, stretch, short)
        with code.block("else"):
            _distribute(access, row, value)


def _interleaved_axis(access: RowAccess) -> int | None:
    """A short axis whose rows fill the gaps between each other's lanes, so that they are stored together."""
    view, short = access.view, adjacent_axis(access.view)
    fills = (
        short != access.axis and view.offset.constant_stride(short) == 1 and view.shape[short] == access.step
    )
    return short if fills and not any(c.varies_along(short) for c in view.conditions) else None


def _distribute(access: RowAccess, row: Position, value: Value) -> None:
    """Stores a row that is not one stretch."""
    tiles = access.tiles
    if access.is_looked_up:
        value = tiles.by_lanes(value, row, access.axis)
        with access.each_lane(row, access.stretch_of(row)) as (position, cell):
            return access.code.line(f"{cell} = {tiles.scalar(value, position)};")
    for has_runs in by_runs_or_not(tiles, [access.cone]) if access.cone else [False]:
        if has_runs:
            _store_runs(access, row, value)
        else:
            scatter_vectors(access, value, each_vector(access, row, tiles.chunks(access.extent, False)))


def _store_runs(access: RowAccess, row: Position, value: Value) -> None:
    tiles, code, dtype = access.tiles, access.code, value.dtype
    with each_run(tiles, access.extent) as run:
        step, first = access.step_in(run, row), moved_to(row, access.axis, run.start)
        for chunk in run.vectors():
            position, to = moved_to(row, access.axis, chunk), run.along(access.pointer, first, chunk, step)
            (vector,) = tiles.side_by_side(value, position, None)
            mask, active = (
                access.mask and tiles.variable(access.mask, position),
                f"first_lanes({chunk.count})",
            )
            whole = lanes.store(f"(char *){to}", dtype, chunk.count, vector)
            if mask and mask.is_vector:
                active = code.declare("vi32", "active", f"{active} & {mask.code}")
                whole = lanes.store_where(f"(char *){to}", dtype, active, vector)
            with code.block(f"if ({mask.code})" if mask and not mask.is_vector else ""):
                code.line(f"if ({step} == {dtype.itemsize}) {whole}")
                with code.block("else"):
                    code.line(f"SPILLED(data, {vector});")
                    code.line(
                        f"FOR_ACTIVE(l, {active}, *({c_type(dtype)} *)({to} + l * (int64_t){step}) = data[l]);"
                    )


def _rows_ahead(access: RowAccess, short: int | None) -> str:
    """How many bytes on lies the row that is worth asking for now, if there is one."""
    across = max((axis for axis in long_axes(access.shape) if axis not in (access.axis, short)), default=None)
    if (
        across is None
        or access.view.kind(across) != "affine"
        or access.extent * access.dtype.itemsize > SHORT_ROW_BYTES
    ):
        return ""
    origin = [ZERO] * len(access.shape)
    first, second = (access.tiles.scalar(access.pointer, moved_to(origin, across, Index(k))) for k in "01")
    return f"({second} - {first}) * {_ROWS_AHEAD}"


def _store_stretch(
    access: RowAccess, row: Position, value: Value, stretch: Stretch, short: int | None
) -> None:
    tiles, code, width, first, end = access.tiles, access.code, access.tiles.width, stretch.first, stretch.end

    if ahead := _rows_ahead(access, short):
        code.line(
            f"PREFETCH_ROW((char *){stretch.address} + {ahead}, {access.extent * value.dtype.itemsize}, 1, 3);"
        )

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
