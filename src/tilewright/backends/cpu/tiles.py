"""Evaluates tiles inside loops: a vector at a time, with whatever is constant in a loop hoisted out of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import source_position
from tilewright.backends.c import scalars
from tilewright.backends.c.plan import TilePlan
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.storage import (
    ZERO,
    Arena,
    Dense,
    Index,
    Position,
    Rows,
    dense_strides,
    lane_axis_of,
    last_long_axis,
    moved_to,
)
from tilewright.ir import ElementType, Op, TileType, Value, types
from tilewright.notes import Note

_LONG_ROW = 512
_SHORT_BODY = 10  # lines, below which a loop's own overhead shows


@dataclass(frozen=True)
class Variable:
    """A C variable that holds a scalar or a vector, valid from `level` inwards."""

    code: str
    level: int = 0
    is_vector: bool = False


def scalar_expression(op: Op, operands: Sequence[str]) -> str:
    if op.name in lanes.APPROXIMATED and op.result.dtype is types.fp32:
        return f"vector_{op.name}(floats({operands[0]}))[0]"
    return scalars.expression(op, operands)


class Tiles:
    def __init__(self, code: Writer, facts: Facts, plan: TilePlan, isa: Isa) -> None:
        self.code, self.plan, self.isa = code, plan, isa
        self.arena, self.facts = Arena(), facts
        self.notes: dict[Note, None] = {}
        self.scalars: dict[Value, str] = {}
        self.storage: dict[Value, Dense | Rows] = {}
        self.now = 0  # the plan's position of what is being emitted
        self._floor = 0  # nothing is hoisted further out, since memory may have changed there
        self._true: set[Value] = set()  # masks that are known to hold here

    def note(self, op: Op, reason: str) -> None:
        self.notes[Note(f"lane by lane, as {reason}", op.loc)] = None

    def allocate(
        self, tile: TileType, hint: str, last: int = 0, inner: int | None = None, padding: int = 0
    ) -> Dense:
        """Memory from now to the position `last`."""
        inner = last_long_axis(tile.shape) if inner is None else inner
        size = tile.nbytes // tile.shape[inner] * (tile.shape[inner] + padding)
        element, place = c_type(tile.element), self.arena.reserve(size, self.now, last)
        pointer = self.code.declare(f"{element} *", hint, f"({element} *){place}")
        return Dense(pointer, tile, dense_strides(tile.shape, inner, padding))

    @contextlib.contextmanager
    def nest(self) -> Iterator[None]:
        """The block of one loop nest."""
        outer = self._floor
        with self.code.block():
            self._floor = self.code.level
            yield
        self._floor = outer

    @contextlib.contextmanager
    def assuming(self, masks: set[Value]) -> Iterator[None]:
        """Nothing that is computed under the assumption leaves the current block."""
        outer = self._floor, self._true
        self._floor, self._true = self.code.level, masks
        yield
        self._floor, self._true = outer

    @contextlib.contextmanager
    def each(self, shape: Sequence[int], but: int | None = None) -> Iterator[list[Index]]:
        """Loops over every axis but one, where the position is 0."""
        with contextlib.ExitStack() as loops:
            yield [
                Index(loops.enter_context(self.code.loop("i", extent)), self.code.level)
                if extent > 1 and axis != but
                else ZERO
                for axis, extent in enumerate(shape)
            ]

    def chunks(self, extent: int, unroll: bool = True) -> Iterator[Index]:
        """Opens a loop over an axis's whole vectors, and then a block for the lanes that are left."""
        whole = extent - extent % self.isa.lanes
        if whole:
            with self.code.loop("j", whole, self.isa.lanes, _SHORT_BODY * unroll) as j:
                yield Index(j, self.code.level, "W")
        if whole < extent:
            with self.code.block():
                yield Index(str(whole), self.code.level, str(extent - whole))

    def scalar(self, value: Value, position: Position) -> str:
        return self.variable(value, position).code

    def vector(self, value: Value, position: Position) -> str:
        return self._as_vector(self.variable(value, position), value.dtype).code

    def variable(self, value: Value, position: Position) -> Variable:
        if not value.shape:
            return Variable(self.scalars[value])
        position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
        key = (value, *position)
        for scope in self.code.scopes[self._floor :]:
            if key in scope.known:
                return scope.known[key]
        if value in self.storage:
            found = self.read(self.storage[value], position, value.name)
            self._fetch_ahead(value, position, found)
        else:
            found = self.compute(value, position)
        self.code.scopes[max(found.level, self._floor)].known[key] = found
        return found

    def _fetch_ahead(self, value: Value, position: Position, found: Variable) -> None:
        """A second pass over one long row leaves memory idle, so it asks for the bytes that follow the row."""
        rows, passes = self.storage[value], sorted({sink.position for sink in self.plan.sinks.get(value, ())})
        if (
            isinstance(rows, Rows)
            and rows.extent == value.type.size >= _LONG_ROW
            and passes[1:2] == [self.now]
        ):
            if position[rows.axis].count == "W":
                ahead = f"{self._row(rows, position)} + {position[rows.axis].code} + {rows.extent}"
                self.code.line(f"__builtin_prefetch({ahead}, 0, 2);", found.level)

    def _define(
        self, expression: str, dtype: ElementType, hint: str, level: int, is_vector: bool
    ) -> Variable:
        level = max(level, self._floor)
        declared = lanes.vector_type(dtype) if is_vector else c_type(dtype)
        return Variable(self.code.declare(declared, hint, expression, level), level, is_vector)

    def _as_vector(self, found: Variable, dtype: ElementType) -> Variable:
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
        inputs = [self.variable(operand, position) for operand in op.operands]
        level = max(found.level for found in inputs)
        if not any(found.is_vector for found in inputs):
            return self._define(
                scalar_expression(op, [t.code for t in inputs]), value.dtype, value.name, level, False
            )
        vectors = [self._as_vector(found, operand.dtype).code for found, operand in zip(inputs, op.operands)]
        whole = lanes.whole(op, vectors)
        if whole is None:
            self.note(
                op,
                f"{op.name} has no vector form for {op.operands[0].dtype.long_name}"
                + (f" to {value.dtype.long_name}" if op.name == "cast" else ""),
            )
        return self._define(whole or lanes.lane_by_lane(op, vectors), value.dtype, value.name, level, True)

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
        count, stored = position[axis].count, lanes.memory_type(dtype)
        if not storage.is_adjacent(axis):
            raw = f"LANEWISE({stored}, {count}, *{storage.address(position, 'l')})"
        elif isinstance(storage, Dense):
            raw = f"LOAD({stored}, {storage.address(position)})"
        else:
            first = f"{self._row(storage, position)} + {position[axis].code}"
            raw = f"LOAD({stored}, {first})" if count == "W" else f"LOAD_PART({stored}, {first}, {count})"
        return self._define(lanes.from_memory(raw, dtype), dtype, hint, level, True)

    def _row(self, rows: Rows, position: Position) -> str:
        """Hoists a row's address, which the C compiler must assume that any store can change."""
        start = moved_to(position, rows.axis, ZERO)
        level = max(self._floor, *(index.level for index in start))
        known, key = self.code.scopes[level].known, (rows, *start)
        if key not in known:
            known[key] = self.code.declare(
                f"{c_type(rows.type.element)} *", "row", rows.address(start), level
            )
        return known[key]

    def write(self, to: Dense, position: Position, vector: str) -> None:
        axis = lane_axis_of(position)
        assert axis is not None
        raw, count = lanes.to_memory(vector, to.type.element), position[axis].count
        if to.is_adjacent(axis):
            self.code.line(f"STORE({to.address(position)}, {raw}, {count});")
        else:
            self.code.line(f"for (int l = 0; l < {count}; l++) *{to.address(position, 'l')} = {raw}[l];")

    def natural_axis(self, value: Value) -> int:
        """The axis along which the memory that `value` is computed from is best read."""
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
            elif tile.op and tile.op.name in ("reshape", "permute"):
                pending.append((tile.op.operands[0], self._source_position(tile, position)))
            elif tile.op and tile.shape:
                pending += [(v, position) for v in reversed(tile.op.operands) if v.shape == tile.shape]
        return last_long_axis(value.shape)

    def fill(self, to: Dense, value: Value) -> None:
        """Evaluates a whole tile into memory."""
        if self.storage.get(value) == to:
            return
        shape, axis = value.shape, to.axis
        transposable = (
            len(shape) == 2 and value.dtype.itemsize == 4 and not any(n % self.isa.lanes for n in shape)
        )
        if transposable and to.is_adjacent(axis) and self.natural_axis(value) != axis:
            flipped = self.allocate(value.type, "flipped", inner=1 - axis)
            self.fill(flipped, value)
            sizes = f"{to.strides[1 - axis]}, (float *){flipped.pointer}, {shape[axis]}, {shape[1 - axis]}"
            return self.code.line(f"transpose((float *){to.pointer}, {sizes});")
        with self.nest(), self.each(shape, but=axis) as row:
            for chunk in self.chunks(shape[axis]):
                position = moved_to(row, axis, chunk)
                self.write(to, position, self.vector(value, position))

    def dense(self, value: Value, padding: int = 0) -> Dense:
        """The tile in row-major memory, which is a temporary copy unless it lies so already."""
        kept = self.storage.get(value)
        if isinstance(kept, Dense) and kept.strides == dense_strides(
            value.shape, last_long_axis(value.shape)
        ):
            return kept
        copy = self.allocate(value.type, value.name, padding=padding)
        self.fill(copy, value)
        return copy
