"""Puts tiles into storages: with vector instructions where the target has them, else lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.analysis.lanes import long_axes, origin
from tilewright.backends.ascend.lowering.context import Context, Index, label
from tilewright.ir import ElementType, Op, Value, constant_of, types
from tilewright.onchip.steps import Number, Ref, matrix_shape, round_up

_COMMUTATIVE = ("add", "mul", "max", "min")
_ARITHMETIC = (*_COMMUTATIVE, "sub", "div")
_MOST_EXPANDED_ROWS = 256  # that an instruction with a column operand spreads out at a time


def as_bits(ref: Ref) -> Ref:
    """The same bytes as integers that every data-moving instruction takes."""
    return ref.viewed(types.integer_type(min(8 * ref.dtype.itemsize, 32), signed=True))


def bit_pattern(number: Any, dtype: ElementType) -> int | None:
    """The integer whose repetition in `as_bits` is this number, if there is one."""
    if number is None:
        return None
    words = np.array([number], dtype.numpy).view(f"i{min(dtype.itemsize, 4)}")
    return int(words[0]) if (words == words[0]).all() else None


def as_column(ref: Ref, length: int) -> Ref:
    return replace(ref, rows=length, cols=1, pitch=1, by_columns=True)


class VectorLowering(Context):
    def tile(self, value: Value) -> Ref:
        """Where the whole of `value` is, once this has put it there."""
        if value not in self.known:
            loc, self.loc = self.loc, value.op.loc if value.op else self.loc
            ref = self.vectorized(value) or self._lane_by_lane(value)
            if value.name and ref.storage.name.startswith("("):
                ref.storage.name = value.name
            self.known[value], self.loc = ref, loc
        return self.known[value]

    def _lane_by_lane(self, value: Value) -> Ref:
        assert value.op is not None
        dst = self.allocate(label(value), value.dtype, value.shape)
        reason = f"{value.op.name} on {(value.op.operands or [value])[-1].dtype}"
        return self.lanewise(dst, value.shape, lambda index: self.computed_lane(value, index), reason)

    def can_vectorize(self, op: Op) -> bool:
        dtype = op.results[0].dtype
        if op.name == "cast":
            source = op.operands[0].dtype
            safe = op.attrs.get("in_range") or not (source.is_floating() and dtype.is_int())
            return bool(safe) and (source.name, dtype.name) in self.target.conversions
        if op.name in ("shl", "shr") and constant_of(op.operands[1]) not in range(dtype.bits):
            return False
        return self.has(op.name, dtype)

    def vectorized(self, value: Value) -> Ref | None:
        source, axes = origin(value)
        if source is not value or value.type.size == 1:
            return self.spread(source, axes, value.shape)
        op = value.op
        assert op is not None
        if op.name == "bitcast":
            return replace(self.tile(op.operands[0]), dtype=value.dtype)
        if op.name == "gather":
            return self.gathered(op)
        if value.dtype.is_bool() and op.name != "reshape":
            return self.flags(value)
        dst = self.allocate(label(value), value.dtype, value.shape)
        if op.name == "reshape" and dst.dense and self.tile(op.operands[0]).dense:
            return replace(dst, storage=self.tile(op.operands[0]).storage)
        if op.name == "cast" and (op.operands[0].dtype, value.dtype) == (types.i64, types.i32):
            return self.every_nth(dst, as_bits(self.tile(op.operands[0])), 2)
        if not self.can_vectorize(op):
            return None
        if op.name == "arange":
            self.step("arange", dst, scalars=[self.number(op.attrs["start"])], unit="scalar")
        elif op.name == "select":
            return self.select(*op.operands)
        elif op.name in _ARITHMETIC:
            self._arithmetic(op.name, dst, *op.operands)
        elif op.name in ("shl", "shr"):
            count = self.number(constant_of(op.operands[1]))
            self.step(op.name, dst, self.tile(op.operands[0]), scalars=[count], in_place=True)
        elif op.name in ("and", "or"):
            self.step(op.name, dst.viewed(types.i16), *(self.tile(x).viewed(types.i16) for x in op.operands))
        else:
            assert op.traits.elementwise
            self.step(op.name, dst, *map(self.tile, op.operands), in_place=op.name != "cast")
        return dst

    def select(self, *operands: Value) -> Ref:
        raise NotImplementedError

    def flags(self, mask: Value) -> Ref | None:
        raise NotImplementedError

    def gathered(self, op: Op) -> Ref | None:
        raise NotImplementedError

    def pick(self, dst: Ref, src: Ref, lanes: Ref) -> None:
        """Fills one row with these lanes of another. The chip turns the lanes into byte offsets in the scratch."""
        scratch = self.scratch("gather", types.i32, 1, lanes.cols if dst.dtype.bits == 16 else 1)
        self.step("pick", as_bits(dst), as_bits(src), lanes, scratch=[scratch])

    def every_nth(self, dst: Ref, src: Ref, n: int) -> Ref:
        ramp, lanes = (self.allocate("(lanes)", types.i32, (dst.cols,)) for _ in range(2))
        self.step("arange", ramp, scalars=[self.number(0)], unit="scalar")
        self.step("mul", lanes, ramp, scalars=[self.number(n)], in_place=True)
        self.repeat(dst.rows, lambda i: self.pick(self.row(dst, i), self.row(src, i), lanes))
        return dst

    def _role(self, value: Value) -> str:
        """How an operand repeats: as a "scalar", one "row", one "column", or not at all."""
        source, axes = origin(value)
        long = tuple(long_axes(value.shape))
        if not axes:
            return "scalar"
        if axes != long and self.has("expand", value.dtype):
            if axes == long[-1:]:
                return "row"
            if axes == long[:-1] and self.allocate("", source.dtype, source.shape).dense:
                return "column"
        return "tile"

    def _arithmetic(self, name: str, dst: Ref, a: Value, b: Value) -> None:
        if name in _COMMUTATIVE and self._role(a) != "tile" and self._role(b) != "scalar":
            a, b = b, a
        role, source = self._role(b), origin(b)[0]
        if name == "div" and role != "scalar":  # simulators abort where the other forms divide by zero
            self.step(name, dst, self.tile(a), self.tile(b), in_place=True)
        elif self._role(a) == "scalar" and role != "scalar":
            negated = self.like(dst, "(sub)")
            self.step("mul", negated, self.tile(b), scalars=[self.number(-1, dst.dtype)], in_place=True)
            self.step("add", dst, negated, scalars=[self.scalars[origin(a)[0]]], in_place=True)
        elif role == "scalar":  # to divide, the chip first fills the result with the scalar
            self.step(name, dst, self.tile(a), scalars=[self.scalars[source]], in_place=name != "div")
        elif role == "column":
            self.by_column(name, dst, self.tile(a), as_column(self.tile(source), dst.rows))
        elif role == "row":
            self.step(f"{name}_row", dst, self.tile(a), self.tile(source), in_place=True)
        else:
            self.step(name, dst, self.tile(a), self.tile(b), in_place=True)

    def by_column(self, name: str, dst: Ref, a: Ref, column: Ref) -> None:
        rows = min(round_up(dst.rows, 8), _MOST_EXPANDED_ROWS)
        spread = self.scratch("broadcast", dst.dtype, rows, self.target.alignment // dst.dtype.itemsize)
        self.step(
            f"{name}_column", dst, a, column, scratch=[spread] * self.target.spreads_columns, in_place=True
        )

    def copy(self, dst: Ref, src: Ref) -> Ref:
        self.step("copy", as_bits(dst), as_bits(src), in_place=(dst.at, src.at) == (0, 0))
        return dst

    def fill(self, dst: Ref, x: Value) -> bool:
        """Fills a tile with a scalar, if one instruction can."""
        if self.has("add", x.dtype):
            self.step("fill", dst, scalars=[x])
        elif (bits := bit_pattern(constant_of(x), x.dtype)) is not None:
            self.pad(dst, (0, 0), bits)
        elif x.dtype.bits in (16, 32):
            self.step("fill", as_bits(dst), scalars=[self.value("bitcast", x, to=as_bits(dst).dtype)])
        else:
            return False
        return True

    def pad(self, dst: Ref, kept: tuple[Number, Number], bits: int) -> None:
        """Fills all but the leading rows and columns."""
        if kept != (dst.rows, dst.cols):
            words = max(dst.dtype.itemsize // 4, 1)
            valid = (kept[0], self.compute("mul", kept[1], words))
            at = self.compute("mul", dst.at, words)
            self.step("pad", replace(as_bits(dst), at=at, valid=valid), attrs={"bits": bits})

    def transposed(self, src: Ref, name: str) -> Ref:
        dst = self.allocate(name, src.dtype, (src.cols, src.rows))
        if src.dtype.itemsize > 4:

            def lane(index: Index) -> Value:
                return self.get(src, self.position(src, (src.rows, src.cols), index[::-1]))

            return self.lanewise(dst, (dst.rows, dst.cols), lane, f"transposing {src.dtype}")
        block = 32 if src.dtype.itemsize == 1 else 16
        scratch = self.scratch("transpose", as_bits(src).dtype, src.pitch, round_up(src.rows, block))
        self.step("transpose", as_bits(dst), as_bits(src), scratch=[scratch])
        return dst

    def spread(self, source: Value, axes: Sequence[int], shape: tuple[int, ...]) -> Ref:
        """A tile of this shape that repeats `source`, whose long axes lie along `axes`."""
        long, name = long_axes(shape), label(source)
        if list(axes) == long and axes:
            return self.tile(source)
        if list(axes) == long[::-1] and len(axes) == 2:
            return self.transposed(self.tile(source), name)
        dst = self.allocate(f"({name.strip('()')} as a tile)", source.dtype, shape)

        def at(index: Index) -> Index:
            own = dict(zip(long_axes(source.shape), axes))
            return tuple(index[own[axis]] if axis in own else 0 for axis in range(len(source.shape)))

        def copy_row(index: Index) -> None:
            from_row = self.row(src, self.linear(source.shape, at(index), long_axes(source.shape)[:-1]))
            self.step("copy", self.row(as_bits(dst), self.linear(shape, index, long[:-1])), from_row)

        def fill_row(index: Index) -> None:
            self.fill(self.row(dst, self.linear(shape, index, long[:-1])), self.lane(source, at(index)))

        if not axes and self.fill(dst, self.scalars[source]):
            return dst
        if axes and source.dtype.bits in (16, 32):
            if list(axes) == long[-1:]:
                self.step("repeat_row", as_bits(dst), as_bits(self.tile(source)))
                return dst
            if list(axes) == long[:-1] and self.tile(source).dense:
                self.step("repeat_column", as_bits(dst), as_column(as_bits(self.tile(source)), dst.rows))
                return dst
            if long[-1] not in axes:
                self.each(shape, long[:-1], fill_row)
                return dst
        if axes and axes[-1] == long[-1] and matrix_shape(shape)[0] > 1:
            src = as_bits(self.tile(source))
            self.each(shape, long[:-1], copy_row)
            return dst
        return self.lanewise(
            dst, shape, lambda index: self.lane(source, at(index)), f"rearranging {source.dtype}"
        )
