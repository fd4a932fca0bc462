"""Checks that a function is well formed."""

from __future__ import annotations

from tilewright.errors import CompileError
from tilewright.ir.nodes import Block, Function, Value
from tilewright.ir.traits import OPS


def verify(function: Function) -> None:
    """Raises CompileError unless each value is defined once, before its uses, with its op's type."""
    names = [p.name for p in function.params]
    if len(set(names)) != len(names) or any(p.shape or not p.name for p in function.params):
        raise CompileError("invalid IR: parameters must be scalars with distinct names", function.loc)
    _verify_block(function.body, set(), set())


def _verify_block(block: Block, visible: set[Value], ever: set[Value]) -> None:
    own: list[Value] = []

    def define(values: list[Value]) -> None:
        if not ever.isdisjoint(values):
            raise CompileError(f"invalid IR: one of {values} is defined twice")
        ever.update(values)
        visible.update(values)
        own.extend(values)

    define(block.params)
    for op in block.ops:
        if op.name not in OPS:
            raise CompileError(f"invalid IR: unknown operation '{op.name}'", op.loc)
        if not visible.issuperset(op.operands):
            raise CompileError(f"invalid IR: {op.name} uses a value that is not defined here", op.loc)
        for region in op.regions:
            _verify_block(region, visible, ever)
        if op.traits.infer(op) != [r.type for r in op.results] or any(r.op is not op for r in op.results):
            raise CompileError(f"invalid IR: the results of {op.name} break its type rule", op.loc)
        define(op.results)
    if not visible.issuperset(block.yields):
        raise CompileError("invalid IR: a block yields a value that is not defined there")
    visible.difference_update(own)
