"""Lets each program of a producer go on with the consumer's programs that depend on it alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.analysis.spans import MOST_SPANS
from tilewright.ir import Op, PointerType, Value, types
from tilewright.passes.dead_code import remove_dead_code
from tilewright.workloads.fusion.hazards import visitors
from tilewright.workloads.fusion.launches import Fused, Launch, NotFused, may_clash
from tilewright.workloads.fusion.merging import Merger

_SEVERAL = "a program reads what several programs of the producer write"


def in_sequence(producer: Launch, consumer: Launch, at_once: int) -> Fused:
    """`at_once` is how many programs the target runs at a time."""
    first, second = producer.simplified(), consumer.simplified()
    leaders, count = _leaders(first, second), math.prod(first.grid)
    followers = np.bincount(leaders, minlength=count)
    if followers.max() > -(-len(leaders) // at_once):
        raise NotFused("too few programs would share its work")
    b = _Joiner(first, second)
    b.inline(first.function.body, b.params[0])
    b.append("barrier", [])
    if first.grid == second.grid and (leaders == np.arange(count)).all():
        b.inline(second.function.body, b.params[1])
    else:
        b.follow(np.append(0, np.cumsum(followers)), np.argsort(leaders, kind="stable"))
    return Fused(remove_dead_code(b.function(0)), tuple(b.sources), first.grid, "after each of its programs")


def _leaders(first: Launch, second: Launch) -> Any:
    """For each program of the second launch, the one of the first that it must follow."""
    count, wanted = math.prod(first.grid), math.prod(second.grid)
    if max(count, wanted) > MOST_SPANS:
        raise NotFused(f"a grid has more than {MOST_SPANS:,} programs")
    leaders, pairs = np.arange(wanted) % count, []
    for ours in first.accesses if count > 1 else ():
        for theirs in second.accesses:
            if may_clash(first, ours, second, theirs):
                spans = (
                    x.execution.lifted(x.bytes(op), op, x.function.body)
                    for x, op in ((first, ours), (second, theirs))
                )
                if (met := visitors(*spans)) is None:
                    raise NotFused(_SEVERAL)
                leaders[met[1]] = met[0]
                pairs.append(met)
    if any((leaders[theirs] != ours).any() for ours, theirs in pairs):
        raise NotFused(_SEVERAL)
    return leaders


class _Joiner(Merger):
    def __init__(self, first: Launch, second: Launch) -> None:
        super().__init__(first, second)
        self.grid: dict[tuple[str, int], Value] = {}  # as the consumer sees it, if that is not the launch's

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.asks_grid and self.grid:
            return [self.grid[op.name, op.attrs["axis"]]]
        return super().rewrite(op, operands)

    def follow(self, starts: Any, programs: Any) -> None:
        """Program p goes on with `programs[starts[p] : starts[p + 1]]`."""
        table = np.concatenate([starts + len(starts), programs]).astype(np.int32)
        followers = self.parameter("followers", PointerType(types.i32), table)
        own = self.const(0, types.i32)
        for axis in (2, 1, 0):
            scaled = self.value("mul", own, self.value("num_programs", axis=axis))
            own = self.value("add", scaled, self.value("program_id", axis=axis))

        def entry(at: Value) -> Value:
            return self.append("load", [self.value("addptr", followers, at)]).result

        def run(at: Value) -> list[Value]:
            rest = entry(at)
            for axis, extent in enumerate(self.parts[1].grid):
                size = self.grid["num_programs", axis] = self.number(
                    f"programs_{axis}", extent, types.i32, by_alignment=False
                )
                self.grid["program_id", axis], rest = (
                    self.value("rem", rest, size),
                    self.value("quot", rest, size),
                )
            return self.inline(self.parts[1].function.body, self.params[1])

        self.loop([entry(own), entry(self.binary("add", own, 1)), self.const(1, types.i32)], [], run)
