"""Loads. Rows that are one stretch are read in place; others are copied run by run, or vector by vector."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.analysis.dependence import Dependence
from tilewright.analysis.lanes import long_axes
from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.gathers import gather_row
from tilewright.backends.cpu.rows import RowAccess, Stretch
from tilewright.backends.cpu.runs import Run
from tilewright.backends.cpu.storage import Dense, Index, Position, Rows, moved_to, span_of
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, splat_source, types

_MANY_ROWS, _SHORT_ROW_BYTES = 8, 1024  # such rows, if scattered, are beyond the hardware's prefetcher
_FEW_VECTORS = 4  # a row of so few is padded by straight code


class Loads:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.code = tiles, tiles.code
        self._in_place: dict[Rows, int] = {}  # with each one's last use

    def load(self, op: Op) -> None:
        tiles, result, dtype = self.tiles, op.result, op.result.dtype
        if op.attrs.get("volatile"):
            self.code.line('__asm__ volatile("" ::: "memory");')
        if not result.shape:
            pointer, *masked = (tiles.scalars[v] for v in op.operands)
            read = f"*({c_type(dtype)} *){pointer}{' != 0' * dtype.is_bool()}"
            read = f"{masked[0]} ? {read} : {masked[1]}" if masked else read
            tiles.scalars[result] = self.code.declare(c_type(dtype), result.name, read)
            return
        access = RowAccess(tiles, op)
        is_plain = (op.other is None or splat_source(op.other)) and not op.attrs.get("volatile")
        is_small = result.type.size == access.extent <= _FEW_VECTORS * tiles.width
        if is_plain and is_small and access.is_certain and access.step == 1:
            copy = tiles.place(result, access.axis)
            with tiles.nest(), tiles.each(access.shape, but=access.axis) as row:
                self._pad(access, row, copy.pointer, access.stretch_of(row, "1"))
        elif is_plain and (access.has_rows or (access.walks and access.walker and access.walker.may_give_up)):
            tiles.storage[result] = self._load_rows(access)
        else:
            copy = tiles.place(result, access.axis)
            with access.nest(), tiles.each(access.shape, but=access.axis) as row:
                self._collect(access, row, copy)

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
            if is_left:
                gather_row(access, row, spare)

    def _load_rows(self, access: RowAccess) -> Rows:
        code, tiles, count, result = self.code, self.tiles, access.row_count, access.op.result
        last, gaps = tiles.plan.last_use(result), span_of(access.extent, access.step) - access.extent
        spare = tiles.allocate(result.type, result.name, last, access.axis, gaps)
        if count == 1:  # a variable, which can live in a register
            table = f"(&{code.declare('char *', 'row')})"
        else:
            table = code.declare(
                "char **", "rows", f"(char **){tiles.arena.reserve(8 * count, tiles.now, last)}"
            )
        low, high = code.declare("int64_t", "low", "INT64_MAX"), code.declare("int64_t", "high", "0")
        rows = Rows(table, spare, access.axis, low, high, access.step, self._motion(access))
        self._in_place[rows] = last
        with access.nest():
            adjacent = access.test_contiguity()
            blank = code.declare("char *", "blank", "0") if count > 1 and access.mask else ""
            across = max(
                (axis for axis in long_axes(access.shape) if axis != access.axis), default=access.axis
            )
            if (
                access.has_rows
                and not access.unbounding
                and across != access.axis
                and access.shape[across] >= tiles.width
            ):
                self._list_rows(access, rows, across, adjacent, blank)
            else:
                with tiles.each(access.shape, but=access.axis) as row:
                    self._load_row(access, row, rows, adjacent, blank)
        size, kinds = rows.span * access.dtype.itemsize, map(access.view.kind, long_axes(access.shape))
        is_looked_up = "index" in kinds and tiles.facts.runs.cone([access.pointer], across) is None
        if count > _MANY_ROWS and size <= _SHORT_ROW_BYTES and is_looked_up and access.step == 1:
            code.line(f"touch_rows({table}, {count}, {size});")
        return rows

    def _motion(self, access: RowAccess) -> str:
        facts, known = self.tiles.facts, self.tiles.scalars
        loops = facts.order.loops(access.op)
        motion = Dependence(facts).motion(access.op, loops[-1]) if loops and access.row_count > 1 else None
        if motion is None or any(x not in known for factors, _ in motion.terms for x in factors):
            return ""
        size = access.dtype.itemsize
        terms = (
            [f"{c * size}LL", *map(known.__getitem__, factors)]
            for (factors, _), c in motion.terms.items()
            if abs(c) < 2**40
        )
        return " + ".join(map(" * ".join, terms))

    def _list_rows(self, access: RowAccess, rows: Rows, across: int, adjacent: str, blank: str) -> None:
        """Works out a vector of rows' addresses at once, where all of those rows are whole."""
        code, tiles, size, extent = self.code, self.tiles, access.dtype.itemsize, access.shape[across]
        outer = [1 if axis in (across, access.axis) else n for axis, n in enumerate(access.shape)]
        with tiles.each(outer) as at, code.loop("i", extent, tiles.width) as i:
            some = moved_to(at, across, Index(i, code.level, "W"))
            with code.block(f"if ({adjacent} && {i} + W <= {extent})"), tiles.assuming(set()):
                ends = [moved_to(some, access.axis, Index(str(j))) for j in (0, access.extent - 1)]
                masks = [tiles.vector(access.mask, end) for end in ends] if access.mask else []
                with code.block(f"if (ALL({' & '.join(masks)}))" if masks else ""):
                    code.line(f"STORE(&{rows.entry(some)}, {tiles.vector(access.pointer, some)});")
                    every = "W - 1" if access.view.kind(across) == "affine" else 1
                    each_row = f"{rows.back * size}, {rows.span * size}"
                    code.line(
                        f"cover_rows(&{rows.entry(some)}, W, {every}, {each_row}, &{rows.low}, &{rows.high});"
                    )
                    code.line("continue;")
            with code.loop("i", f"({i} + W < {extent} ? {i} + W : {extent})", start=i) as one:
                self._load_row(access, moved_to(at, across, Index(one, code.level)), rows, adjacent, blank)

    def _load_row(self, access: RowAccess, row: Position, rows: Rows, adjacent: str, blank: str) -> None:
        """`blank` is the first row with no active lane, which the others share."""
        code, entry, copy = self.code, rows.entry(row), rows.spare.address(row)
        code.line(f"{entry} = (char *)({copy} + {rows.back});")
        if not access.has_rows:
            return self._collect(access, row, rows.spare, rows)
        stretch = access.stretch_of(row, adjacent)
        if not access.is_certain:
            with code.block(f"if (!{stretch.is_whole_story})"):
                self._collect(access, row, rows.spare, rows)
        with code.block(
            "else " * (not access.is_certain) + f"if ({stretch.end} - {stretch.first} == {access.extent})"
        ):
            code.line(f"{entry} = (char *){stretch.address};")
            access.extend(rows.low, rows.high, stretch.address, str(access.extent))
        if blank:
            code.line(f"else if (!{stretch.end} && {blank}) {entry} = {blank};")
        if access.mask:
            with code.block("else"):
                self._pad(access, row, copy, stretch)
                if blank:
                    code.line(f"if (!{stretch.end}) {blank} = {entry};")

    def _pad(self, access: RowAccess, row: Position, copy: str, stretch: Stretch) -> None:
        dtype, other, span = access.dtype, access.op.other, span_of(access.extent, access.step)
        if access.step < 0:
            lowest = f"{stretch.address} - {(span - 1) * dtype.itemsize}"
            stretch = replace(
                stretch, address=lowest, first=f"{span} - {stretch.end}", end=f"{span} - {stretch.first}"
            )
        elif access.step > 1:
            stretch = replace(
                stretch,
                first=f"{stretch.first} * {access.step}",
                end=f"({stretch.end} - 1) * {access.step} + 1",
            )
        bits = types.integer_type(8 * dtype.itemsize, signed=False)
        filler = scalars.reinterpret(self.tiles.scalar(other, row), dtype, bits) if other else "0"
        helper = f"pad{'_short' * (span <= _FEW_VECTORS * self.tiles.width)}_{bits.bits}"
        self.code.line(
            f"{helper}({copy}, (char *)({stretch.address}), {stretch.first}, {stretch.end}, {span}, {filler});"
        )

    def endangered(self) -> dict[Rows, int]:
        """The loaded tiles that are still read in place, and still needed."""
        self._in_place = {rows: last for rows, last in self._in_place.items() if last >= self.tiles.now}
        return self._in_place

    def protect(self, low: str = "0", high: str = "INT64_MAX", done_with: Collection[object] = ()) -> None:
        """Copies the loaded tiles that a write to this range could change."""
        for rows in (rows for rows in self.endangered() if rows not in done_with):
            with self.code.block(f"if (UNLIKELY({rows.low} < {high} && {low} < {rows.high}))"):
                count, size = rows.type.size // rows.extent, rows.type.element.itemsize
                each_row = f"{rows.span * size}, {rows.back * size}"
                self.code.line(f"snapshot({rows.table}, {count}, (char *){rows.spare.pointer}, {each_row});")
                self.code.line(f"{rows.high} = 0;")

    def protect_from(self, access: RowAccess) -> None:
        if self.endangered():
            self.protect(*access.reach())
