"""Makes integer atomics of a float max or min, which orders the floats by their bits."""

from __future__ import annotations

from tilewright.ir import Op, PointerType, Rewriter, Value, types
from tilewright.ir.rewriter import as_pass


@as_pass
def order_float_atomics(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """Positive floats are in the order of signed integers, and negative ones against that of unsigned ones."""
    kind = op.attrs["kind"] if op.name == "atomic" else None
    if kind not in ("max", "min") or op.result.dtype not in (types.fp32, types.fp64):
        return b.copy(op, operands)
    pointer, x, *mask = operands

    def update(signed: bool, kind: str, lanes: Value) -> Value:
        word = types.integer_type(x.dtype.bits, signed)
        given = [b.value("bitcast", pointer, to=PointerType(word)), b.value("bitcast", x, to=word)]
        old = b.value(
            "atomic", *given, b.value("and", lanes, *mask) if mask else lanes, **op.attrs | {"kind": kind}
        )
        return b.value("bitcast", old, to=x.dtype)

    bits = b.value("bitcast", x, to=types.integer_type(x.dtype.bits, signed=True))
    positive = b.binary("ge", bits, 0)
    olds = (
        update(True, kind, positive),
        update(False, "min" if kind == "max" else "max", b.binary("lt", bits, 0)),
    )
    return [b.value("select", positive, *olds)]
