"""Atomics. A store can add; for anything else the programs take turns on one core, which then needs no lock."""

from __future__ import annotations

from tilewright.analysis.lanes import long_axes
from tilewright.backends.ascend.lowering import transfers
from tilewright.backends.ascend.lowering.context import Index, label
from tilewright.backends.ascend.lowering.selects import SelectLowering
from tilewright.ir import Op, Value, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.onchip.steps import Ref

_ADDED_BY_A_STORE = (types.fp32, types.fp16, types.bf16, types.i32, types.i16)
_ALONE = (
    "the programs run one after another on one core, as only an add whose old value is unused is atomic there"
)


def lower(c: SelectLowering, op: Op) -> Ref | None:
    """Returns the old values, if they are used."""
    result = op.result
    if op.attrs.get("kind") == "add" and result.dtype in _ADDED_BY_A_STORE and not c.facts.uses.count(result):
        transfers.store(c, op)
        return None
    old = c.allocate(label(result), result.dtype, result.shape)

    def one_lane(index: Index) -> None:
        def update() -> list[Value]:
            now = transfers.fetch(c, op, index)
            transfers.store_lane(c, op, index, _updated(c, op, now, index), alone=True, note=_ALONE)
            return [now]

        kept = c.lane(op.mask, index) if op.mask else c.number(True, types.i1)
        (found,) = c.branch(kept, update, lambda: [c.number(0, result.dtype)])
        c.put(old, c.position(old, result.shape, index), found)

    c.each(result.shape, long_axes(result.shape), one_lane, note="scalar loop (atomic)")
    return old


def _updated(c: SelectLowering, op: Op, now: Value, index: Index) -> Value:
    given, kind, dtype = c.lane(op.operands[1], index), op.attrs.get("kind"), now.dtype

    def bits(x: Value) -> Value:
        return c.value("bitcast", x, to=types.integer_type(dtype.bits, signed=True))

    def in_order(x: Value) -> Value:
        return c.value("xor", x, c.binary("and", c.binary("shr", x, 31), 2**31 - 1))

    if op.name == "atomic_cas":
        return c.value("select", c.value("eq", bits(now), bits(given)), c.lane(op.operands[2], index), now)
    if kind == "xchg":
        return given
    if kind in ("max", "min") and dtype is types.fp32:
        wins = c.value("gt" if kind == "max" else "lt", in_order(bits(given)), in_order(bits(now)))
        return c.value("select", wins, given, now)
    wide = types.fp32 if is_narrow_float(dtype) else dtype
    return c.cast(c.value(op.attrs["kind"], c.cast(now, wide), c.cast(given, wide)), dtype)
