"""Finds the loads and stores that are boxes: rows one stride apart, of which a mask keeps a rectangle."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.masks import Comparison, Condition
from tilewright.analysis.reach import reach_of
from tilewright.analysis.runs import divisor_of
from tilewright.backends.gpu.tensor_maps import GRANULE, Number, Requirement, divisibility, is_fixed
from tilewright.ir import Op, Value, constant_of, splat_source
from tilewright.passes.lanes import can_recompute

_ZERO, _ONE = Affine.number(0), Affine.number(1)
_FEWEST_ROWS = 8  # of one copy: the period of shared memory's swizzle
_LONGEST_STRIDE = 1 << 24  # bytes


class NotABox(Exception):
    pass


class Bound(NamedTuple):
    """A comparison whose sides draw apart, or together, by one for each lane along `axis` of theirs."""

    sides: Comparison
    axis: int


class Steady(NamedTuple):
    """`value - minus` is monotonic along `axis`, and is taken to be constant: so it is if its ends agree."""

    value: Value
    axis: int
    minus: Value | None = None
    equals: bool | None = None


@dataclass
class Side:
    """One axis of a box."""

    axis: int  # of the access
    span: int  # the lanes along it that one set of coordinates covers
    uppers: dict[Bound, Affine] = field(default_factory=dict)  # with the number of lanes that each lets by
    lowers: list[Bound] = field(default_factory=list)
    assumed: list[Steady] = field(default_factory=list)

    @property
    def is_bounded(self) -> bool:
        return bool(self.uppers or self.lowers)


@dataclass
class Box:
    access: Op
    rows: Side
    columns: Side
    stride: Affine  # in elements
    gates: list[Condition]  # each holds for all the lanes of a span, or for none
    requires: list[Requirement]
    is_aligned: bool  # whether `requires` is all that its first address needs


def box_of(access: Op, facts: Facts) -> Box | None:
    axes = long_axes(access.pointer.shape)
    tiles = [access.pointer, *filter(None, [access.mask])]
    if len(axes) != 2 or access.traits.atomic or not can_recompute(tiles):
        return None
    if access.other and repr(constant_of(access.other)) not in ("0", "0.0"):
        return None
    for rows, columns in (axes, axes[::-1]):
        try:
            return _Finder(access, facts).box(rows, columns)
        except NotABox:
            pass
    return None


class _Finder:
    """Takes `%`, `//`, `min` and `where` for not biting within a span, if that is likely. The kernel checks it."""

    def __init__(self, access: Op, facts: Facts) -> None:
        self.access, self.facts = access, facts
        self.requires: list[Requirement] = []
        self.steps: dict[tuple[Value, int, int], Affine] = {}

    def box(self, row_axis: int, column_axis: int) -> Box:
        pointer, facts = self.access.pointer, self.facts
        size = pointer.dtype.element_ty.itemsize
        rows, columns = (Side(axis, pointer.shape[axis]) for axis in (row_axis, column_axis))
        gates = [c for c in facts.view(self.access).conditions if not self._bounds(c, rows, columns)]
        stride = self._step(pointer, row_axis, rows)
        if self._step(pointer, column_axis, columns) != _ONE or columns.span < pointer.shape[column_axis]:
            raise NotABox
        if rows.span < _FEWEST_ROWS or columns.span * size < 2 * GRANULE or not is_fixed(stride, facts):
            raise NotABox
        if not any(c > 0 for c in stride.terms.values()) or (stride.constant or 0) * size % GRANULE:
            raise NotABox
        form = facts.forms[pointer]
        first = Affine({t: c for t, c in form.terms.items() if t[1] is None or t[1].tile is not None})
        aligned = divisibility(first, GRANULE, facts, size)
        self.requires += [
            *aligned.requires,
            *divisibility(stride, GRANULE, facts, size).requires,
            Requirement(Number.of(stride, size), GRANULE, _LONGEST_STRIDE),
        ]
        if aligned.unproved.terms and is_fixed(aligned.unproved, facts):
            raise NotABox
        return Box(self.access, rows, columns, stride, gates, self.requires, not aligned.unproved.terms)

    def _bounds(self, condition: Condition, *sides: Side) -> bool:
        """Takes one of the mask's conditions as a bound, if it is one."""
        for side in sides:
            own = next((a for a, axis in condition.axes.items() if axis == side.axis), None)
            if own is None:
                continue
            if condition.comparison and (count := condition.upper(side.axis)):
                if count not in side.uppers.values():
                    side.uppers[Bound(condition.comparison, own)] = count
                return True
            if condition.comparison and condition.lower(side.axis):
                side.lowers.append(Bound(condition.comparison, own))
                return True
            self._step(condition.value, own, side)
        return False

    def _step(self, value: Value, axis: int, side: Side) -> Affine:
        """By how much a tile grows from one lane to the next."""
        key = (value, axis, side.axis)
        if key not in self.steps:
            varies = self.facts.runs.varies(value, axis)
            self.steps[key] = self._step_of(value.op, axis, side) if varies and value.op else _ZERO
        return self.steps[key]

    def _step_of(self, op: Op, axis: int, side: Side) -> Affine:
        if op.name == "arange":
            return _ONE
        if op.traits.layout:
            return self._step(*self.facts.runs.sources(op.result, axis)[0], side)
        if op.name == "select":
            return self._choice(op, axis, side)
        steps = [self._step(x, axis, side) for x in op.operands]
        if all(step == _ZERO for step in steps):
            return _ZERO
        if any(x.dtype.kind not in ("int", "pointer") or x.dtype.bits < 32 for x in op.operands):
            raise NotABox
        (a, *_, b), flat = op.operands * 2, [step == _ZERO for step in steps]
        if op.name in ("add", "addptr", "sub"):
            return steps[0] - steps[1] if op.name == "sub" else steps[0] + steps[1]
        if op.name == "hint" or (op.name == "cast" and op.result.dtype.name == "i64"):
            return steps[0]
        if op.name == "mul" and any(flat) and (factor := splat_source(op.operands[flat[1]])):
            return steps[flat[0]] * self.facts.forms[factor]
        if op.name == "shl" and constant_of(b) in range(31):
            return steps[0] * Affine.number(1 << constant_of(b))
        if op.name in ("min", "max") and any(flat):
            moving, limit = (b, a) if flat[0] else (a, b)
            sides = Comparison(moving, limit, True) if op.name == "min" else Comparison(limit, moving, True)
            self._assume(Steady(op.result, axis, minus=moving), side, sides)
            return steps[flat[0]]
        if compared := Comparison.of(op.result):
            self._assume(Steady(op.result, axis), side, compared)
            return _ZERO
        if steps == [_ONE, _ZERO] and (op.name in ("quot", "rem") or divisor_of(op)):
            return self._division(op, axis, side)
        raise NotABox

    def _choice(self, op: Op, axis: int, side: Side) -> Affine:
        condition, a, b = op.operands
        steps = self._step(a, axis, side), self._step(b, axis, side)
        if steps[0] == steps[1]:
            self._step(condition, axis, side)
            return steps[0]
        sides, taken = Comparison.of(condition), steps[1] == _ZERO
        if sides is None or _ZERO not in steps:
            raise NotABox
        self._assume(Steady(condition, axis, equals=taken), side, sides if taken else sides.negated())
        return steps[not taken]

    def _division(self, op: Op, axis: int, side: Side) -> Affine:
        (a, b), forms = op.operands, self.facts.forms
        is_rest = op.name in ("rem", "and")
        steady = Steady(op.result, axis, minus=a if is_rest else None)
        if not (op.name == "rem" and self._ends_the_box(Comparison(a, b, False), axis, side)):
            period = Affine.number(n) if (n := divisor_of(op)) else forms[b]
            side.span = math.gcd(side.span, period.constant or side.span)
            self._require_multiple(period, side)
            self._require_multiple(forms[a] - Affine.index(a.shape, axis), side)
        self._assume(steady, side)
        return _ONE if is_rest else _ZERO

    def _assume(self, steady: Steady, side: Side, sides: Comparison | None = None) -> None:
        """`sides` turn where the value stops being steady. That must be past the box, or between spans."""
        value, axis = steady.value, steady.axis
        if any(self.facts.runs.varies(value, other) for other in long_axes(value.shape) if other != axis):
            raise NotABox
        if sides:
            step = (self._step(sides.high, axis, side) - self._step(sides.low, axis, side)).constant
            if step not in (1, -1):
                raise NotABox
            if not (step == -1 and self._ends_the_box(sides, axis, side)):
                turn = self._slack(sides) - Affine.index(value.shape, axis) * Affine.number(step)
                self._require_multiple(turn - Affine.number(step == 1), side)
        side.assumed.append(steady)

    def _slack(self, sides: Comparison) -> Affine:
        return self.facts.forms[sides.high] - self.facts.forms[sides.low] + Affine.number(sides.inclusive)

    def _require_multiple(self, form: Affine, side: Side) -> None:
        found = divisibility(form, side.span, self.facts)
        if found.unproved.terms:
            raise NotABox
        self.requires += found.requires

    def _ends_the_box(self, sides: Comparison, axis: int, side: Side) -> bool:
        """Whether the lanes that fail this are masked off, or can be: because no result depends on them."""
        count = self._slack(sides) + Affine.index(sides.low.shape, axis)
        if count.is_uniform and count not in side.uppers.values() and self._is_unused_past(count, side):
            side.uppers[Bound(sides, axis)] = count
        return count in side.uppers.values()

    def _is_unused_past(self, count: Affine, side: Side) -> bool:
        if self.access.traits.writes:
            return False
        facts = self.facts
        reach = reach_of([(self.access.result, side.axis)], facts)
        moving = {loop for scalars, _ in count.terms for v in scalars for loop in facts.order.loops(v)}
        return (
            not reach.mixed
            and moving.isdisjoint(reach.carriers)
            and all(count in facts.view(op).upper(axis) for op, axis in reach.writes)
        )
