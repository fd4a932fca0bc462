"""Loads and stores. Rows that are contiguous are read and written in place; others go lane by lane."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.masks import holds_up_to, is_monotonic, scalar_at
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, Rows, last_long_axis, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, Value, mask_of, splat_source
from tilewright.passes.addresses import view_of
from tilewright.passes.affine import long_axes

_MANY_ROWS, _SHORT_ROW_BYTES = 8, 1024  # such rows, if scattered, are beyond the hardware's prefetcher
_ROWS_WORTH_A_CHECK = 4  # with fewer, testing an index vector for contiguity costs as much as it saves


class Access:
    """One load or store of a tile, seen as rows along `axis`."""

    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.code = tiles, tiles.code
        self.pointer, self.mask, self.view = op.operands[0], mask_of(op), view_of(op, tiles.forms)
        self.shape, self.dtype = self.pointer.shape, self.pointer.dtype.element_ty
        unit = [axis for axis in long_axes(self.shape) if self.view.offset.constant_stride(axis) == 1]
        self.axis = unit[-1] if unit else last_long_axis(self.shape)
        self.extent = self.shape[self.axis]
        self.along = [c for c in self.view.conditions if c.varies_along(self.axis)]
        self.limits = [c for c in self.along if c.slack and c.slack.constant_stride(self.axis) == -1]
        self.is_certain = bool(unit) and len(self.limits) == len(self.along)  # that every row is one run
        kind, rows = self.view.kind(self.axis), self.pointer.type.size // self.extent
        could_be_unit = (kind == "affine" and self.view.offset.constant_stride(self.axis) is None) or (
            kind == "index" and rows >= _ROWS_WORTH_A_CHECK
        )
        monotonic = all(is_monotonic(c, self.axis) for c in self.along)
        self.has_rows = (bool(unit) or could_be_unit) and monotonic

    def test_contiguity(self) -> str:
        """A C condition: whether the addresses of a row are adjacent."""
        if self.view.offset.constant_stride(self.axis) == 1:
            return "1"
        origin, flag = [ZERO] * len(self.shape), self.code.declare("int", "adjacent", "1")
        with self.code.loop("j", 2 if self.view.kind(self.axis) == "affine" else self.extent) as j:
            there = self.tiles.scalar(self.pointer, moved_to(origin, self.axis, Index(j, self.code.level)))
            self.code.line(
                f"{flag} &= {there} - {self.tiles.scalar(self.pointer, origin)} == {j} * {self.dtype.itemsize};"
            )
        return flag

    def run_of(self, row: Position, adjacent: str) -> tuple[str, str, str]:
        """A row's first address, how many of its first lanes are active, and whether that is the whole story."""
        length = self.code.declare("int64_t", "length", str(self.extent))
        for condition in self.view.conditions:
            if condition in self.limits:
                test = condition.value.op
                assert test is not None
                low, high = test.operands if test.name in ("lt", "le") else reversed(test.operands)
                bounds = f"{scalar_at(self.tiles, low, condition, row)}, {scalar_at(self.tiles, high, condition, row)}"
                self.code.line(
                    f"{length} = lanes_below({bounds}, {int(test.name in ('le', 'ge'))}, {length});"
                )
            elif condition not in self.along:
                self.code.line(
                    f"if (!{scalar_at(self.tiles, condition.value, condition, row)}) {length} = 0;"
                )
        whole = self.code.declare("int", "is_run", "1")
        if not self.is_certain:
            with self.code.block(f"if ({length})"):
                last, others = (
                    Index(f"({length} - 1)", self.code.level),
                    (c for c in self.along if c not in self.limits),
                )
                tests = [holds_up_to(self.tiles, c, row, self.axis, last) for c in others]
                self.code.line(f"{whole} = {' && '.join([adjacent, *tests])};")
        return self.tiles.scalar(self.pointer, row), length, whole

    def lane_by_lane(self, row: Position, helper: str, value: Value) -> Iterator[tuple[Position, str]]:
        """Passes each vector of `value` through a gather or scatter, and yields it afterwards."""
        for chunk in self.tiles.chunks(self.extent, unroll=False):
            position = moved_to(row, self.axis, chunk)
            at = self.tiles.vector(self.pointer, position)
            active = self.tiles.vector(self.mask, position) if self.mask else "SPLAT(vi32, -1)"
            active = self.code.declare("vi32", "active", active)
            given = (
                "{0}"
                if value is self.pointer
                else lanes.to_memory(self.tiles.vector(value, position), self.dtype)
            )
            data = self.code.declare(lanes.memory_type(self.dtype), "data", given)
            self.code.line(f"{helper}(&{data}, &{at}, &{active}, {self.dtype.itemsize}, {chunk.count});")
            yield position, data

    def extend(self, low: str, high: str, start: str, length: str) -> None:
        end = f"{start} + {length} * {self.dtype.itemsize}"
        self.code.line(f"if ({start} < {low}) {low} = {start};")
        self.code.line(f"if ({end} > {high}) {high} = {end};")


class Accesses:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.code = tiles, tiles.code
        self.in_place: dict[Rows, int] = {}  # with each one's last use

    def load(self, op: Op) -> None:
        tiles, result, dtype = self.tiles, op.result, op.result.dtype
        if not result.shape:
            pointer, *masked = (tiles.scalars[v] for v in op.operands)
            volatile = "volatile " if op.attrs.get("volatile") else ""
            read = f"*({volatile}{c_type(dtype)} *){pointer}{' != 0' * dtype.is_bool()}"
            read = f"{masked[0]} ? {read} : {masked[1]}" if masked else read
            tiles.scalars[result] = self.code.declare(c_type(dtype), result.name, read)
            return
        access, last = Access(tiles, op), tiles.plan.last_use(result)
        spare = tiles.allocate(result.type, result.name, last, access.axis)
        other = op.operands[2] if access.mask else None
        if access.has_rows and (other is None or splat_source(other)) and not op.attrs.get("volatile"):
            tiles.storage[result] = rows = self._load_rows(access, spare, other, last)
            self.in_place[rows] = last
            return
        with tiles.nest(), tiles.each(access.shape, but=access.axis) as row:
            self._gather(access, row, spare, other)
        tiles.storage[result] = spare

    def _gather(self, access: Access, row: Position, spare: Dense, other: Value | None) -> None:
        for position, data in access.lane_by_lane(row, "gather_lanes", other or access.pointer):
            self.code.line(f"STORE({spare.address(position)}, {data}, {position[access.axis].count});")

    def _load_rows(self, access: Access, spare: Dense, other: Value | None, last: int) -> Rows:
        code, tiles, count = self.code, self.tiles, spare.type.size // access.extent
        table = code.fresh("rows")
        in_arena = f"char **{table} = (char **){tiles.arena.reserve(8 * count, tiles.now, last)};"
        code.line(f"char *{table}[1];" if count == 1 else in_arena)
        low, high = code.declare("int64_t", "low", "INT64_MAX"), code.declare("int64_t", "high", "0")
        rows = Rows(table, spare, access.axis, low, high)
        with tiles.nest():
            adjacent, blank = access.test_contiguity(), code.declare("char *", "blank", "0")
            with tiles.each(access.shape, but=access.axis) as row:
                start, length, is_run = access.run_of(row, adjacent)
                entry, copy = rows.entry(row), spare.address(row)
                code.line(f"{entry} = (char *){copy};")
                with code.block(f"if ({is_run} && {length} == {access.extent})"):
                    code.line(f"{entry} = (char *){start};")
                    access.extend(low, high, start, length)
                if other is not None:
                    code.line(f"if (!{length} && {blank}) {entry} = {blank};")
                    with code.block(f"else if ({is_run} && {length} < {access.extent})"):
                        self._pad(access, copy, start, length, tiles.scalar(other, row))
                        code.line(f"if (!{length}) {blank} = {entry};")
                if not access.is_certain:
                    with code.block(f"if (!{is_run})"):
                        self._gather(access, row, spare, other)
        size, kinds = access.extent * access.dtype.itemsize, map(access.view.kind, long_axes(access.shape))
        if count > _MANY_ROWS and size <= _SHORT_ROW_BYTES and "index" in kinds:
            code.line(f"touch_rows({table}, {count}, {size});")
        return rows

    def _pad(self, access: Access, copy: str, start: str, length: str, other: str) -> None:
        """Fills from the end by whole vectors, then copies the active lanes over any overshoot."""
        filler, width = f"SPLAT({lanes.memory_type(access.dtype)}, {other})", self.tiles.isa.lanes
        if access.extent >= width:
            steps = f"int64_t j = {access.extent - width}; j + W > {length}; j -= W"
            self.code.line(f"for ({steps}) STORE({copy} + (j > 0 ? j : 0), {filler}, W);")
        else:
            self.code.line(f"STORE({copy}, {filler}, {access.extent});")
        self.code.line(
            f"if ({length}) __builtin_memcpy({copy}, (char *){start}, {length} * {access.dtype.itemsize});"
        )

    def _endangered(self) -> list[Rows]:
        """The loaded tiles that are still read in place, and still needed."""
        self.in_place = {rows: last for rows, last in self.in_place.items() if last >= self.tiles.now}
        return list(self.in_place)

    def protect(self, low: str = "0", high: str = "INT64_MAX") -> None:
        """Copies the loaded tiles that a write to this range could change."""
        for rows in self._endangered():
            with self.code.block(f"if (__builtin_expect({rows.low} < {high} && {low} < {rows.high}, 0))"):
                count, size = rows.type.size // rows.extent, rows.extent * rows.type.element.itemsize
                self.code.line(f"snapshot({rows.table}, {count}, (char *){rows.spare.pointer}, {size});")
                self.code.line(f"{rows.high} = 0;")

    def store(self, op: Op) -> None:
        code, tiles, value = self.code, self.tiles, op.operands[1]
        if not value.shape:
            pointer, number, *mask = (tiles.scalars[v] for v in op.operands)
            self.protect(pointer, f"{pointer} + {value.dtype.itemsize}")
            return code.line(
                f"{f'if ({mask[0]}) ' if mask else ''}*({c_type(value.dtype)} *){pointer} = {number};"
            )
        access = Access(tiles, op)
        self._protect_from(access)
        with tiles.nest():
            adjacent = access.test_contiguity() if access.has_rows else ""
            with tiles.each(access.shape, but=access.axis) as row:
                is_run = "0"
                if access.has_rows:
                    start, length, is_run = access.run_of(row, adjacent)
                    with code.block(f"if ({is_run})"):
                        self._store_run(access, row, value, start, length)
                if not access.is_certain:
                    with code.block(f"if (!{is_run})"):
                        list(access.lane_by_lane(row, "scatter_lanes", value))

    def _protect_from(self, access: Access) -> None:
        if not access.has_rows or not self._endangered():
            return self.protect()
        low, high = (
            self.code.declare("int64_t", "low", "INT64_MAX"),
            self.code.declare("int64_t", "high", "0"),
        )
        with self.tiles.nest():
            adjacent = access.test_contiguity()
            with self.tiles.each(access.shape, but=access.axis) as row:
                start, length, is_run = access.run_of(row, adjacent)
                self.code.line(f"if (!{is_run}) {low} = 0, {high} = INT64_MAX;")
                with self.code.block(f"if ({length})"):
                    access.extend(low, high, start, length)
        self.protect(low, high)

    def _store_run(self, access: Access, row: Position, value: Value, start: str, length: str) -> None:
        code, width = self.code, self.tiles.isa.lanes

        def store(column: Index, count: str) -> None:
            vector = self.tiles.vector(value, moved_to(row, access.axis, column))
            to = f"({c_type(value.dtype)} *){start} + {column.code}"
            code.line(f"STORE({to}, {lanes.to_memory(vector, value.dtype)}, {count});")

        whole = code.declare("int64_t", "whole", f"{length} & -W")
        if access.extent >= width:
            with code.loop("j", whole, width, unroll_below=8) as j:
                store(Index(j, code.level, "W"), "W")
        if access.along or access.extent % width:
            with code.block(f"if ({whole} < {length})"):
                left = f"({length} - {whole})" if access.along else str(access.extent % width)
                store(Index(whole, code.level, left if access.extent % width else "W"), left)
