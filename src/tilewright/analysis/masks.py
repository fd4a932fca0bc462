"""Reads a mask as lower and upper bounds on each axis, and a residue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.affine import Affine, AffineForms
from tilewright.analysis.lanes import Index, axis_mapping, long_axes
from tilewright.ir import Op, Value, constant_of
from tilewright.ir.ops import view_parts


@dataclass(frozen=True)
class Comparison:
    """`low < high`, or `low <= high` if inclusive."""

    low: Value
    high: Value
    inclusive: bool

    @staticmethod
    def of(value: Value) -> Comparison | None:
        op = value.made_by("lt", "le", "gt", "ge")
        if op is None or op.operands[0].dtype.kind != "int":
            return None
        low, high = op.operands if op.name in ("lt", "le") else reversed(op.operands)
        return Comparison(low, high, op.name in ("le", "ge"))

    def negated(self) -> Comparison:
        return Comparison(self.high, self.low, not self.inclusive)


@dataclass(frozen=True)
class Condition:
    """One of the bool values whose conjunction is a mask.

    `slack` is for reasoning, in exact arithmetic. Code compares the sides in their own type, which cannot overflow.
    """

    value: Value
    axes: dict[int, int]  # the mask's axis for each of the value's axes of extent over 1
    slack: Affine | None = None  # a form over the mask's axes that is positive where the condition holds
    comparison: Comparison | None = None  # None also for a bound of a `view_mask`

    def position(self, in_mask: Sequence[Index], zero: Index) -> list[Index]:
        """Where in `value`, or in its sides, a lane of the mask lies."""
        return [in_mask[self.axes[a]] if a in self.axes else zero for a in range(len(self.value.shape))]

    def varies_along(self, axis: int) -> bool:
        return axis in self.axes.values() and (self.slack is None or self.slack.varies_along(axis))

    def ends(self, axis: int) -> bool:
        """Whether it holds for the first lanes of each row along `axis`, and for no others."""
        return self.slack is not None and self.slack.constant_stride(axis) == -1

    def starts(self, axis: int) -> bool:
        """Whether it holds for the last lanes of each row along `axis`, and for no others."""
        return self.slack is not None and self.slack.constant_stride(axis) == 1

    def upper(self, axis: int) -> Affine | None:
        """The uniform n for which this says `index along axis < n`, if it says just that."""
        return self._rest() if self.ends(axis) else None

    def lower(self, axis: int) -> Affine | None:
        """The uniform n for which this says `index along axis >= n`, if it says just that."""
        rest = self._rest() if self.starts(axis) else None
        return rest and Affine.number(1) - rest

    def _rest(self) -> Affine | None:
        assert self.slack is not None
        rest = self.slack.uniform_part
        return rest if len(self.slack.terms) == len(rest.terms) + 1 else None

    def negated(self) -> Condition:
        """Of a comparison. `value` stays as it is, so only the sides tell what the result says."""
        assert self.slack is not None and self.comparison is not None
        return Condition(self.value, self.axes, Affine.number(1) - self.slack, self.comparison.negated())


def conditions_of(mask: Value, forms: AffineForms) -> list[Condition]:
    found: list[Condition] = []
    seen = set()
    pending = [(mask, {axis: axis for axis in long_axes(mask.shape)})]
    while pending:
        value, axes = pending.pop()
        key = (value, tuple(sorted(axes.items())))
        if key in seen or constant_of(value) is True:
            continue
        seen.add(key)
        if op := value.made_by("and"):
            pending += [(operand, axes) for operand in reversed(op.operands)]
        elif (op := value.rearranged_by) and (moves := axis_mapping(op)) is not None:
            pending.append((op.operands[0], {old: axes[new] for old, new in moves.items()}))
        elif op := value.made_by("view_mask"):
            found += [Condition(value, axes, slack.moved(axes)) for slack in _view_slacks(op, forms)]
        elif sides := Comparison.of(value):
            slack = forms[sides.high] - forms[sides.low] + Affine.number(sides.inclusive)
            found.append(Condition(value, axes, slack.moved(axes), sides))
        else:
            found.append(Condition(value, axes))
    return found


def _view_slacks(op: Op, forms: AffineForms) -> list[Affine]:
    shape, offsets = view_parts(op)
    indices = {a: forms[offsets[a]] + Affine.index(op.result.shape, a) for a in op.attrs["axes"]}
    return [s for a, index in indices.items() for s in (index + Affine.number(1), forms[shape[a]] - index)]
