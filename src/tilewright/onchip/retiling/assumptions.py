"""What re-tiling took for granted about a launch's arguments, and the test of it at a launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.analysis.dependence import Dependence
from tilewright.analysis.facts import Facts, Launch
from tilewright.buffers import Buffer
from tilewright.errors import LaunchError
from tilewright.footprints import Footprint, byte_offsets, overlap
from tilewright.ir import Function, Op


def named(op: Op) -> str:
    return f"the {op.name} at line {op.loc.line}" if op.loc else f"a {op.name}"


@dataclass(frozen=True)
class Assumption:
    """Two accesses share no element, or else only between lanes with the same index along `axis`."""

    function: Function  # as it was before the split that needs this
    a: Op
    b: Op
    axis: int | None = None
    loops: tuple[Op, ...] = ()

    def holds(self, dependence: Dependence) -> bool:
        if dependence.apart(self.a, self.b, self.loops):
            return True
        return self.axis is not None and dependence.lanes_apart(self.a, self.b, self.axis, self.loops)

    def arguments(self, facts: Facts) -> list[str]:
        """The one that both go through, or the two. `facts` are of no launch."""
        names = (" or ".join(sorted(map(str, facts.footprint.through(op)))) for op in (self.a, self.b))
        return sorted(names)[: 2 - Dependence(facts).share_argument(self.a, self.b)]

    @property
    def rows(self) -> str:
        return (
            f"the rows of {named(self.b)}{', over all its iterations,' * bool(self.loops)} must not overlap"
        )


def _are_alike(facts: Facts, a: Op, b: Op) -> bool:
    """Whether two offsets are equal once the arguments' strides are."""
    x, y = (
        sorted(repr((len(scalars), lanes, c)) for (scalars, lanes), c in facts.view(op).offset.terms.items())
        for op in (a, b)
    )
    return x == y


def describe_all(assumptions: Iterable[Assumption]) -> list[str]:
    """As paragraphs."""
    pairs: dict[str, None] = {}
    rows: dict[str, None] = {}
    for function, group in itertools.groupby(assumptions, lambda each: each.function):
        facts = Facts(function)
        for each in group:
            if len(names := each.arguments(facts)) == 1:
                rows[each.rows] = None
            elif each.axis is None or not _are_alike(facts, each.a, each.b):
                pairs[" and ".join(names)] = None
    return [
        "This assumes that different pointer arguments are either disjoint, or the same buffer at the same offsets.",
        *[f"These must be disjoint: {'; '.join(pairs)}."] * bool(pairs),
        *[f"It also assumes this of the strides and lengths: {'; '.join(rows)}."] * bool(rows),
    ]


def check_launch(
    assumptions: Iterable[Assumption], grid: Sequence[int], arguments: Mapping[str, object]
) -> None:
    buffers = {name: x for name, x in arguments.items() if isinstance(x, Buffer)}
    numbers = {name: x for name, x in arguments.items() if isinstance(x, int)}
    launch = Launch(grid, numbers | {name: x.address for name, x in buffers.items()}, _overlapping(buffers))
    for function, group in itertools.groupby(assumptions, lambda each: each.function):
        dependence = Dependence(Facts(function, launch))
        for each in group:
            if not each.holds(dependence):
                names = " and ".join(map(repr, each.arguments(Facts(function))))
                need = f"{names} cannot be the same buffer, or overlap as they do here"
                if " and " not in names:
                    need = f"{each.rows}; with these arguments they may"
                raise LaunchError(f"{function.name} was re-tiled to fit, so {need}", each.b.loc)


def _overlapping(buffers: Mapping[str, Buffer]) -> dict[str, str]:
    """For each array, one that stands for all those that it is linked to by shared elements."""
    first = {name: name for name in buffers}
    spans = {
        name: Footprint.of(x.address, offsets)
        for name, x in buffers.items()
        if (offsets := byte_offsets(x.shape, x.strides, x.dtype.itemsize)) is not None
    }
    for a, b in itertools.combinations(spans, 2):
        if overlap(spans[a], spans[b]) is not False:
            first = {name: first[a] if stands == first[b] else stands for name, stands in first.items()}
    return first
