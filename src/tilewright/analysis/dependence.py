"""Whether accesses can reach the same element: in one iteration, in different ones, or from different programs.

Each answer is True only where it is proved. What hangs on a run-time stride or on which arrays are passed can be
asked again at a launch, of `Facts` that have its arguments: that is the run-time test.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.analysis.affine import Affine, Lanes, Monomial
from tilewright.analysis.facts import Facts
from tilewright.analysis.masks import Condition
from tilewright.analysis.ranges import Interval
from tilewright.analysis.views import View
from tilewright.ir import Op, TileType, Value, types

Variable = (
    Monomial  # what differs between two lanes or iterations: a lane's index, a loop's count, an opaque value
)
_MOST_BOUNDS = 16  # candidates for one end of a view


@dataclass(frozen=True)
class Sweep:
    """A form over all lanes and iterations: `fixed` plus each variable times its stride."""

    fixed: Affine
    strides: dict[Variable, Affine]


def _lane(axis: int) -> Variable:
    return (), Lanes((axis,))


class Dependence:
    """`loops` are those whose iterations may differ between the two; any other loop is in one iteration for both."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._counters: dict[Op, Value] = {}  # stands for the number of a loop's finished iterations
        self._offsets: dict[Op, Any] = {}

    def share_argument(self, a: Op, b: Op) -> bool:
        """Whether they may go through one array. Different parameters count as different, unless a launch says not."""
        same: Any = self.facts.launch.arrays if self.facts.launch else {}
        x, y = ({same.get(name, name) for name in self.facts.footprint.through(op)} for op in (a, b))
        return None in x or None in y or not x.isdisjoint(y)

    def apart(self, a: Op, b: Op, loops: Collection[Op] = ()) -> bool:
        """Proves that no element is reached by both."""
        if not self.share_argument(a, b):
            return True
        views = self.facts.view(a), self.facts.view(b)
        if views[0].base is None or views[0].base is not views[1].base:
            return False
        x, y = ((view, self._sweep(view.offset, loops), loops) for view in views)
        if self._ends_before(x, y) or self._ends_before(y, x) or self._interleave(x[:2], y[:2]):
            return True
        here, there = self._lane_offsets(a), self._lane_offsets(b)
        gap = (y[1].fixed - x[1].fixed).constant
        if here is None or there is None or gap is None or abs(gap) >> 62 or self._moves(x[1], y[1]):
            return False
        return not np.intersect1d(here, there + gap, assume_unique=True).size

    def motion(self, access: Op, loop: Op) -> Affine | None:
        """How far an address moves in each iteration of `loop`, if that is the same in all of them."""
        sweep = self._sweep(self.facts.forms[access.pointer], [loop])
        moving = {v: stride for v, stride in sweep.strides.items() if self._is_moving(v, [loop])}
        step = moving.pop(((self._counter(loop),), None), Affine.number(0))
        return None if moving else step

    def drift(self, access: Op, loop: Op) -> int | None:
        """The motion, if it is one number."""
        step = self.motion(access, loop)
        return None if step is None else step.constant

    def apart_later(self, a: Op, b: Op, loop: Op) -> bool:
        """Proves that `b` reaches nothing that `a` did in an earlier iteration of `loop`."""
        if self.apart(a, b, [loop]):
            return True
        drift, here, there = self.drift(a, loop), self._lane_offsets(a), self._lane_offsets(b)
        gap = (self.facts.forms[b.pointer].uniform_part - self.facts.forms[a.pointer].uniform_part).constant
        if not drift or gap is None or here is None or there is None or max(abs(gap), abs(drift)) >> 62:
            return False
        touched = np.union1d(here, there + gap)
        return np.unique(touched % drift).size == touched.size

    def lanes_apart(self, a: Op, b: Op, axis: int, loops: Collection[Op] = (), hoping: bool = False) -> bool:
        """Proves that they have the same addresses, and that lanes which differ along `axis` never share one.

        With `hoping`, it says only whether some launch might prove that.
        """
        return self._apart_along(a, b, _lane(axis), loops, (), hoping)

    def programs_apart(self, a: Op, b: Op, axis: int) -> bool:
        """Proves that they have the same addresses, and that programs which differ along a grid axis share none."""
        ids = [op for op in self.facts.order.start if op.name == "program_id"]
        own = [op.result for op in ids if op.attrs["axis"] == axis]
        loops = self.facts.order.loops(a)[:1]
        if len(own) != 1 or any(self.facts.program_step(a, op.attrs["axis"]) is None for op in ids):
            return False
        return self._apart_along(a, b, ((own[0],), None), loops, [op.result for op in ids], False)

    def _apart_along(
        self, a: Op, b: Op, chosen: Variable, loops: Collection[Op], ids: Collection[Value], hoping: bool
    ) -> bool:
        view, other = self.facts.view(a), self.facts.view(b)
        if (view.base, view.offset, view.shape) != (other.base, other.offset, other.shape):
            return False
        sweep = self._sweep(view.offset, loops, ids)
        shared = [c for c in view.conditions if c.slack and any(c.slack == d.slack for d in other.conditions)]
        limits = [self._sweep(c.slack, loops, ids) for c in shared if c.slack]
        bounds = {v: self._bounds(v, view.shape, shared) for v in (chosen, *sweep.strides)}
        strides: dict[Variable, Any] = {v: stride.constant for v, stride in sweep.strides.items()}
        if hoping:
            is_masked = any(limit.fixed.constant is None for limit in limits)
            if strides.get(chosen, 0) is None or (is_masked and not self._moves(sweep)):
                return True
            strides = {v: stride for v, stride in strides.items() if stride is not None}
            counts = {((self._counter(loop),), None) for loop in self._counters if loop.trip_count is None}
            bounds |= dict.fromkeys(counts, Interval(0, 1))
        strides = {v: stride for v, stride in strides.items() if bounds[v].low < bounds[v].high}
        if bounds[chosen].low >= bounds[chosen].high:
            return True
        if chosen not in strides or None in strides.values():
            return False
        ranked = sorted(strides, key=lambda v: abs(strides[v]))
        spans = [self._span(ranked[:k], strides, bounds, limits) for k in range(len(ranked) + 1)]
        clears, place = [abs(strides[v]) > span for v, span in zip(ranked, spans)], ranked.index(chosen)
        coarser = math.gcd(*(strides[v] for v in ranked[place + 1 :]))
        return clears[place] and (all(clears[place:]) or coarser > spans[place + 1])

    def _span(
        self,
        among: list[Variable],
        strides: dict[Variable, int],
        bounds: dict[Variable, Interval],
        limits: list[Sweep],
    ) -> Any:
        """The most by which these variables can make two addresses differ. A mask may bound a sum of them."""
        own = {v: abs(strides[v]) * (bounds[v].high - bounds[v].low) for v in among}
        total = 0
        for limit in limits:
            rates: dict[Variable, Any] = {v: stride.constant for v, stride in limit.strides.items()}
            if not rates or None in rates.values() or not rates.keys() <= own.keys():
                continue
            (first, rate), *_ = rates.items()
            if (
                all(strides[v] * rate == strides[first] * r for v, r in rates.items())
                and not strides[first] % rate
            ):
                most = sum(bounds[v].times(Interval(r, r)).high for v, r in rates.items())
                room = abs(strides[first] // rate) * max(self.facts.interval(limit.fixed).high + most - 1, 0)
                if room < sum(own[v] for v in rates):
                    total, own = total + room, {v: span for v, span in own.items() if v not in rates}
        return total + sum(own.values())

    # An address over all iterations.

    def _counter(self, loop: Op) -> Value:
        return self._counters.setdefault(loop, Value(TileType(types.i64), "count"))

    def _is_inside(self, value: Value | None, loops: Collection[Op]) -> bool:
        if value is None or not loops:
            return False
        order = self.facts.order
        return value not in order.block_of or any(op in loops for op in order.ancestors(value))

    def _is_moving(self, variable: Variable, loops: Collection[Op]) -> bool:
        scalars, lanes = variable
        return bool(scalars) or self._is_inside(lanes.tile if lanes else None, loops)

    @staticmethod
    def _moves(*sweeps: Sweep) -> bool:
        return any(scalars for sweep in sweeps for scalars, _ in sweep.strides)

    def _induction(self, scalar: Value, loops: Collection[Op]) -> Affine | None:
        """A loop's index, or a value that it advances evenly, in terms of the loop's count."""
        forms = self.facts.forms
        loop = (
            self.facts.order.parent(scalar)
            if scalar.op is None and scalar in self.facts.order.block_of
            else None
        )
        if loop is None or loop.name != "for" or not self._is_inside(scalar, loops):
            return None
        if scalar is loop.index:
            first, step = forms[loop.bounds[0]], forms[loop.bounds[2]]
        else:
            start, following = loop.slots[loop.carried.index(scalar)].sources
            first, step = forms[start], forms[following] - Affine.opaque(scalar)
        if any(self._is_inside(v, [loop]) for scalars, _ in step.terms for v in scalars):
            return None
        return self._expanded(first + step * Affine.opaque(self._counter(loop)), loops)

    def _expanded(self, form: Affine, loops: Collection[Op]) -> Affine:
        return form.substituted(functools.partial(self._induction, loops=loops)) if loops else form

    def _sweep(self, form: Affine, loops: Collection[Op], ids: Collection[Value] = ()) -> Sweep:
        parts: dict[Variable, Affine] = {}
        for (scalars, lanes), coefficient in self._expanded(form, loops).terms.items():
            moving = tuple(v for v in scalars if v in ids or self._is_inside(v, loops))
            stride = Affine({(tuple(v for v in scalars if v not in moving), None): coefficient})
            parts[moving, lanes] = parts.get((moving, lanes), Affine.number(0)) + stride
        return Sweep(parts.pop(((), None), Affine.number(0)), parts)

    def _bounds(self, variable: Variable, shape: Sequence[int], conditions: Sequence[Condition]) -> Interval:
        (scalars, lanes), ranges = variable, self.facts.ranges
        counts = {counter: loop for loop, counter in self._counters.items()}
        factors = [
            Interval(0, ranges.most_trips(counts[v]) - 1) if v in counts else ranges[v] for v in scalars
        ]
        if lanes and lanes.tile:
            factors.append(ranges[lanes.tile])
        elif lanes and (axis := lanes.axes[0]) is not None:
            lows = (self.facts.interval(bound).low for c in conditions if (bound := c.lower(axis)))
            highs = (self.facts.interval(bound).high for c in conditions if (bound := c.upper(axis)))
            first = min(max([0, *lows]), shape[axis] - 1)  # if the mask keeps no lane, any one will do
            factors.append(Interval(first, max(first, min([shape[axis], *highs]) - 1)))
        return functools.reduce(Interval.times, factors, Interval(1, 1))

    # Three ways to tell two sweeps apart.

    def _ends_before(
        self, low: tuple[View, Sweep, Collection[Op]], high: tuple[View, Sweep, Collection[Op]]
    ) -> bool:
        gaps = (start - end for end in self._extremes(*low, 1) for start in self._extremes(*high, -1))
        return any(self.facts.interval(gap).low > 0 for gap in gaps)

    def _extremes(self, view: View, sweep: Sweep, loops: Collection[Op], direction: int) -> list[Affine]:
        """Bounds on the highest offset, or with direction -1 on the lowest."""
        found = [sweep.fixed]
        for variable, stride in sweep.strides.items():
            sign = self.facts.interval(stride)
            if sign.low < 0 < sign.high:
                return []
            ends = list(self._ends(view, variable, loops, last=(sign.high > 0) == (direction > 0)))
            found = [bound + end * stride for bound in found for end in ends][:_MOST_BOUNDS]
        return found

    def _ends(self, view: View, variable: Variable, loops: Collection[Op], last: bool) -> Iterator[Affine]:
        if math.isfinite(number := self._bounds(variable, view.shape, view.conditions)[last]):
            yield Affine.number(number)
        for axis in (a for a in range(len(view.shape)) if variable == _lane(a)):
            bounds = [n - Affine.number(1) for n in view.upper(axis)] if last else view.lower(axis)
            yield from (n for n in bounds if n.constant is None and not self._sweep(n, loops).strides)

    def _interleave(self, x: tuple[View, Sweep], y: tuple[View, Sweep]) -> bool:
        """As the two halves of each row do: whatever whole steps they take, they miss each other."""
        gap = y[1].fixed - x[1].fixed
        reach = Interval(*[gap.terms.get(((), None), 0)] * 2)
        whole_steps = [c for (scalars, _), c in gap.terms.items() if scalars]
        fine = []
        for sign, (view, sweep) in ((-1, x), (1, y)):
            for variable, stride in sweep.strides.items():
                if (step := stride.constant) is None:
                    whole_steps += stride.terms.values()
                else:
                    fine.append((sign * step, self._bounds(variable, view.shape, view.conditions)))
        fine.sort(key=lambda item: abs(item[0]))
        moves = (bounds.times(Interval(step, step)) for step, bounds in fine)
        for k, (low, high) in enumerate(itertools.accumulate(moves, Interval.plus, initial=reach)):
            period = math.gcd(*whole_steps, *(step for step, _ in fine[k:]))
            if period and high - low < period and low % period and low // period == high // period:
                return True
        return False

    def _lane_offsets(self, access: Op) -> Any:
        """The distinct offsets from the first lane that it may touch, or None if they aren't constants."""
        if access not in self._offsets:
            view = self.facts.view(access)
            offsets: Any = None if view.offset.index_tiles else np.zeros(1, np.int64)
            for axis in range(len(view.shape)):
                stride, (low, high) = (
                    view.offset.constant_stride(axis),
                    self._bounds(_lane(axis), view.shape, view.conditions),
                )
                if offsets is None or stride is None or abs(stride) >> 40:
                    offsets = None
                    break
                offsets = np.sort(np.add.outer(offsets, stride * np.arange(low, high + 1)), axis=None)
                offsets = offsets[np.diff(offsets, prepend=offsets[:1] - 1) != 0]  # np.unique hashes, slowly
            self._offsets[access] = offsets
        return self._offsets[access]
