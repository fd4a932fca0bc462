"""Finds the tasks that each call makes, for one binding of the sizes, without listing regular ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.errors import located
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import Scope, Source, whole
from tilewright.workloads.limits import MOST_LISTED, MOST_TASKS, MOST_UNROLLED, check_count
from tilewright.workloads.nodes import Call, Group, Guard, Loop, Node
from tilewright.workloads.series import Number, Series, Shape, bounds, check_listed, expand, flatten, value_at
from tilewright.workloads.tensors import Tensor

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Task:
    """One task, as `enumerate()` lists it and as a schedule's key function sees it."""

    kernel: str
    params: list[Any]  # the coordinates in the call's brackets
    resources: Mapping[str, Any]  # the arguments by name
    id: Any  # its place in program order
    bindings: Mapping[str, Any]  # the loop variables, under each of their names

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """The value that the loop variable of this name has in this task."""
        if name not in self.bindings and default is _REQUIRED:
            known = ", ".join(self.bindings) or "none"
            raise WorkloadError(f"no loop around '{self.kernel}' is called {name!r} (the names are: {known})")
        return self.bindings.get(name, default)


@dataclass(eq=False)
class Site:
    """The tasks of one call. If `regular`, its shape has an axis for each loop; otherwise they are a list."""

    call: Call
    loops: tuple[Loop, ...]
    scope: Scope
    regular: bool
    ids: Number = 0

    @property
    def shape(self) -> Shape:
        return self.scope.shape

    @property
    def count(self) -> int:
        return math.prod(self.scope.shape)

    def counter(self, depth: int) -> Number:
        return self.scope.counters[self.loops[depth].counter]

    def scope_at(self, index: Sequence[int]) -> Scope:
        return Scope(self.scope.read, (), {c: value_at(x, index) for c, x in self.scope.counters.items()})

    def describe(self, evaluate: Callable[[Any], Any], id: Any, resources: Mapping[str, Any]) -> Task:
        variables = {name: evaluate(loop.variable) for loop in self.loops for name in loop.names}
        return Task(self.call.name, [evaluate(x) for x in self.call.params], resources, id, variables)

    def task(self, index: Sequence[int]) -> Task:
        scope = self.scope_at(index)
        resources = {
            n: x.at(scope) if isinstance(x, Tensor) else scope(x) for n, x in self.call.bindings.items()
        }
        return self.describe(scope, value_at(self.ids, index), resources)

    def label(self, index: Sequence[int]) -> str:
        """Names a task for an error; with no index, the first."""
        scope = self.scope_at(index or (0,) * len(self.shape))
        params = f"[{', '.join(str(scope(x)) for x in self.call.params)}]" if self.call.params else ""
        where = [f"{(loop.names or ['i'])[-1]}={scope(loop.variable)}" for loop in self.loops]
        return f"the task {self.call.name}{params}" + (f" ({', '.join(where)})" if where else "")


@dataclass(eq=False)
class Nest:
    """A loop, or a group of parts. `depth` counts the loops around it."""

    node: Group | Loop | Guard
    depth: int
    parts: list[Nest | Site]
    sites: list[Site] = field(init=False)

    def __post_init__(self) -> None:
        self.sites = [site for part in self.parts for site in sites_in(part)]

    def nests(self) -> Iterator[Nest]:
        yield self
        for part in self.parts:
            if isinstance(part, Nest):
                yield from part.nests()


def sites_in(part: Nest | Site) -> list[Site]:
    return part.sites if isinstance(part, Nest) else [part]


def find_sites(root: Node, read: Callable[[Source], Any]) -> Nest:
    @functools.cache
    def size(node: Node) -> int:
        return 1 if isinstance(node, Call) else max(sum(map(size, node.body)), 1)

    check_count(size(root), MOST_UNROLLED, "each call is laid out anew wherever its part is used")
    nest = Nest(Group(), 0, [_visit(root, (), Scope(read), True)])
    _number(nest, 0)
    return nest


def _visit(node: Node, loops: tuple[Loop, ...], scope: Scope, regular: bool) -> Nest | Site:
    if isinstance(node, Call):
        return Site(node, loops, scope, regular)
    depth = len(loops)
    if isinstance(node, Loop):
        with located(node.loc):
            scope, regular = _enter_loop(node, scope, regular)
        loops = (*loops, node)
    elif isinstance(node, Guard):
        with located(node.loc):
            condition = scope(node.condition)
            if isinstance(condition, Series):
                kept = np.flatnonzero((flatten(condition, scope.shape) != 0) == node.holds)
                scope, regular = _listed(scope, kept, {}), False
            elif bool(condition) != node.holds:
                nothing = Series.of((0,), [])
                scope, regular = Scope(scope.read, (0,), dict.fromkeys(scope.counters, nothing)), False
    assert isinstance(node, Group | Loop | Guard)
    return Nest(node, depth, [_visit(child, loops, scope, regular) for child in node.body])


def _enter_loop(loop: Loop, scope: Scope, regular: bool) -> tuple[Scope, bool]:
    extent = whole(scope(loop.extent), "a loop's extent")
    least, most = bounds(extent)
    if least < 0 and 0 not in scope.shape:
        raise WorkloadError(f"a loop's extent must be at least 0, but it comes to {least}")
    if regular and not isinstance(extent, Series):
        shape = (*scope.shape, max(extent, 0))
        check_count(math.prod(shape), MOST_TASKS, "each iteration of a loop nest is a task")
        if 0 in shape and math.prod(filter(None, shape)) > MOST_LISTED:  # so that no axis is listed in vain
            shape = tuple(min(n, 1) for n in shape)
        counters = {
            counter: Series.counter(shape, k) for k, counter in enumerate([*scope.counters, loop.counter])
        }
        return Scope(scope.read, shape, counters), True
    counts = flatten(extent, scope.shape)
    check_listed((most if most > MOST_LISTED and len(counts) else int(counts.sum()),))
    parents, positions = expand(counts.astype(np.int64, copy=False))
    return _listed(scope, parents, {loop.counter: positions}), False


def _listed(scope: Scope, kept: Any, added: Mapping[Any, Any]) -> Scope:
    columns = {counter: flatten(x, scope.shape)[kept] for counter, x in scope.counters.items()} | dict(added)
    return Scope(
        scope.read, (len(kept),), {c: Series.of((len(kept),), column) for c, column in columns.items()}
    )


def _number(part: Nest | Site, first: int) -> int:
    """Gives the tasks their places in program order, and returns the next place."""
    if isinstance(part, Nest) and not isinstance(part.node, Loop):
        for inner in part.parts:
            first = _number(inner, first)
        return first
    sites = sites_in(part)
    if all(site.regular or not site.count for site in sites):
        _number_regular(part, first, ())
    else:
        with located(next(site.call.loc for site in sites if not site.regular)):
            check_listed((sum(site.count for site in sites),))
        _number_listed(part, first)
    return first + sum(site.count for site in sites)


def _number_regular(part: Nest | Site, first: int, steps: tuple[int, ...]) -> None:
    if isinstance(part, Site):
        part.ids = Series(part.shape, first, steps) if steps and part.regular else first
        return
    depth = part.depth + isinstance(part.node, Loop)
    sizes = [
        sum(math.prod(site.shape[depth:]) for site in sites_in(inner) if site.regular) for inner in part.parts
    ]
    for inner, size in zip(part.parts, sizes):
        _number_regular(inner, first, (*steps, sum(sizes))[:depth])
        first += size


def _number_listed(root: Nest | Site, first: int) -> None:
    """Sorts the tasks by their paths: the iteration of each loop, and the position in each block."""
    paths: list[list[Any]] = []

    def descend(part: Nest | Site, path: list[Any]) -> None:
        if isinstance(part, Site):
            paths.append([flatten(part.scope(step), part.shape) for step in path])
        else:
            iteration = [part.node.counter] if isinstance(part.node, Loop) else []
            for position, inner in enumerate(part.parts):
                descend(inner, [*path, *iteration, position])

    descend(root, [])
    sites = sites_in(root)
    ends = np.cumsum([site.count for site in sites])
    keys = np.zeros((max(1, *map(len, paths)), ends[-1]), np.int64)
    for site, path, end in zip(sites, paths, ends):
        for row, column in enumerate(path):
            keys[row, end - site.count : end] = column
    ids = np.empty(ends[-1], np.int64)
    ids[np.lexsort(keys[::-1])] = np.arange(first, first + ends[-1])
    for site, end in zip(sites, ends):
        site.ids = Series.of(site.shape, ids[end - site.count : end].reshape(site.shape))
