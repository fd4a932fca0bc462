"""A launch as fusion sees it: its IR, its integers, and where its arrays lie relative to each other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.analysis.facts import Facts
from tilewright.analysis.spans import Execution, Spans
from tilewright.footprints import Footprint, overlap
from tilewright.ir import Function, Op, Value
from tilewright.passes import run_passes
from tilewright.passes.carried import carry_offsets
from tilewright.passes.simplify import simplify


class NotFused(Exception):
    """The message says why."""


class Place(NamedTuple):
    """An array. Addresses are made up, and keep only the distances between arrays that overlap."""

    address: int
    footprint: Footprint | None
    is_wide: bool
    path: int = 0  # tells apart views that coincide in the first task, and not in all

    def meets(self, other: Place) -> bool:
        ours, theirs = self.footprint, other.footprint
        return bool(ours and theirs and overlap(ours, theirs) is not False)


@dataclass(frozen=True)
class Launch:
    function: Function
    arguments: tuple[
        Place | int | None, ...
    ]  # None for a float, and for an integer that differs between tasks
    grid: tuple[int, ...]

    @functools.cached_property
    def execution(self) -> Execution:
        numbers = tuple(
            (p.name, x) for p, x in zip(self.function.params, self.arguments) if isinstance(x, int)
        )
        return _execution(self.function, numbers, self.grid)

    @property
    def facts(self) -> Facts:
        return self.execution.facts

    @property
    def accesses(self) -> list[Op]:
        return self.facts.footprint.accesses

    @functools.cached_property
    def places(self) -> dict[str, Place]:
        return {p.name: x for p, x in zip(self.function.params, self.arguments) if isinstance(x, Place)}

    def array(self, access: Op) -> str:
        """The parameter that an access goes through."""
        name, *others = self.facts.footprint.through(access)
        if others or name is None:
            raise NotFused("a pointer may lead to several arrays")
        return name

    def place(self, access: Op) -> Place:
        return self.places[self.array(access)]

    def bytes(self, access: Op, spans: Spans | None = None) -> Spans:
        spans = self.execution.spans(access) if spans is None else spans
        return spans.scaled(access.pointer.dtype.element_ty.itemsize, self.place(access).address)

    def meeting(self, place: Place) -> Iterator[Op]:
        return (op for op in self.accesses if self.place(op).meets(place))

    def simplified(self) -> Launch:
        """With pointers that a loop advances seen through."""
        return replace(self, function=_simplified(self.function))


@functools.lru_cache(maxsize=256)
def _simplified(function: Function) -> Function:
    return run_passes(function, carry_offsets, simplify)


@functools.lru_cache(maxsize=16)
def _execution(function: Function, numbers: tuple[tuple[str, int], ...], grid: tuple[int, ...]) -> Execution:
    return Execution(Facts(function), dict(numbers), grid)


class Given(NamedTuple):
    """An argument of one of the two launches that were fused, by its position among those of both."""

    position: int


Source = Given | int | Any  # or an array of int32 that the fused launch looks up


@dataclass(frozen=True)
class Fused:
    function: Function
    sources: tuple[Source, ...]  # of each argument
    grid: tuple[int, ...]
    how: str
    leader: int = 0  # the launch whose options it keeps
    divides: bool = False  # to find a lane's row

    def launch(self, *parts: Launch) -> Launch:
        given = [x for part in parts for x in part.arguments]
        arguments = (given[x.position] if isinstance(x, Given) else x for x in self.sources)
        return Launch(self.function, tuple(arguments), self.grid)


def may_clash(first: Launch, ours: Op, second: Launch, theirs: Op) -> bool:
    return (ours.traits.writes or theirs.traits.writes) and first.place(ours).meets(second.place(theirs))


def used_params(function: Function) -> Sequence[Value]:
    used = {x for op in function.walk() for x in (*op.operands, *(v for r in op.regions for v in r.yields))}
    return [p for p in function.params if p in used]
