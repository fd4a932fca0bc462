"""Gives the IR's results where Triton leaves them undefined: x // 0, long shifts, casts out of range."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.flow import feeding
from tilewright.ir import Function, Op, Rewriter, Value, constant_of, splat_source, types
from tilewright.ir.arithmetic import is_narrow_float


def guard_edge_cases(function: Function) -> Function:
    return _Guards(_written_values(function)).run(function)


def _written_values(function: Function) -> set[Value]:
    """The values that flow into memory, unlike those that only form addresses, masks and conditions."""
    roots: list[Value] = []
    for op in function.walk():
        if op.traits.writes:
            roots += op.operands[1 : op.traits.mask_at]
        elif op.name in ("print", "ptx_effect") or (op.regions and not op.traits.control):
            roots += [*op.operands, *(v for region in op.regions for v in region.yields)]
    return feeding(
        function.body, roots, lambda op: filter(None, [op.other]) if op.traits.accesses else op.operands
    )


def _is_positive(x: Value) -> bool:
    if op := x.made_by("mul", "cast"):
        return all(map(_is_positive, op.operands))
    return bool(x.made_by("num_programs")) or (constant_of(x) or 0) > 0


class _Guards(Rewriter):
    def __init__(self, written: set[Value]) -> None:
        super().__init__()
        self.written = written

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        handler = getattr(self, f"_{op.name}", None)
        guarded = handler(op, *operands) if handler else None
        return self.copy(op, operands) if guarded is None else guarded

    def _where(self, condition: Value, x: Value, otherwise: int) -> Value:
        return self.value("select", condition, x, self.const(otherwise, x.dtype, x.shape))

    def _quot(self, op: Op, a: Value, b: Value) -> list[Value] | None:
        if a.dtype.is_floating():
            return [self.value("rem", a, b, precise=True)]
        if constant_of(b) not in (None, 0, -1):
            return None
        if constant_of(b) is None and splat_source(b) and op.result not in self.written:
            return None  # a guard would hide from Triton that `offsets % n` is contiguous
        usual = self.binary("ne", b, 0)
        if b.dtype.is_int_signed():
            usual = self.value("and", usual, self.binary("ne", b, -1))
        result = self.value(op.name, a, self._where(usual, b, 1))
        return [result if op.name == "rem" else self.value("select", usual, result, self.value("mul", a, b))]

    _rem = _quot

    def _shl(self, op: Op, a: Value, count: Value) -> list[Value] | None:
        bits = a.dtype.bits
        if constant_of(count) in range(bits):
            return None
        fits = self.binary("lt", self.cast(count, types.integer_type(bits, signed=False)), bits)
        shifted = self.value(op.name, a, self._where(fits, count, bits - 1))
        return [shifted if op.name == "shr" and a.dtype.is_int_signed() else self._where(fits, shifted, 0)]

    _shr = _shl

    def _cast(self, op: Op, x: Value) -> list[Value] | None:
        to = op.attrs["to"]
        if not x.dtype.is_floating() or to.kind not in ("int", "uint"):
            return None
        x = self.cast(x, types.fp32) if is_narrow_float(x.dtype) else x
        x = self.binary("max", self._where(self.value("eq", x, x), x, 0), to.lowest)
        if to.bits <= x.dtype.fp_mantissa_width:
            return [self.cast(self.binary("min", x, to.highest), to)]
        return [self._where(self.binary("lt", x, to.highest + 1), self.cast(x, to), to.highest)]

    def _gather(self, op: Op, x: Value, index: Value) -> list[Value]:
        last = min(x.shape[op.attrs["axis"]] - 1, index.dtype.highest)
        return self.copy(op, [x, self.binary("min", self.binary("max", index, 0), last)])

    def _atomic(self, op: Op, pointer: Value, x: Value, mask: Value | None = None) -> list[Value] | None:
        return [self._where(mask, self.copy(op, [pointer, x, mask])[0], 0)] if mask else None

    def _for(self, op: Op, start: Value, stop: Value, step: Value, *initial: Value) -> list[Value]:
        if not constant_of(step) and not _is_positive(step):
            stop = self.value("select", self.binary("gt", step, 0), stop, start)
            step = self.binary("max", step, 1)
        return self.copy(op, [start, stop, step, *initial])
