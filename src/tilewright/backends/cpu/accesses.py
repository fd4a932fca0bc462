"""Loads and stores. Contiguous rows are read and written in place; others go run by run, or lane by lane."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.masks import Condition
from tilewright.analysis.runs import Line
from tilewright.analysis.views import View
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.masks import holds_up_to, is_monotonic, scalar_at
from tilewright.backends.cpu.runs import Run, RunWalker
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, Rows, last_long_axis, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, TileType, Value, splat_source

_MANY_ROWS, _SHORT_ROW_BYTES = 8, 1024  # such rows, if scattered, are beyond the hardware's prefetcher
_ROWS_WORTH_A_CHECK = 4  # with fewer, testing an index vector for contiguity costs as much as it saves


def _row_axis(view: View) -> int:
    unit = [axis for axis in long_axes(view.shape) if view.offset.constant_stride(axis) == 1]
    return unit[-1] if unit else last_long_axis(view.shape)


def _run_cone(facts: Facts, op: Op) -> set[Line] | None:
    if op.attrs.get("volatile") or (op.other and not splat_source(op.other)):
        return None
    return facts.runs.cone(filter(None, [op.pointer, op.mask]), _row_axis(facts.view(op)))


def ops_of_runs(facts: Facts) -> set[Op]:
    """Those that are evaluated once a run, and so are not worth keeping as tiles."""
    accesses = (op for op in facts.footprint.accesses if op.pointer.shape and not op.traits.atomic)
    return {value.op for op in accesses for value, _ in _run_cone(facts, op) or () if value.op}


@dataclass(frozen=True)
class Stretch:
    """The active lanes of a row, as C variables. They are `first` to `end`, if `is_whole_story`."""

    address: str  # of lane 0
    first: str
    end: str
    is_whole_story: str


class RowAccess:
    """One load or store of a tile, seen as rows along `axis`."""

    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.code, self.op = tiles, tiles.code, op
        self.pointer, self.mask, self.view = op.pointer, op.mask, tiles.facts.view(op)
        self.shape, self.dtype = self.pointer.shape, self.pointer.dtype.element_ty
        self.axis = axis = _row_axis(self.view)
        self.extent, stride = self.shape[axis], self.view.offset.constant_stride(axis)
        self.along = [c for c in self.view.conditions if c.varies_along(axis)]
        self.has_lower_bound = any(c.starts(axis) for c in self.along)
        self.unbounding = [c for c in self.along if not c.starts(axis) and not c.ends(axis)]
        self.is_certain = stride == 1 and not self.unbounding  # that every row is one stretch
        kind, rows = self.view.kind(axis), self.pointer.type.size // self.extent
        could_be_unit = (kind == "affine" and stride is None) or (
            kind == "index" and rows >= _ROWS_WORTH_A_CHECK
        )
        self.has_rows = (stride == 1 or could_be_unit) and all(is_monotonic(c, axis) for c in self.along)
        cone = None if self.is_certain else _run_cone(tiles.facts, op)
        is_walkable = cone is not None and all(value.op in tiles.plan.lazy for value, _ in cone)
        self.walker = RunWalker(tiles, op, axis, cone or set()) if is_walkable else None
        if not self.is_certain and not self.has_rows and self.extent > 1:
            if self.walker is None:
                tiles.note(op, f"this {op.name} has a gathered address, or a mask that depends on data")
            elif stride not in (None, 0, 1):
                tiles.note(op, f"this {op.name} has a stride of {stride}")

    def test_contiguity(self) -> str:
        """A C condition: whether the addresses of a row are adjacent."""
        if self.view.offset.constant_stride(self.axis) == 1 or not self.has_rows:
            return str(int(self.has_rows))
        origin = [ZERO] * len(self.shape)
        if self.walker:
            return self.walker.is_adjacent(origin)
        flag = self.code.declare("int", "adjacent", "1")
        with self.code.loop("j", 2 if self.view.kind(self.axis) == "affine" else self.extent) as j:
            there = self.tiles.scalar(self.pointer, moved_to(origin, self.axis, Index(j, self.code.level)))
            self.code.line(
                f"{flag} &= {there} - {self.tiles.scalar(self.pointer, origin)} == {j} * {self.dtype.itemsize};"
            )
        return flag

    def stretch_of(self, row: Position, adjacent: str) -> Stretch:
        code = self.code
        end = code.declare("int64_t", "length", str(self.extent))
        first = code.declare("int64_t", "first", "0") if self.has_lower_bound else "0"
        for condition in self.view.conditions:
            if condition.ends(self.axis):
                code.line(f"{end} = {self._lanes_that_hold(condition, row, end)};")
            elif condition.starts(self.axis):
                skipped = code.declare(
                    "int64_t", "skipped", self._lanes_that_hold(condition.negated(), row, end)
                )
                code.line(f"if ({skipped} > {first}) {first} = {skipped};")
            elif not condition.varies_along(self.axis):
                code.line(f"if (!{scalar_at(self.tiles, condition.value, condition, row)}) {end} = 0;")
        if self.has_lower_bound:
            code.line(f"if ({first} >= {end}) {first} = {end} = 0;")
        whole = code.declare("int", "is_run", "1")
        if not self.is_certain:
            with code.block(f"if ({end})"):
                last = Index(f"({end} - 1)", code.level)
                tests = [holds_up_to(self.tiles, c, row, self.axis, last) for c in self.unbounding]
                code.line(f"{whole} = {' && '.join([adjacent, *tests])};")
        return Stretch(self.tiles.scalar(self.pointer, row), first, end, whole)

    def _lanes_that_hold(self, condition: Condition, row: Position, most: str) -> str:
        sides = condition.comparison
        assert sides is not None
        low, high = (scalar_at(self.tiles, side, condition, row) for side in (sides.low, sides.high))
        return f"lanes_below({low}, {high}, {int(sides.inclusive)}, {most})"

    @contextlib.contextmanager
    def otherwise(self, row: Position, move: Callable[[Run], None]) -> Iterator[bool]:
        """Moves a row run by run, where it can. Says whether the caller must still go lane by lane, in its block."""
        if self.walker is None:
            yield True
            return
        with self.walker.each_run(row) as run:
            move(run)
        with (
            self.code.block(f"if ({run.first.code} < {self.extent})")
            if self.walker.may_give_up
            else contextlib.nullcontext()
        ):
            yield self.walker.may_give_up

    def copy_run(self, to: str, to_step: object, source: str, step: object, count: str) -> str:
        return (
            f"copy_run_{8 * self.dtype.itemsize}((char *){to}, {to_step}, (char *){source}, {step}, {count});"
        )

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
        access, last = RowAccess(tiles, op), tiles.plan.last_use(result)
        spare = tiles.allocate(result.type, result.name, last, access.axis)
        is_plain = (op.other is None or splat_source(op.other)) and not op.attrs.get("volatile")
        if is_plain and (access.has_rows or (access.walker and access.walker.may_give_up)):
            tiles.storage[result] = rows = self._load_rows(access, spare, last)
            self.in_place[rows] = last
            return
        with tiles.nest(), tiles.each(access.shape, but=access.axis) as row:
            self._collect(access, row, spare)
        tiles.storage[result] = spare

    def _collect(self, access: RowAccess, row: Position, spare: Dense, rows: Rows | None = None) -> None:
        """Copies a row that is not one stretch; but one of `rows` that turns out to be is left where it is."""
        code, other, size = self.code, access.op.other, access.dtype.itemsize

        def move(run: Run) -> None:
            to = spare.address(moved_to(row, access.axis, run.first))
            if other:
                filler = code.declare(c_type(access.dtype), "other", self.tiles.scalar(other, row))
                code.line(f"if (!{run.active}) {access.copy_run(to, size, f'&{filler}', 0, run.count)} else")
            if rows:
                with code.block(f"if ({run.count} == {access.extent} && {run.step} == {size})"):
                    code.line(f"{rows.entry(row)} = (char *){run.address};")
                    access.extend(rows.low, rows.high, run.address, run.count)
            code.line("else " * bool(rows) + access.copy_run(to, size, run.address, run.step, run.count))

        with access.otherwise(row, move) as is_left:
            for position, data in (
                access.lane_by_lane(row, "gather_lanes", other or access.pointer) if is_left else ()
            ):
                code.line(f"STORE({spare.address(position)}, {data}, {position[access.axis].count});")

    def _load_rows(self, access: RowAccess, spare: Dense, last: int) -> Rows:
        code, tiles, count = self.code, self.tiles, spare.type.size // access.extent
        table = code.fresh("rows")
        in_arena = f"char **{table} = (char **){tiles.arena.reserve(8 * count, tiles.now, last)};"
        code.line(f"char *{table}[1];" if count == 1 else in_arena)
        low, high = code.declare("int64_t", "low", "INT64_MAX"), code.declare("int64_t", "high", "0")
        rows = Rows(table, spare, access.axis, low, high)
        with tiles.nest():
            adjacent, blank = access.test_contiguity(), code.declare("char *", "blank", "0")
            with tiles.each(access.shape, but=access.axis) as row:
                stretch = access.stretch_of(row, adjacent) if access.has_rows else None
                code.line(f"{rows.entry(row)} = (char *){spare.address(row)};")
                if stretch:
                    self._load_stretch(access, row, rows, stretch, blank)
                if not access.is_certain:
                    with code.block(f"if (!{stretch.is_whole_story})" if stretch else ""):
                        self._collect(access, row, spare, rows)
        size, kinds = access.extent * access.dtype.itemsize, map(access.view.kind, long_axes(access.shape))
        if count > _MANY_ROWS and size <= _SHORT_ROW_BYTES and "index" in kinds:
            code.line(f"touch_rows({table}, {count}, {size});")
        return rows

    def _load_stretch(
        self, access: RowAccess, row: Position, rows: Rows, stretch: Stretch, blank: str
    ) -> None:
        """`blank` is the first row with no active lane, which the others share."""
        code, entry, other = self.code, rows.entry(row), access.op.other
        count = f"{stretch.end} - {stretch.first}" if access.has_lower_bound else stretch.end
        with code.block(f"if ({stretch.is_whole_story} && {count} == {access.extent})"):
            code.line(f"{entry} = (char *){stretch.address};")
            access.extend(rows.low, rows.high, stretch.address, stretch.end)
        if other is not None:
            code.line(f"if (!{stretch.end} && {blank}) {entry} = {blank};")
            with code.block(f"else if ({stretch.is_whole_story} && {count} < {access.extent})"):
                self._pad(access, rows.spare.address(row), stretch, self.tiles.scalar(other, row))
                code.line(f"if (!{stretch.end}) {blank} = {entry};")

    def _pad(self, access: RowAccess, copy: str, stretch: Stretch, other: str) -> None:
        """Fills from the end by whole vectors, then copies the active lanes over any overshoot."""
        filler, width = f"SPLAT({lanes.memory_type(access.dtype)}, {other})", self.tiles.isa.lanes
        start, first, end, size = stretch.address, stretch.first, stretch.end, access.dtype.itemsize
        if access.extent >= width:
            steps = f"int64_t j = {access.extent - width}; j + W > {end}; j -= W"
            self.code.line(f"for ({steps}) STORE({copy} + (j > 0 ? j : 0), {filler}, W);")
        else:
            self.code.line(f"STORE({copy}, {filler}, {access.extent});")
        if access.has_lower_bound:
            self.code.line(f"for (int64_t j = 0; j < {first}; j++) {copy}[j] = {other};")
            copy, start, end = f"{copy} + {first}", f"{start} + {first} * {size}", f"({end} - {first})"
        self.code.line(f"if ({end}) __builtin_memcpy({copy}, (char *){start}, {end} * {size});")

    def _endangered(self) -> list[Rows]:
        """The loaded tiles that are still read in place, and still needed."""
        self.in_place = {rows: last for rows, last in self.in_place.items() if last >= self.tiles.now}
        return list(self.in_place)

    def protect(self, low: str = "0", high: str = "INT64_MAX", done_with: Collection[object] = ()) -> None:
        """Copies the loaded tiles that a write to this range could change."""
        for rows in (rows for rows in self._endangered() if rows not in done_with):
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
        access = RowAccess(tiles, op)
        staged = self._stage(access, value) if access.walker and not access.has_rows else None
        if not staged:
            self._protect_from(access)
        with tiles.nest():
            adjacent = access.test_contiguity()
            with tiles.each(access.shape, but=access.axis) as row:
                stretch = access.stretch_of(row, adjacent) if access.has_rows else None
                if stretch:
                    with code.block(f"if ({stretch.is_whole_story})"):
                        self._store_stretch(access, row, value, stretch)
                if not access.is_certain:
                    with code.block(f"if (!{stretch.is_whole_story})" if stretch else ""):
                        self._distribute(access, row, value, staged)

    def _stage(self, access: RowAccess, value: Value) -> Dense:
        """Computes the whole value before any of it is stored, which spares copying the tiles that it reads."""
        tiles = self.tiles
        staged = tiles.allocate(value.type, "staged", inner=access.axis)
        tiles.fill(staged, value)
        leaves = tiles.plan.leaves([(x, True) for x in (access.pointer, access.mask) if x])
        addressing = {tiles.storage.get(leaf) for leaf, _ in leaves}
        self.protect(
            done_with={rows for rows, last in self.in_place.items() if last == tiles.now} - addressing
        )
        return staged

    def _distribute(self, access: RowAccess, row: Position, value: Value, staged: Dense | None) -> None:
        """Stores a row that is not one stretch."""
        tiles, size = self.tiles, access.dtype.itemsize
        if access.walker and not staged:
            line = tiles.allocate(TileType(value.dtype, (access.extent,)), "staged")
            staged = Dense(line.pointer, value.type, tuple(int(a == access.axis) for a in range(len(row))))
            for chunk in tiles.chunks(access.extent, unroll=False):
                position = moved_to(row, access.axis, chunk)
                tiles.write(staged, position, tiles.vector(value, position))

        def move(run: Run) -> None:
            assert staged is not None
            source = staged.address(moved_to(row, access.axis, run.first))
            self.code.line(
                f"if ({run.active}) {access.copy_run(run.address, run.step, source, size, run.count)}"
            )

        with access.otherwise(row, move) as is_left:
            if is_left:
                if staged:
                    value = Value(value.type, value.name)
                    tiles.storage[value] = staged
                list(access.lane_by_lane(row, "scatter_lanes", value))

    def _protect_from(self, access: RowAccess) -> None:
        if not access.has_rows or not self._endangered():
            return self.protect()
        low, high = (
            self.code.declare("int64_t", "low", "INT64_MAX"),
            self.code.declare("int64_t", "high", "0"),
        )
        with self.tiles.nest():
            adjacent = access.test_contiguity()
            with self.tiles.each(access.shape, but=access.axis) as row:
                stretch = access.stretch_of(row, adjacent)
                self.code.line(f"if (!{stretch.is_whole_story}) {low} = 0, {high} = INT64_MAX;")
                with self.code.block(f"if ({stretch.end})"):
                    access.extend(low, high, stretch.address, stretch.end)
        self.protect(low, high)

    def _store_stretch(self, access: RowAccess, row: Position, value: Value, stretch: Stretch) -> None:
        code, width, first, end = self.code, self.tiles.isa.lanes, stretch.first, stretch.end

        def store(column: Index, count: str) -> None:
            vector = self.tiles.vector(value, moved_to(row, access.axis, column))
            to = f"({c_type(value.dtype)} *){stretch.address} + {column.code}"
            code.line(f"STORE({to}, {lanes.to_memory(vector, value.dtype)}, {count});")

        whole = code.declare(
            "int64_t",
            "whole",
            f"{first} + ({end} - {first} & -W)" if access.has_lower_bound else f"{end} & -W",
        )
        if access.extent >= width:
            with code.loop("j", whole, width, unroll_below=8, start=first) as j:
                store(Index(j, code.level, "W"), "W")
        if access.along or access.extent % width:
            with code.block(f"if ({whole} < {end})"):
                left = f"({end} - {whole})" if access.along else str(access.extent % width)
                may_overrun = access.extent % width or access.has_lower_bound
                store(Index(whole, code.level, left if may_overrun else "W"), left)
