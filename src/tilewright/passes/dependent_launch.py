"""Lets a launch start while the one before it still runs, and load meanwhile what neither of them writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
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

    def may_come_early(op: Op) -> bool:
        if op.traits.reads and not op.has_effects:
            is_constant = not op.attrs.get("volatile") and footprint.through(op) <= set(constant)
            return is_constant and _bytes_of(op) <= most_bytes
        return not op.has_effects and not (op.name == "ptx" and "[" in op.attrs["text"])

    for op in function.body.ops:
        if op.name == "assert":  # it may guard the loads that follow
            break
        if not op.regions and ready.issuperset(op.operands) and may_come_early(op):
            ready.update(op.results)
            if op.traits.reads:
                loads.append(op)
                most_bytes -= _bytes_of(op)
    early = closure(loads, lambda op: [x.op for x in op.operands if x.op])
    before, after = ([op for op in function.body.ops if (op in early) == side] for side in (True, False))
    wait = Op("launch.wait", [], {"constant": tuple(sorted(constant))}, loc=function.loc)
    return _reordered(function, [*before, *(_sunk(wait, after, may_come_early) or [wait, *after])])


def _bytes_of(load: Op) -> int:
    return load.result.type.size * load.result.dtype.itemsize


def _sunk(wait: Op, ops: list[Op], may_come_early: Callable[[Op], bool]) -> list[Op] | None:
    """Where a program goes through items of work, it looks up the first before it waits. Later waits return at once."""

    def first_late(ops: list[Op]) -> int:
        return next((k for k, op in enumerate(ops) if not all(map(may_come_early, op.walk()))), len(ops))

    # An announcement stays behind the wait, as the next launch may count on that.
    waiting = [wait, *itertools.takewhile(lambda op: op.name == "launch.dependents", ops)]
    ops = ops[len(waiting) - 1 :]
    if (at := first_late(ops)) == len(ops) or (loop := ops[at]).name != "for":
        return None
    body, is_pipelined = loop.body.ops, loop.attrs.get("num_stages") or loop.attrs.get("flatten")
    cut = first_late(body)
    lookups, work = body[:cut], body[cut:]
    if is_pipelined or not any(op.traits.reads for op in lookups) or not any(op.traits.loop for op in work):
        return None
    inside = replace(loop.body, ops=[*lookups, *map(replace, waiting), *work])
    return [*ops[:at], replace(loop, regions=[inside]), *waiting, *ops[at + 1 :]]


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
