"""A load, store or atomic seen as rows: which axis they run along, and how each row's lanes lie in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.masks import Condition
from tilewright.analysis.runs import Line, divisor_of
from tilewright.analysis.views import View
from tilewright.backends.cpu.masks import holds_up_to, is_monotonic, scalar_at
from tilewright.backends.cpu.runs import SHORTEST_RUN, Run, RunWalker
from tilewright.backends.cpu.shuffles import SHORT_STEPS
from tilewright.backends.cpu.storage import ZERO, Index, Position, lane_axis, last_long_axis, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, constant_of, splat_source

_ROWS_WORTH_A_CHECK = 4  # with fewer, testing an index vector for contiguity costs as much as it saves


def adjacent_axis(view: View) -> int:
    """The axis along which neighbouring lanes are, or are likeliest to be, neighbours in memory."""
    axes = long_axes(view.shape)[::-1]
    unscaled = [
        lanes for (scalars, lanes), c in view.offset.terms.items() if lanes and not scalars and c == 1
    ]
    candidates = [
        *(a for step in (1, -1) for a in axes if view.offset.constant_stride(a) == step),
        *(a for a in axes if any(a in lanes.axes for lanes in unscaled)),
        *(a for a in axes if view.offset.constant_stride(a) in SHORT_STEPS),
    ]
    return candidates[0] if candidates else last_long_axis(view.shape)


def _run_cone(facts: Facts, op: Op, axis: int) -> set[Line] | None:
    if op.attrs.get("volatile") or (op.other and not splat_source(op.other)):
        return None
    return facts.runs.cone(filter(None, [op.pointer, op.mask]), axis)


def _has_long_runs(cone: set[Line], extent: int, width: int) -> bool:
    ops = [value.op for value, _ in cone if value.op]
    divisors = [constant_of(op.operands[1]) if op.name in ("quot", "rem") else divisor_of(op) for op in ops]
    return min([extent // 2, *map(abs, filter(None, divisors))]) >= SHORTEST_RUN * width


def ops_of_runs(facts: Facts, width: int) -> set[Op]:
    """Those that are evaluated once a run, and so are not worth keeping as tiles."""
    found: set[Op] = set()
    for op in (op for op in facts.footprint.accesses if op.pointer.shape and not op.traits.atomic):
        shape = op.pointer.shape
        axis = lane_axis(shape, width, adjacent_axis(facts.view(op)))
        cone = _run_cone(facts, op, axis) or set()
        if (
            _has_long_runs(cone, shape[axis], width)
            or op.pointer.type.size >= _ROWS_WORTH_A_CHECK * shape[axis]
        ):
            found.update(value.op for value, _ in cone if value.op)
    return found


@dataclass(frozen=True)
class Stretch:
    """The active lanes of a row, as C variables. They are `first` to `end`, if `is_whole_story`."""

    address: str  # of lane 0
    first: str
    end: str
    is_whole_story: str


class RowAccess:
    """One access to a tile, seen as rows along `axis`."""

    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.code, self.op = tiles, tiles.code, op
        self.pointer, self.mask, self.view = op.pointer, op.mask, tiles.facts.view(op)
        self.shape, self.dtype = self.pointer.shape, self.pointer.dtype.element_ty
        self.axis = axis = tiles.lane_axis(self.shape, adjacent_axis(self.view))
        self.extent, self.stride = self.shape[axis], self.view.offset.constant_stride(axis)
        self.row_count = self.pointer.type.size // self.extent
        self.step = self.stride if self.stride and self.stride in SHORT_STEPS else 1  # within a stretch
        self.along = [c for c in self.view.conditions if c.varies_along(axis)]
        self.has_lower_bound = any(c.starts(axis) for c in self.along)
        self.unbounding = [c for c in self.along if not c.starts(axis) and not c.ends(axis)]
        self.is_certain = self.stride == self.step and not self.unbounding  # that every row is one stretch
        kind = self.view.kind(axis)
        could_be_unit = (kind == "affine" and self.stride is None) or (
            kind == "index" and self.row_count >= _ROWS_WORTH_A_CHECK
        )
        is_bounded = all(is_monotonic(c, axis) for c in self.along)
        self.has_rows = self.is_certain or ((self.stride == 1 or could_be_unit) and is_bounded)
        self.step = self.step if self.is_certain else 1
        cone = None if self.is_certain else _run_cone(tiles.facts, op, axis)
        is_walkable = cone is not None and all(value.op in tiles.plan.lazy for value, _ in cone)
        self.walker = RunWalker(tiles, op, axis, cone or set()) if is_walkable else None
        self.walks = (
            is_walkable and self.stride != 1 and _has_long_runs(cone or set(), self.extent, tiles.width)
        )
        if not self.has_rows and self.extent > 1 and self.stride not in (0, 1):
            if self.stride is not None:
                tiles.note(op, f"this {op.name} has a stride of {self.stride}")
            elif not self.walks:
                tiles.note(op, f"this {op.name} has a gathered address, in vectors whose lanes lie far apart")

    def nest(self) -> contextlib.AbstractContextManager[None]:
        """Row by row, a pointer and a mask that make stretches are read only as scalars."""
        by_vectors = [] if self.has_rows else [self.pointer, self.mask]
        return self.tiles.nest(
            [*by_vectors, *self.op.operands[1:2] * self.op.traits.writes, self.op.other], self.axis
        )

    def test_contiguity(self) -> str:
        """A C condition: whether the addresses of a row are `step` apart."""
        if self.stride == self.step or not self.has_rows:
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
        end = code.declare("int64_t", "length", str(self.extent)) if self.mask else str(self.extent)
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
        whole = "1"
        if not self.is_certain:
            whole = code.declare("int", "is_run", "1")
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
        """Moves a row run by run, where it can. Says whether the caller must still go by vectors, in its block."""
        if self.walker is None or not self.walks:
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
        if not by_strides and not self.has_rows:
            return "0", "INT64_MAX"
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
            adjacent = self.test_contiguity()
            with tiles.each(self.shape, but=self.axis) as row:
                stretch = self.stretch_of(row, adjacent)
                if not self.is_certain:
                    code.line(f"if (!{stretch.is_whole_story}) {low} = 0, {high} = INT64_MAX;")
                with code.block(f"if ({stretch.end})"):
                    self.extend(low, high, stretch.address, stretch.end)
        return low, high
