"""Walks a row whose addresses and mask go in runs: one evaluation for each run, and none for each lane."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.analysis.lanes import source_position
from tilewright.analysis.runs import Line, divisor_of
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.storage import ZERO, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, Value, constant_of, types

SHORTEST_RUN = 2  # vectors; where runs end more often than this, gathering is faster


@dataclass(frozen=True)
class Run:
    first: Index  # its first lane
    count: str
    address: str
    step: str  # in bytes
    active: str


class RunWalker:
    """A step is a C expression: what a value gains from one lane to the next, wrapping as the value does."""

    def __init__(self, tiles: Tiles, access: Op, axis: int, cone: set[Line]) -> None:
        self.tiles, self.code, self.access, self.axis, self.cone = tiles, tiles.code, access, axis, cone
        ops = [value.op for value, _ in cone if value.op]
        self.may_give_up = any(op.name in ("quot", "rem") or divisor_of(op) for op in ops)
        self._steps: dict[tuple[object, ...], str] = {}
        self._count = self._period = ""

    @contextlib.contextmanager
    def each_run(self, row: Position) -> Iterator[Run]:
        """It gives up on runs that are too short. The run's first lane is then left short of the row's end."""
        code, extent = self.code, self.access.pointer.shape[self.axis]
        j, self._count = code.declare("int64_t", "j", "0"), code.declare("int64_t", "count")
        self._period, self._steps = code.declare("uint64_t", "period", "UINT64_MAX"), {}
        with code.block(
            f"for (; {j} < {extent} && {self._period} >= {SHORTEST_RUN} * W; {j} += {self._count})"
        ):
            code.line(f"{self._count} = {extent} - {j};")
            position, mask = moved_to(row, self.axis, Index(j, code.level)), self.access.mask
            step = self._step(self.access.pointer, self.axis, position)
            if mask:
                self._step(mask, self.axis, position)
            address = self.tiles.scalar(self.access.pointer, position)
            yield Run(
                position[self.axis],
                self._count,
                address,
                step,
                self.tiles.scalar(mask, position) if mask else "1",
            )

    def is_adjacent(self, row: Position) -> str:
        """A C variable: whether the row's addresses, masked or not, are one run of neighbours."""
        pointer, code = self.access.pointer, self.code
        self._count = code.declare("int64_t", "count", str(pointer.shape[self.axis]))
        self._period, self._steps = code.declare("uint64_t", "period", "0"), {}
        step, size = self._step(pointer, self.axis, row), pointer.dtype.element_ty.itemsize
        return code.declare(
            "int", "adjacent", f"{self._count} == {pointer.shape[self.axis]} && {step} == {size}"
        )

    def _step(self, value: Value, axis: int, position: Position) -> str:
        op = value.op
        if op is None or (value, axis) not in self.cone:
            return "0"
        if op.traits.layout:
            ((source, along),) = self.tiles.facts.runs.sources(value, axis)
            return self._step(source, along, source_position(op, position, ZERO))
        key = (value, *position)
        if key not in self._steps:
            steps = [self._step(x, axis, position) for x in op.operands if x.shape]
            step = self._combined(op, [self.tiles.scalar(x, position) for x in op.operands], steps)
            self._steps[key] = (
                step if step in ("0", "1") else self.code.declare(c_type(value.dtype), "step", step)
            )
        return self._steps[key]

    def _limit(self, helper: str, *arguments: object) -> None:
        self.code.line(f"{helper}({', '.join(map(str, arguments))}, &{self._count});")

    def _combined(self, op: Op, xs: list[str], steps: list[str]) -> str:
        """The step of an op's result. Where that would change within the run, the run is cut short."""
        match op.name:
            case "arange":
                return "1"
            case "add" | "sub":
                return f"{steps[0]} {'+' if op.name == 'add' else '-'} {steps[1]}"
            case "mul":
                if "0" not in steps:
                    self.code.line(f"if ({steps[0]} && {steps[1]}) {self._count} = 1;")
                return f"{xs[0]} * {steps[1]} + {xs[1]} * {steps[0]}"
            case "shl":
                return f"(uint64_t){steps[0]} << {constant_of(op.operands[1])}"
            case "select":
                return f"{xs[0]} ? {steps[1]} : {steps[2]}"
        for x, at, step in zip(op.operands, xs, steps):  # what follows reads its operands as numbers
            if step != "0" and not x.dtype.is_ptr():
                self._limit("while_unwrapped", at, step, x.dtype.bits)
        if op.traits.compares or op.name in ("min", "max"):
            (a, b), (rise_a, rise_b) = xs, steps
            if op.name not in ("gt", "le"):
                self._limit("while_ordered", a, rise_a, b, rise_b)
            if op.name in ("gt", "le", "eq", "ne"):
                self._limit("while_ordered", b, rise_b, a, rise_a)
            return {"min": f"{a} < {b} ? {rise_a} : {rise_b}", "max": f"{a} < {b} ? {rise_b} : {rise_a}"}.get(
                op.name, "0"
            )
        if op.name in ("quot", "rem"):
            self._limit("while_same_quotient", xs[0], steps[0], xs[1], f"&{self._period}")
            return steps[0] if op.name == "rem" else "0"
        if divisor := divisor_of(op):
            self._limit("while_same_floor", xs[0], steps[0], f"{divisor}LL", f"&{self._period}")
            return steps[0] if op.name == "and" else "0"
        if op.name == "abs":
            self._limit("while_ordered", xs[0], steps[0], 0, 0)
            return f"{xs[0]} < 0 ? -{steps[0]} : {steps[0]}"
        if op.name == "addptr":
            return f"{steps[0]} + (int64_t){steps[1]} * {op.result.dtype.element_ty.itemsize}"
        if op.result.dtype is types.i1 and op.name == "cast":
            self.code.line(f"if ({steps[0]}) {self._count} = 1;")
        return "0" if op.result.dtype is types.i1 else steps[0]
