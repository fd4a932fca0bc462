"""Loads. Rows that are one stretch are read in place; others are copied run by run, or vector by vector."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.analysis.affine import Affine
from tilewright.analysis.dependence import Dependence
from tilewright.analysis.lanes import long_axes
from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.gathers import down_the_columns, each_vector, gather_vectors
from tilewright.backends.cpu.narrowing import narrow_or_not
from tilewright.backends.cpu.rows import EVERYWHERE, RowAccess, Stretch
from tilewright.backends.cpu.storage import (
    ZERO,
    Dense,
    Index,
    Position,
    Rows,
    lane_axis_of,
    moved_to,
    span_of,
)
from tilewright.backends.cpu.tiles import SHORT_ROW_BYTES, Extent, Tiles, scalar_load
from tilewright.backends.cpu.walks import walk_row
from tilewright.ir import Op, Value, splat_source, types

_MANY_ROWS, _FEW_VECTORS, _CACHE_LINE = 8, 4, 64
_LONG_ROWS = 256, 512  # lanes of a lone row, and of each of several, from which a copy costs more than a test


class Loads:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.code = tiles, tiles.code
        self._in_place: dict[Rows, int] = {}  # with each one's last use
        tiles.gather = self._gather

    def load(self, op: Op) -> None:
        tiles, result, dtype = self.tiles, op.result, op.result.dtype
        if op.attrs.get("volatile"):
            self.code.line('__asm__ volatile("" ::: "memory");')
        if not result.shape:
            read = scalar_load(op, [tiles.scalars[v] for v in op.operands])
            tiles.scalars[result] = self.code.declare(c_type(dtype), result.name, read)
            return
        if result.type.size == 1:
            copy, origin = tiles.place(result), [ZERO] * len(result.shape)
            with tiles.nest():
                read = scalar_load(op, [tiles.scalar(x, origin) for x in op.operands])
                return self.code.line(f"*{copy.pointer} = {read};")
        access = RowAccess(tiles, op)
        is_plain = (op.other is None or splat_source(op.other)) and not op.attrs.get("volatile")
        is_small = result.type.size == access.extent <= self._small_row(access)
        if is_plain and is_small and access.is_certain and access.step == 1:
            copy = tiles.place(result, access.axis)
            with tiles.nest():
                origin = [ZERO] * len(access.shape)
                self._pad(
                    access,
                    origin,
                    copy.pointer,
                    access.stretch_of(origin),
                    access.extent + -access.extent % tiles.width,
                )
        elif is_plain and access.has_rows:
            tiles.storage[result] = self._load_rows(access)
        else:
            copy = tiles.allocate(result.type, result.name, tiles.plan.last_use(result), access.axis)
            self._collect(access, copy)
            tiles.storage[result] = copy

    def _small_row(self, access: RowAccess) -> int:
        """A mask such as `arange < n` cuts every row. One with an offset seldom does, so a copy is less often due."""
        forms, sides = self.tiles.facts.forms, filter(None, (c.comparison for c in access.along))
        is_cut = any(not forms[x.low].uniform_part.terms for x in sides)
        return self.tiles.small_row if is_cut else _FEW_VECTORS * self.tiles.width

    def _gather(self, op: Op, position: Position) -> str:
        access, some = RowAccess(self.tiles, op, lane_axis_of(position)), self.code.fresh("lanes")
        access.has_pattern, dtype = False, access.dtype
        self.code.line(f"{c_type(dtype)} {some}[W];")
        to = Dense(some, op.result.type, (0,) * len(position))
        gather_vectors(access, to, each_vector(access, position, [position[access.axis]]))
        vector = lanes.from_memory(lanes.load(some, dtype, "W"), dtype)
        return self.code.declare(lanes.vector_type(dtype), op.result.name, vector)

    def _collect(self, access: RowAccess, spare: Dense) -> None:
        with access.nest():
            if access.has_pattern:
                return gather_vectors(access, spare, down_the_columns(access))
            with self.tiles.each(access.shape, but=access.axis) as row:
                self._collect_row(access, row, spare)

    def _collect_row(self, access: RowAccess, row: Position, spare: Dense) -> None:
        """Copies a row that is not one stretch."""
        if access.is_looked_up:
            stretch = access.stretch_of(row)
            if other := access.op.other:
                with self.code.block(f"if ({stretch.end} - {stretch.first} < {access.extent})"):
                    self.tiles.fill_row(spare, other, row, access.axis)
            with access.each_lane(row, stretch) as (position, element):
                return self.code.line(f"*{spare.address(position)} = {element};")
        if access.cone:
            return walk_row(self.tiles, [access], access.op.result, row, access.axis, spare)
        for _ in narrow_or_not(self.tiles, [] if access.has_pattern else [access.op], row, access.axis):
            gather_vectors(access, spare, each_vector(access, row, self.tiles.chunks(access.extent, False)))

    def _new_rows(self, access: RowAccess) -> Rows:
        code, tiles, result = self.code, self.tiles, access.op.result
        last, gaps = tiles.plan.last_use(result), span_of(access.extent, access.step) - access.extent
        spare = tiles.allocate(result.type, result.name, last, access.axis, gaps)
        count = access.row_count
        if count == 1:  # a variable, which can live in a register
            table = f"(&{code.declare('char *', 'row')})"
        else:
            table = code.declare(
                "char **", "rows", f"(char **){tiles.arena.reserve(8 * count, tiles.now, last)}"
            )
        has_edge = self._is_worth_an_edge(access)
        edge = code.declare("int64_t", "edge", str(access.extent)) if has_edge else ""
        rows = Rows(table, spare, access.axis, access.step, self._motion(access), edge)
        self._in_place[rows] = last
        return rows

    def _is_worth_an_edge(self, access: RowAccess) -> bool:
        """Whether its rows are long and all end at one lane, and nothing needs them in one piece."""
        others = [axis for axis in long_axes(access.shape) if axis != access.axis]
        demand = self.tiles.demands.of(access.op.result, access.axis)
        return (
            access.step == 1
            and access.extent >= _LONG_ROWS[bool(others)]
            and bool(demand and demand.is_strict and access.along and not access.unbounding)
            and not any(condition.varies_along(axis) for condition in access.along for axis in others)
        )

    def _load_rows(self, access: RowAccess) -> Rows:
        code, tiles, count, rows = self.code, self.tiles, access.row_count, self._new_rows(access)
        needed = tiles.needed(access.op.result)[access.axis] if access.step == 1 else rows.span
        span = (
            needed if isinstance(needed, int) else code.declare("int64_t", "span", f"{needed} + W - 1 & -W")
        )
        across = max((axis for axis in long_axes(access.shape) if axis != access.axis), default=access.axis)
        for case in access.cases():
            if not case.has_rows:
                self._collect(case, rows.spare)
                with code.loop("i", count) as i:
                    code.line(f"{rows.table}[{i}] = (char *)({rows.spare.pointer} + {i} * {rows.span});")
                continue
            with case.nest():
                blank = (
                    code.declare("char *", "blank", "0")
                    if count > 1 and access.mask and not rows.edge
                    else ""
                )
                if not access.mask and across != access.axis and count == access.shape[across] <= _MANY_ROWS:
                    # Unrolled, so that the C compiler knows the table, and needs no register for each row.
                    with code.loop("i", count, is_unrolled=True) as i:
                        row = moved_to([ZERO] * len(access.shape), across, Index(i, code.level))
                        self._load_row(case, row, rows, blank, span)
                elif not access.unbounding and across != access.axis and access.shape[across] >= tiles.width:
                    self._list_rows(case, rows, across, blank, span)
                else:
                    with tiles.each(access.shape, but=access.axis) as row:
                        self._load_row(case, row, rows, blank, span)
        size, kinds = rows.span * access.dtype.itemsize, map(access.view.kind, long_axes(access.shape))
        is_looked_up = "index" in kinds and tiles.facts.runs.cone([access.pointer], across) is None
        if count > _MANY_ROWS and size <= SHORT_ROW_BYTES and is_looked_up and access.step == 1:
            return self._fetch_scattered(access, rows, size)
        return rows

    def _fetch_scattered(self, access: RowAccess, rows: Rows, size: int) -> Rows:
        """Pages often follow each other. Where the rows adjoin, a product asks for those that come next."""
        code, tiles, arguments = self.code, self.tiles, f"{rows.table}, {access.row_count}"
        takers = (sink.owner for sink in tiles.plan.sinks.get(access.op.result, ()))
        is_factor = any(isinstance(op, Op) and op.name == "dot" for op in takers)
        if rows.motion or not is_factor or not tiles.facts.order.loops(access.op):
            code.line(f"touch_rows({arguments}, {size});")
            return rows
        foreseen = code.declare("char *", "foreseen", "0", 1)
        code.line(f"if ({rows.table}[0] != {foreseen}) touch_rows({arguments}, {size});")
        moving = replace(
            rows, motion=code.declare("int64_t", "motion", f"likely_motion({arguments}, {size})")
        )
        code.line(f"{foreseen} = {rows.table}[0] + {moving.motion};")
        self._in_place[moving] = self._in_place.pop(rows)
        return moving

    def _motion(self, access: RowAccess) -> str:
        facts, fastest = self.tiles.facts, self.tiles.fastest_axis
        loops = facts.order.loops(access.op)
        if access.row_count == 1:
            return ""
        if loops:
            return self._bytes(access, Dependence(facts).motion(access.op, loops[-1]))
        if self.tiles.isa.foresees_rows:
            return ""
        steps = [self._bytes(access, facts.program_step(access.op, axis)) for axis in range(3)]
        if fastest == "0":
            return steps[0]
        x, y, z = (step or "0" for step in steps)
        return self.code.declare("int64_t", "motion", f"{fastest} == 0 ? {x} : {fastest} == 1 ? {y} : {z}")

    def _bytes(self, access: RowAccess, motion: Affine | None) -> str:
        known = self.tiles.scalars
        if motion is None or any(x not in known for factors, _ in motion.terms for x in factors):
            return ""
        size = access.dtype.itemsize
        if motion.constant is not None and abs(motion.constant) * size < _CACHE_LINE:
            return ""
        terms = (
            [f"{c * size}LL", *map(known.__getitem__, factors)]
            for (factors, _), c in motion.terms.items()
            if abs(c) < 2**40
        )
        return " + ".join(map(" * ".join, terms))

    def _list_rows(self, access: RowAccess, rows: Rows, across: int, blank: str, span: Extent) -> None:
        """Works out a vector of rows' addresses at once, where all of those rows are whole."""
        code, tiles, extent = self.code, self.tiles, access.shape[across]
        outer = [1 if axis in (across, access.axis) else n for axis, n in enumerate(access.shape)]
        with tiles.each(outer) as at, code.loop("i", extent, tiles.width) as i:
            some = moved_to(at, across, Index(i, code.level, "W"))
            with code.block(f"if ({i} + W <= {extent})"), tiles.assuming(set()):
                ends = [moved_to(some, access.axis, Index(str(j))) for j in (0, access.extent - 1)]
                masks = [tiles.vector(access.mask, end) for end in ends] if access.mask else []
                with code.block(f"if (ALL({' & '.join(masks)}))" if masks else ""):
                    code.line(f"STORE(&{rows.entry(some)}, {tiles.vector(access.pointer, some)});")
                    code.line("continue;")
            with code.loop("i", f"({i} + W < {extent} ? {i} + W : {extent})", start=i) as one:
                self._load_row(access, moved_to(at, across, Index(one, code.level)), rows, blank, span)

    def _load_row(self, access: RowAccess, row: Position, rows: Rows, blank: str, span: Extent) -> None:
        """`blank` is the first row with no active lane, which the others share. A copy takes `span` lanes."""
        code, entry, copy = self.code, rows.entry(row), rows.spare.address(row)
        code.line(f"{entry} = (char *)({copy} + {rows.back});")
        stretch = access.stretch_of(row)
        if not access.is_certain:
            with code.block(f"if (!{stretch.is_whole_story})"):
                self._collect_row(access, row, rows.spare)
        with code.block(
            "else " * (not access.is_certain) + f"if ({stretch.end} - {stretch.first} == {access.extent})"
        ):
            code.line(f"{entry} = (char *){stretch.address};")
        if blank:
            with code.block(f"else if (!{stretch.end})"):
                with code.block(f"if (!{blank})"):
                    self._pad(access, row, copy, replace(stretch, first="0", end="0"), span)
                    code.line(f"{blank} = {entry};")
                code.line(f"{entry} = {blank};")
            stretch = replace(stretch, first=stretch.if_any[0], end=stretch.if_any[1])
        if access.mask:
            with code.block("else"):
                if rows.edge:  # only the end of the row is copied
                    kept = code.declare("int64_t", "kept", "0")
                    with code.block(f"if (!{stretch.first} && {stretch.end} >= W)"):
                        code.line(
                            f"{entry} = (char *){stretch.address}, {rows.edge} = {stretch.end} - W + 1;"
                        )
                        code.line(f"{kept} = {rows.edge} & -W;")
                    start = f"{stretch.address} + {kept} * {access.dtype.itemsize}"
                    stretch = replace(stretch, address=start, end=f"{stretch.end} - {kept}")
                    copy, span = f"{copy} + {kept}", f"{span} - {kept}"
                self._pad(access, row, copy, stretch, span)

    def _pad(self, access: RowAccess, row: Position, copy: str, stretch: Stretch, span: Extent) -> None:
        dtype, other = access.dtype, access.op.other
        if access.step < 0:
            lowest = f"{stretch.address} - ({span} - 1) * {dtype.itemsize}"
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
        is_short = isinstance(span, int) and span <= self.tiles.small_row
        helper = f"pad{'_short' * is_short}_{bits.bits}"
        self.code.line(
            f"{helper}({copy}, (char *)({stretch.address}), {stretch.first}, {stretch.end}, {span}, {filler});"
        )

    def endangered(self) -> dict[Rows, int]:
        """The loaded tiles that are still read in place, and still needed."""
        self._in_place = {rows: last for rows, last in self._in_place.items() if last >= self.tiles.now}
        return self._in_place

    def protect(
        self, low: str = EVERYWHERE[0], high: str = EVERYWHERE[1], done_with: Collection[object] = ()
    ) -> None:
        """Copies the loaded tiles that a write to this range could change."""
        for rows, test in self.overlaps(low, high).items():
            if rows not in done_with:
                (count, size), back = rows.entries, rows.back * rows.type.element.itemsize
                copy = f"(char *){rows.spare.pointer}, {size}, {rows.bytes_in_place}, {back}"
                self.code.line(f"if (UNLIKELY({test})) snapshot({rows.table}, {count}, {copy});")

    def overlaps(self, low: str, high: str) -> dict[Rows, str]:
        """For each of those tiles, a C test that it reaches into this range."""
        tests = {}
        for rows in self.endangered():
            (count, size), back = rows.entries, rows.back * rows.type.element.itemsize
            tests[rows] = f"rows_overlap({rows.table}, {count}, {back}, {size}, {low}, {high})"
        return tests

    def protect_from(self, access: RowAccess) -> None:
        if not self.endangered():
            return
        low, high = access.reach()
        updated = self._updated_in_place(access)
        self.protect(low, high, done_with=updated)
        for rows, is_same in updated.items():
            with self.code.block(f"if (!{is_same})"):
                self.protect(low, high, done_with=self._in_place.keys() - {rows})

    def read_lane_for_lane(self, value: Value) -> list[Rows]:
        """The tiles in place whose last use is to give each lane of `value`, which is as wide, one of their own."""
        tiles, op = self.tiles, value.op
        reads = set(
            tiles.plan.leaves([(x, True) for x in op.operands] if op and op.traits.elementwise else [])
        )
        stored = (tiles.storage.get(x) for x, _ in reads if (x, False) not in reads)
        alike = {
            x for x in stored if isinstance(x, Rows) and x.step == 1 and x.type.nbytes == value.type.nbytes
        }
        return [rows for rows, last in self.endangered().items() if rows in alike and last == tiles.now]

    def _updated_in_place(self, access: RowAccess) -> dict[Rows, str]:
        """Tiles that need no copy if a C condition holds: each lane is last read just as it is overwritten."""
        tiles, size, found = self.tiles, access.dtype.itemsize, {}
        across = [axis for axis in long_axes(access.shape) if axis != access.axis]
        if access.stride != 1 or access.view.offset.index_tiles or len(across) > 1:
            return {}
        reads = list(tiles.plan.leaves([(x, k == 1) for k, x in enumerate(access.op.operands)]))
        for value in (value for value, aligned in reads if aligned and (value, False) not in reads):
            rows, load, origin = tiles.storage.get(value), value.op, [ZERO] * len(access.shape)
            if not isinstance(rows, Rows) or load is None or self._in_place.get(rows) != tiles.now:
                continue
            if rows.step_along(access.axis) != 1 or value.dtype.itemsize != size:
                continue
            if across and tiles.facts.forms[load.pointer] != tiles.facts.forms[access.pointer]:
                continue
            found[rows] = self.code.declare("int", "is_same")
            with tiles.nest():
                start = tiles.scalar(access.pointer, origin)
                test = f"(int64_t){rows.table}[0] == {start}"
                for axis in across:  # the rows must not overlap each other
                    second = tiles.scalar(access.pointer, moved_to(origin, axis, Index("1")))
                    test = f"{second} - {start} >= {access.extent * size}"
                self.code.line(f"{found[rows]} = {test};")
        return found
