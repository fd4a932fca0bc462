"""Sees an elementwise or row kernel as a function of coordinates, so that it can run at another kernel's lanes.

That kernel is the guest. Its link is the access through which it meets its host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.affine import Affine, Lanes, Monomial
from tilewright.analysis.lanes import long_axes
from tilewright.ir import Function, Op, Rewriter, Value, types
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify
from tilewright.passes.views import expand_views
from tilewright.workloads.fusion.launches import Launch, NotFused

Position = tuple[int | None, ...]  # the coordinate along each axis of a tile


NO_GUEST = "is no elementwise or row kernel"


def as_guest(launch: Launch) -> Launch:
    if obstacle := _obstacle(launch.function):
        raise NotFused(f"{launch.function.name} {NO_GUEST}: it has a `{obstacle.name}`")
    return replace(launch, function=_flattened(launch.function))


def is_guest(function: Function | None) -> bool:
    return function is not None and _obstacle(function) is None


@functools.lru_cache(maxsize=256)
def _obstacle(function: Function) -> Op | None:
    for op in _flattened(function).walk():
        is_plain = op.name in ("load", "store") and not op.attrs.get("volatile")
        if (
            op.traits.control
            or op.name == "dot"
            or ((op.traits.accesses or op.traits.ordered) and not is_plain)
        ):
            return op
    return None


@functools.lru_cache(maxsize=256)
def _flattened(function: Function) -> Function:
    return run_passes(function, expand_views, _Flattener().run, simplify)


class _Flattener(Rewriter):
    """Turns an early return into masks, and drops what only says where tiles lie or when they arrive."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: list[Value] = []

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name in ("wait", "assume", "barrier", "warn"):
            return []
        if op.name == "hint":
            return operands
        arms = [region for region in op.regions if region.ops] if op.name == "if" and not op.results else []
        if len(arms) == 1 and not any(inner.regions or inner.traits.ordered for inner in arms[0].ops):
            self.conditions.append(operands[0] if arms[0] is op.regions[0] else self._negated(operands[0]))
            self.inline(arms[0])
            self.conditions.pop()
            return []
        op = replace(op, attrs={k: v for k, v in op.attrs.items() if k not in ("tag", "space", "depth")})
        if self.conditions and (at := op.traits.mask_at):
            shape = operands[0].shape
            masks = [*operands[at : at + 1], *(self.broadcast(c, shape) for c in self.conditions)]
            other = operands[2:] or [self.const(0, op.result.dtype, shape)] if op.name == "load" else []
            operands = [*operands[:at], functools.reduce(functools.partial(self.value, "and"), masks), *other]
        return self.copy(op, operands)

    def _negated(self, condition: Value) -> Value:
        opposite = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
        if (op := condition.made_by(*opposite)) and op.operands[0].dtype.kind == "int":
            return self.value(opposite[op.name], *op.operands)
        return self.value("xor", condition, self.const(True, types.i1))


@dataclass(frozen=True)
class Coordinate:
    """`scalar` × `extent` + the lane's index along `axis` of the link. Either part may be missing."""

    scalar: Value | None  # that differs between programs
    axis: int | None
    extent: int
    count: int = 0  # the values that it takes, from 0

    def form(self, shape: Sequence[int], axis: int | None) -> Affine:
        start = Affine.opaque(self.scalar) * Affine.number(self.extent) if self.scalar else Affine.number(0)
        return start if axis is None else start + Affine.index(shape, axis)


@dataclass(frozen=True)
class Layout:
    """Where an access of the guest is, in elements from its array: `start` + strides · coordinates."""

    start: int
    strides: tuple[int, ...]


class Guest:
    """Each point of a box of coordinates is one lane of the link, in one program."""

    def __init__(self, launch: Launch, link: Op, blocked_axes: Sequence[int]) -> None:
        self.launch, self.link, self.forms = launch, link, launch.facts.forms
        shape, offset = link.pointer.shape, launch.facts.view(link).offset
        if offset.index_tiles:
            raise NotFused(f"{launch.function.name} does not step evenly through the shared array")
        scalars = [*dict.fromkeys(x for term, _ in offset.terms for x in term if self.is_variable(x))]
        coordinates = []
        for axis in long_axes(shape):
            step = (offset.stride(axis) or Affine({})) * Affine.number(shape[axis])
            scalar = next((x for x in scalars if axis in blocked_axes and slope(offset, x) == step), None)
            scalars = [x for x in scalars if x is not scalar]
            coordinates.append(Coordinate(scalar, axis, shape[axis]))
        coordinates += [Coordinate(scalar, None, 1) for scalar in scalars]
        self.position: Position = tuple(
            next((k for k, c in enumerate(coordinates) if c.axis == axis), None) for axis in range(len(shape))
        )
        self.coordinates = [replace(c, count=self._end(c.form(shape, c.axis), link)) for c in coordinates]
        spans = launch.execution.spans(link)
        if not spans.exact or not spans.is_disjoint or spans.size != self.size:
            raise NotFused(f"{launch.function.name} does not take each element of a box once")

    @property
    def size(self) -> int:
        return math.prod(c.count for c in self.coordinates)

    def is_variable(self, scalar: Value) -> bool:
        return self.launch.execution.uniform(scalar) is None

    def _end(self, form: Affine, access: Op) -> int:
        low, end = self.launch.execution.bounds(form, access)
        if low < 0:
            raise NotFused(f"{self.launch.function.name} counts its elements from below 0")
        return end

    def stays_inside(self, access: Op, position: Position) -> bool:
        """Whether an access has no lane outside the box."""
        axes = {k: axis for axis, k in enumerate(position)}
        return all(
            self._end(c.form(access.pointer.shape, axes.get(k)), access) <= c.count
            for k, c in enumerate(self.coordinates)
            if k in axes or c.axis is None
        )

    def in_coordinates(self, form: Affine, position: Position) -> Affine | None:
        """Without the scalars that are part of a lane's coordinate, if it depends on those only in that way."""
        for k, c in enumerate(self.coordinates):
            if c.scalar and c.axis is not None:
                step = slope(form, Lanes((position.index(k),))) if k in position else Affine({})
                if slope(form, c.scalar) != step * Affine.number(c.extent):
                    return None
                form = Affine({term: n for term, n in form.terms.items() if c.scalar not in term[0]})
        return form

    def layout(self, form: Affine, position: Position) -> Layout | None:
        """None unless the form is linear in the coordinates."""
        if (reduced := self.in_coordinates(form, position)) is None or reduced.index_tiles:
            return None
        start, strides = 0, [0] * len(self.coordinates)
        for term, coefficient in reduced.terms.items():
            n, (scalars, lanes) = split_term(term, coefficient, self.launch)
            own = [k for x in scalars for k, c in enumerate(self.coordinates) if c.scalar is x]
            along = position[lanes.axes[0] or 0] if lanes else None
            if len(own) < len(scalars) or len(own) + bool(lanes) > 1 or (along or 0) >= len(strides):
                return None
            if own or along is not None:
                strides[own[0] if own else along or 0] += n
            else:
                start += n
        return Layout(start, tuple(strides))

    def always_holds(self, slack: Affine, position: Position) -> bool:
        """Whether a form is positive throughout the box."""
        layout = self.layout(slack, position)
        drops = (
            min(s, 0) * (c.count - 1) for s, c in zip(layout.strides if layout else (), self.coordinates)
        )
        return layout is not None and layout.start + sum(drops) > 0


def readings(launch: Launch, link: Op) -> Iterator[Sequence[int]]:
    """The axes along which programs may take blocks of one coordinate: all, or all but a row."""
    axes = long_axes(link.pointer.shape)
    return iter(dict.fromkeys([tuple(axes), tuple(axes[:-1]), tuple(axes[1:]), ()]))


def slope(form: Affine, variable: Value | Lanes) -> Affine:
    """What multiplies a scalar, or a lane's index."""
    if isinstance(variable, Lanes):
        return Affine({(scalars, None): n for (scalars, lanes), n in form.terms.items() if lanes == variable})
    total = Affine({})
    for (scalars, lanes), n in form.terms.items():
        if variable in scalars:
            at = scalars.index(variable)
            total += Affine({((*scalars[:at], *scalars[at + 1 :]), lanes): n})
    return total


def split_term(term: Monomial, coefficient: int, launch: Launch) -> tuple[int, Monomial]:
    """The number that a launch's arguments make of a term's factors, and the rest of them."""
    numbers = [launch.execution.uniform(scalar) for scalar in term[0]]
    rest = tuple(scalar for scalar, n in zip(term[0], numbers) if n is None)
    return math.prod((n for n in numbers if n is not None), start=coefficient), (rest, term[1])
