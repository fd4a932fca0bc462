"""Drops the ops whose results nothing needs, and the values that loops and branches carry in vain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.flow import needed
from tilewright.ir import Block, Function, Op, Rewriter, Value


def remove_dead_code(function: Function) -> Function:
    def matters(op: Op) -> bool:
        return op.name == "while" or (not op.regions and op.has_effects)

    return _Pruner(needed(function.body, matters)).run(function)


def _origin(value: Value) -> Value:
    """Looks through the loops that hand a value on unchanged."""
    if loop := value.made_by("for", "while"):
        (first, last), names = loop.slots[loop.results.index(value)]
        if _origin(last) in (first, names[-1]):
            return _origin(first)
    return value


class _Pruner(Rewriter):
    def __init__(self, live: set[Op | Value]) -> None:
        super().__init__()
        self.live = live

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        kept = [op for op in block.ops if op in self.live]
        self.bind(block.params, arguments)
        for op in kept:
            op = self._without_idle_slots(op) if op.traits.control else op
            self.bind(op.results, self.copy(op, [self.new[v] for v in op.operands]))
        return [self.new[v] for v in block.yields]

    def _without_idle_slots(self, op: Op) -> Op:
        idle: set[int] = set()
        for slot, (sources, names) in enumerate(op.slots):
            if self.live.isdisjoint(names):
                idle.add(slot)
            elif op.traits.loop and _origin(sources[1]) in (sources[0], names[-1]):  # it never changes
                idle.add(slot)
                self.new |= dict.fromkeys(names, self.new[sources[0]])

        def pruned(values: list[Value]) -> list[Value]:
            leading = len(values) - len(op.results)
            return [v for position, v in enumerate(values) if position - leading not in idle]

        if not op.traits.loop:
            regions = [replace(region, yields=pruned(region.yields)) for region in op.regions]
            return replace(op, regions=regions, results=pruned(op.results))
        regions = [replace(region, params=pruned(region.params)) for region in op.regions]
        regions[-1].yields = pruned(regions[-1].yields)
        return replace(op, operands=pruned(op.operands), regions=regions, results=pruned(op.results))
