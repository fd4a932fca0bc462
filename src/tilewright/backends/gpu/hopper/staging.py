"""Chooses the loads that go through shared memory, and how each gets there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import depending_on, feeding, needed
from tilewright.analysis.lanes import long_axes, origin
from tilewright.backends.gpu.boxes import Box, box_of
from tilewright.backends.gpu.hopper.ops import SWIZZLE_ROWS, NotSpecialized
from tilewright.backends.gpu.tensor_maps import GRANULE, Requirement, divisibility
from tilewright.ir import Op, Value, constant_of
from tilewright.passes.lanes import can_recompute

_LEAST_COPY = 4  # bytes that cp.async moves
_MOST_ROWS = 256  # of a box


class Copy(NamedTuple):
    """A load by cp.async, `vector` lanes at a time."""

    vector: int
    requires: list[Requirement]
    unproved: list[
        tuple[Affine, int, int]
    ]  # forms that the kernel must check, each with its scale and divisor


@dataclass
class Staged:
    load: Op
    axes: tuple[int, ...]  # the load's axis for each of the tile's
    way: Box | Copy

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.load.result.shape[axis] for axis in self.axes)


class Stager:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.body = facts, facts.function.body
        self.dots = [op for op in self.body.walk() if op.name == "dot"]
        self._from_products = depending_on(self.body, [op.result for op in self.dots])
        accesses = facts.footprint.accesses
        self._written = {name for op in accesses if op.traits.writes for name in self._arrays(op)}
        # A counter that deals out work. Nothing is ordered with it, so the producer may draw from it early.
        draws = [op for op in accesses if self._is_draw(op)]
        others = {name for op in accesses if op not in draws for name in self._arrays(op)}
        self.draws = [op for op in draws if not self._arrays(op) & others]
        self.draws = self.draws if all(map(self._can_run_ahead, self.draws)) else []
        self._staged: dict[Op, Staged | None] = {}
        loops = {loops[-1] for op in self.dots if (loops := facts.order.loops(op))}
        self.hot_loops = [
            op
            for op in self.body.walk()
            if op in loops and not any(inner in loops for inner in list(op.walk())[1:])
        ]

    def _is_draw(self, op: Op) -> bool:
        is_scalar = op.name == "atomic" and not op.result.shape and op.result.dtype.bits >= 32
        return is_scalar and op.attrs.get("sem") == "relaxed" and op.result in self.facts.uses

    def touches_written(self, access: Op) -> bool:
        return access not in self.draws and not self._written.isdisjoint(self._arrays(access))

    def need_no_wait(self, loads: list[Op]) -> bool:
        """Whether these may run beside the launch before this one: all that they read is constant, as its wait says."""
        waits = [op.attrs.get("constant", ()) for op in self.body.walk() if op.name == "launch.wait"]
        own = needed(self.body, loads.__contains__) if waits else ()
        arrays = {name for op in self.facts.footprint.accesses if op in own for name in self._arrays(op)}
        return bool(waits) and all(arrays <= set(constant) for constant in waits)

    def is_hot(self, op: Op) -> bool:
        return any(loop in self.hot_loops for loop in self.facts.order.loops(op))

    def operand(self, value: Value) -> tuple[Staged, bool] | None:
        """The staged load that a product's operand is, and whether its tile must be transposed."""
        source, places = origin(value)
        staged = self.staged(source.op) if source.op and source.made_by("load") and len(places) == 2 else None
        return (staged, places[long_axes(source.shape).index(staged.axes[0])] == 1) if staged else None

    def chosen(self) -> list[Staged]:
        """The products' operands, and what else the consumers would wait for in a hot loop."""
        direct = {found[0].load for op in self.dots for x in op.operands[:2] if (found := self.operand(x))}
        hot = {
            op for op in self.body.walk() if op.traits.reads and op.pointer.type.size > 1 and self.is_hot(op)
        }
        values = [x for op in self.body.walk() if op.traits.writes for x in op.operands]
        used = feeding(self.body, values, lambda op: () if op in direct or op in hot else op.operands)
        loads = [op for op in self.body.walk() if op in direct or (op in hot and op.result in used)]
        for op in loads:
            is_occasional = op not in direct and not self.facts.order.ancestors(op)[0].traits.loop
            if not self.staged(op) and len(long_axes(op.result.shape)) > 1 and not is_occasional:
                raise NotSpecialized("this load cannot be fetched ahead", op.loc)
        return [staged for op in loads if (staged := self.staged(op))]

    def staged(self, load: Op) -> Staged | None:
        if load not in self._staged:
            self._staged[load] = (
                self._stage(load) if load.name == "load" and self._can_run_ahead(load) else None
            )
        return self._staged[load]

    def _can_run_ahead(self, load: Op) -> bool:
        if load.result.dtype.is_ptr() or load.result.dtype.is_bool():
            return False
        if load in self._from_products or load.result in self._from_products:
            return False
        inputs = needed(self.body, lambda op: op is load)
        reads = [op for op in inputs if isinstance(op, Op) and op.traits.reads]
        return not any(op.attrs.get("volatile") or self.touches_written(op) for op in reads)

    def _arrays(self, access: Op) -> set[object]:
        """Pointers that were read from different tables count as different, as different parameters do."""
        footprint = self.facts.footprint
        if None not in (names := footprint.through(access)):
            return set(names)

        def sources(op: Op) -> list[Value]:
            return [] if op.traits.reads else op.operands[:1] if op.name == "addptr" else op.operands

        leaves = feeding(self.body, [access.pointer], sources)
        tables = {(name,) for v in leaves if v.op and v.op.traits.reads for name in footprint.through(v.op)}
        return tables | {v.name for v in leaves if v in self.facts.function.params}

    def _stage(self, load: Op) -> Staged | None:
        shape, size = load.result.shape, load.result.dtype.itemsize
        if load.other and repr(constant_of(load.other)) not in ("0", "0.0"):
            return None
        if (box := box_of(load, self.facts)) and shape[box.rows.axis] <= _MOST_ROWS:
            return Staged(load, (box.rows.axis, box.columns.axis), box)
        axes, view = long_axes(shape), self.facts.view(load)
        if len(axes) == 1 and size >= _LEAST_COPY:
            return Staged(load, tuple(axes), Copy(1, [], []))
        last = next((axis for axis in axes[::-1] if view.offset.constant_stride(axis) == 1), None)
        if last is None or len(axes) > 2 or shape[last] * size < 2 * GRANULE:
            return None
        rest = [axis for axis in axes if axis != last]
        copy = self._copy(load, last)
        if copy is None or not all(SWIZZLE_ROWS <= shape[axis] <= _MOST_ROWS for axis in rest):
            return None
        if copy.unproved and not (rest and can_recompute(load.operands)):
            return None
        return Staged(load, (*rest, last), copy)

    def _copy(self, load: Op, axis: int) -> Copy | None:
        """Each granule along the axis must be aligned, and masked as one."""
        size = load.result.dtype.itemsize
        copy = Copy(GRANULE // size, [], [])
        forms = [(self.facts.forms[load.pointer] - Affine.index(load.result.shape, axis), size, GRANULE)]
        for condition in self.facts.view(load).conditions:
            if bound := condition.upper(axis) or condition.lower(axis):
                forms.append((bound, 1, copy.vector))
            elif condition.varies_along(axis):
                return None
        for form, scale, divisor in forms:
            requires, unproved = divisibility(form, divisor, self.facts, scale)
            copy.requires.extend(requires)
            parts = [unproved.uniform_part, *(unproved.stride(a) for a in long_axes(load.result.shape))]
            if any(part is None or part.constant for part in parts):
                return None
            copy.unproved.extend((part, scale, divisor) for part in parts if part and part.terms)
        return copy
