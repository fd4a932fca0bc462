"""Lets a launch start while the one before it still runs, and load meanwhile what neither of them writes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.analysis.flow import closure
from tilewright.analysis.footprint import footprint_of
from tilewright.ir import Function, Op, Rewriter, Value, constant_of


def staged_products(function: Function) -> list[Op]:
    """The outermost loops that hold a product. Their programs take much of a multiprocessor's shared memory."""
    return [op for op in function.body.ops if op.regions and any(inner.name == "dot" for inner in op.walk())]


def announce(function: Function, is_late: bool) -> Function:
    """The next launch may start once every program of this one has; or, late, has got through its staged products."""
    ops = function.body.ops
    at = max((ops.index(loop) + 1 for loop in staged_products(function) if is_late), default=0)
    return _reordered(function, [*ops[:at], Op("launch.dependents", [], loc=function.loc), *ops[at:]])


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
    wait = Op("launch.wait", [], {"constant": tuple(sorted(constant))}, loc=function.loc)
    return _reordered(function, [*before, wait, *after])


def always_waits(function: Function) -> bool:
    """Whether it cannot end before the launch before it. One waiting program sees to that."""
    firsts = [
        op.regions[0] for op in function.body.ops if op.name == "if" and _is_first_program(op.operands[0])
    ]
    return any(op.name == "launch.wait" for block in (function.body, *firsts) for op in block.ops)


def _is_first_program(condition: Value) -> bool:
    op = condition.made_by("eq")
    return bool(op and op.operands[0].made_by("program_id") and constant_of(op.operands[1]) == 0)


def _reordered(function: Function, ops: list[Op]) -> Function:
    return Rewriter().run(replace(function, body=replace(function.body, ops=ops)))
