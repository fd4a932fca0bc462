"""Keeps 8-bit and 16-bit integer arithmetic in 32 bits, where LLVM cannot narrow it again.

LLVM packs pairs of 16-bit lanes into instructions such as `add.s16x2`. Where one half of such a pair is
known, ptxas for sm_90 can drop the instruction's constant operand, and the result is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import ElementType, Function, Op, Rewriter, TileType, Value, constant_of, types
from tilewright.ir.traits import define

_PACKABLE = {"add", "sub", "mul", "min", "max", "abs", "quot", "rem"}


@define("gpu.opaque", lambda op, x: x, elementwise=True, moves=True)
def _opaque(op: Op) -> list[TileType]:
    """gpu.opaque(x): x, an i32, with its history hidden from LLVM."""
    return [op.operands[0].type]


def widen_short_integers(function: Function) -> Function:
    return _Widener().run(function)


def _is_short(dtype: ElementType) -> bool:
    return dtype.kind in ("int", "uint") and dtype.bits < 32


class _Widener(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "cast" and operands[0].dtype.kind in ("int", "uint"):
            x, to = operands[0], op.result.dtype
            if to.kind in ("int", "uint") and _is_short(x.dtype) != _is_short(to):
                return [self.cast(self._opaque(x), to)]
        if op.name in _PACKABLE | {"reduce", "scan"} and _is_short(op.result.dtype):
            (wide,) = self.copy(op, [self._opaque(x) for x in operands])
            return [self.cast(self._opaque(wide), op.result.dtype)]
        return self.copy(op, operands)

    def _opaque(self, x: Value) -> Value:
        """Its value as an i32, or its low 32 bits."""
        number = constant_of(x)
        if number is not None:
            return self.const(number, types.i32, x.shape)
        return self.value("gpu.opaque", self.cast(x, types.i32))
