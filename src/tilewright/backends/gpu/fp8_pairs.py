"""Widens FP8 that was loaded in pairs, two lanes at a time. LLVM would move each byte by itself."""

from __future__ import annotations

from tilewright.ir import Op, Rewriter, Value, constant_of, types
from tilewright.ir.rewriter import as_pass

_TEXT = (
    "{{ .reg .b32 bytes; .reg .b16 half<2>; prmt.b32 bytes, $1, 0, 0x3120; mov.b32 {{half0, half1}}, bytes; "
    "cvt.rn.f16x2.e4m3x2 $0, half{}; }}"
)


@as_pass
def unpack_fp8_pairs(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    is_widening = op.name == "cast" and (operands[0].dtype, op.result.dtype) == (types.fp8e4nv, types.fp16)
    bits = op.operands[0].made_by("bitcast") if is_widening and op.result.shape else None
    narrowed = bits and bits.operands[0].made_by("cast")
    if not narrowed or (pairs := narrowed.operands[0]).dtype not in (types.i16, types.u16):
        return b.copy(op, operands)
    shift = pairs.made_by("shr")
    is_high = shift is not None and constant_of(shift.operands[1]) == 8
    source = b.new[shift.operands[0] if shift and is_high else pairs]
    return [
        b.value("ptx", source, text=_TEXT.format(int(is_high)), constraints="=r,r", pack=2, to=(types.fp16,))
    ]
