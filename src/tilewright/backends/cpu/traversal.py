"""Chooses the order in which a thread goes through the grid: the one in which memory is the nearest to a stream."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.analysis.facts import Facts
from tilewright.ir import Op, Value

_MOST_ACCESSES = 8  # that are weighed


def jumps(facts: Facts, parameters: Mapping[Value, str]) -> list[str] | None:
    """For each axis, a C expression that grows with how far a step along it moves the largest accesses.

    There are none if the order cannot be told, or if programs might wait for earlier ones.
    """
    ops = list(facts.order.start)
    axes = {op.attrs["axis"] for op in ops if op.name == "program_id"}
    if len(axes) < 2 or any(
        op.name in ("while", "print", "dot")
        or op.attrs.get("volatile")
        or (op.traits.atomic and op.result in facts.uses)
        for op in ops
    ):
        return None
    names = {op.result: f"grid[{op.attrs['axis']}]" for op in ops if op.name == "num_programs"} | dict(
        parameters
    )
    widest = max((op.pointer.type.size for op in facts.footprint.accesses), default=0)
    terms: list[list[str]] = [[], [], []]
    for op in [op for op in facts.footprint.accesses if op.pointer.type.size == widest][-_MOST_ACCESSES:]:
        steps = [_step(facts, op, axis, names) for axis in range(3)]
        for own, step in zip(terms, steps if all(steps) else ()):
            own.append(f"bits_in({step})")
    return (
        [" + ".join(own) if axis in axes else "INT32_MAX" for axis, own in enumerate(terms)]
        if terms[0]
        else None
    )


def _step(facts: Facts, access: Op, axis: int, names: Mapping[Value, str]) -> str:
    step = facts.program_step(access, axis)
    if step is None or any(abs(c) >> 40 or not names.keys() >= set(xs) for (xs, _), c in step.terms.items()):
        return ""
    return (
        " + ".join(" * ".join([f"{c}LL", *map(names.__getitem__, xs)]) for (xs, _), c in step.terms.items())
        or "0"
    )
