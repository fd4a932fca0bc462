"""Moves arithmetic out of the loops that don't change it."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir import Block, Function, Op, Rewriter, Value


def hoist_scalars(function: Function) -> Function:
    """No op of the IR traps, so this also moves divisions, which LLVM leaves."""
    function = Rewriter().run(function)
    hoist(function.body)
    return function


def hoist(block: Block, also: Callable[[Op], bool] = lambda op: False) -> None:
    """Changes the block in place. `also` picks other ops that may move."""
    ops: list[Op] = []
    for op in block.ops:
        for region in op.regions:
            hoist(region, also)
        if op.traits.loop:
            inside: set[Value] = set(op.body.params)
            for inner in list(op.body.ops):
                is_scalar = inner.traits.evaluate and not any(
                    v.shape for v in (*inner.operands, *inner.results)
                )
                if (is_scalar or also(inner)) and all(inside.isdisjoint(x.operands) for x in inner.walk()):
                    op.body.ops.remove(inner)
                    ops.append(inner)
                else:
                    inside.update(inner.results)
        ops.append(op)
    block.ops = ops
