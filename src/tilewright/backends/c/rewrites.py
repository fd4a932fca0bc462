"""Puts the IR into the forms that the C emitters are best at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.ir import ElementType, Function, Op, Rewriter, Value, splat_source, types
from tilewright.ir.rewriter import as_pass


@as_pass
def strip_hints(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """Drops what only a GPU, an NPU or the interpreter acts on."""
    if op.name in ("hint", "barrier", "wait", "assume", "assert"):
        return operands[: len(op.results)]
    attrs = {name: value for name, value in op.attrs.items() if name not in ("tag", "space", "depth")}
    return b.copy(replace(op, attrs=attrs), operands)


def widen_dot_operands(function: Function, operand_type: Callable[[Op], ElementType]) -> Function:
    def widen(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
        if op.name == "dot":
            operands[:2] = [b.cast(x, operand_type(op)) for x in operands[:2]]
        return b.copy(op, operands)

    return as_pass(widen)(function)


@as_pass
def join_pointer_steps(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """An unrolled loop would otherwise recompute its whole chain of steps at each access."""
    if op.name == "addptr" and op.result.shape and (earlier := operands[0].made_by("addptr")):
        first, second = splat_source(earlier.operands[1]), splat_source(operands[1])
        if first and second:
            step = b.value("add", b.cast(first, types.i64), b.cast(second, types.i64))
            return [b.binary("addptr", earlier.operands[0], step)]
    return b.copy(op, operands)
