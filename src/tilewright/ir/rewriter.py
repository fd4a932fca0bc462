"""The base of passes: copies a function op by op, so a pass never changes its input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.ir.builder import OpBuilder
from tilewright.ir.nodes import Block, Function, Op, Value
from tilewright.ir.types import TileType


class Rewriter(OpBuilder):
    """Override `rewrite` to put something else in an op's place."""

    def __init__(self) -> None:
        super().__init__(Block())
        self.new: dict[Value, Value] = {}  # what stands for each value of the input

    def run(self, function: Function) -> Function:
        return replace(function, body=self.copy_region(function.body, [p.type for p in function.params]))

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Emits what replaces `op`, given its rewritten operands, and returns its results."""
        return self.copy(op, operands)

    def copy(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """Emits `op` on other operands, whose types its regions' parameters follow."""
        regions = [self.copy_region(region, region_params(op, operands)) for region in op.regions]
        self.loc = op.loc
        return self.append(op.name, operands, regions, **op.attrs).results

    def copy_region(self, block: Block, params: Sequence[TileType]) -> Block:
        return self.region(params, lambda *values: self.inline(block, values))

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Rewrites a block's ops into the current one, and returns its yields."""
        self.bind(block.params, arguments)
        for op in block.ops:
            self.loc = op.loc
            self.bind(op.results, self.rewrite(op, [self.new[v] for v in op.operands]))
        return [self.new[v] for v in block.yields]

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            self.new[before] = after
            after.name = after.name or before.name


def as_pass(rule: Callable[[Rewriter, Op, list[Value]], Sequence[Value]]) -> Callable[[Function], Function]:
    """Makes a pass of a rule that needs no state. The rule stands for `Rewriter.rewrite`."""

    class ByRule(Rewriter):
        def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
            return rule(self, op, operands)

    @functools.wraps(rule)
    def run(function: Function) -> Function:
        return ByRule().run(function)

    return run


def region_params(op: Op, operands: Sequence[Value]) -> list[TileType]:
    """The parameter types of `op`'s regions, were it given these operands."""
    if op.name == "for":
        return [v.type for v in (operands[0], *operands[3:])]
    if op.traits.loop:
        return [v.type for v in operands]
    return [] if op.traits.control else [TileType(v.dtype) for v in operands] * 2
