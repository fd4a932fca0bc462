"""The base of passes: copies a function op by op, so a pass never changes its input."""

from __future__ import annotations

from collections.abc import Sequence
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


def region_params(op: Op, operands: Sequence[Value]) -> list[TileType]:
    """The parameter types of `op`'s regions, were it given these operands."""
    if op.name == "for":
        return [v.type for v in (operands[0], *operands[3:])]
    if op.name == "while":
        return [v.type for v in operands]
    return [] if op.name == "if" else [TileType(v.dtype) for v in operands] * 2


def carried_slots(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """For each result of a `for`, `while` or `if`: the values that flow into it, and those that name it."""
    if op.name == "if":
        return [([a, b], [r]) for a, b, r in zip(op.regions[0].yields, op.regions[1].yields, op.results)]
    if op.name not in ("for", "while"):
        return []
    first = len(op.operands) - len(op.results)
    return [
        (
            [op.operands[first + k], op.regions[-1].yields[k]],
            [result, *(region.params[k - len(op.results)] for region in op.regions)],
        )
        for k, result in enumerate(op.results)
    ]
