"""Evaluates tiles inside loops: a vector at a time, with whatever is constant in a loop hoisted out of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import long_axes, regroups, source_position
from tilewright.backends.c import scalars
from tilewright.backends.c.plan import TilePlan
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.demand import Demand, Demands
from tilewright.backends.cpu.epilogues import epilogues
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.packing import never_unpacked
from tilewright.backends.cpu.shuffles import SHORT_STEPS, Shuffler
from tilewright.backends.cpu.slopes import Walks
from tilewright.backends.cpu.storage import (
    ZERO,
    Arena,
    Dense,
    Index,
    Position,
    Rows,
    adjacent_axis,
    dense_strides,
    lane_axis,
    lane_axis_of,
    last_long_axis,
    moved_to,
)
from tilewright.ir import ElementType, Op, TileType, Value, splat_source, types
from tilewright.notes import Note

SHORT_ROW_BYTES = 1024  # the hardware does not foresee the jump from one such row to the next
_LONG_ROW = 512
_OVERRUN, _STACK_BYTES = 4, 16384  # a read may pass a tile's end by `_OVERRUN` vectors
_SHORT_BODY = 10  # lines, below which a loop's own overhead shows

Extent = int | str  # or a C variable, up to an extent that is a multiple of W


@dataclass(frozen=True)
class Variable:
    """A C variable that holds a scalar or a vector, valid from `level` inwards."""

    code: str
    level: int = 0
    is_vector: bool = False


def scalar_load(op: Op, operands: Sequence[str]) -> str:
    (pointer, *masked), dtype = operands, op.result.dtype
    read = f"*({c_type(dtype)} *){pointer}{' != 0' * dtype.is_bool()}"
    return f"{masked[0]} ? {read} : {masked[1]}" if masked else read


class Tiles:
    gather: Callable[[Op, Position], str]  # loads a vector from anywhere

    def __init__(self, code: Writer, facts: Facts, isa: Isa, width: int, arena: Arena) -> None:
        self.code, self.isa, self.width, self.walks = code, isa, width, Walks(facts, width)
        lazy, self.epilogues = self.walks.lazy | never_unpacked(facts), epilogues(facts, self.walks.shared)
        late = {op for steps in self.epilogues.values() for op in steps}
        self.plan = TilePlan(facts, lazy | late, self.walks.shared)
        if not late <= self.plan.lazy:  # they lie too deep
            self.plan, self.epilogues = TilePlan(facts, lazy, self.walks.shared), {}
        self.shortcut: Callable[[Value, Position], Variable | None] | None = None  # that a run offers
        self.arena, self.facts, self.has_doubles = arena, facts, width < isa.lanes
        self.small_row = 8 * width  # lanes, which may stay in registers
        self.demands = Demands(facts)
        self.headers: dict[str, None] = {}  # what the code needs beyond what every kernel does
        self.notes: dict[Note, None] = {}
        self.scalars: dict[Value, str] = {}
        self.storage: dict[Value, Dense | Rows] = {}
        self.narrow: set[Op] = set()  # the accesses whose 64-bit offsets are known to be small here
        self.fetches_ahead = True
        self.fastest_axis = "0"  # of the grid
        self.now = 0  # the plan's position of what is being emitted
        self._stack = _STACK_BYTES  # that are left
        self._floor = 0  # nothing is hoisted further out, since memory may have changed there
        self._true: set[Value] = set()  # masks that are known to hold here
        self._turned: dict[tuple[Value, int | None], Dense] = {}  # copies in which another axis is adjacent

    def include(self, header: str, **macros: object) -> None:
        lines = [*(f"#define {name} {value}" for name, value in macros.items()), f'#include "{header}"']
        self.headers["\n".join(lines)] = None

    def note(self, op: Op, reason: str) -> None:
        self.notes[Note(f"lane by lane, as {reason}", op.loc)] = None

    def allocate(
        self, tile: TileType, hint: str, last: int = 0, inner: int | None = None, padding: int = 0
    ) -> Dense:
        """Memory from now to the position `last`."""
        inner = last_long_axis(tile.shape) if inner is None else inner
        size = tile.nbytes // tile.shape[inner] * (tile.shape[inner] + padding)
        size = max(
            size, (tile.size + -tile.size % self.width) * tile.element.itemsize
        )  # a lone row is written in whole vectors
        element = c_type(tile.element)
        if len(long_axes(tile.shape)) == 1 and tile.size + padding <= self.small_row and size <= self._stack:
            # A compiler keeps a small array in registers, which it cannot do with the arena.
            place, room = self.code.fresh("held"), size + _OVERRUN * self.width * tile.element.itemsize
            self.code.line(f"_Alignas(64) char {place}[{room}];", 1)
            place = self.code.declare("char *", "place", place, 1)
            self._stack -= room
        else:
            place = self.arena.reserve(size, self.now, last)
        pointer = self.code.declare(f"{element} *", hint, f"({element} *){place}")
        return Dense(pointer, tile, dense_strides(tile.shape, inner, padding))

    @contextlib.contextmanager
    def nest(self, values: Iterable[Value | None] = (), axis: int = 0) -> Iterator[None]:
        """The block of one loop nest, which will evaluate `values` with the lanes along `axis`."""
        outer = self._floor, self._turned
        with self.code.block():
            self._floor, self._turned = self.code.level, dict(self._turned)
            for tile, along in self._stored_lines(values, axis):
                stored = self.storage[tile]
                if stored.step_along(along) not in (1, *SHORT_STEPS) and self._can_turn(stored, along):
                    self._turned[tile, along] = self.allocate(tile.type, "turned", inner=along)
                    self.transpose(self._turned[tile, along], stored)
            yield
        self._floor, self._turned = outer

    def _stored_lines(self, values: Iterable[Value | None], axis: int) -> Iterator[tuple[Value, int]]:
        pending, seen = [(value, axis) for value in values if value], set(self._turned)
        while pending:
            tile, along = line = pending.pop()
            if line not in seen and tile.shape:
                seen.add(line)
                if tile in self.storage:
                    yield line
                elif split := tile.made_by("split"):
                    pending.append((split.operands[0], along))
                else:
                    pending += self.facts.runs.sources(tile, along)

    @staticmethod
    def _can_turn(stored: Dense | Rows, axis: int) -> bool:
        shape = stored.type.shape
        return (
            stored.lies_along(stored.axis)
            and axis != stored.axis
            and min(shape[axis], shape[stored.axis]) >= 4
        )

    def transpose(self, to: Dense, stored: Dense | Rows) -> None:
        shape, bits = to.type.shape, 8 * to.type.element.itemsize
        self.include("transposes.h")
        with self.each([1 if axis in (to.axis, stored.axis) else n for axis, n in enumerate(shape)]) as at:
            if isinstance(stored, Rows):
                name, source = "transpose_rows", f"&{stored.entry(at)}, {stored.table_strides[to.axis]}"
            else:
                name, source = "transpose", f"{stored.address(at)}, {stored.strides[to.axis]}"
            extents = f"{shape[to.axis]}, {shape[stored.axis]}"
            self.code.line(
                f"{name}_{bits}({to.address(at)}, {to.strides[stored.axis]}, {source}, {extents});"
            )

    def shuffler(self, dtype: ElementType, level: int | None = None) -> Shuffler:
        return Shuffler(self.code, self.width, dtype, level)

    @contextlib.contextmanager
    def assuming(self, masks: set[Value]) -> Iterator[None]:
        """Nothing that is computed under the assumption leaves the current block."""
        outer = self._floor, self._true
        self._floor, self._true = self.code.level, masks
        yield
        self._floor, self._true = outer

    def outermost(self, position: Position) -> int:
        """The level to which what depends on this position alone can be hoisted."""
        return max([self._floor, *(index.level for index in position)])

    def count(self, demand: Demand, at: Op) -> str:
        return self.demands.count(self.code, demand, at, self.scalars)

    def needed(self, value: Value) -> list[Extent]:
        """A tile's shape, without the lanes that are never read. It is asked where the tile is made."""
        demands = (self.demands.of(value, axis) for axis in range(len(value.shape)))
        return [
            self.count(demand, value.op) if demand and demand.is_strict and value.op else extent
            for demand, extent in zip(demands, value.shape)
        ]

    @contextlib.contextmanager
    def each(self, shape: Sequence[Extent], but: int | None = None) -> Iterator[list[Index]]:
        """Loops over every axis but one, where the position is 0."""
        with contextlib.ExitStack() as loops:
            yield [
                Index(loops.enter_context(self.code.loop("i", extent)), self.code.level)
                if extent != 1 and axis != but
                else ZERO
                for axis, extent in enumerate(shape)
            ]

    def chunks(self, extent: Extent, unroll: bool = True, start: int = 0) -> Iterator[Index]:
        """Opens a loop over an axis's whole vectors, and then a block for the lanes that are left."""
        whole = extent if isinstance(extent, str) else extent - extent % self.width
        if isinstance(whole, str) or whole > start:
            with self.code.loop("j", whole, self.width, _SHORT_BODY * unroll, start) as j:
                yield Index(j, self.code.level, "W")
        if isinstance(whole, int) and isinstance(extent, int) and whole < extent:
            with self.code.block():
                yield Index(str(whole), self.code.level, str(extent - whole))

    def scalar(self, value: Value, position: Position) -> str:
        return self.variable(value, position).code

    def vector(self, value: Value, position: Position) -> str:
        return self.as_vector(self.variable(value, position), value.dtype).code

    def variable(self, value: Value, position: Position) -> Variable:
        if not value.shape:
            return Variable(self.scalars[value])
        position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
        key = (value, *position)
        for scope in self.code.scopes[self._floor :]:
            if key in scope.known:
                return scope.known[key]
        if self.shortcut and (short := self.shortcut(value, position)):
            found = short
        elif value in self.storage:
            stored = self._turned.get((value, lane_axis_of(position))) or self.storage[value]
            found = self.read(stored, position, value.name)
            self._fetch_ahead(value, position, found)
        else:
            found = self.compute(value, position)
        self.code.scopes[max(found.level, self._floor)].known[key] = found
        return found

    def given(self, value: Value, position: Position, vector: str) -> None:
        """Says what a tile holds there, for the rest of this block."""
        position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
        self.code.scopes[-1].known[value, *position] = Variable(vector, self.code.level, True)

    def _fetch_ahead(self, value: Value, position: Position, found: Variable) -> None:
        """Asks for what will be read next, where the hardware cannot foresee it or would wait with it.

        That is the next tile of short rows; and what follows one long row, in a second pass that leaves memory idle.
        """
        rows, passes = self.storage[value], sorted({sink.position for sink in self.plan.sinks.get(value, ())})
        if not isinstance(rows, Rows) or position[rows.axis].count != "W" or rows.step_along(rows.axis) != 1:
            return
        if rows.extent == value.type.size >= _LONG_ROW and passes[1:2] == [self.now]:
            length = f"{rows.edge} + W" if rows.edge else rows.extent
            ahead = f"{self._row(rows, position)} + {position[rows.axis].code} + {length}"
            self.code.line(f"__builtin_prefetch({ahead}, 0, 2);", found.level)
        elif rows.motion and passes[:1] == [self.now] and self.fetches_ahead:
            row, size = self._row(rows, position), rows.extent * value.dtype.itemsize
            level = max(self._floor, *(index.level for index in moved_to(position, rows.axis, ZERO)))
            if size <= SHORT_ROW_BYTES and row not in self.code.scopes[level].known:
                self.code.scopes[level].known[row] = True
                self.code.line(f"PREFETCH_ROW((char *){row} + {rows.motion}, {size}, 0, 3);", level)

    def _define(
        self, expression: str, dtype: ElementType, hint: str, level: int, is_vector: bool
    ) -> Variable:
        level = max(level, self._floor)
        declared = lanes.vector_type(dtype) if is_vector else c_type(dtype)
        return Variable(self.code.declare(declared, hint, expression, level), level, is_vector)

    def as_vector(self, found: Variable, dtype: ElementType) -> Variable:
        if found.is_vector:
            return found
        known = self.code.scopes[max(found.level, self._floor)].known
        if (found, dtype) not in known:
            known[found, dtype] = self._define(
                lanes.splat(found.code, dtype), dtype, "all", found.level, True
            )
        return known[found, dtype]

    def compute(self, value: Value, position: Position) -> Variable:
        """Evaluates the op that makes `value`, whether or not it is kept in memory."""
        op = value.op
        assert op is not None
        if op.name == "arange":
            (index,) = position
            first = f"(int32_t)({index.code} + {op.attrs['start']})"
            return self._define(
                first + " + LANE_NUMBERS" * bool(index.count),
                types.i32,
                "lane",
                index.level,
                bool(index.count),
            )
        if op.name == "load":
            return self._load(op, position)
        if op.traits.layout or op.name == "split":
            return self.variable(op.operands[0], self._source_position(value, position))
        if op.name == "select" and op.operands[0] in self._true:
            return self.variable(op.operands[1], position)
        if (inner := op.name == "cast" and op.operands[0].made_by("cast")) and inner in self.plan.lazy:
            wide = self.variable(inner.operands[0], position)
            if inner.result.dtype is types.bf16 and wide.is_vector:  # rounds without packing and unpacking
                return self._define(
                    f"vector_through_bf16({wide.code})", value.dtype, value.name, wide.level, True
                )
        return self.apply(op, [self.variable(operand, position) for operand in op.operands])

    def _load(self, op: Op, position: Position) -> Variable:
        """One that is made where its lanes are needed."""
        if lane_axis_of(position) is not None:
            return Variable(self.gather(op, position), self.code.level, True)
        parts = [self.variable(x, position) for x in op.operands]
        read = scalar_load(op, [part.code for part in parts])
        return self._define(read, op.result.dtype, op.result.name, max(part.level for part in parts), False)

    def scalar_expression(self, op: Op, operands: Sequence[str]) -> str:
        dtype = op.result.dtype
        if op.name in lanes.APPROXIMATED and (dtype is types.fp32 or self.has_doubles):
            return f"{op.name}_{dtype.name}({', '.join(lanes.splat(x, dtype) for x in operands)})[0]"
        return scalars.expression(op, operands)

    def apply(self, op: Op, inputs: Sequence[Variable]) -> Variable:
        """An elementwise op, on vectors if any input is one."""
        value, level = op.result, max(found.level for found in inputs)
        if not any(found.is_vector for found in inputs):
            return self._define(
                self.scalar_expression(op, [t.code for t in inputs]), value.dtype, value.name, level, False
            )
        vectors = [self.as_vector(found, operand.dtype).code for found, operand in zip(inputs, op.operands)]
        divides = op.name in ("quot", "rem") and value.dtype.is_int()
        reciprocal = self.reciprocal(inputs[-1]) if divides else ""
        is_natural = op.name in ("quot", "rem") and self.facts.ranges[op.operands[0]].low >= 0
        whole = lanes.whole(op, vectors, reciprocal, is_natural)
        if whole is None:
            self.note(op, f"{op.name} has no vector form for {op.operands[0].dtype.long_name}")
        return self._define(whole or lanes.lane_by_lane(op, vectors), value.dtype, value.name, level, True)

    def reciprocal(self, divisor: Variable) -> str:
        """If the divisor is the same in every lane."""
        found, level = f"reciprocal_of({divisor.code})", max(divisor.level, self._floor)
        return "" if divisor.is_vector else self.code.declare("Reciprocal", "by", found, level)

    def _source_position(self, value: Value, position: Position) -> list[Index]:
        op = value.op
        assert op is not None
        if op.name == "split":
            return [*position, Index(str(op.results.index(value)))]
        return source_position(op, position, ZERO)

    def read(self, storage: Dense | Rows, position: Position, hint: str = "") -> Variable:
        dtype, axis = storage.type.element, lane_axis_of(position)
        level = max((index.level for index in position), default=0)
        if axis is None:
            return self._define(
                f"*{storage.address(position)}{' != 0' * dtype.is_bool()}", dtype, hint, level, False
            )
        count, step, shuffler = (
            position[axis].count,
            storage.step_along(axis),
            self.shuffler(dtype, max(level, self._floor)),
        )
        if step is None or step not in (1, *SHORT_STEPS):
            raw = f"LANEWISE({lanes.memory_type(dtype)}, {count}, *{storage.address(position, 'l')})"
        elif isinstance(storage, Dense):
            raw = shuffler.load(storage.address(position), step, "W")
        else:
            raw = shuffler.load(storage.address(position, row=self._row(storage, position)), step, count)
        return self._define(lanes.from_memory(raw, dtype), dtype, hint, level, True)

    def _row(self, rows: Rows, position: Position) -> str:
        """Hoists a row's address, which the C compiler must assume that any store can change."""
        start = moved_to(position, rows.axis, ZERO)
        level = max(self._floor, *(index.level for index in start))
        known, key = self.code.scopes[level].known, (rows, *start)
        if key not in known:
            known[key] = self.code.declare(
                f"{c_type(rows.type.element)} *", "row", f"(void *){rows.entry(start)}", level
            )
        return known[key]

    def write(self, to: Dense, position: Position, vector: str) -> None:
        axis = lane_axis_of(position)
        assert axis is not None
        raw, count = lanes.to_memory(vector, to.type.element), position[axis].count
        if to.strides[axis] in (1, *SHORT_STEPS):
            self.shuffler(to.type.element).store(to.address(position), to.strides[axis], count, [raw])
        else:
            self.code.line(f"for (int l = 0; l < {count}; l++) *{to.address(position, 'l')} = {raw}[l];")

    def lane_axis(self, shape: Sequence[int], adjacent: int | None = None) -> int:
        return lane_axis(shape, self.width, adjacent)

    def natural_axis(self, value: Value) -> int:
        """The axis along which the memory that `value` is computed from is best read."""
        return self.lane_axis(value.shape, self.adjacent_axis(value))

    def adjacent_axis(self, value: Value) -> int:
        """The axis whose lanes are neighbours in that memory."""
        pending, seen = [(value, [Index(str(axis)) for axis in range(len(value.shape))])], set()
        while pending:
            tile, position = pending.pop()
            if tile in seen or tile.type.size < value.type.size:
                continue
            seen.add(tile)
            if tile in self.storage:
                if (
                    tile.type.size == value.type.size
                    and tile.shape
                    and tile.shape[self.storage[tile].axis] > 1
                ):
                    return int(position[self.storage[tile].axis].code)
            elif load := tile.made_by("load"):  # one that is still to come
                if tile.shape and tile.shape[axis := adjacent_axis(self.facts.view(load))] > 1:
                    return int(position[axis].code)
            elif tile.op and (tile.op.name == "dot" or (tile.op.traits.layout and regroups(tile.op))):
                break
            elif tile.op and tile.op.name in ("reshape", "permute"):
                pending.append((tile.op.operands[0], self._source_position(tile, position)))
            elif tile.op and tile.shape:
                pending += [(v, position) for v in reversed(tile.op.operands) if v.shape == tile.shape]
        return last_long_axis(value.shape)

    def stored_as(self, value: Value, widened_from: ElementType | None = None) -> Dense | Rows | None:
        """Where a tile lies, if it is stored, or only rearranges one that is, or widens one of that dtype."""
        source, position = value, [Index(str(axis)) for axis in range(len(value.shape))]
        while source not in self.storage:
            if (cast := source.made_by("cast")) and cast.operands[0].dtype is widened_from:
                source = cast.operands[0]
                continue
            op = source.made_by("reshape", "permute")
            if op is None or not op.operands[0].shape or value.type.size == 1:
                return None
            source, position = op.operands[0], self._source_position(source, position)
        stored = self.storage[source]
        memory = stored.spare if isinstance(stored, Rows) else stored
        strides = {int(position[axis].code): memory.strides[axis] for axis in long_axes(source.shape)}
        tile = TileType(source.dtype, value.shape)
        memory = Dense(memory.pointer, tile, tuple(strides.get(axis, 0) for axis in range(len(value.shape))))
        return (
            replace(stored, spare=memory, axis=int(position[stored.axis].code))
            if isinstance(stored, Rows)
            else memory
        )

    def fill(self, to: Dense, value: Value, needed: Sequence[Extent] = ()) -> None:
        """Evaluates a tile into memory: all of it, or what is `needed`."""
        if self.storage.get(value) == to:
            return
        shape, axis = value.shape, self.lane_axis(value.shape, to.axis)
        if (
            axis == to.axis
            and to.strides[axis] == 1
            and (stored := self.stored_as(value))
            and self._can_turn(stored, axis)
        ):
            return self.transpose(to, stored)
        if axis != to.axis and (to.strides[to.axis], to.strides[axis]) != (1, shape[to.axis]):
            axis = to.axis
        needed = needed or shape
        outer = [1 if k in (axis, to.axis) else extent for k, extent in enumerate(needed)]
        with self.nest([value], axis), self.each(outer) as row:
            for chunk in self.chunks(needed[axis]):
                position = moved_to(row, axis, chunk)
                if axis == to.axis:
                    is_lone_row = to.type.size == shape[axis] and to.pointer.isidentifier()
                    self.write(
                        to,
                        moved_to(row, axis, replace(chunk, count="W")) if is_lone_row else position,
                        self.vector(value, position),
                    )
                else:
                    vectors = self.side_by_side(value, position, to.axis)
                    self.shuffler(value.dtype).store(to.address(position), len(vectors), chunk.count, vectors)

    def fill_row(self, to: Dense, value: Value, row: Position, axis: int) -> None:
        for chunk in self.chunks(value.shape[axis]):
            position = moved_to(row, axis, chunk)
            self.write(to, position, self.vector(value, position))

    def by_lanes(self, value: Value, row: Position, axis: int) -> Value:
        """A tile with the same lanes in this row, which is cheap to read one lane at a time."""
        if value in self.storage or splat_source(value):
            return value
        line = self.allocate(TileType(value.dtype, (value.shape[axis],)), "staged")
        staged = Dense(line.pointer, value.type, tuple(int(a == axis) for a in range(len(row))))
        self.fill_row(staged, value, row, axis)
        return self.bound(staged)

    def side_by_side(self, value: Value, position: Position, short: int | None) -> list[str]:
        """The vectors at each index of a short axis, as they lie in memory."""
        places = (
            [position]
            if short is None
            else [moved_to(position, short, Index(str(k))) for k in range(value.shape[short])]
        )
        return [lanes.to_memory(self.vector(value, place), value.dtype) for place in places]

    def bound(self, stored: Dense | Rows) -> Value:
        """A new tile that lies there."""
        value = Value(stored.type)
        self.storage[value] = stored
        return value

    def place(self, value: Value, inner: int | None = None, last: int = 0) -> Dense:
        """New memory for a result; a scalar's is its variable."""
        if not value.shape:
            self.scalars[value] = self.code.declare(c_type(value.dtype), value.name)
            return Dense(f"&{self.scalars[value]}", value.type, ())
        self.storage[value] = location = self.allocate(
            value.type, value.name, max(last, self.plan.last_use(value)), inner
        )
        return location

    def dense(self, value: Value, padding: int = 0) -> Dense:
        """The tile in row-major memory, which is a temporary copy unless it lies so already."""
        if not value.shape:
            return Dense(
                f"&{self.code.declare(c_type(value.dtype), value.name, self.scalars[value])}", value.type, ()
            )
        kept = self.storage.get(value)
        if isinstance(kept, Dense) and kept.strides == dense_strides(
            value.shape, last_long_axis(value.shape)
        ):
            return kept
        copy = self.allocate(value.type, value.name, padding=padding)
        self.fill(copy, value)
        return copy
