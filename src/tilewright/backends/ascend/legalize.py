"""Rewrites the IR in terms of the operations and types that a target's record lists."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.analysis.lanes import long_axes
from tilewright.backends.ascend.expansions import EXPANSIONS, Formula
from tilewright.ir import OPS, Function, Op, Rewriter, ScalarType, Value, constant_of, types
from tilewright.ir.arithmetic import identity_of, is_narrow_float
from tilewright.passes.slices import along
from tilewright.targets import ChipTarget

_EXTREMES = ("max", "min", "max_nan", "min_nan")
_SIGNLESS = ("add", "sub", "mul", "and", "or", "xor", "umulhi")  # of uint32, by int32 instructions
_MOST_SCANNED = 4096  # lanes, up to which a scan may take the room of three more tiles


def legalize(function: Function, target: ChipTarget) -> Function:
    return _Legalizer(target).run(function)


class _Legalizer(Rewriter):
    def __init__(self, target: ChipTarget) -> None:
        super().__init__()
        self.target = target

    def _has(self, instruction: str, dtype: Any) -> bool:
        return dtype.name in self.target.vector_ops.get(instruction, ())

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.elementwise:
            return [self._elementwise(op.name, *operands, **op.attrs)]
        if op.name in ("reduce", "scan"):
            return [self._along_axis(op.name, operands[0], **op.attrs)]
        if op.name == "dot":
            return [self._dot(*operands, **op.attrs)]
        return self.copy(op, operands)

    def _dot(self, *operands: Value, **attrs: Any) -> Value:
        a, b, acc = operands
        wide = types.fp32 if is_narrow_float(acc.dtype) else acc.dtype
        if a.dtype.is_fp8():
            a, b = self._cast(a, wide), self._cast(b, wide)
        total = self._cast(acc, wide)
        if 1 in b.shape[-2:] or a.shape[-2] == 1:  # a vector is no work for a matrix unit
            shape = (*a.shape, b.shape[-1])
            left = self.broadcast(self.reshape(self._cast(a, wide), (*a.shape, 1)), shape)
            right = self.broadcast(
                self.reshape(self._cast(b, wide), (*b.shape[:-2], 1, *b.shape[-2:])), shape
            )
            products = self._along_axis(
                "reduce", self.value("mul", left, right), kind="add", axis=len(shape) - 2
            )
            return self._cast(self.value("add", total, products), acc.dtype)
        return self._cast(self.value("dot", a, b, total, **attrs), acc.dtype)

    def _along_axis(self, name: str, x: Value, **attrs: Any) -> Value:
        dtype, kind = x.dtype, attrs["kind"]
        x = self._cast(x, types.fp32) if is_narrow_float(dtype) else x
        if name == "reduce" and kind in _EXTREMES and dtype.is_floating() and self._has(kind, x.dtype):
            x = self._elementwise("select", self._is_number(x), x, identity_of(kind, x.dtype))
        is_short = x.type.size <= _MOST_SCANNED and long_axes(x.shape)[-1:] == [attrs["axis"]]
        if name == "scan" and is_short and kind in ("add", "mul") and self._has(kind, x.dtype):
            return self._cast(self._doubling_scan(x, kind, attrs["axis"]), dtype)
        return self._cast(self.value(name, x, **attrs), dtype)

    def _doubling_scan(self, x: Value, kind: str, axis: int) -> Value:
        """Each round takes in the lanes from twice as far back."""
        lanes, neutral = (
            self.arange(x.shape[axis]),
            self.const(-0.0 if kind == "add" else 1, x.dtype, x.shape),
        )
        for distance in (1 << k for k in range((x.shape[axis] - 1).bit_length())):
            earlier = self.value(
                "gather", x, along(self, self.binary("sub", lanes, distance), axis, x.shape), axis=axis
            )
            is_first = along(self, self.binary("lt", lanes, distance), axis, x.shape)
            x = self.value(kind, x, self.value("select", is_first, neutral, earlier))
        return x

    def _of_integers(self, name: str, a: Value, b: Value) -> Value | None:
        """What the vector unit lacks for a tile of integers, in terms of what it has."""
        emit, dtype, number = self._elementwise, a.dtype, constant_of(b)
        if OPS[name].compares and dtype in (types.i8, types.u8, types.i16):
            return emit(name, *(self._cast(x, types.fp32 if dtype.bits > 8 else types.fp16) for x in (a, b)))
        if dtype is types.i32 and name == "xor":
            return emit("sub", emit("or", a, b), emit("and", a, b))
        if (
            dtype is types.i32
            and name in ("quot", "rem")
            and number
            and number > 1
            and number.bit_count() == 1
        ):
            whole = emit(
                "shr", emit("add", a, emit("and", emit("shr", a, 31), number - 1)), number.bit_length() - 1
            )
            return whole if name == "quot" else emit("sub", a, emit("mul", whole, number))
        is_shift = name in ("shl", "shr") and number in range(1, 32)
        if dtype is not types.u32 or not (is_shift or name in _SIGNLESS):
            return None
        x, y = self._cast(a, types.i32), self._cast(b, types.i32)
        if name == "umulhi":
            return self._cast(self._high_product(x, y), dtype)
        result = emit(name, x, y)
        return self._cast(emit("and", result, (1 << 32 - number) - 1) if name == "shr" else result, dtype)

    def _high_product(self, x: Value, y: Value) -> Value:
        """From the products of 16-bit halves."""
        emit = self._elementwise

        def low(n: Value) -> Value:
            return emit("and", n, 0xFFFF)

        def high(n: Value) -> Value:
            return low(emit("shr", n, 16))

        first = emit("add", emit("mul", high(x), low(y)), high(emit("mul", low(x), low(y))))
        second = emit("add", emit("mul", low(x), high(y)), low(first))
        return emit("add", emit("add", emit("mul", high(x), high(y)), high(first)), high(second))

    def _is_number(self, x: Value) -> Value:
        return self.binary("ge", x, -math.inf)

    def _elementwise(self, name: str, *operands: Any, **attrs: Any) -> Value:
        """Operands may be Python numbers, which take the type of the others, or else float32."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype = next((x.dtype for x in values[name == "select" :]), types.fp32)
        xs = [x if isinstance(x, Value) else self.const(x, dtype, values[0].shape) for x in operands]
        if name == "cast":
            return self._cast(xs[0], **attrs)
        if len(xs) == 2 and xs[0].type.size > 1 and (rewritten := self._of_integers(name, *xs)):
            return rewritten
        if name in ("select", "bitcast") or not dtype.is_floating() or dtype is types.fp64:
            return self.value(name, *xs, **attrs)
        if is_narrow_float(dtype) and not (self._has(name, dtype) and xs[0].type.size > 1):
            wide = self._elementwise(name, *(self._cast(x, types.fp32) for x in xs), **attrs)
            return wide if OPS[name].compares else self._cast(wide, dtype)
        if name in EXPANSIONS and not self._has(name, dtype):
            return EXPANSIONS[name](*(Formula(self._elementwise, x) for x in xs)).value
        if name in _EXTREMES and self._has(name[:3], dtype) and xs[0].type.size > 1:
            return self._extreme(name, *xs)
        return self.value(name, *xs, **attrs)

    def _extreme(self, name: str, a: Value, b: Value) -> Value:
        """What an instruction makes of NaN differs from chip to chip, so it is never shown one that counts."""
        if constant_of(a) is not None:
            a, b = b, a
        known = constant_of(b)
        b_is_number = known is not None and not math.isnan(known)
        if name.endswith("_nan"):
            result = self.value(name[:3], a, b)
            for x in (a,) if b_is_number else (a, b):
                result = self.value("select", self._is_number(x), result, x)
            return result
        a = self.value("select", self._is_number(a), a, b)
        return self.value(name, a, b if b_is_number else self.value("select", self._is_number(b), b, a))

    def _cast(self, x: Value, to: Any, **attrs: Any) -> Value:
        source = x.dtype
        if source is to:
            return x
        if {source, to} == {types.i32, types.u32} and x.type.size > 1:
            return (
                self.const(constant_of(x), to, x.shape)
                if constant_of(x) is not None
                else self.value("bitcast", x, to=to)
            )
        if to is types.i1:
            return self._elementwise("ne", x, 0)
        route = self._route(source, to) if x.type.size > 1 else None
        if source is types.i1 and self._has("select", to) and x.type.size > 1:
            return self.value("select", x, self.const(1, to, x.shape), self.const(0, to, x.shape))
        if route and source.is_floating() and to.is_int() and not attrs.get("in_range"):
            return self._saturated(self._cast(x, types.fp32), to)
        for dtype in route or ():
            x = self.value("cast", x, to=dtype, in_range=True)
        return x if route else self.value("cast", x, to=to, **attrs)

    def _route(self, source: ScalarType, to: ScalarType) -> list[ScalarType] | None:
        """Conversions of the vector unit that together round and wrap as one cast does."""
        if (
            source.is_int()
            and to.is_int()
            and not (to.lowest <= source.lowest and source.highest <= to.highest)
        ):
            return None
        for middle in ([], [types.fp32], [types.fp16], [types.fp32, types.fp16], [types.fp16, types.fp32]):
            path = [source, *middle, to]
            exact = types.fp16 not in middle or 8 in (source.bits, to.bits)
            if exact and all(
                (a.name, b.name) in self.target.conversions for a, b in itertools.pairwise(path)
            ):
                return None if middle and source.is_int() and to.is_int() and source.bits > 16 else path[1:]
        return None

    def _saturated(self, x: Value, to: ScalarType) -> Value:
        emit, highest = self._elementwise, min(to.highest, 2**31 - 128)
        clamped = emit("select", self._is_number(x), x, 0.0)
        clamped = self.binary("min", self.binary("max", clamped, to.lowest), highest)
        whole = self.value("cast", clamped, to=types.i32, in_range=True)
        if to is types.i32:
            return emit("select", self.binary("gt", x, highest), to.highest, whole)
        return self._cast(self._cast(whole, types.fp32), to, in_range=True)
