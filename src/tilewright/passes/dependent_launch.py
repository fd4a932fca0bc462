"""Lets a launch start while the one before it still runs, and load meanwhile what neither of them writes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.analysis.flow import closure
from tilewright.analysis.footprint import footprint_of
from tilewright.ir import Function, Op, Rewriter, Value


def announce_early(function: Function) -> Function:
    """The next launch may start once every program of this one has."""
    return _reordered(function, [Op("launch.dependents", [], loc=function.loc), *function.body.ops])


def wait_late(function: Function, constant: Collection[str], most_bytes: int) -> Function:
    """Before its wait, the kernel only loads through the `constant` parameters, and at most so many bytes."""
    footprint, ready, loads = footprint_of(function), set[Value](function.params), []
    for op in function.body.ops:
        if op.name == "assert":  # it may guard the loads that follow
            break
        if op.regions or op.has_effects or not ready.issuperset(op.operands):
            continue
        if op.traits.reads:
            size = op.result.type.size * op.result.dtype.itemsize
            if op.attrs.get("volatile") or size > most_bytes or not footprint.through(op) <= set(constant):
                continue
            loads.append(op)
            most_bytes -= size
        elif op.name == "ptx" and "[" in op.attrs["text"]:
            continue
        ready.update(op.results)
    early = closure(loads, lambda op: [x.op for x in op.operands if x.op])
    before, after = ([op for op in function.body.ops if (op in early) == side] for side in (True, False))
    return _reordered(function, [*before, Op("launch.wait", [], loc=function.loc), *after])


def always_waits(function: Function) -> bool:
    return any(op.name == "launch.wait" for op in function.body.ops)


def _reordered(function: Function, ops: list[Op]) -> Function:
    return Rewriter().run(replace(function, body=replace(function.body, ops=ops)))
