"""From simplified IR to steps on storages that have addresses. `program.py` then adds the events."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.analysis.facts import Facts
from tilewright.backends.ascend.legalize import legalize
from tilewright.backends.ascend.lowering import lower
from tilewright.backends.ascend.lowering.picking import is_in_rows
from tilewright.ir import Block, Function, types
from tilewright.notes import Note
from tilewright.onchip.plan import plan_memory
from tilewright.onchip.planning import Planned, capacities, with_plain_offsets
from tilewright.passes import run_passes
from tilewright.passes.broadcasts import delay_broadcasts
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.fuse_dots import fuse_dots
from tilewright.passes.slices import expand_slices
from tilewright.passes.views import expand_views
from tilewright.targets import ChipTarget


def plan(function: Function, target: ChipTarget, multibuffer: bool) -> Planned:
    legal = run_passes(
        function,
        expand_views,
        with_plain_offsets,
        partial(_with_slices_in_rows, target=target),
        delay_broadcasts,
        *[fuse_dots] * function.attrs.get("enable_fp_fusion", True),
        partial(legalize, target=target),
        remove_dead_code,
    )
    body, capacity = lower(legal, target, multibuffer), capacities(function, target)
    report = plan_memory(function.name, body, target.name, capacity, target.alignment, multibuffer)
    return Planned(function, body, replace(report, refusal=_refusal(function, body)))


def _with_slices_in_rows(function: Function, target: ChipTarget) -> Function:
    facts = Facts(function)
    return expand_slices(function, lambda op: is_in_rows(op, facts.ranges, target.alignment))


def _refusal(function: Function, body: Block) -> Note | None:
    """A float64 argument is fine if it is only ever rounded to float32, as the host does that."""
    for param in body.params:
        if getattr(param.dtype, "element_ty", None) is types.fp64:
            return Note(f"Ascend has no float64, the type of '{param.name}'", function.loc)
    for op in body.walk():
        if op.attrs.get("to") is types.fp32 and op.operands[0] in body.params:
            continue
        dtypes = [x.dtype for x in (*op.operands, *op.results, *getattr(op, "refs", ()))]
        if types.fp64 in dtypes:
            return Note("Ascend has no float64; compute in float32", op.loc)
        if op.name == "rem" and op.result.dtype.is_floating():
            return Note("Ascend has no exact remainder of floats; use x - tl.floor(x / y) * y", op.loc)
    return None
