"""Two groups that work abreast: each takes half the columns of the wide products, whose sums one could not hold.

Only the first, the lead, computes the other products, such as attention's scores. It hands the second what comes of
them: a wide product's left operand, and numbers for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import closure, depending_on, slot_owners
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.reach import reach_of
from tilewright.ir import Op, Value

_FEWEST_COLUMNS = 256


class Halving(NamedTuple):
    dots: list[Op]
    tiles: set[Value]  # that are made of those products' columns
    writes: set[Op]  # of such tiles
    handed: list[Value]


def halving_of(facts: Facts, dots: Sequence[Op], flipped: bool) -> Halving:
    body, across = facts.function.body, int(not flipped)
    wide = [
        dot
        for dot in dots
        if dot.result.shape[across] >= _FEWEST_COLUMNS and not reach_of([(dot.result, across)], facts).mixed
    ]
    columns = reach_of([(dot.result, across) for dot in wide], facts)
    tiles, writes = {value for value, _ in columns.lines}, {op for op, _ in columns.writes}
    narrow = [dot.result for dot in dots if dot not in wide]
    rows = {value for value, _ in reach_of([(x, int(flipped)) for x in narrow], facts).lines}
    led, owners = depending_on(body, narrow) - tiles, slot_owners(body)
    lefts = {dot.operands[flipped] for dot in wide}

    def is_handed(x: Value) -> bool:
        is_number = len(long_axes(x.shape)) == 1 and not x.dtype.is_bool() and not x.dtype.is_ptr()
        return x in led and x in rows and x.op is not None and (x in lefts or is_number)

    def sources(x: Value) -> list[Value]:
        if is_handed(x):
            return []
        return (
            list(owners[x][0].slots[owners[x][1]].sources) if x in owners else x.op.operands if x.op else []
        )

    needed = closure([x for op in writes for x in op.operands], sources)
    return Halving(
        wide, tiles, writes, [x for op in body.walk() for x in op.results if x in needed and is_handed(x)]
    )
