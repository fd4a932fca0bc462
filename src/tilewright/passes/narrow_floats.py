"""Does the arithmetic of narrow floats in fp32, for targets that can only store and convert them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.ir import ElementType, Function, Op, Rewriter, Value, types


def widen_float_arithmetic(function: Function, dtypes: Collection[ElementType]) -> Function:
    """Each result is rounded back, so values stay the same. A `dot` keeps its operands as they are."""
    return _Widener(dtypes).run(function)


class _Widener(Rewriter):
    def __init__(self, dtypes: Collection[ElementType]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def _wide(self, value: Value) -> Value:
        return self.cast(value, types.fp32) if value.dtype in self.dtypes else value

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "cast" and operands[0].dtype in self.dtypes and op.result.dtype is not types.fp32:
            return [self.cast(self._wide(operands[0]), op.result.dtype)]
        if op.name == "cast" and op.result.dtype in self.dtypes:
            return self.copy(op, [self.cast(operands[0], types.fp32)])
        if op.name == "dot":
            operands = [*operands[:2], self._wide(operands[2])]
        elif op.traits.computes or op.name in ("reduce", "scan", "sort"):
            operands = [self._wide(value) for value in operands]
        return [self.cast(new, old.dtype) for new, old in zip(self.copy(op, operands), op.results)]
