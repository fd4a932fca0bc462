"""Takes a row run by run. The first lane of each tells how long it lasts, and where the others lie."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tilewright.analysis.lanes import source_position
from tilewright.analysis.runs import divisor_of
from tilewright.backends.c.scalars import c_type, literal
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.slopes import Cone, divides, orders, parts_of
from tilewright.backends.cpu.storage import ZERO, Index, Position, lane_axis_of, moved_to
from tilewright.backends.cpu.tiles import Tiles, Variable
from tilewright.ir import Op, Value, constant_of, types

Step = int | str  # a number, or a C variable


class Run:
    """The run that begins at `start` along an axis. Asking for a step shortens `length` until that step holds."""

    def __init__(self, tiles: Tiles, start: Index, length: str) -> None:
        self.tiles, self.code, self.start, self.length = tiles, tiles.code, start, length
        self._steps: dict[tuple[object, ...], Step] = {}
        self._limits: set[str] = set()
        tiles.include("runs.h")

    def step(self, cone: Cone, value: Value, axis: int, position: Position) -> Step:
        op = value.op
        if op is None or (value, axis) not in cone.slopes:
            return 0
        position = [ZERO if extent == 1 else index for extent, index in zip(value.shape, position)]
        if (key := (value, *position)) not in self._steps:
            inner = source_position(op, position, ZERO) if op.traits.layout else position
            steps = [self.step(cone, x, along, inner) for x, along in parts_of(cone.facts, value, axis)]
            slope, found = cone.slopes[value, axis], str(steps[0] if steps else 1)
            if op.traits.elementwise and any(steps):
                xs = [self.tiles.scalar(x, position) for x in op.operands]
                self._end_at(op, xs, steps)
                found = _step_of(op, xs, steps)
            self._steps[key] = (
                self.code.declare(c_type(value.dtype), "step", found) if slope is None else slope
            )
        return self._steps[key]

    def _limit(self, helper: str, *arguments: object) -> None:
        line = f"{self.length} = {helper}({self.length}, {', '.join(map(str, arguments))});"
        if line not in self._limits:
            self._limits.add(line)
            self.code.line(line)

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
def each_run(tiles: Tiles, extent: int) -> Iterator[Run]:
    code, at, length = tiles.code, tiles.code.fresh("at"), tiles.code.fresh("length")
    with code.block(f"for (int64_t {at} = 0, {length}; {at} < {extent}; {at} += {length})"):
        code.line(f"{length} = {extent} - {at};")
        yield Run(tiles, Index(at, code.level), length)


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
