"""`where`: by bounds if the mask is a prefix of each row, and else through one bit for each lane."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.lanes import long_axes, origin
from tilewright.analysis.masks import Condition, conditions_of
from tilewright.backends.ascend.lowering.bounds import Bounds, is_prefix
from tilewright.backends.ascend.lowering.context import Index, label
from tilewright.backends.ascend.lowering.vector import VectorLowering, as_bits, bit_pattern
from tilewright.ir import Op, Value, constant_of, types
from tilewright.onchip.steps import Number, Ref

# A value, and the axis of a larger tile along which each of its long axes lies.
Placed = tuple[Value, list[int]]

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


@dataclass(frozen=True)
class Test:
    """A tile against a scalar, in an order: "lt", "le", "gt" or "ge"; or "and", "or" or "not" of tests."""

    name: str
    parts: tuple[Test, ...] = ()
    tile: Ref | None = None
    scalar: Value | None = None

    @property
    def tiles(self) -> list[Ref]:
        return [self.tile] if self.tile else [ref for part in self.parts for ref in part.tiles]

    def __and__(self, other: Test) -> Test:
        return Test("and", (self, other))

    def __or__(self, other: Test) -> Test:
        return Test("or", (self, other))

    def __invert__(self) -> Test:
        return Test("not", (self,))


class SelectLowering(VectorLowering):
    def select(self, *operands: Value) -> Ref:
        mask, a, b = operands
        shape, last = a.shape, long_axes(a.shape)[-1]
        conditions = conditions_of(mask, self.facts.forms)
        if len(conditions) == 1 and conditions[0].starts(last):
            conditions, a, b = [conditions[0].negated()], b, a
        tests = [
            self._test(c.value, [c.axes[axis] for axis in long_axes(c.value.shape)], shape)
            for c in conditions
            if not is_prefix(c, last)
        ]
        chosen = self.tile(a)
        if tests:
            chosen = self._select_by_bits(functools.reduce(Test.__and__, tests), chosen, self.tile(b))
        return self.keep_prefix([c for c in conditions if is_prefix(c, last)], chosen, b)

    def keep_prefix(self, conditions: Sequence[Condition], kept: Ref, other: Value) -> Ref:
        if not conditions:
            return kept
        bounds = Bounds(self, conditions, other.shape, long_axes(other.shape))
        bits = bit_pattern(constant_of(other), other.dtype)
        dst = self.copy(self.like(kept, "(where)"), self.tile(other) if bits is None else kept)

        def apply(dst: Ref, src: Ref, valid: tuple[Number, Number]) -> None:
            if bits is None:
                self.step("move", replace(as_bits(dst), valid=valid), replace(as_bits(src), valid=valid))
            else:
                self.pad(dst, valid, bits)

        def one_row(index: Index) -> None:
            number = self.linear(other.shape, index, bounds.axes[:-1])
            apply(self.row(dst, number), self.row(kept, number), (1, bounds.in_row(index)))

        if bounds.is_rectangle:
            apply(dst, kept, bounds.rectangle())
        else:
            self.each(other.shape, bounds.axes[:-1], one_row)
        return dst

    def _test(self, mask: Value, axes: Sequence[int], shape: tuple[int, ...]) -> Test:
        """`axes` are those of `shape` along which the mask's long axes lie."""
        mask, axes = _placed(mask, axes)
        op = None if mask in self.known or not axes else mask.op
        if op and op.name in ("and", "or"):
            return Test(op.name, tuple(self._test(x, axes, shape) for x in op.operands))
        if op and op.name == "xor" and constant_of(op.operands[1]) is True:
            return ~self._test(op.operands[0], axes, shape)
        if op and op.traits.compares and self.has("compare", op.operands[0].dtype):
            name, (a, b) = op.name, (_placed(x, axes) for x in op.operands)
            if not a[1]:
                name, a, b = _MIRRORED[name], b, a
            if not b[1]:
                return _against_scalar(name, self.spread(*a, shape), self.scalars[b[0]])
            if a[0].dtype.is_floating():
                return self._against_tile(name, self.spread(*a, shape), self.spread(*b, shape))
        if op and self._compares_integers(op):
            a, b = (_placed(x, axes) for x in op.operands)
            return self._of_integers(op.name, a, b, shape)
        flags = self.spread(mask, axes, shape).viewed(types.u8)
        numbers = self.allocate("(mask)", types.fp16, shape)
        self.step("cast", numbers, flags)
        return Test("gt", tile=numbers, scalar=self.number(0, types.fp16))

    def _compares_integers(self, op: Op) -> bool:
        return op.traits.compares and op.operands[0].dtype is types.i32

    def _of_integers(self, name: str, a: Placed, b: Placed, shape: tuple[int, ...]) -> Test:
        """`a < b` is `min(a, b) != b`. A difference is 0 only for equal numbers, even if it wraps or is rounded."""
        if not a[1]:
            name, a, b = _MIRRORED[name], b, a
        left, right = self.spread(*a, shape), self.spread(*b, shape) if b[1] else None
        extreme = "min" if name in ("lt", "ge") else "max"
        for step in ["sub"] if name in ("eq", "ne") else [extreme, "sub"]:
            left, before = self.like(left, "(compare)"), left
            scalars = [] if right else [self.scalars[b[0]]]
            self.step(step, left, before, *filter(None, [right]), scalars=scalars, in_place=True)
        gap, size = (self.allocate("(compare)", types.fp32, shape) for _ in range(2))
        self.step("cast", gap, left, in_place=True)
        self.step("abs", size, gap, in_place=True)
        return Test(
            "gt" if name in ("lt", "gt", "ne") else "le", tile=size, scalar=self.number(0, types.fp32)
        )

    def flags(self, mask: Value) -> Ref | None:
        """A mask as one byte for each lane, by way of halves."""
        op = mask.op
        assert op is not None
        is_logic = op.name in ("and", "or") or (op.name == "xor" and constant_of(op.operands[1]) is True)
        is_float = op.traits.compares and op.operands[0].dtype in (types.fp32, types.fp16)
        if not (is_logic or is_float or self._compares_integers(op)):
            return None
        test = self._test(mask, long_axes(mask.shape), mask.shape)
        ones, zeros = (self.allocate("(mask)", types.fp16, mask.shape) for _ in range(2))
        for ref, number in ((ones, 1), (zeros, 0)):
            self.fill(ref, self.number(number, types.fp16))
        dst = self.allocate(label(mask), types.i1, mask.shape)
        self.step("cast", dst.viewed(types.u8), self._select_by_bits(test, ones, zeros))
        return dst

    def _against_tile(self, name: str, a: Ref, b: Ref) -> Test:
        """By the sign of the difference, which is NaN for equal infinities as well as for NaN."""
        difference = self.like(a, "(compare)")
        self.step("sub", difference, a, b, in_place=True)
        below, above = (Test(n, tile=difference, scalar=self.number(0, a.dtype)) for n in ("lt", "gt"))
        if name in ("lt", "gt"):
            return below if name == "lt" else above
        lowest = self.number(-math.inf, a.dtype)
        ordered = Test("ge", tile=a, scalar=lowest) & Test("ge", tile=b, scalar=lowest)
        holds = ordered & ~{"le": above, "ge": below}.get(name, below | above)
        return ~holds if name == "ne" else holds

    def _select_by_bits(self, test: Test, a: Ref, b: Ref) -> Ref:
        dst = self.like(a, "(where)")

        def one_row(part: Callable[[Ref], Ref], in_place: bool) -> None:
            bits, address = self._bits(test, part), self.scratch("where", types.u8, 1, self.target.alignment)
            views = [
                part(ref).viewed(types.fp32 if a.dtype.bits == 32 else types.fp16) for ref in (dst, a, b)
            ]
            self.step("select", views[0], bits, *views[1:], scratch=[address], in_place=in_place)

        # One row at a time is what chips and simulators agree on, so tiles are flattened where they can be.
        if all(ref.pitch == dst.pitch for ref in test.tiles):
            one_row(lambda ref: ref.flat, in_place=True)
        else:
            self.repeat(dst.rows, lambda i: one_row(lambda ref: self.row(ref, i), in_place=False))
        return dst

    def _bits(self, test: Test, part: Callable[[Ref], Ref]) -> Ref:
        if test.tile and test.scalar:
            tile = part(test.tile)
            bits = self.allocate("(mask)", types.u8, (-(-tile.cols // 8),))
            self.step("compare", bits, tile, scalars=[test.scalar], attrs={"order": test.name})
            return bits
        parts = [self._bits(p, part) for p in test.parts]
        bits = self.like(parts[0], "(mask)")
        self.step(test.name, *(ref.viewed(types.i16) for ref in (bits, *parts)))
        return bits


def _placed(value: Value, axes: Sequence[int]) -> Placed:
    place = dict(zip(long_axes(value.shape), axes))
    source, within = origin(value)
    return source, [place[axis] for axis in within]


def _against_scalar(name: str, tile: Ref, scalar: Value) -> Test:
    if name not in ("eq", "ne"):
        return Test(name, tile=tile, scalar=scalar)
    equal = Test("le", tile=tile, scalar=scalar) & Test("ge", tile=tile, scalar=scalar)
    return equal if name == "eq" else ~equal
