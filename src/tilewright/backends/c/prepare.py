"""The passes that run before C is generated."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Function, Op, Rewriter, Value, constant_of, splat_source, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.passes import run_passes
from tilewright.passes.carried import carry_offsets
from tilewright.passes.narrow_floats import widen_float_arithmetic
from tilewright.passes.simplify import simplify

_MEANINGLESS_HERE = ("barrier", "wait", "assume", "assert")


def prepare(function: Function, fuse: bool = True) -> Function:
    """With `fuse`, `x + dot(a, b)` accumulates onto x, which rounds differently."""
    narrow = [dtype for dtype in types.SCALAR_TYPES if is_narrow_float(dtype)]
    return run_passes(
        function,
        lambda f: _Stripper().run(f),
        simplify,
        carry_offsets,
        functools.partial(widen_float_arithmetic, dtypes=narrow),
        lambda f: _Reshaper(f, fuse).run(f),
        simplify,
    )


class _Stripper(Rewriter):
    """Drops what only a GPU, an NPU or the interpreter acts on."""

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "hint" or op.name in _MEANINGLESS_HERE:
            return operands[: len(op.results)]
        attrs = {name: value for name, value in op.attrs.items() if name not in ("tag", "space", "depth")}
        return self.copy(replace(op, attrs=attrs), operands)


class _Reshaper(Rewriter):
    """Puts products and pointers into the forms that the emitter is best at."""

    def __init__(self, function: Function, fuse: bool) -> None:
        super().__init__()
        self.fuse = fuse
        self.uses = Counter(
            v for op in function.walk() for v in (*op.operands, *(y for r in op.regions for y in r.yields))
        )

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "dot":
            operands = [self.cast(value, op.result.dtype) for value in operands]
        if op.name == "add" and self.fuse:
            for k in (0, 1):
                product = operands[k].made_by("dot")
                is_alone = product and self.uses[op.operands[k]] == 1 and product in self.block.ops[-32:]
                if product and is_alone and constant_of(product.operands[2]) == 0:
                    return [self.value("dot", *product.operands[:2], operands[1 - k], **product.attrs)]
        if op.name == "addptr" and op.result.shape and (earlier := operands[0].made_by("addptr")):
            first, second = splat_source(earlier.operands[1]), splat_source(operands[1])
            if first and second:  # an unrolled loop would otherwise recompute the whole chain at each access
                step = self.value("add", self.cast(first, types.i64), self.cast(second, types.i64))
                return [self.binary("addptr", earlier.operands[0], step)]
        return self.copy(op, operands)
