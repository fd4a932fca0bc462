"""Joins a store to even places and its neighbour's to odd ones. Apart, each would write through a mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tilewright.analysis.facts import Facts
from tilewright.ir import Block, Function, Op, Rewriter, Value


def pair_stores(function: Function) -> Function:
    facts = Facts(function)
    blocks = [function.body, *(region for op in function.walk() for region in op.regions)]
    pairs = {second: (first, gap) for block in blocks for first, second, gap in _pairs(block, facts)}
    return _Joiner(pairs).run(function) if pairs else function


def _pairs(block: Block, facts: Facts) -> Iterator[tuple[Op, Op, int]]:
    in_order, taken = [op for op in block.ops if op.has_effects or op.regions or op.name == "load"], None
    for first, second in itertools.pairwise(in_order):
        if (
            first is not taken
            and first.name == second.name == "store"
            and (gap := _gap(first, second, facts))
        ):
            taken = second
            yield first, second, gap


def _gap(first: Op, second: Op, facts: Facts) -> int:
    """1 or -1, if every lane of the second lies that far from the first's, and so on no lane of it."""
    if (
        not first.pointer.shape
        or first.operands[1].type != second.operands[1].type
        or first.mask is not second.mask
    ):
        return 0
    ours, theirs = facts.view(first), facts.view(second)
    gap = (theirs.offset - ours.offset).constant
    if ours.base is None or ours.base is not theirs.base or gap not in (1, -1) or ours.offset.index_tiles:
        return 0
    steps = (
        c * math.prod(map(facts.ranges.multiple, scalars))
        for (scalars, lanes), c in ours.offset.terms.items()
        if lanes
    )
    is_even = ours.offset.constant_stride(len(ours.shape) - 1) == 2 and not any(step % 2 for step in steps)
    return gap if is_even else 0


class _Joiner(Rewriter):
    def __init__(self, pairs: dict[Op, tuple[Op, int]]) -> None:
        super().__init__()
        self.pairs, self.delayed = pairs, {first for first, _ in pairs.values()}

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.pairs:
            return [] if op in self.delayed else self.copy(op, operands)
        first, gap = self.pairs[op]
        (pointer, even, *mask), (_, odd, *_) = ([self.new[x] for x in first.operands], operands)[::gap]
        shape = (*even.shape, 2)
        pointer, *mask = (self.broadcast(self.reshape(x, (*x.shape, 1)), shape) for x in (pointer, *mask))
        places = self.value("addptr", pointer, self.iota(shape, len(shape) - 1))
        return self.copy(op, [places, self.value("join", even, odd), *mask])
