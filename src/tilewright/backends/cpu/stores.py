"""Stores. A value is computed inside the loop that stores it."""

from __future__ import annotations

from tilewright.analysis.lanes import long_axes
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.gathers import down_the_columns, each_vector, scatter_vectors
from tilewright.backends.cpu.loads import Loads
from tilewright.backends.cpu.narrowing import narrow_or_not
from tilewright.backends.cpu.rows import RowAccess, Stretch
from tilewright.backends.cpu.runs import by_runs_or_not, each_run
from tilewright.backends.cpu.spans import span_of
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, Rows, adjacent_axis, moved_to
from tilewright.backends.cpu.tiles import SHORT_ROW_BYTES, Tiles
from tilewright.backends.cpu.walks import loads_of, walk_row
from tilewright.ir import Block, Op, Value

_ROWS_AHEAD = 8
_WORTH_A_PROOF = 256  # lanes, below which a copy costs less than showing that none is needed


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


def walks_into_stores(tiles: Tiles, block: Block) -> dict[Op, Op]:
    """The stores of one stretch that take a walk's result as it is, each with the op that makes it."""
    found, last = {}, None
    for op in (op for op in block.ops if op not in tiles.plan.lazy):
        if (
            last
            and op.name == "store"
            and tiles.facts.uses.users(last.result) == [op]
            and _takes_walk(tiles, op, last)
        ):
            found[op] = last
        if op.has_effects or op.regions or any(x.shape for x in (*op.operands, *op.results)):
            last = op if op in tiles.walks.shared or (op.name == "load" and op in tiles.walks.of) else None
    return found


def _takes_walk(tiles: Tiles, op: Op, source: Op) -> bool:
    access, loads = RowAccess(tiles, op), loads_of(tiles, source)
    reads = (x.made_by("load") for x, _ in tiles.plan.leaves([(x, True) for x in source.operands]))
    return (
        [k for k, x in enumerate(op.operands) if x is source.result] == [1]
        and access.is_certain
        and access.stride == access.row_count == 1
        and access.extent >= _WORTH_A_PROOF
        and not access.has_lower_bound
        and all(load.cone for load in loads)
        and {load.op for load in loads} >= tiles.plan.lazy.intersection(reads)
    )


def store_walk(loads: Loads, op: Op) -> None:
    """The walk writes straight to the store's addresses, unless something that is still to be read may lie there."""
    tiles, code, value, access = loads.tiles, loads.code, op.operands[1], RowAccess(loads.tiles, op)
    assert value.op is not None
    sources, origin, axis = loads_of(tiles, value.op), [ZERO] * len(value.shape), access.axis
    copy, pointer = tiles.allocate(value.type, value.name), f"{c_type(value.dtype)} *"
    with tiles.nest([value], axis):
        stretch = access.stretch_of(origin)
        low, size = stretch.address, f"{stretch.end} * {value.dtype.itemsize}"
        overlaps = loads.overlaps(low, f"{low} + {size}")
        updated = {rows: f"(int64_t){rows.table}[0] == {low}" for rows in loads.read_lane_for_lane(value)}
        tests = [f"({test} && !({updated.get(rows, 0)}))" for rows, test in overlaps.items()]
        for source in sources:
            span = span_of(tiles, source.pointer, origin, axis)
            tests.append(f"({span}.low < {low} + {size} && {span}.high + {source.dtype.itemsize} > {low})")
        to = code.declare(pointer, "to", f"{' || '.join(tests) or 0} ? {copy.pointer} : ({pointer}){low}")
        is_update = code.declare("int", "is_update", " || ".join(updated.values()) or "0")
        walk_row(
            tiles, sources, value, origin, axis, Dense(to, value.type, copy.strides), stretch.end, is_update
        )
        with code.block(f"if ({to} == {copy.pointer})"):
            read = {rows for rows, last in loads.endangered().items() if last == tiles.now}
            loads.protect(low, f"{low} + {size}", done_with=read)
            code.line(f"copy_bytes((char *){low}, {to}, {size});")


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
            continue
        for _ in narrow_or_not(tiles, [access.op], row, access.axis):
            scatter_vectors(access, value, each_vector(access, row, tiles.chunks(access.extent, False)))


def _store_runs(access: RowAccess, row: Position, value: Value) -> None:
    tiles, code, dtype = access.tiles, access.code, value.dtype
    with each_run(tiles, access.extent) as run:
        step = access.step_in(run, row)
        for position, to, active in access.vectors_in(run, row):
            (vector,) = tiles.side_by_side(value, position, None)
            whole = lanes.store(to, dtype, position[access.axis].count, vector)
            code.line(
                f"if ({step} == {dtype.itemsize}) {lanes.store_where(to, dtype, active, vector) if active else whole}"
            )
            with code.block("else"):
                active = active or f"first_lanes({position[access.axis].count})"
                code.line(f"SPILLED(data, {vector});")
                code.line(
                    f"FOR_ACTIVE(l, {active}, *({c_type(dtype)} *)({to} + l * (int64_t){step}) = data[l]);"
                )


def _rows_ahead(access: RowAccess, short: int | None) -> str:
    """How many bytes on lies the row that is worth asking for now, if there is one."""
    across = max((axis for axis in long_axes(access.shape) if axis not in (access.axis, short)), default=None)
    if (
        across is None
        or access.tiles.isa.foresees_rows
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

    if short is None and access.step == 1:
        first = _copy_by_registers(access, row, value, stretch)
    whole = code.declare(
        "int64_t", "whole", f"{first} + ({end} - {first} & -W)" if first != "0" else f"{end} & -W"
    )
    if access.extent >= width:
        with code.loop("j", whole, width, unroll_below=8, start=first) as j:
            put(Index(j, code.level, "W"), "W")
    if access.along or access.extent % width:
        with code.block(f"if ({whole} < {end})"):
            left = f"({end} - {whole})" if access.along else str(access.extent % width)
            may_overrun = access.extent % width or access.has_lower_bound
            put(Index(whole, code.level, left if may_overrun else "W"), left)


def _copy_by_registers(access: RowAccess, row: Position, value: Value, stretch: Stretch) -> str:
    """W narrow lanes fill only part of a register. Copies what fills whole ones, and gives the lane after that."""
    tiles, code, rows, size = access.tiles, access.code, access.tiles.storage.get(value), value.dtype.itemsize
    lanes_at_once = tiles.isa.register_bytes // size
    if not isinstance(rows, Rows) or rows.step_along(access.axis) != 1 or value.dtype.is_bool():
        return stretch.first
    if lanes_at_once <= tiles.width or access.extent < 2 * lanes_at_once:
        return stretch.first
    end = f"lanes_below(0, {stretch.end}, 0, {rows.edge})" if rows.edge else stretch.end
    count = f"lanes_below({stretch.first}, {end}, 0, {access.extent}) & -{lanes_at_once}"
    stop = code.declare("int64_t", "copied", f"{stretch.first} + ({count})")
    source = code.declare("char *", "row", rows.entry(row))
    with code.loop("j", stop, lanes_at_once, unroll_below=2, start=stretch.first) as j:
        code.line(
            f"STORE((char *){stretch.address} + {j} * {size}, LOAD(whole_register, {source} + {j} * {size}));"
        )
    return stop
