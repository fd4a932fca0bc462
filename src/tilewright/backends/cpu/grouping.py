"""Runs neighbouring programs as the lanes of one more axis, where a program's own lanes make poor vectors.

That is a program for each column, or for each few elements. Programs may run in any order and side by side, as on a
GPU; but a kernel in which they might wait for each other, or read what another wrote, is left as it is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.dependence import Dependence
from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.views import View
from tilewright.backends.cpu.lanes import APPROXIMATED
from tilewright.backends.cpu.shuffles import SHORT_STEPS
from tilewright.ir import Block, Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.traits import define
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify

_MOST_PROGRAMS, _FEWEST_PROGRAMS = 64, 16
_SMALLEST_TILE, _COMFORTABLE_TILE = 512, 1 << 17  # lanes
_FEW_LANES = 4
_ALONG_AN_AXIS = ("reduce", "scan", "reduce_with", "scan_with", "gather")


@define("cpu.group_size", asks_grid=True)
def _group_size(op: Op) -> list[TileType]:
    """cpu.group_size() {axis}: how many programs run together. `program_id` is then the first one's."""
    return [TileType(types.i32)]


@dataclass(frozen=True)
class Grouped:
    function: Function
    axis: int  # of the grid
    size: int


def group_programs(function: Function) -> Grouped | None:
    facts = Facts(function)
    accesses = facts.footprint.accesses
    widest = max((op.pointer.type.size for op in accesses), default=0)
    largest = max((value.type.size for op in facts.order.start for value in op.results), default=1)
    size = min(_MOST_PROGRAMS, max(_FEWEST_PROGRAMS, _power_below(_COMFORTABLE_TILE // largest)))
    if not any(op.traits.loop for op in facts.order.start):
        size = max(size, _power_below(_SMALLEST_TILE // largest))
    wide = [k for k, op in enumerate(accesses) if op.pointer.type.size == widest]
    before = sum(_has_neighbours(facts.view(accesses[k]), long_axes(accesses[k].pointer.shape)) for k in wide)
    is_costly = any(op.traits.reduces or op.name in APPROXIMATED for op in facts.order.start)
    is_tiny = largest <= (_FEW_LANES if is_costly else 1)
    if not wide or (before == len(wide) and not is_tiny) or largest * size > types.MAX_TILE_ELEMENTS:
        return None
    for axis in range(3):
        ids = [op.result for op in facts.order.start if op.name == "program_id" and op.attrs["axis"] == axis]
        varying = _computed_from(function, ids)
        if not ids or not all(_can_group(op, varying, facts) for op in facts.order.start):
            continue
        grouped = Facts(_Grouper(axis, size, varying).run(function))
        views = [(grouped.view(grouped.footprint.accesses[k]), len(accesses[k].pointer.shape)) for k in wide]
        after = sum(len(view.shape) > rank and _has_neighbours(view, [rank]) for view, rank in views)
        if (after > before or is_tiny) and _are_independent(facts):
            return Grouped(run_passes(grouped.function, simplify), axis, size)
    return None


def _power_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def _computed_from(function: Function, roots: Sequence[Value]) -> set[Value]:
    becomes: dict[Value, list[Value]] = {}
    for op in function.walk():
        flows = [(op.steering if op.traits.control else op.operands, op.results), *op.slots]
        for sources, names in flows:
            for source in sources:
                becomes.setdefault(source, []).extend(names)
    return closure(roots, lambda value: becomes.get(value, ()))


def _has_neighbours(view: View, axes: Sequence[int]) -> bool:
    """Whether lanes along one of these axes are, or mostly are, next to each other in memory."""
    remainders = [
        lanes
        for (scalars, lanes), c in view.offset.terms.items()
        if c == 1 and not scalars and lanes and lanes.tile and lanes.tile.made_by("rem", "and")
    ]
    strides = [view.offset.constant_stride(axis) for axis in axes]
    return any(s in (1, *SHORT_STEPS) for s in strides) or any(
        a in lanes.axes for a in axes for lanes in remainders
    )


def _can_group(op: Op, varying: set[Value], facts: Facts) -> bool:
    if op.name in ("while", "print", "atomic_cas") or op.attrs.get("volatile"):
        return False
    if op.traits.atomic:
        return op.result not in facts.uses
    if op.name == "for":
        return varying.isdisjoint(op.bounds)
    if op.regions and op.name != "if":  # a combining function must be the same for every program
        inner = [step for region in op.regions for step in region.walk()]
        own = {x for step in inner for x in step.results}.union(op.body.params)
        taken = {x for step in inner for x in step.operands}.union(op.body.yields)
        return varying.isdisjoint(taken - own) and not any(
            step.traits.accesses or step.traits.asks_grid for step in inner
        )
    traits = op.traits
    is_known = traits.elementwise or traits.layout or traits.accesses or op.name in ("if", *_ALONG_AN_AXIS)
    return is_known or varying.isdisjoint(op.operands)


def _are_independent(facts: Facts) -> bool:
    """No access reaches what another writes, but at the same lane of the same program."""
    dependence, accesses = Dependence(facts), facts.footprint.accesses
    loops = [op for op in facts.order.start if op.traits.loop]
    for read, write in itertools.product((op for op in accesses if op.name == "load"), accesses):
        if write.traits.writes and dependence.share_argument(read, write):
            steps = [facts.program_step(read, axis) for axis in range(3)]
            same = facts.forms[read.pointer] == facts.forms[write.pointer] and any(
                s is None or s.terms for s in steps
            )
            is_fixed = all(step is not None and not step.terms for step in steps)
            if write.traits.atomic or not (same or (is_fixed and dependence.apart(read, write, loops))):
                return False
    return True


class _Grouper(Rewriter):
    """Gives each value that differs between the programs a last axis. Masks keep absent programs from memory."""

    def __init__(self, axis: int, size: int, varying: set[Value]) -> None:
        super().__init__()
        self.axis, self.size, self.varying = axis, size, varying
        self.conditions: list[Value] = []  # of the enclosing branches that the programs take differently

    def _has_axis(self, new: Value, old: Value) -> bool:
        return len(new.shape) > len(old.shape)

    def _lifted(self, new: Value, old: Value) -> Value:
        if self._has_axis(new, old):
            return new
        return self.broadcast(
            self.reshape(new, (*new.shape, 1)) if new.shape else new, (*new.shape, self.size)
        )

    def _active(self, shape: Sequence[int]) -> Value:
        present = self.binary("lt", self.arange(self.size), self.value("cpu.group_size", axis=self.axis))
        return self.broadcast(
            functools.reduce(functools.partial(self.value, "and"), self.conditions, present), shape
        )

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "program_id" and op.attrs["axis"] == self.axis:
            return [self.binary("add", self.arange(self.size), *self.copy(op, operands))]
        if op.traits.control:
            return self._branch(op, operands[0]) if op.name == "if" else self._loop(op, operands)
        if not op.traits.atomic and not any(map(self._has_axis, operands, op.operands)):
            return self.copy(op, operands)
        operands, size = list(map(self._lifted, operands, op.operands)), self.size
        if op.name == "broadcast":
            return [self.broadcast(operands[0], (*op.result.shape, size))]
        if op.name == "reshape":
            return [self.reshape(operands[0], (*op.result.shape, size))]
        if op.name == "permute":
            return [self.value("permute", operands[0], order=(*op.attrs["order"], len(op.result.shape)))]
        if (at := op.traits.mask_at) is not None:
            active = self._active(operands[0].shape)
            if op.mask:
                operands[at] = self.value("and", operands[at], active)
            else:
                operands += (
                    [active, self.const(0, op.result.dtype, active.shape)] if op.name == "load" else [active]
                )
        return self.copy(op, operands)

    def _carried(self, op: Op, values: Sequence[Value]) -> list[Value]:
        return [
            self._lifted(new, old) if old in self.varying else new for new, old in zip(values, op.results)
        ]

    def _loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        def iteration(*values: Value) -> list[Value]:
            return self._carried(op, self.inline(op.body, values))

        return self.loop(operands[:3], self._carried(op, operands[3:]), iteration, **op.attrs)

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        def arm(block: Block) -> list[Value]:
            return self._carried(op, self.inline(block))

        if not condition.shape:
            return self.branch(condition, *(functools.partial(arm, block) for block in op.regions))

        def nothing() -> list[Value]:
            return [self.const(0, result.dtype, (*result.shape, self.size)) for result in op.results]

        arms = []
        for block, taken in zip(op.regions, (condition, self.binary("xor", condition, True))):
            self.conditions.append(taken)
            anyone = self.value("reduce", self._active([self.size]), kind="or", axis=0)
            arms.append(self.branch(anyone, functools.partial(arm, block), nothing))
            self.conditions.pop()
        return [self.value("select", self.broadcast(condition, a.shape), a, b) for a, b in zip(*arms)]
