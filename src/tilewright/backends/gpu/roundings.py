"""Keeps an addition or a product that must be rounded by itself from becoming part of an fma."""

from __future__ import annotations

from tilewright.ir import Function, Op, Rewriter, Value, types
from tilewright.ir.rewriter import as_pass


def has_rounded_ops(function: Function) -> bool:
    return any(op.attrs.get("rounded") for op in function.walk())


@as_pass
def spell_roundings_in_ptx(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """ptxas fuses no instruction that names its rounding. Unlike libdevice's, these keep subnormals."""
    if not op.attrs.get("rounded"):
        return b.copy(op, operands)
    wide, register = (types.fp64, "d") if op.result.dtype is types.fp64 else (types.fp32, "f")
    text, constraints = f"{op.name}.rn.f{wide.bits} $0, $1, $2;", f"={register},{register},{register}"
    result = b.value(
        "ptx", *(b.cast(x, wide) for x in operands), text=text, constraints=constraints, pack=1, to=(wide,)
    )
    return [b.cast(result, op.result.dtype)]
