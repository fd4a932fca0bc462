"""Finds the short products that a loop only works into a tile that it carries, as in `y += dot(a, b) * scale`.

Such a product waits for the end of the iteration, and its sums then go from the registers straight into that tile.
"""

from __future__ import annotations

from collections.abc import Collection

from tilewright.analysis.facts import Facts
from tilewright.ir import Block, Op, Value, constant_of

_DEEPEST, _MOST_STEPS = 256, 12


def epilogues(facts: Facts, kept: Collection[Op]) -> dict[Value, list[Op]]:
    """For each such tile, the product and then the elementwise ops that lead from it. None of them is in `kept`."""
    found = {}
    for loop in (op for op in facts.order.start if op.name == "for"):
        for op in reversed(loop.body.ops):
            if op.has_effects or op.regions:
                break
            if op.name == "dot" and (steps := _steps(facts, op, loop.body)) and not {*steps} & {*kept}:
                found[steps[-1].result] = steps
    return found


def _steps(facts: Facts, dot: Op, body: Block) -> list[Op]:
    (a, _, initial), steps = dot.operands, [dot]
    if len(a.shape) != 2 or a.shape[1] > _DEEPEST or constant_of(initial) != 0:
        return []
    while len(users := facts.uses.users(steps[-1].result)) == 1 and len(steps) <= _MOST_STEPS:
        if users[0] is body and len(steps) > 1:
            return steps
        if isinstance(users[0], Block) or not users[0].traits.elementwise or len(users[0].results) != 1:
            break
        steps.append(users[0])
    return []
