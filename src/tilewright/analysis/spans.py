"""Which elements each program of one launch reads and writes, as spans. The cost follows the rows, not the lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import axis_mapping, long_axes
from tilewright.analysis.masks import Condition
from tilewright.ir import Block, Op, Value

Array = Any
MOST_SPANS = 1 << 21
_LARGEST_TERM = 2.0**58  # so that a form's sum fits 64 bits


class Unknown(Exception):
    """It depends on data, or would take too long to work out. The message says which."""


_DATA = "an address, a mask or a loop depends on data"


@dataclass(frozen=True)
class Spans:
    """Half-open intervals, none of them empty, with the visit of the access that makes each."""

    start: Array
    stop: Array
    visit: Array
    exact: bool = True  # otherwise a mask or a branch that depends on data may leave some out

    def __len__(self) -> int:
        return len(self.start)

    @staticmethod
    def joined(parts: Sequence[Spans]) -> Spans:
        columns = (np.concatenate([getattr(p, name) for p in parts]) for name in ("start", "stop", "visit"))
        start, stop, visit = columns
        return Spans(start, stop, visit, all(part.exact for part in parts))

    def scaled(self, factor: int, shift: int) -> Spans:
        return replace(self, start=self.start * factor + shift, stop=self.stop * factor + shift)

    @property
    def size(self) -> int:
        return int((self.stop - self.start).sum())

    def merged(self) -> Spans:
        """The same points, in sorted spans that neither meet nor touch."""
        order = np.argsort(self.start, kind="stable")
        start, reach = self.start[order], np.maximum.accumulate(self.stop[order])
        opens = np.flatnonzero(np.append(True, start[1:] > reach[:-1])[: len(self)])
        return Spans(
            start[opens], reach[np.append(opens[1:], len(self))[: len(opens)] - 1], opens, self.exact
        )

    @property
    def is_disjoint(self) -> bool:
        return self.merged().size == self.size

    def shared_size(self, other: Spans) -> int:
        return self.merged().size + other.merged().size - Spans.joined([self, other]).merged().size

    def covers(self, other: Spans) -> bool:
        return self.shared_size(other) == other.merged().size

    def visitors(self, others: Spans) -> tuple[Array, Array] | None:
        """Our visits and theirs that meet, in pairs. None if a span of theirs meets two of our visits."""
        if not self.shared_size(others):
            return self.visit[:0], others.visit[:0]
        if not self.is_disjoint:
            return None
        order = np.argsort(self.start, kind="stable")
        first: Array = np.searchsorted(self.stop[order], others.start, "right")
        last: Array = np.searchsorted(self.start[order], others.stop, "left") - 1
        met, visit = first <= last, self.visit[order]
        changes = np.cumsum(np.append(False, visit[1:] != visit[:-1]))
        if (changes[first[met]] != changes[last[met]]).any():
            return None
        return visit[first[met]], others.visit[met]


@dataclass
class _Visits:
    """Each time that some program enters a block."""

    count: int
    parent: Array = None  # the visit of the enclosing block
    trip: Array = None  # of a loop's body
    exact: bool = True
    values: dict[Value, Array] = field(default_factory=dict)  # with a leading axis for the visits, or of 1


class Execution:
    """Follows a launch's integers through all of its programs at once. `numbers` has the integer arguments."""

    def __init__(self, facts: Facts, numbers: Mapping[str, int], grid: Sequence[int]) -> None:
        self.facts, self.numbers, self.grid = facts, numbers, grid
        self._visits: dict[Block, _Visits] = {}
        self._spans: dict[Op, Spans] = {}

    def visit_count(self, op: Op) -> int:
        return self._enter(self.facts.order.block_of[op]).count

    def uniform(self, scalar: Value) -> int | None:
        """Its value, if the arguments alone decide it."""
        op = scalar.op
        if op is None:
            return self.numbers.get(scalar.name) if scalar in self.facts.function.params else None
        if op.name == "num_programs":
            return self.grid[op.attrs["axis"]]
        if not op.traits.evaluate or op.result.shape or op.result.dtype.kind not in ("int", "uint", "bool"):
            return None
        if None in (given := [self.uniform(x) for x in op.operands]):
            return None
        with np.errstate(all="ignore"):
            return int(op.traits.evaluate(op, *(x.dtype.numpy.type(n) for x, n in zip(op.operands, given))))

    def lifted(self, spans: Spans, access: Op, block: Block) -> Spans:
        """With the visits of an enclosing block. Those of the function's body are the programs, x first."""
        order, visit = self.facts.order, spans.visit
        inner = order.block_of[access]
        while inner is not block:
            visit, inner = self._enter(inner).parent[visit], order.block_of[order.owner(inner)]
        return replace(spans, visit=visit)

    def spans(self, access: Op) -> Spans:
        """In elements from the parameter that it goes through."""
        if access not in self._spans:
            self._spans[access] = self.values_of(self.facts.forms[access.pointer], access)
        return self._spans[access]

    def values_of(self, form: Affine, access: Op, slacks: Sequence[Affine] = ()) -> Spans:
        """The values that a form takes at those lanes of an access where its mask holds and each slack is positive."""
        axes = {axis: axis for axis in long_axes(access.pointer.shape)}
        more = (Condition(access.pointer, axes, slack) for slack in slacks)
        return self._values(form, access, [*self.facts.view(access).conditions, *more], (1, -1))

    def bounds(self, form: Affine, access: Op, masked: bool = True) -> tuple[int, int]:
        """A half-open range that holds 0, and the values that a form takes at the lanes of an access."""
        values = self._values(form, access, self.facts.view(access).conditions * masked, (1, -1, 0))
        return int(values.start.min(initial=0)), int(values.stop.max(initial=0))

    def _values(
        self, form: Affine, access: Op, conditions: Sequence[Condition], steps: Sequence[int]
    ) -> Spans:
        """One span for each row along an axis that has one of these steps."""
        block, shape = self.facts.order.block_of[access], access.pointer.shape
        plain = (
            (axis, np.unique(self._form(stride, block, (1,))).tolist())
            for axis in sorted(long_axes(shape), key=lambda axis: -shape[axis])
            if (stride := form.stride(axis)) is not None
            and all(not c.varies_along(axis) or c.ends(axis) or c.starts(axis) for c in conditions)
        )
        along, step = next(
            ((axis, *own) for axis, own in plain if len(own) == 1 and own[0] in steps), (None, 1)
        )
        visits = self._enter(block)
        rows = (visits.count, *(1 if axis == along else n for axis, n in enumerate(shape)))
        _check_count(math.prod(rows))
        low, high = np.zeros((), np.int64), np.asarray(1 if along is None else shape[along], np.int64)
        exact = visits.exact
        for condition in conditions:
            try:
                slack = self._slack(condition, block, rows)
            except Unknown:
                exact = False
                continue
            if along is None or not condition.varies_along(along):
                high = np.where(slack > 0, high, 0)
            elif condition.ends(along):
                high = np.minimum(high, slack)
            else:
                low = np.maximum(low, 1 - slack)
        origin = self._form(form, block, rows)
        first = origin + low * step if step >= 0 else origin - high + 1
        size = high - low if step else np.minimum(high - low, 1)
        visit = np.arange(visits.count).reshape(-1, *(1,) * len(shape))
        first, size, visit = (np.broadcast_to(x, rows).ravel() for x in (first, size, visit))
        kept = size > 0
        return Spans(first[kept], (first + size)[kept], visit[kept], exact)

    def _slack(self, condition: Condition, block: Block, rows: tuple[int, ...]) -> Array:
        if condition.slack is not None:
            return self._form(condition.slack, block, rows)
        return _placed(self._value(condition.value, block), condition.axes, len(rows) - 1).astype(np.int64)

    def _form(self, form: Affine, block: Block, rows: tuple[int, ...]) -> Array:
        """At lane 0 of each axis whose extent in `rows` is 1."""
        rank = len(rows) - 1
        total = np.zeros((1,) * len(rows), np.int64)
        for (scalars, lanes), coefficient in form.terms.items():
            factors = [_placed(self._value(scalar, block), {}, rank) for scalar in scalars]
            if lanes and lanes.tile:
                axes = {k: axis for k, axis in enumerate(lanes.axes) if axis is not None}
                factors.append(_placed(self._value(lanes.tile, block), axes, rank))
            elif lanes:
                axis = lanes.axes[0] or 0
                factors.append(_placed(np.arange(rows[axis + 1])[None], {0: axis}, rank))
            largest = math.prod(float(np.abs(x.astype(float)).max(initial=1)) for x in factors)
            if largest * abs(coefficient) > _LARGEST_TERM:
                raise Unknown("an address or a bound is too large")
            total = total + math.prod((x.astype(np.int64) for x in factors), start=coefficient)
        return total

    def _value(self, value: Value, block: Block) -> Array:
        values = self._enter(block).values
        if value not in values:
            order = self.facts.order
            if order.block_of[value] is block:
                values[value] = self._computed(value, block)
            else:
                outer = self._value(value, order.block_of[order.owner(block)])
                _check_count(self._enter(block).count * math.prod(outer.shape[1:]) * (len(outer) != 1))
                values[value] = outer if len(outer) == 1 else outer[self._enter(block).parent]
        return values[value]

    def _computed(self, value: Value, block: Block) -> Array:
        op = value.op
        if op is None:
            return self._parameter(value, block)
        if op.name == "program_id":
            axis = op.attrs["axis"]
            programs = self._enter(self.facts.function.body).count
            ids = np.arange(programs) // math.prod(self.grid[:axis]) % self.grid[axis]
            every = np.arange(self._enter(block).count)
            return ids[self.lifted(Spans(every, every, every), op, self.facts.function.body).visit].astype(
                np.int32
            )
        if op.name == "num_programs":
            return np.array([self.grid[op.attrs["axis"]]], np.int32)
        if op.traits.layout and (moves := axis_mapping(op)) is not None:
            return _placed(self._value(op.operands[0], block), moves, len(value.shape))
        is_lanewise = op.traits.elementwise and not any(x.dtype.is_ptr() for x in op.operands)
        if not op.traits.evaluate or (op.operands and not is_lanewise):
            raise Unknown(_DATA)
        given = [self._value(x, block) for x in op.operands]
        _check_count(math.prod(np.broadcast_shapes(*(x.shape for x in given))))
        with np.errstate(all="ignore"):
            result = np.asarray(op.traits.evaluate(op, *given))
        return result if given else result[None]

    def _parameter(self, value: Value, block: Block) -> Array:
        if block is self.facts.function.body:
            if value.dtype.is_ptr():
                return np.zeros(1, np.int64)
            if value.name not in self.numbers:
                raise Unknown(
                    "an address, a mask or a loop depends on an argument that differs between tasks"
                )
            return np.array([self.numbers[value.name]], value.dtype.numpy)
        loop, forms, one = self.facts.order.owner(block), self.facts.forms, (1,)
        if value is loop.index:
            first, step = (self._value(x, block).astype(np.int64) for x in loop.bounds[::2])
        else:
            initial, last = loop.slots[loop.carried.index(value)].sources
            change = forms[last] - forms[value]
            scalars = [scalar for scalars, _ in change.terms for scalar in scalars]
            if value.shape or not all(self._is_fixed_in(loop, scalar) for scalar in scalars):
                raise Unknown(_DATA)
            first, step = (self._form(form, block, one) for form in (forms[initial], change))
        return (first + self._enter(block).trip * step).astype(
            np.int64 if value.dtype.is_ptr() else value.dtype.numpy
        )

    def _is_fixed_in(self, loop: Op, scalar: Value) -> bool:
        return loop not in self.facts.order.ancestors(scalar) or self.uniform(scalar) is not None

    def _enter(self, block: Block) -> _Visits:
        if block not in self._visits:
            is_body = block is self.facts.function.body
            visits = _Visits(math.prod(self.grid)) if is_body else self._inner_visits(block)
            _check_count(visits.count)
            self._visits[block] = visits
        return self._visits[block]

    def _inner_visits(self, block: Block) -> _Visits:
        op = self.facts.order.owner(block)
        around = self.facts.order.block_of[op]
        outer = self._enter(around)
        if op.name == "if":
            try:
                taken = self._value(op.operands[0], around) == (block is op.regions[0])
            except Unknown:
                return _Visits(outer.count, np.arange(outer.count), exact=False)
            parent = np.flatnonzero(np.broadcast_to(taken, outer.count))
            return _Visits(len(parent), parent, exact=outer.exact)
        if op.name != "for":
            raise Unknown(_DATA)
        start, stop, step = (self._value(x, around).astype(np.int64) for x in op.bounds)
        distance, step = (start - stop, -step) if op.counts_down else (stop - start, step)
        trips = np.where(step > 0, np.maximum(-(-distance // np.maximum(step, 1)), 0), 0)
        trips = np.broadcast_to(trips, outer.count)
        _check_count(trips.sum(dtype=float))
        parent = np.repeat(np.arange(outer.count), trips)
        return _Visits(
            len(parent), parent, np.arange(len(parent)) - (np.cumsum(trips) - trips)[parent], outer.exact
        )


def _check_count(count: float) -> None:
    if count > MOST_SPANS:
        raise Unknown(f"an access has more than {MOST_SPANS:,} separate pieces")


def _placed(x: Array, axes: Mapping[int, int], rank: int) -> Array:
    """Moves the long axes of a tile, which follow that of the visits, to their places in a tile of this rank."""
    rest = [axis for axis in range(x.ndim - 1) if axis not in axes]
    x = x.transpose(0, *(axis + 1 for axis in [*sorted(axes, key=axes.__getitem__), *rest]))
    extents = dict(zip(sorted(axes.values()), x.shape[1:]))
    return x.reshape(len(x), *(extents.get(axis, 1) for axis in range(rank)))
