"""Atomics. A tile is updated by plain vector code, under the locks of `atomics.h`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.gathers import Addresses, each_vector
from tilewright.backends.cpu.loads import Loads
from tilewright.backends.cpu.reductions import fold_lanes
from tilewright.backends.cpu.rows import RowAccess
from tilewright.backends.cpu.runs import by_runs_or_not, each_run
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, types
from tilewright.ir.arithmetic import is_narrow_float

_WORTH_EVERY_LOCK = 16  # lanes; fewer that are scattered take their own locks, one at a time


def atomic(loads: Loads, op: Op) -> None:
    tiles = loads.tiles
    tiles.include("atomics.h")
    access = RowAccess(tiles, op) if op.result.type.size > 1 and op.name == "atomic" else None
    if access is None or (access.stride != 1 and op.result.type.size < _WORTH_EVERY_LOCK):
        loads.protect()
        return _one_at_a_time(tiles, op)
    # This may be the release of a lock, so whatever is needed afterwards is copied, wherever it lies.
    loads.protect(done_with={rows for rows, last in loads.endangered().items() if last == tiles.now})
    loads.protect_from(access)
    out = tiles.place(op.result, access.axis) if op.result in tiles.facts.uses else None
    by_rows, nothing = access.stride == 1, contextlib.nullcontext()
    whole_tile = nothing if by_rows else _holding(tiles, "ALL_LOCKS")
    with tiles.nest(op.operands, access.axis), whole_tile, tiles.each(access.shape, but=access.axis) as row:
        if access.is_looked_up and not out:
            value = tiles.by_lanes(op.operands[1], row, access.axis)
            with access.each_lane(row, access.stretch_of(row)) as (position, cell):
                return tiles.code.line(f"{cell} = {_updated(op, cell, tiles.scalar(value, position))};")
        pages = f"locks_for({tiles.scalar(op.pointer, row)}, {access.extent * access.dtype.itemsize})"
        with _holding(tiles, pages) if by_rows else nothing:
            if by_rows and access.is_certain and not out:
                return _update_stretch(access, row)
            for has_runs in by_runs_or_not(tiles, [access.cone]) if access.cone else [False]:
                if has_runs:
                    _update_runs(access, row)
                    continue
                for at in each_vector(access, row, tiles.chunks(access.extent, unroll=False)):
                    _update_vector(access, at, out)


def _update_together(
    access: RowAccess, position: Position, address: str, count: str, active: str = ""
) -> None:
    op, dtype = access.op, access.dtype
    new = access.tiles.vector(op.operands[1], position)
    if op.attrs["kind"] != "xchg":
        old = lanes.load_where(address, dtype, active) if active else lanes.load(address, dtype, count)
        new = _updated_vector(op, access.code.declare(lanes.vector_type(dtype), "old", old), new)
    access.code.line(
        lanes.store_where(address, dtype, active, new) if active else lanes.store(address, dtype, count, new)
    )


def _update_stretch(access: RowAccess, row: Position) -> None:
    code, stretch = access.code, access.stretch_of(row)
    whole = code.declare("int64_t", "whole", f"{stretch.first} + ({stretch.end} - {stretch.first} & -W)")

    def update(j: str, count: str) -> None:
        position = moved_to(row, access.axis, Index(j, code.level, count))
        _update_together(access, position, f"({c_type(access.dtype)} *){stretch.address} + {j}", count)

    with code.loop("j", whole, access.tiles.width, start=stretch.first) as j:
        update(j, "W")
    with code.block(f"if ({whole} < {stretch.end})"):
        update(whole, f"({stretch.end} - {whole})")


def _update_runs(access: RowAccess, row: Position) -> None:
    """A run's lanes are neighbours; or they all add to one cell, and are summed first; or they go one by one."""
    tiles, code, op, dtype = access.tiles, access.code, access.op, access.dtype
    with each_run(tiles, access.extent) as run:
        step, element = access.step_in(run, row), c_type(dtype)
        is_sum = step == 0 and op.attrs["kind"] == "add" and not is_narrow_float(dtype)
        nothing = lanes.splat(scalars.literal(-0.0 if dtype.is_floating() else 0, dtype), dtype)
        total, seen = (
            code.declare(lanes.vector_type(dtype), "total", nothing),
            code.declare("vi32", "seen", "{0}"),
        )
        for position, to, mask in access.vectors_in(run, row):
            count, value = position[access.axis].count or "", tiles.vector(op.operands[1], position)
            active = mask or f"first_lanes({count})"
            if is_sum:
                code.line(f"{total} += {lanes.select(dtype, active, value, nothing)}, {seen} |= {active};")
                continue
            with code.block(f"if ({step} == {dtype.itemsize})"):
                _update_together(access, position, to, count, mask)
            with code.block("else"):
                cell = f"{element} *cell = ({element} *)({to} + l * (int64_t){step})"
                code.line(f"SPILLED(given, {value});")
                code.line(
                    f"FOR_ACTIVE(l, {active}, {cell}, was = *cell; *cell = {_updated(op, 'was', 'given[l]')});"
                )
        if is_sum:
            cell = f"*({element} *){tiles.scalar(op.pointer, moved_to(row, access.axis, run.start))}"
            code.line(f"if (ANY({seen})) {cell} += {fold_lanes(tiles, 'add', dtype, [total])}[0];")


@contextlib.contextmanager
def _holding(tiles: Tiles, locks: str) -> Iterator[None]:
    held = tiles.code.declare("uint32_t", "held", f"acquire({locks})")
    yield
    tiles.code.line(f"release({held});")


def _update_vector(access: RowAccess, at: Addresses, out: Dense | None) -> None:
    tiles, code, op, dtype = access.tiles, access.code, access.op, access.dtype
    value, element = tiles.vector(op.operands[1], at.position), c_type(dtype)
    old = code.declare(lanes.vector_type(dtype), "old", "{0}")

    def together(address: str) -> None:
        new = value if op.attrs["kind"] == "xchg" else _updated_vector(op, old, value)
        with code.block(f"if (ALL({at.active}))"):
            code.line(f"{old} = {lanes.load(address, dtype, 'W')};")
            code.line(lanes.store(address, dtype, "W", new))
        with code.block(f"else if (ANY({at.active}))"):
            code.line(f"{old} = {lanes.load_where(address, dtype, at.active)};")
            code.line(lanes.store_where(address, dtype, at.active, new))

    if not at.index and not at.far:
        together(at.base)
    else:
        is_run = (
            f"IS_ONE_RUN({at.index}, {at.active})"
            if at.index
            else f"are_neighbours({at.far}, {dtype.itemsize})"
        )
        with code.block(f"if ({is_run})"):
            together(f"({at.base} + {at.index}[0])" if at.index else f"(char *){at.far}[0]")
        with code.block("else"):
            code.line(f"SPILLED(given, {value});" + f" SPILLED(places, {at.index});" * bool(at.index))
            cell = f"{at.base} + places[l]" if at.index else f"({element} *){at.far}[l]"
            update = f"{element} *cell = {cell}, was = *cell; *cell = {_updated(op, 'was', 'given[l]')}"
            code.line(f"FOR_ACTIVE(l, {at.active}, {update}{f'; {old}[l] = was' * bool(out)});")
    if out:
        tiles.write(out, at.position, old)


def _one_at_a_time(tiles: Tiles, op: Op) -> None:
    """Each lane is a locked instruction as well, so that a counter in shared memory holds between processes."""
    if op.result.type.size > 1 and op.name == "atomic_cas":
        tiles.note(op, "atomic_cas has no vector form")
    code, dtype, operands = tiles.code, op.result.dtype, [tiles.dense(v) for v in op.operands]
    out, unsigned = tiles.place(op.result), types.integer_type(dtype.bits, signed=False)
    with tiles.each(op.result.shape) as position, code.block():
        pointer, value, *rest = (f"(*{x.address(position)})" for x in operands)
        cell, old = f"({c_type(unsigned)} *){pointer}", code.declare(c_type(unsigned), "old", "0")

        def swap(new: str) -> str:
            bits = scalars.reinterpret(new, dtype, unsigned)
            return (
                f"__atomic_compare_exchange_n({cell}, &{old}, {bits}, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)"
            )

        previous = scalars.reinterpret(old, unsigned, dtype)
        with code.block(f"if ({rest[0]})" if op.mask else ""), _holding(tiles, f"locks_for({pointer}, 1)"):
            if op.name == "atomic_cas":
                code.line(f"{old} = {scalars.reinterpret(value, dtype, unsigned)};")
                code.line(f"{swap(rest[0])};")
            else:
                code.line(f"{old} = __atomic_load_n({cell}, __ATOMIC_RELAXED);")
                code.line(f"while (!{swap(_updated(op, previous, value))}) {{}}")
        code.line(f"*{out.address(position)} = {previous};")


def _orders_by_bits(op: Op) -> bool:
    """As on a GPU: -0 is below 0, and a NaN lies beyond the infinity of its sign."""
    return op.attrs["kind"] in ("max", "min") and op.result.dtype in (types.fp32, types.fp64)


def _updated_vector(op: Op, old: str, value: str) -> str:
    kind, dtype = op.attrs["kind"], op.result.dtype
    if not _orders_by_bits(op):
        return lanes.arithmetic(kind, dtype, old, value)
    word, own = types.integer_type(dtype.bits, signed=True), lanes.bits_type(dtype)
    a, b = (f"IN_ORDER({own}, {dtype.bits}, {x})" for x in (old, value))
    return f"({lanes.vector_type(dtype)})IN_ORDER({own}, {dtype.bits}, {lanes.combine(kind, word, a, b)})"


def _updated(op: Op, old: str, value: str) -> str:
    kind, dtype = op.attrs["kind"], op.result.dtype
    if kind == "xchg":
        return value
    if _orders_by_bits(op):
        word = types.integer_type(dtype.bits, signed=True)
        flipped = f"IN_ORDER({c_type(word)}, {word.bits}, {{}})".format
        keys = [flipped(scalars.reinterpret(x, dtype, word)) for x in (old, value)]
        return scalars.reinterpret(flipped(scalars.arithmetic(kind, word, keys)), word, dtype)
    if not is_narrow_float(dtype):
        return scalars.arithmetic(kind, dtype, [old, value])
    wide = [scalars.convert(x, dtype, types.fp32) for x in (old, value)]
    return scalars.convert(scalars.arithmetic(kind, types.fp32, wide), types.fp32, dtype)
