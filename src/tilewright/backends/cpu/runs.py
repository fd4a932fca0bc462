"""Takes a row run by run. The first lane of each tells how long it lasts, and where the others lie."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.lanes import source_position
from tilewright.analysis.runs import divisor_of
from tilewright.backends.c.scalars import arithmetic, c_type, literal
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.slopes import Cone, divides, orders, parts_of
from tilewright.backends.cpu.storage import ZERO, Index, Position, lane_axis_of, moved_to
from tilewright.backends.cpu.tiles import Extent, Tiles, Variable
from tilewright.ir import Op, Value, constant_of, types

Step = int | str  # a number, or a C variable


@dataclass
class Counter:
    """A quotient and a remainder that are kept up from run to run, without dividing."""

    quotient: str
    rest: str
    period: str
    is_fed: bool  # it divides another's quotient
    feeds: list[Counter] = field(default_factory=list)

    def advance(self, code: Writer, by: str) -> None:
        with code.block(f"if (({self.rest} += {by}) == {self.period})"):
            code.line(f"{self.rest} = 0, {self.quotient}++;")
            for counter in self.feeds:
                counter.advance(code, "1")


class Run:
    """The run that begins at `start` along an axis. Asking for a step shortens `length` until that step holds.

    What ends a run only once or twice in a row, such as `i < n`, is left to the `outer` run that this one is part of.
    """

    def __init__(self, tiles: Tiles, start: Index, length: str, outer: Run | None = None) -> None:
        self.tiles, self.code, self.start, self.length, self.outer = tiles, tiles.code, start, length, outer
        self.level = tiles.code.level
        self.counters: dict[tuple[object, ...], Counter] = {}
        self._steps: dict[tuple[object, ...], Step] = {}
        self._limits: set[str] = set()
        tiles.include("runs.h")

    def step(self, cone: Cone, value: Value, axis: int, position: Position) -> Step:
        op = value.op
        if op is None or (value, axis) not in cone.slopes:
            return 0
        position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
        if (key := (value, *position)) in self._steps:
            return self._steps[key]
        inner = source_position(op, position, ZERO) if op.traits.layout else position
        steps = [self.step(cone, x, along, inner) for x, along in parts_of(cone.facts, value, axis)]
        slope, found = cone.slopes[value, axis], str(steps[0] if steps else 1)
        if self.outer and (value, axis) not in cone.divided:
            origin = moved_to(position, axis, self.outer.start)
            self._steps[key] = self.outer.step(cone, value, axis, origin)
            if slope == 0:
                self.code.scopes[self.level].known[key] = self.tiles.variable(value, origin)
            return self._steps[key]
        if counter := self._counter(cone, op, axis, position):
            number = f"({c_type(value.dtype)}){counter.quotient if op.name == 'quot' else counter.rest}"
            self.code.scopes[self.level].known[key] = Variable(number, self.level)
        elif op.traits.elementwise and any(steps):
            xs = [self.tiles.scalar(x, position) for x in op.operands]
            self._end_at(op, xs, steps)
            found = _step_of(op, xs, steps)
        if slope is None:
            found = self.code.declare(c_type(value.dtype), "step", found, self.level)
        self._steps[key] = found if slope is None else slope
        return self._steps[key]

    def _counter(self, cone: Cone, op: Op, axis: int, position: Position) -> Counter | None:
        """One for a division of the lanes' own numbers, or of another counter's quotient."""
        outer, tiles, code = self.outer, self.tiles, self.code
        if not outer or op.name not in ("quot", "rem") or op.result.dtype not in (types.i32, types.i64):
            return None
        (x, divisor), key, earlier = op.operands, (*op.operands, *position), op.operands[0].made_by("quot")
        parent = earlier and self.counters.get((*earlier.operands, *position))
        counts_lanes = (x, axis) not in cone.divided and cone.slopes.get((x, axis)) == 1
        if key in self.counters or (divisor, axis) in cone.slopes or not (parent or counts_lanes):
            return self.counters.get(key)
        origin = moved_to(position, axis, outer.start)
        first, by = (tiles.scalar(operand, origin) for operand in op.operands)
        quotient, rest = (
            code.declare("int64_t", name, arithmetic(name, x.dtype, [first, by]), outer.level)
            for name in ("quot", "rem")
        )
        period = code.declare(
            "int64_t", "period", f"{first} >= 0 && {by} > 0 ? {by} : INT64_MAX", outer.level
        )
        self.counters[key] = counter = Counter(quotient, rest, period, is_fed=bool(parent))
        if parent:
            parent.feeds.append(counter)
            code.line(f"if ({by} <= 0) {outer.length} = 1;", outer.level)
        else:
            outer._limit("run_without_wrap", first, 1, literal(x.dtype.highest, types.i64))
            outer._limit("run_of_counter", first, by, rest)
            self._limit("run_of_period", period, rest)
        return counter

    def _limit(self, helper: str, *arguments: object) -> None:
        line = f"{self.length} = {helper}({self.length}, {', '.join(map(str, arguments))});"
        if line not in self._limits:
            self._limits.add(line)
            self.code.line(line, self.level)

    def _end_at(self, op: Op, xs: Sequence[str], steps: Sequence[Step]) -> None:
        dtype, divisor = op.operands[0].dtype, divisor_of(op)
        if divisor:
            return self._limit("run_of_shift", xs[0], steps[0], literal(divisor, types.i64))
        if divides(op) or orders(op) or (op.name == "cast" and op.result.dtype.bits > dtype.bits):
            for value, x, step in zip(op.operands, xs, steps):
                if step and (isinstance(step, str) or self.tiles.facts.ranges[value].low == dtype.lowest):
                    self._limit("run_without_wrap", x, step, literal(dtype.highest, types.i64))
        if divides(op):
            self._limit(
                "run_of_quotient",
                xs[0],
                steps[0],
                xs[1],
                f"({c_type(dtype)})({xs[1]} > 0 ? {xs[0]} % {xs[1]} : 0)",
            )
        elif orders(op):
            a, b = [*zip(xs, steps), ("0", 0)][:2]
            if op.name not in ("gt", "le"):
                self._limit("run_of_order", *a, *b)
            if op.name in ("gt", "le", "eq", "ne"):
                self._limit("run_of_order", *b, *a)

    def vectors(self) -> Iterator[Index]:
        """Opens a loop over its whole vectors, and then a block for the lanes that are left."""
        code, first = self.code, self.start.code
        whole = code.declare("int64_t", "whole", f"{first} + ({self.length} & -W)")
        outer, self.tiles.shortcut = self.tiles.shortcut, self._lanes
        with code.loop("j", whole, self.tiles.width, start=first) as j:
            yield Index(j, code.level, "W")
        with code.block(f"if ({self.length} & (W - 1))"):
            yield Index(whole, code.level, f"({self.length} & (W - 1))")
        self.tiles.shortcut = outer

    def _lanes(self, value: Value, position: Position) -> Variable | None:
        """A vector of this run, from its first lane."""
        axis, tiles = lane_axis_of(position), self.tiles
        if axis is None:
            return None
        first, here = moved_to(position, axis, self.start), position[axis]
        if (step := self._steps.get((value, *first))) == 0:
            return tiles.variable(value, first)
        if step is not None:
            origin = lanes.splat(
                f"({c_type(value.dtype)})({self.along(value, first, here, step)})", value.dtype
            )
            numbers = lanes.resize(
                "LANE_NUMBERS", types.i32, types.i64 if value.dtype.is_ptr() else value.dtype
            )
            vector = self.code.declare(
                lanes.vector_type(value.dtype), value.name, f"{origin} + {numbers} * {step}"
            )
            return Variable(vector, self.code.level, True)
        load = value.made_by("load")
        if (
            load
            and value not in tiles.storage
            and (step := self._steps.get((load.pointer, *first))) is not None
        ):
            return self._load(load, position, first, here, step)
        return None

    def along(self, value: Value, first: Position, here: Index, step: Step) -> str:
        return f"({self.tiles.scalar(value, first)} + ({here.code} - {self.start.code}) * {step})"

    def _load(self, op: Op, position: Position, first: Position, here: Index, step: Step) -> Variable:
        tiles, code, dtype = self.tiles, self.code, op.result.dtype
        mask, other = (x and tiles.variable(x, position) for x in (op.mask, op.other))
        if step == 0 and not any(x and x.is_vector for x in (mask, other)):
            return tiles.variable(op.result, first)
        element, declared = c_type(dtype), lanes.memory_type(dtype)
        address = f"({element} *){self.along(op.pointer, first, here, step)}"
        ways = {
            dtype.itemsize: lanes.load(address, dtype, here.count),
            0: f"SPLAT({declared}, *{address})",
        }
        vector = f"STRIDED({declared}, {8 * dtype.itemsize}, {address}, {step}, {here.count})"
        filler = lanes.to_memory(tiles.as_vector(other, dtype).code, dtype) if other else ""
        if mask and mask.is_vector:
            active = f"({mask.code} & first_lanes({here.count}))"
            ways = {dtype.itemsize: lanes.load_where(address, dtype, active, filler)}
            vector = f"STRIDED_WHERE({declared}, {8 * dtype.itemsize}, {address}, {step}, {active}, {filler})"
        if isinstance(step, int):
            vector = ways.get(step, vector)
        else:
            vector = "".join(f"{step} == {size} ? {way} : " for size, way in ways.items()) + vector
        if mask and not mask.is_vector:
            vector = f"!{mask.code} ? {filler} : {vector}"
        found = code.declare(
            lanes.vector_type(dtype), op.result.name, lanes.from_memory(f"({vector})", dtype)
        )
        return Variable(found, code.level, True)


def _step_of(op: Op, xs: Sequence[str], steps: Sequence[Step]) -> str:
    a, b, own = steps[0], steps[-1], f"({c_type(op.result.dtype)})"
    match op.name:
        case "add" | "sub":
            return f"{own}{a} {'+' if op.name == 'add' else '-'} {b}"
        case "addptr":
            return f"{a} + {own}{b} * {op.result.dtype.element_ty.itemsize}"
        case "mul":
            return f"{own}{a} * {xs[1]}" if a else f"{own}{b} * {xs[0]}"
        case "shl":
            return f"{a} * ({own}1 << {xs[1]})"
        case "select":
            return f"{xs[0]} ? {steps[1]} : {b}"
        case "min" | "max":
            return f"{xs[0]} {'<' if op.name == 'min' else '>='} {xs[1]} ? {a} : {b}"
        case "abs":
            return f"{xs[0]} < 0 ? -({a}) : {a}"
    return str(a)


@contextlib.contextmanager
def each_run(tiles: Tiles, extent: Extent) -> Iterator[Run]:
    with _runs_between(tiles, "0", extent, None) as outer:
        first = outer.start.code
        with _runs_between(tiles, first, f"{first} + {outer.length}", outer) as run:
            yield run
            for counter in run.counters.values():
                if not counter.is_fed:
                    counter.advance(tiles.code, run.length)


@contextlib.contextmanager
def _runs_between(tiles: Tiles, first: str, end: Extent, outer: Run | None) -> Iterator[Run]:
    code, at, length = tiles.code, tiles.code.fresh("at"), tiles.code.fresh("length")
    with code.block(f"for (int64_t {at} = {first}, {length}; {at} < {end}; {at} += {length})"):
        code.line(f"{length} = {end} - {at};")
        yield Run(tiles, Index(at, code.level), length, outer)


def by_runs_or_not(tiles: Tiles, cones: Sequence[Cone]) -> Iterator[bool]:
    """Yields True; or both, in the arms of a test that the divisors leave runs that are long enough."""
    tests: dict[str, None] = {}
    for op, least in (period for cone in cones for period in cone.periods):
        if op.name in ("quot", "rem") and constant_of(op.operands[1]) is None:
            tests[f"{tiles.scalar(op.operands[1], [ZERO] * len(op.result.shape))} >= {least}"] = None
    if not tests:
        yield True
        return
    for header, has_runs in ((f"if ({' && '.join(tests)})", True), ("else", False)):
        with tiles.code.block(header):
            yield has_runs
