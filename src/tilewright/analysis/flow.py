"""Follows data through ops, loops and branches: back to where it comes from, or on to where it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tilewright.ir import Block, Op, Value

T = TypeVar("T")


def closure(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found = set(roots)
    pending = list(found)
    while pending:
        for item in neighbours(pending.pop()):
            if item not in found:
                found.add(item)
                pending.append(item)
    return found


def slot_owners(body: Block) -> dict[Value, tuple[Op, int]]:
    """For each name of a carried value: the loop or branch that carries it, and its slot there."""
    return {name: (op, k) for op in body.walk() for k, slot in enumerate(op.slots) for name in slot.names}


def feeding(body: Block, roots: Iterable[Value], through: Callable[[Op], Iterable[Value]]) -> set[Value]:
    """The roots and what they are made from. `through` picks the operands to follow, of an op that is no control."""
    sources: dict[Value, list[Value]] = {}
    for op in body.walk():
        for slot in op.slots:
            sources.update(dict.fromkeys(slot.names, slot.sources + slot.names))
        if op.name == "for":
            sources[op.index] = op.bounds
    return closure(roots, lambda v: sources[v] if v in sources else through(v.op) if v.op else ())


def needed(body: Block, is_root: Callable[[Op], bool], more: Iterable[tuple[Any, Any]] = ()) -> set[Any]:
    """The ops and values without which the root ops cannot run. `more` adds pairs of a user and what it needs."""
    needs: dict[Any, list[Any]] = {}
    for op in body.walk():
        own = op.steering if op.traits.control else [*op.operands, *(v for r in op.regions for v in r.yields)]
        needs.setdefault(op, []).extend(own)
        needs.update((result, [op]) for result in op.results)
        needs.update((inner, [op]) for region in op.regions for inner in region.ops)
        for slot in op.slots:
            needs.update((name, [op, *slot.sources, *slot.names]) for name in slot.names)
    for user, item in more:
        needs.setdefault(user, []).append(item)
    return closure(filter(is_root, body.walk()), lambda item: needs.get(item, ()))


def depending_on(body: Block, roots: Iterable[Value], through_control: bool = True) -> set[Value | Op]:
    """The roots, the values that they bear on, and the ops of which they decide whether they run.

    Without `through_control`, deciding whether an op runs is no bearing on its values.
    """
    reaches: dict[Value | Op, list[Value | Op]] = {}
    for op in body.walk():
        inside: list[Any] = [
            x for region in op.regions for x in (*region.params, *region.ops * through_control)
        ]
        reaches[op] = [*op.results, *inside]
        for value in op.steering if op.traits.control else op.operands:
            reaches.setdefault(value, []).extend(reaches[op])
        for slot in op.slots:
            for source in slot.sources:
                reaches.setdefault(source, []).extend(slot.names)
    start: list[Value | Op] = list(roots)
    return closure(start, lambda item: reaches.get(item, ()))
