"""Rewrites the IR until each op has one Triton spelling that keeps its operands' types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Function, Op, PointerType, Rewriter, TileType, Value, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.ir.ops import COMPARISONS
from tilewright.ir.rewriter import as_pass

# What Triton computes in 16-bit floats without promoting or refusing them.
_NARROW_ARITHMETIC = {"add", "sub", "mul", "abs", *COMPARISONS}
_BUILT_IN = {"reduce": ("add", "max", "min"), "scan": ("add", "mul")}


def legalize(function: Function) -> Function:
    return _Legalizer().run(function)


@as_pass
def without_tf32(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """TF32 is a permission on NVIDIA's GPUs, and other compilers refuse the word."""
    return b.copy(replace(op, attrs=op.attrs | {"precision": "ieee"}) if op.name == "dot" else op, operands)


@as_pass
def without_dependent_launch(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """Before sm_90, a launch starts when the one before it has ended."""
    return [] if op.name in ("launch.wait", "launch.dependents") else b.copy(op, operands)


def fit_dots(function: Function) -> Function:
    """Gives each dot an inner extent that the matrix units take. Run `pad_tiles` first."""
    return _DotFitter().run(function)


class _Legalizer(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if handler := getattr(self, f"_{op.name}", None):
            return handler(op, *operands)
        computes = op.traits.computes and is_narrow_float(operands[0].dtype)
        if computes and (operands[0].dtype.is_fp8() or op.name not in _NARROW_ARITHMETIC):
            return self._widened(op, operands)
        return self.copy(op, operands)

    def _widen(self, x: Value) -> Value:
        if x.dtype.bits >= 32:
            return x
        return self.cast(x, types.fp32 if x.dtype.is_floating() else types.i32)

    def _widened(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        return [self.cast(self.copy(op, [self._widen(x) for x in operands])[0], op.result.dtype)]

    def _wait(self, op: Op) -> list[Value]:
        return []  # Triton waits for a load where its value is used

    def _cast(self, op: Op, x: Value) -> list[Value]:
        ends = (x.dtype, op.attrs["to"])
        direct = all(t.is_floating() and t.bits <= 32 for t in ends) and not all(t.is_fp8() for t in ends)
        is_slow = ends == (types.fp8e4nv, types.bf16)  # Triton's way runs at a quarter of the rate
        if any(map(is_narrow_float, ends)) and (is_slow or not direct):
            return [self.cast(self.cast(x, types.fp32), ends[1])]
        return self.copy(op, [x])

    def _umulhi(self, op: Op, a: Value, b: Value) -> list[Value]:
        bits = a.dtype.bits
        if bits >= 32:
            return self.copy(op, [a, b])
        a, b = (self.cast(self.cast(x, types.integer_type(bits, signed=False)), types.u32) for x in (a, b))
        return [self.cast(self.binary("shr", self.value("mul", a, b), bits), op.result.dtype)]

    def _gather(self, op: Op, x: Value, index: Value) -> list[Value]:
        index, axis = self.cast(index, types.i32), op.attrs["axis"]
        if len(x.shape) > 1 and index.shape[axis] > x.shape[axis]:  # Triton 3.6 fails an assertion on these
            flat = self.const(0, types.i32, index.shape)
            for k, extent in enumerate(x.shape):
                along = index if k == axis else self.iota(index.shape, k)
                flat = self.value("add", self.binary("mul", flat, extent), along)
            lines = [self.reshape(v, [v.type.size]) for v in (x, flat)]
            return [self.reshape(self._gather(replace(op, attrs={"axis": 0}), *lines)[0], index.shape)]
        if x.dtype.is_ptr():
            (taken,) = self.copy(op, [self.value("bitcast", x, to=types.i64), index])
            return [self.value("bitcast", taken, to=x.dtype)]
        return self._widened(op, [x, index]) if x.dtype.is_bool() else self.copy(op, [x, index])

    def _reshape(self, op: Op, x: Value) -> list[Value]:
        if op.result.shape or not x.shape or x.dtype.is_ptr():
            return self.copy(op, [x])
        only = self._widen(self.reshape(x, [1]))  # older Tritons cannot reshape a tile into a scalar
        return [self.cast(self.value("reduce", only, kind="max", axis=0), x.dtype)]

    def _reduce(self, op: Op, x: Value) -> list[Value]:
        kind = op.attrs["kind"]
        if kind in _BUILT_IN[op.name]:
            return self._widened(op, [x])
        wide = self._widen(x)
        combine = self.region([TileType(wide.dtype)] * 2, lambda a, b: [self.value(kind, a, b)])
        combined = self.append(f"{op.name}_with", [wide], [combine], axis=op.attrs["axis"]).result
        return [self.cast(combined, x.dtype)]

    _scan = _reduce

    def _sort(self, op: Op, x: Value) -> list[Value]:
        return [x] if x.shape[-1] == 1 else self._widened(op, [x])

    def _dot(self, op: Op, a: Value, b: Value, acc: Value) -> list[Value]:
        total = acc if acc.dtype is types.fp16 and a.dtype is not types.bf16 and a.dtype.bits <= 16 else None
        total = total or self._widen(acc)
        if types.fp64 in (a.dtype, acc.dtype):
            a, b, total = (self.cast(x, types.fp64) for x in (a, b, total))
        if a.dtype.is_floating() or (a.dtype is types.i8 and total.dtype is types.i32):
            return [self.cast(self.copy(op, [a, b, total])[0], acc.dtype)]
        shape = (*a.shape, b.shape[-1])  # the matrix units take no other integers
        a = self.broadcast(self.reshape(self.cast(a, total.dtype), (*a.shape, 1)), shape)
        b = self.broadcast(self.reshape(self.cast(b, total.dtype), (*b.shape[:-2], 1, *b.shape[-2:])), shape)
        products = self.value("reduce", self.value("mul", a, b), kind="add", axis=len(shape) - 2)
        return [self.cast(self.value("add", total, products), acc.dtype)]

    def _atomic_cas(self, op: Op, pointer: Value, expected: Value, x: Value) -> list[Value]:
        if not x.dtype.is_floating():
            return self.copy(op, [pointer, expected, x])
        bits = types.integer_type(x.dtype.bits, signed=True)
        operands = [self.value("bitcast", v, to=bits) for v in (expected, x)]
        (old,) = self.copy(op, [self.value("bitcast", pointer, to=PointerType(bits)), *operands])
        return [self.value("bitcast", old, to=x.dtype)]

    def _for(self, op: Op, *operands: Value) -> list[Value]:
        dtype = operands[0].dtype
        if dtype in (types.i32, types.i64):
            return self.copy(op, operands)
        bounds = [self.cast(bound, types.i64) for bound in operands[:3]]  # Triton compares them as signed

        def body(index: Value, *carried: Value) -> list[Value]:
            return self.inline(op.regions[0], [self.cast(index, dtype), *carried])

        return self.loop(bounds, operands[3:], body, **op.attrs)

    def _while(self, op: Op, *initial: Value) -> list[Value]:
        """Python's loop tests one expression, so a longer test moves before the loop and to its end.

        Triton 3.6 drops a result that only the test uses, and then miscounts the tiles after it. So tiles go first.
        """
        test, body = op.regions
        plain = [len(o.results) == 1 and not (o.regions or o.has_effects or o.traits.reads) for o in test.ops]
        is_simple = all(plain) and len(plain) <= 8 and not any(v.shape for o in test.ops for v in o.operands)
        order = sorted(range(len(initial)), key=lambda k: not initial[k].shape)

        def stored(carried: Sequence[Value]) -> list[Value]:
            return [*(carried[k] for k in order), *([] if is_simple else self.inline(test, carried))]

        def taken(values: Sequence[Value]) -> list[Value]:
            return [value for _, value in sorted(zip(order, values), key=lambda pair: pair[0])]

        operands = stored(initial)
        carried_types = [v.type for v in operands]
        regions = [
            self.region(carried_types, lambda *vs: self.inline(test, taken(vs)) if is_simple else vs[-1:]),
            self.region(carried_types, lambda *vs: stored(self.inline(body, taken(vs)))),
        ]
        return taken(self.append("while", operands, regions, **op.attrs).results)


class _DotFitter(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name != "dot":
            return self.copy(op, operands)
        a, b, acc = operands
        factor, rank = (32 if a.dtype.bits == 8 else 16) // a.shape[-1], len(a.shape)
        if factor > 1:
            a, b = self._spread(a, rank - 1, factor), self._spread(b, rank - 2, factor)
        return [self.value("dot", a, b, acc, **op.attrs)]

    def _spread(self, x: Value, axis: int, factor: int) -> Value:
        """Puts `factor - 1` zeros after each element along `axis`."""
        before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        shape = (*before, extent, factor, *after)
        copies = self.broadcast(self.reshape(x, (*before, extent, 1, *after)), shape)
        is_first = self.binary("eq", self.iota(shape, axis + 1), 0)
        spread = self.value("select", is_first, copies, self.const(0, x.dtype, shape))
        return self.reshape(spread, (*before, extent * factor, *after))
