"""Finds the vectors in a loop, such as scales by block, whose lanes may all have one address.

The kernel checks that before the loop. It then reads one number, which leaves shared memory to the products.
"""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import feeding
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.reach import reach_of
from tilewright.analysis.runs import Line
from tilewright.ir import Block, Op, Rewriter, Value, splat_source, types


def grouped_loads(loop: Op, loads: Iterable[Op], columns: set[Line], facts: Facts) -> dict[Op, Value]:
    """Those with a number for each of these columns, by a division; and their addresses but for the loop's steps."""
    found = {}
    for load in loads:
        pointers, axes = load.pointer, long_axes(load.pointer.shape)
        if loop not in facts.order.loops(load) or load.mask or len(axes) != 1:
            continue
        while (op := pointers.made_by("addptr")) and splat_source(op.operands[1]):
            pointers = op.operands[0]
        sources = feeding(Block(), [pointers], lambda op: op.operands)
        is_grouped = loop not in facts.order.loops(pointers) and any(
            x.shape and x.made_by("quot", "shr") for x in sources
        )
        if is_grouped and columns & reach_of([(load.result, axes[0])], facts).lines:
            found[load] = pointers
    return found


def are_uniform(b: Rewriter, grouped: dict[Op, Value]) -> Value:
    holds = b.const(True, types.i1)
    for pointers in grouped.values():
        numbers = b.reshape(b.value("bitcast", b.new[pointers], to=types.i64), [pointers.type.size])
        ends = (b.value("reduce", numbers, kind=kind, axis=0) for kind in ("min", "max"))
        holds = b.value("and", holds, b.value("eq", *ends))
    return b.value("agreed", holds)
