"""Everything that is known about one function, each part worked out once and on demand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.analysis.affine import Affine, AffineForms
from tilewright.analysis.flow import depending_on
from tilewright.analysis.footprint import ProgramFootprint, footprint_of
from tilewright.analysis.order import Order
from tilewright.analysis.ranges import Interval, Ranges
from tilewright.analysis.runs import Runs
from tilewright.analysis.uses import Uses
from tilewright.analysis.views import View, view_of
from tilewright.ir import Function, Op, Value


@dataclass(frozen=True)
class Launch:
    """The values that one launch gives to what was unknown, so that a proof can be tried again with them."""

    grid: Sequence[int]
    numbers: Mapping[str, int]  # each integer argument, and each array's address
    arrays: Mapping[str, str] = field(default_factory=dict)  # for arrays that overlap: the first of them


class Facts:
    def __init__(self, function: Function, launch: Launch | None = None) -> None:
        self.function, self.launch = function, launch
        self.forms = AffineForms(self._given if launch else None)
        self.runs = Runs()
        self._views: dict[Op, View] = {}

    @cached_property
    def order(self) -> Order:
        return Order(self.function.body)

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.function.body)

    @cached_property
    def footprint(self) -> ProgramFootprint:
        return footprint_of(self.function)

    @cached_property
    def ranges(self) -> Ranges:
        launch = self.launch
        return Ranges(self.function, launch.numbers, launch.grid) if launch else Ranges(self.function)

    def view(self, access: Op) -> View:
        if access not in self._views:
            self._views[access] = view_of(access, self.forms)
        return self._views[access]

    def program_step(self, access: Op, axis: int) -> Affine | None:
        """How far an access moves from one program to the next along a grid axis, if it moves evenly and whole."""
        ids = [op.result for op in self.order.start if op.name == "program_id" and op.attrs["axis"] == axis]
        uneven, step = depending_on(self.function.body, ids).difference(ids), Affine.number(0)
        for (scalars, lanes), coefficient in self.forms[access.pointer].terms.items():
            rest = tuple(v for v in scalars if v not in ids)
            degree = len(scalars) - len(rest)
            if degree > (lanes is None) or not uneven.isdisjoint([*rest, lanes and lanes.tile]):
                return None
            step += Affine({(rest, None): coefficient * degree})
        return step

    def interval(self, form: Affine) -> Interval:
        """The bounds of a uniform form."""
        total = Interval(0, 0)
        for (scalars, _), coefficient in form.terms.items():
            product = Interval(coefficient, coefficient)
            for scalar in scalars:
                product = product.times(self.ranges[scalar])
            total = total.plus(product)
        return total

    def _given(self, scalar: Value) -> Affine | None:
        """What the launch makes of an opaque scalar: a number, or a place in another array."""
        assert self.launch is not None
        if not scalar.dtype.is_ptr():
            number = self.ranges[scalar].number
            return None if number is None else Affine.number(number)
        params = {p.name: p for p in self.function.params}
        if params.get(scalar.name) is not scalar or scalar.name not in self.launch.arrays:
            return None
        first, size = params[self.launch.arrays[scalar.name]], scalar.dtype.element_ty.itemsize
        gap, rest = divmod(self.launch.numbers[scalar.name] - self.launch.numbers[first.name], size)
        fits = not rest and first.dtype.element_ty.itemsize == size
        return Affine.opaque(first) + Affine.number(gap) if fits else None
