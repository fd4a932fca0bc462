"""Skips a loop's `where` on a product whenever a few scalars show that it keeps every lane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import depending_on
from tilewright.analysis.lanes import long_axes, origin
from tilewright.analysis.masks import Condition, conditions_of
from tilewright.ir import Function, Op, Rewriter, Value, constant_of, splat_source, types
from tilewright.passes.lanes import LaneReader, can_recompute

Extreme = Callable[[], Value]


def skip_full_masks(function: Function) -> Function:
    return _Skipper(Facts(function)).run(function)


class _Skipper(Rewriter):
    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts, self.lanes = facts, LaneReader(self)
        self.reduced: dict[tuple[Value, str], Value | None] = {}  # vectors from before their loop
        body = facts.function.body
        self.products = depending_on(body, [op.result for op in body.walk() if op.name == "dot"])
        self.tests = {op: found for op in body.walk() if (found := self._test(op))}

    def _test(self, op: Op) -> tuple[Op, list[Extreme]] | None:
        """The `select` that this op is or adds, and the tests that all pass if its mask is full."""
        if len(op.results) != 1 or op.result not in self.products or len(long_axes(op.result.shape)) != 2:
            return None
        addends = (x for x in op.operands if op.name == "add" and self.facts.uses.count(x) == 1)
        select = next((x.op for x in (op.result, *addends) if x.made_by("select")), None)
        loops = self.facts.order.loops(op)
        if select is None or not loops or not any(inner.name == "dot" for inner in loops[-1].body.ops):
            return None
        mask, kept, other = select.operands
        if constant_of(other) is None or (select is not op and constant_of(kept) is None):
            return None
        tests = [self._holds(c, loops[-1]) for c in conditions_of(mask, self.facts.forms)]
        return None if None in tests else (select, list(filter(None, tests)))

    def _holds(self, condition: Condition, loop: Op) -> Extreme | None:
        if (sides := condition.comparison) is None:
            return self._extreme(condition.value, "min", loop)
        low, high = self._extreme(sides.low, "max", loop), self._extreme(sides.high, "min", loop)
        if low is None or high is None:
            return None
        return lambda: self.value("le" if sides.inclusive else "lt", low(), high())

    def _extreme(self, tile: Value, kind: str, loop: Op) -> Extreme | None:
        if scalar := splat_source(tile):
            return lambda: self.new[scalar]
        steps = [self.facts.forms[tile].constant_stride(axis) for axis in range(len(tile.shape))]
        if None not in steps and can_recompute([tile]):
            corner = [(n - 1) * (((step or 0) > 0) == (kind == "max")) for n, step in zip(tile.shape, steps)]
            return lambda: self.lanes.at(tile, [self.lanes.index(k) for k in corner])
        source, axes = origin(tile)
        is_before = source.op is not None and loop not in self.facts.order.loops(source)
        if len(axes) != 1 or not is_before or source in self.products:
            return None
        self.reduced[source, kind] = None
        return lambda: self.reduced[source, kind] or source

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.tests:
            return self._skipped(op, operands)
        results = self.copy(op, operands)
        for old, new in zip(op.results, results):
            for kind in (kind for kind in ("min", "max") if (old, kind) in self.reduced):
                wide = self.cast(new, types.i32) if new.dtype.is_bool() else new
                extreme = self.value("reduce", wide, kind=kind, axis=long_axes(new.shape)[0])
                self.reduced[old, kind] = self.cast(self.reshape(extreme, ()), new.dtype)
        return results

    def _skipped(self, op: Op, operands: list[Value]) -> list[Value]:
        select, tests = self.tests[op]
        mask, kept, other = select.operands
        is_full = functools.reduce(functools.partial(self.value, "and"), (test() for test in tests))

        def arm(chosen: Value) -> list[Value]:
            return (
                [chosen]
                if select is op
                else self.copy(op, [chosen if x.op is select else self.new[x] for x in op.operands])
            )

        def masked() -> list[Value]:
            return arm(self.value("select", self._again(mask), self.new[kept], self.new[other]))

        return self.branch(is_full, lambda: arm(self.new[kept]), masked)

    def _again(self, mask: Value) -> Value:
        """The mask's last steps, inside the branch."""
        op = mask.op
        if op is None or len(long_axes(mask.shape)) < 2 or not (op.traits.elementwise or op.traits.layout):
            return self.new[mask]
        return self.copy(op, [self._again(x) for x in op.operands])[0]
