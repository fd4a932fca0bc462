"""Constant exponents that need no logarithm. The results keep to the error and the edge cases of `pow`."""

from __future__ import annotations

import math

from tilewright.ir import Op, Rewriter, Value, constant_of
from tilewright.ir.rewriter import as_pass


@as_pass
def expand_small_powers(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    exponent = constant_of(operands[1]) if op.name == "pow" else None
    if exponent is None or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return b.copy(op, operands)
    x, size = operands[0], abs(exponent)

    def inverted(y: Value) -> Value:
        return b.value("div", b.const(1.0, y.dtype, y.shape), y) if exponent < 0 else y

    if size == 0.5:  # the root of -0 is 0, and that of -inf is inf
        magnitude = b.value("select", b.binary("eq", x, -math.inf), b.value("abs", x), x)
        return [inverted(b.value("abs", b.value("sqrt", magnitude)))]
    x = inverted(x)  # first, or a power that overflows would give 0 for a subnormal result
    square = b.value("mul", x, x)
    return [x if size == 1 else square if size == 2 else b.value("mul", square, x if size == 3 else square)]
