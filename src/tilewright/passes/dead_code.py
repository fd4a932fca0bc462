"""Drops the ops whose results nothing needs, and the values that loops and branches carry in vain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Block, Function, Op, Rewriter, Value, carried_slots, has_effects


def remove_dead_code(function: Function) -> Function:
    return _Pruner(*_live(function)).run(function)


def _live(function: Function) -> tuple[set[Op], set[Value]]:
    """The ops that must stay, and the values that they use."""
    parents = {child: op for op in function.walk() for region in op.regions for child in region.ops}
    feeds = {
        name: (op, sources)
        for op in function.walk()
        for sources, names in carried_slots(op)
        for name in names
    }
    ops: set[Op] = set()
    values: set[Value] = set()
    pending: list[Op | Value] = [op for op in function.walk() if op.name == "while" or has_effects(op)]
    while pending:
        item = pending.pop()
        if isinstance(item, Value) and item not in values:
            values.add(item)
            if item in feeds:
                pending += [feeds[item][0], *feeds[item][1]]
            elif item.op:
                pending.append(item.op)
        elif isinstance(item, Op) and item not in ops:
            ops.add(item)
            pending += _always_needed(item) + ([parents[item]] if item in parents else [])
    return ops, values


def _always_needed(op: Op) -> list[Value]:
    if op.name == "while":
        return op.regions[0].yields
    if op.name in ("for", "if"):
        return op.operands[:3]
    return [*op.operands, *(v for region in op.regions for v in region.yields)]


def _origin(value: Value) -> Value:
    """Looks through the loops that hand a value on unchanged."""
    if loop := value.made_by("for", "while"):
        (first, last), names = carried_slots(loop)[loop.results.index(value)]
        if _origin(last) in (first, names[-1]):
            return _origin(first)
    return value


class _Pruner(Rewriter):
    def __init__(self, ops: set[Op], values: set[Value]) -> None:
        super().__init__()
        self.live_ops, self.live_values = ops, values

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        kept = [op for op in block.ops if op in self.live_ops]
        self.bind(block.params, arguments)
        for op in kept:
            op = self._without_idle_slots(op) if op.name in ("for", "while", "if") else op
            self.bind(op.results, self.copy(op, [self.new[v] for v in op.operands]))
        return [self.new[v] for v in block.yields]

    def _without_idle_slots(self, op: Op) -> Op:
        idle: set[int] = set()
        for slot, (sources, names) in enumerate(carried_slots(op)):
            if self.live_values.isdisjoint(names):
                idle.add(slot)
            elif op.name != "if" and _origin(sources[1]) in (sources[0], names[-1]):  # it never changes
                idle.add(slot)
                self.new |= dict.fromkeys(names, self.new[sources[0]])

        def pruned(values: list[Value]) -> list[Value]:
            leading = len(values) - len(op.results)
            return [v for position, v in enumerate(values) if position - leading not in idle]

        if op.name == "if":
            regions = [replace(region, yields=pruned(region.yields)) for region in op.regions]
            return replace(op, regions=regions, results=pruned(op.results))
        regions = [replace(region, params=pruned(region.params)) for region in op.regions]
        regions[-1].yields = pruned(regions[-1].yields)
        return replace(op, operands=pruned(op.operands), regions=regions, results=pruned(op.results))
