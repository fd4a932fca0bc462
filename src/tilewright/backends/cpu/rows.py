"""A load, store or atomic seen as rows: which axis they run along, and how each row's lanes lie in memory."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.masks import Condition
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.masks import holds_up_to, is_monotonic, scalar_at
from tilewright.backends.cpu.runs import Run, Step
from tilewright.backends.cpu.shuffles import SHORT_STEPS
from tilewright.backends.cpu.slopes import ROWS_WORTH_A_CHECK, Cone
from tilewright.backends.cpu.spans import span_of
from tilewright.backends.cpu.storage import (
    ZERO,
    Index,
    Position,
    adjacent_axis,
    moved_to,
)
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op

EVERYWHERE = "0", "(INT64_MAX / 2)"  # a range of addresses
_LONG_ROW = 128  # lanes
# For so little arithmetic, scalar code is faster than taking vectors of addresses apart.
_FEW_STEPS, _QUICK_STEPS = 4, {"addptr", "add", "sub", "mul", "cast", "arange", "shl"}


@dataclass(frozen=True)
class Stretch:
    """The active lanes of a row, as C variables. They are `first` to `end`, if `is_whole_story`."""

    address: str  # of lane 0
    first: str
    end: str
    is_whole_story: str
    if_any: tuple[str, str]  # `first` and `end` again, for a row that has active lanes


class RowAccess:
    """One access to a tile, seen as rows along `axis`."""

    def __init__(self, tiles: Tiles, op: Op, axis: int | None = None) -> None:
        self.tiles, self.code, self.op = tiles, tiles.code, op
        self.pointer, self.mask, self.view = op.pointer, op.mask, tiles.facts.view(op)
        self.shape, self.dtype = self.pointer.shape, self.pointer.dtype.element_ty
        self.axis = axis = tiles.lane_axis(self.shape, adjacent_axis(self.view)) if axis is None else axis
        self.extent, self.stride = self.shape[axis], self.view.offset.constant_stride(axis)
        self.row_count = self.pointer.type.size // self.extent
        self.step = self.stride if self.stride and self.stride in SHORT_STEPS else 1  # within a stretch
        self.along = [c for c in self.view.conditions if c.varies_along(axis)]
        self.has_lower_bound = any(c.starts(axis) for c in self.along)
        self.unbounding = [c for c in self.along if not c.starts(axis) and not c.ends(axis)]
        self.is_certain = self.stride == self.step and not self.unbounding  # that every row is one stretch
        kind = self.view.kind(axis)
        could_be_unit = (kind == "affine" and self.stride is None) or (
            kind == "index" and self.row_count >= ROWS_WORTH_A_CHECK
        )
        is_bounded = all(is_monotonic(c, axis) for c in self.along)
        self.has_rows = self.is_certain or ((self.stride == 1 or could_be_unit) and is_bounded)
        self.step = self.step if self.is_certain else 1
        walk = tiles.walks.of.get(op)
        self.cone = (
            walk.cone if walk and walk.axis == axis and self._is_lazy(walk.cone) else None
        )  # of its runs
        # Whether every row has the first one's pattern of addresses, so that it pays to go down the columns.
        self.has_pattern = (
            kind != "general"
            and self.row_count >= ROWS_WORTH_A_CHECK
            and self.stride != self.step
            and not (self.cone and self.extent >= _LONG_ROW)
            and not (kind == "index" and self._is_few_steps_from_an_index())
        )
        if not self.has_rows and self.extent > 1 and self.stride not in (0, 1):
            if self.stride is not None and not self.cone:
                tiles.note(op, f"this {op.name} has a stride of {self.stride}")
            elif not self.cone:
                tiles.note(op, f"this {op.name} has a gathered address, in vectors whose lanes lie far apart")

    def _is_lazy(self, cone: Cone) -> bool:
        """A load may be kept instead, as long as its own address can still be worked out."""
        plan = self.tiles.plan
        loads = [op for op in cone.ops if op.name == "load" and self.op.traits.writes]
        reads = plan.leaves([(x, True) for op in loads for x in op.operands])
        return plan.lazy.issuperset({*cone.ops} - {*loads}) and all(x.op in plan.lazy for x, _ in reads)

    @property
    def is_looked_up(self) -> bool:
        """Whether each address is a few steps from a stored index, and the active lanes are one stretch."""
        return not self.has_pattern and self._is_few_steps_from_an_index()

    def _is_few_steps_from_an_index(self) -> bool:
        if self.cone or self.unbounding or self.stride is not None or self.extent < self.tiles.width:
            return False
        runs, lazy = self.tiles.facts.runs, self.tiles.plan.lazy
        lines = closure(
            [(self.pointer, self.axis)], lambda line: runs.sources(*line) if line[0].op in lazy else ()
        )
        varying = [value for value, axis in lines if runs.varies(value, axis) and not value.rearranged_by]
        steps = [value.op.name for value in varying if value.op in lazy and value.op]
        return len(steps) < len(varying) and len(steps) <= _FEW_STEPS and set(steps) <= _QUICK_STEPS

    @contextlib.contextmanager
    def each_lane(self, row: Position, stretch: Stretch) -> Iterator[tuple[Position, str]]:
        """A loop over the active lanes of a row that is looked up, with the element that each one reaches."""
        with self.code.loop("j", stretch.end, unroll_below=20, start=stretch.first) as j:
            position = moved_to(row, self.axis, Index(j, self.code.level))
            yield position, f"(*({c_type(self.dtype)} *){self.tiles.scalar(self.pointer, position)})"

    def step_in(self, run: Run, row: Position) -> Step:
        """The bytes from lane to lane. The run ends where they would change."""
        assert self.cone is not None
        first = moved_to(row, self.axis, run.start)
        for part in self.tiles.walks.of[self.op].roots:
            run.step(self.cone, part, self.axis, first)
        return run.step(self.cone, self.pointer, self.axis, first)

    def vectors_in(self, run: Run, row: Position) -> Iterator[tuple[Position, str, str]]:
        """For a write: each one's position, its first lane's address, and its mask unless all its lanes are active."""
        step, first = self.step_in(run, row), moved_to(row, self.axis, run.start)
        for chunk in run.vectors():
            position, to = moved_to(row, self.axis, chunk), run.along(self.pointer, first, chunk, step)
            mask, active = self.mask and self.tiles.variable(self.mask, position), ""
            if mask and mask.is_vector:
                active = self.code.declare("vi32", "active", f"first_lanes({chunk.count}) & {mask.code}")
            with self.code.block(f"if ({mask.code})" if mask and not mask.is_vector else ""):
                yield position, f"(char *){to}", active

    def cases(self) -> Iterator[RowAccess]:
        """Itself; or, in the two arms of a test, one whose rows are contiguous and one that has no stretches."""
        if not self.has_rows or self.stride == self.step:
            yield self
            return
        contiguous, scattered = copy.copy(self), copy.copy(self)
        contiguous.stride, contiguous.is_certain = 1, not self.unbounding
        contiguous.has_pattern, contiguous.cone, scattered.has_rows = False, None, False
        adjacent = self.code.declare("int", "adjacent")
        with self.tiles.nest():
            self.code.line(f"{adjacent} = {self._test_contiguity()};")
        for header, case in ((f"if ({adjacent})", contiguous), ("else", scattered)):
            with self.code.block(header):
                yield case

    def nest(self) -> contextlib.AbstractContextManager[None]:
        """Row by row, a pointer and a mask that make stretches are read only as scalars."""
        by_vectors = [] if self.has_rows else [self.pointer, self.mask]
        return self.tiles.nest(
            [*by_vectors, *self.op.operands[1:2] * self.op.traits.writes, self.op.other], self.axis
        )

    def _test_contiguity(self) -> str:
        origin = [ZERO] * len(self.shape)
        if (cone := Cone.of(self.tiles.facts, [self.pointer], self.axis)) and self._is_lazy(cone):
            run = Run(self.tiles, ZERO, self.code.declare("int64_t", "length", str(self.extent)))
            step = run.step(cone, self.pointer, self.axis, origin)
            return f"{run.length} == {self.extent} && {step} == {self.dtype.itemsize}"
        flag = self.code.declare("int", "adjacent", "1")
        with self.code.loop("j", 2 if self.view.kind(self.axis) == "affine" else self.extent) as j:
            there = self.tiles.scalar(self.pointer, moved_to(origin, self.axis, Index(j, self.code.level)))
            self.code.line(
                f"{flag} &= {there} - {self.tiles.scalar(self.pointer, origin)} == {j} * {self.dtype.itemsize};"
            )
        return flag

    def stretch_of(self, row: Position) -> Stretch:
        code, axis, conditions = self.code, self.axis, self.view.conditions
        first, end = if_any = self._bounds(row)
        across = [scalar_at(self.tiles, c.value, c, row) for c in conditions if not c.varies_along(axis)]
        if is_on := " && ".join(across):
            first, end = (
                x if x == "0" else code.declare("int64_t", "lane", f"{is_on} ? {x} : 0") for x in (first, end)
            )
        whole = "1"
        if self.unbounding:
            whole = code.declare("int", "is_run", "1")
            with code.block(f"if ({end})"):
                last = Index(f"({end} - 1)", code.level)
                tests = [holds_up_to(self.tiles, c, row, self.axis, last) for c in self.unbounding]
                code.line(f"{whole} = {' && '.join(tests)};")
        return Stretch(self.tiles.scalar(self.pointer, row), first, end, whole, if_any)

    def _bounds(self, row: Position) -> tuple[str, str]:
        """The first active lane and the end, if the row has any. They are worked out once for rows that share them."""
        bounds = [c for c in self.along if c not in self.unbounding]
        shared = [index if any(c.varies_along(k) for c in bounds) else ZERO for k, index in enumerate(row)]
        level = self.tiles.outermost(shared)
        known, key = self.code.scopes[level].known, (self.op, self.axis, *shared)
        if key not in known:
            first, end = "0", str(self.extent)
            for condition in (c for c in bounds if c.ends(self.axis)):
                end = self._lanes_that_hold(condition, shared, end)
            for condition in (c for c in bounds if not c.ends(self.axis)):
                skipped = self._lanes_that_hold(condition.negated(), shared, str(self.extent))
                first = skipped if first == "0" else f"lanes_at_least({first}, {skipped})"
            end = self.code.declare("int64_t", "length", end, level) if bounds else end
            if self.has_lower_bound:
                first = self.code.declare("int64_t", "first", first, level)
                self.code.line(f"if ({first} >= {end}) {first} = {end} = 0;", level)
            known[key] = first, end
        return known[key]

    def _lanes_that_hold(self, condition: Condition, row: Position, most: str) -> str:
        sides = condition.comparison
        assert sides is not None
        low, high = (scalar_at(self.tiles, side, condition, row) for side in (sides.low, sides.high))
        return f"lanes_below({low}, {high}, {int(sides.inclusive)}, {most})"

    def extend(self, low: str, high: str, start: str, length: str) -> None:
        """Widens a range of addresses to hold the first `length` lanes of a stretch."""
        size = self.dtype.itemsize
        last = f"{start} + ({length} - 1) * {self.step * size}"
        start, last = (last, start) if self.step < 0 else (start, last)
        self.code.line(f"if ({start} < {low}) {low} = {start};")
        self.code.line(f"if ({last} + {size} > {high}) {high} = {last} + {size};")

    def reach(self) -> tuple[str, str]:
        """A range of addresses that holds every active lane."""
        code, tiles, origin = self.code, self.tiles, [ZERO] * len(self.shape)
        by_strides = not self.view.offset.index_tiles and not (self.is_certain and self.row_count == 1)
        if not by_strides and self.cone and self.row_count == 1:
            low, high = code.declare("int64_t", "low"), code.declare("int64_t", "high")
            with tiles.nest():
                span = span_of(tiles, self.pointer, origin, self.axis)
                code.line(
                    f"{low} = as_address({span}.low), {high} = as_address({span}.high) + {self.dtype.itemsize};"
                )
            return low, high
        if not by_strides and not self.has_rows:
            return EVERYWHERE
        low, high = code.declare("int64_t", "low", "INT64_MAX"), code.declare("int64_t", "high", "0")
        with tiles.nest():
            if by_strides:
                start = tiles.scalar(self.pointer, origin)
                code.line(f"{low} = {start}, {high} = {start} + {self.dtype.itemsize};")
                for axis in long_axes(self.shape):
                    second = tiles.scalar(self.pointer, moved_to(origin, axis, Index("1")))
                    way = f"({second} - {start}) * {self.shape[axis] - 1}"
                    code.line(f"if ({second} < {start}) {low} += {way}; else {high} += {way};")
                return low, high
            for case in self.cases():
                if not case.has_rows:
                    code.line(f"{low} = {EVERYWHERE[0]}, {high} = {EVERYWHERE[1]};")
                    continue
                with tiles.nest(), tiles.each(self.shape, but=self.axis) as row:
                    stretch = case.stretch_of(row)
                    with code.block(f"if ({stretch.end})"):
                        self.extend(low, high, stretch.address, stretch.end)
        return low, high
