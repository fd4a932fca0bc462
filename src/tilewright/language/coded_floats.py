"""The 8-bit floats that no back end knows: AMD's two, and Triton's float8e4b15. They travel as bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import Function, Op, PointerType, Rewriter, ScalarType, TileType, Value, types
from tilewright.language.context import building
from tilewright.language.math import abs, minimum, where
from tilewright.language.tensor import Tensor, cast


def lower_coded_floats(function: Function) -> Function:
    """Moves them as uint8, and computes with them in float32."""
    values = (*function.params, *(result for op in function.walk() for result in op.results))
    if all(_stored(value.dtype) is value.dtype for value in values):
        return function
    rewriter = _AsBytes()
    with building(rewriter):
        params = [TileType(_stored(p.dtype)) for p in function.params]
        return replace(function, body=rewriter.copy_region(function.body, params))


def _stored(dtype: Any) -> Any:
    if isinstance(dtype, PointerType) and dtype.element_ty in types.CODED_FLOATS:
        return PointerType(types.u8)
    return types.u8 if dtype in types.CODED_FLOATS else dtype


def _decoded(code: Tensor, dtype: ScalarType) -> Tensor:
    fraction, bias, bits = dtype.fp_mantissa_width, dtype.exponent_bias, cast(code, types.u32)
    size = bits & 127
    normal = cast((size << 23 - fraction) + (127 - bias << 23), types.fp32, bitcast=True)
    magnitude = where(size >> fraction != 0, normal, cast(size, types.fp32) * 2.0 ** (1 - bias - fraction))
    number = where(bits > 127, magnitude * -1, magnitude)
    return number if dtype is types.fp8e4b15 else where(bits == 128, math.nan, number)  # AMD's have no -0.0


def _encoded(x: Tensor, dtype: ScalarType) -> Tensor:
    """Rounds to nearest even, and saturates."""
    fraction, bias, bits = dtype.fp_mantissa_width, dtype.exponent_bias, cast(x, types.u32, bitcast=True)
    size, dropped, anchor = bits & 0x7FFFFFFF, 23 - fraction, 2.0 ** (24 - bias - fraction)
    normal = size - (127 - bias << 23) + (1 << dropped - 1) - 1 + (size >> dropped & 1) >> dropped
    subnormal = cast(abs(x) + anchor, types.u32, bitcast=True) & 127  # the sum lines its bits up
    code = minimum(where(size < 128 - bias << 23, subnormal, normal), 126 if dtype is types.fp8e4b15 else 127)
    signed = code | bits >> 24 & 128
    return cast(
        signed if dtype is types.fp8e4b15 else where(x != x, 128, where(code == 0, 0, signed)), types.u8
    )


class _AsBytes(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if (
            not any(v.dtype in types.CODED_FLOATS for v in (*op.operands, *op.results))
            and op.name != "bitcast"
        ):
            return self.copy(op, operands)
        if op.name == "bitcast":
            to = _stored(op.attrs["to"])
            return operands if operands[0].dtype == to else [self.value("bitcast", *operands, to=to)]
        if op.name == "abs":
            code = Tensor(operands[0])
            return [where((code == 128) & (op.result.dtype is not types.fp8e4b15), code, code & 127).value]
        if op.name == "const":
            return [_encoded(Tensor(self.const(op.attrs["value"], types.fp32)), op.result.dtype).value]
        if not op.traits.computes and op.name not in ("cast", "dot", "reduce", "scan", "sort", "print"):
            return self.copy(
                replace(op, attrs=op.attrs | {"to": tuple(map(_stored, op.attrs["to"]))})
                if "to" in op.attrs
                else op,
                operands,
            )
        wide = [self._number(new, old.dtype) for new, old in zip(operands, op.operands)]
        if op.name == "dot":  # bfloat16 holds every one of them, and has matrix units
            wide[:2] = [
                self.cast(x, types.fp16 if wide[2].dtype is types.fp16 else types.bf16) for x in wide[:2]
            ]
        results = wide if op.name == "cast" else self.copy(op, wide)
        return [self._as(x, old.dtype) for x, old in zip(results, op.results)]

    def _number(self, x: Value, dtype: Any) -> Value:
        return _decoded(Tensor(x), dtype).value if dtype in types.CODED_FLOATS else x

    def _as(self, x: Value, dtype: Any) -> Value:
        if dtype in types.CODED_FLOATS:
            return _encoded(cast(Tensor(x), types.fp32), dtype).value
        return self.cast(x, dtype)
