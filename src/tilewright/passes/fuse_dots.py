"""Lets `x + dot(a, b)` accumulate onto x, which rounds differently: `enable_fp_fusion=False` forbids it."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.uses import Uses
from tilewright.ir import Function, Op, Rewriter, Value, constant_of

_FURTHEST = 32  # ops that a product may move, with its operands staying alive meanwhile


def fuse_dots(function: Function) -> Function:
    has_dot = any(op.name == "dot" for op in function.walk())
    return _Fuser(Uses(function.body)).run(function) if has_dot else function


class _Fuser(Rewriter):
    def __init__(self, uses: Uses) -> None:
        super().__init__()
        self.uses = uses

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for k in (0, 1) if op.name == "add" and not op.attrs.get("rounded") else ():
            product = operands[k].made_by("dot")
            is_alone = self.uses.count(op.operands[k]) == 1 and product in self.block.ops[-_FURTHEST:]
            if product and is_alone and constant_of(product.operands[2]) == 0:
                return [self.value("dot", *product.operands[:2], operands[1 - k], **product.attrs)]
        return self.copy(op, operands)
