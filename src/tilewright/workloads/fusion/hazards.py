"""Checks that a fused kernel keeps its parts' order wherever they touch the same bytes, and drops needless stores."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from tilewright.analysis.spans import Array, Spans, Unknown
from tilewright.ir import Block, Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.passes.dead_code import remove_dead_code
from tilewright.workloads.fusion.launches import Launch, NotFused, may_clash
from tilewright.workloads.fusion.merging import STAGE, finished


def checked(launch: Launch) -> Function:
    """Two accesses may share bytes only within one visit of the block around both, and in the order of their stages."""
    order, guarded = launch.facts.order, set()
    for pair in itertools.combinations(launch.accesses, 2):
        first, second = sorted(pair, key=lambda op: op.attrs[STAGE])
        if first.attrs[STAGE] == second.attrs[STAGE] or not may_clash(launch, first, launch, second):
            continue
        block = _block_around(launch, first, second)
        ours, theirs = (launch.execution.lifted(launch.bytes(op), op, block) for op in (first, second))
        met = visitors(ours, theirs)
        if (
            met is None
            or (met[0] != met[1]).any()
            or (len(met[0]) and order.start[first] > order.start[second])
        ):
            raise NotFused(f"one program would overwrite what another needs of '{launch.array(first)}'")
        if len(met[0]) and launch.array(first) != launch.array(
            second
        ):  # a GPU orders only those of one argument
            guarded.add(second)
    return finished(launch.function, guarded)


def visitors(ours: Spans, theirs: Spans) -> tuple[Array, Array] | None:
    """The pairs of visits that meet. None if that is no function either way."""
    if (met := ours.visitors(theirs)) is not None:
        return met
    met = theirs.visitors(ours)
    return None if met is None else (met[1], met[0])


def _block_around(launch: Launch, first: Op, second: Op) -> Block:
    order = launch.facts.order
    ours, theirs = ([order.block_of[x] for x in (op, *order.ancestors(op))] for op in (first, second))
    return next(block for block in ours if block in theirs)


def without_needless_stores(launch: Launch, unwanted: Collection[str]) -> Function:
    """Drops the stores that nothing reads: to the arrays that are `unwanted` afterwards, or overwritten here."""
    needless = {op for op in launch.accesses if op.name == "store" and _is_needless(launch, op, unwanted)}

    @as_pass
    def drop(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
        return [] if op in needless else b.copy(op, operands)

    return remove_dead_code(drop(launch.function)) if needless else launch.function


def _is_needless(launch: Launch, store: Op, unwanted: Collection[str]) -> bool:
    order, others = launch.facts.order, list(launch.meeting(launch.place(store)))
    if any(op.traits.reads and order.may_follow(op, store) for op in others):
        return False
    if launch.array(store) in unwanted:
        return True
    later = [op for op in others if op.name == "store" and order.start[op] > order.start[store]]
    try:
        overwriting = [launch.bytes(op) for op in later if order.block_of[op] is order.block_of[store]]
        own = launch.bytes(store)
        return any(spans.exact and spans.covers(own) and _same_visits(own, spans) for spans in overwriting)
    except Unknown:
        return False


def _same_visits(ours: Spans, theirs: Spans) -> bool:
    met = visitors(ours, theirs)
    return met is not None and bool((met[0] == met[1]).all())
