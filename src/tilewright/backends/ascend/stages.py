"""Finds the hints for pipelining that cost memory, or nothing, and buy no time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.timeline import UNKNOWN_TRIPS, Timeline
from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.notes import Note
from tilewright.onchip.planning import plan_function
from tilewright.onchip.report import MemoryReport


def idle_stages(program: Program, function: Function, multibuffer: bool) -> Iterator[Note]:
    """Each loop that asks for stages is modelled again with one fewer."""
    asking = [op for op in function.walk() if op.name == "for" and (op.attrs.get("num_stages") or 1) > 1]
    for loop in asking:
        stages = loop.attrs["num_stages"]
        if loop.trip_count is None and stages >= UNKNOWN_TRIPS:
            continue  # the model's loop is too short to tell
        fewer = plan_function(_with_stages(function, loop, stages - 1), program.target, multibuffer)
        if _cycles(Program(fewer, program.target)) <= _cycles(program):
            yield Note(f"{stages} stages save no modelled cycle over {stages - 1}", loop.loc)


def idle_copies(function: Function, memory: MemoryReport) -> Iterator[Note]:
    """A declared tile may have no buffer that can take turns, as an accumulator in L0C has none."""
    with_copies = {name for buffer in memory.buffers if buffer.copies > 1 for name in buffer.holds}
    for name, tile in function.attrs.get("tiles", {}).items():
        if tile["depth"] > 1 and name not in with_copies:
            yield Note(f"double_buffer gives '{name}' no second copy", function.loc)


def _cycles(program: Program) -> int:
    return Timeline(program.name, program.body).cycles


def _with_stages(function: Function, loop: Op, stages: int) -> Function:
    @as_pass
    def change(b: Rewriter, op: Op, operands: list[Value]) -> Sequence[Value]:
        return b.copy(replace(op, attrs=op.attrs | {"num_stages": stages}) if op is loop else op, operands)

    return change(function)
