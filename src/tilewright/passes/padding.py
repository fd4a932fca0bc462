"""Pads every tile to extents that are powers of two, for compilers that take no others.

The added lanes hold arbitrary values. They are masked off in memory operations, and replaced with
the identity wherever lanes combine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import Function, Op, Rewriter, TileType, Value, constant_of, types
from tilewright.ir.arithmetic import identity_of

Shape = tuple[int, ...]

_KEEP_PADDING_APART = (
    "permute",
    "join",
    "split",
    "scan",
    "scan_with",
    "print",
    "libdevice",
    "ptx",
)  # no real lane reads an added one


def pad_tiles(function: Function) -> Function:
    return _Padder().run(function) if any(map(_is_odd, function.walk())) else function


def _padded(shape: Sequence[int]) -> Shape:
    return tuple(1 << (extent - 1).bit_length() for extent in shape)


def _odd_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent & (extent - 1)]


def _is_odd(op: Op) -> bool:
    return any(_odd_axes(v.shape) for v in (*op.operands, *op.results))


def _runs(shape: Shape) -> list[int]:
    """The lengths of the gapless runs of real lanes in a padded tile, innermost first."""
    runs = [1]
    for extent in reversed(shape):
        runs[-1] *= extent
        if extent & (extent - 1):
            runs.append(1)
    return runs


class _Padder(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        handler = getattr(self, f"_{op.name}", None) if _is_odd(op) else None
        is_harmless = op.traits.elementwise or op.traits.control or op.name in _KEEP_PADDING_APART
        if _is_odd(op) and not handler and not is_harmless:
            raise CompileError(f"'{op.name}' needs extents that are powers of two on this target", op.loc)
        try:
            return handler(op, *operands) if handler else self.copy(op, operands)
        except CompileError as error:
            raise error if error.loc else CompileError(f"padded to powers of two, {error}", op.loc) from None

    def _real(self, shape: Shape, axes: Sequence[int], mask: Value | None = None) -> Value:
        """Which lanes of the padded tile lie inside `shape` along these axes, and inside `mask`."""
        for axis in axes:
            inside = self.binary("lt", self.iota(_padded(shape), axis), shape[axis])
            mask = self.value("and", mask, inside) if mask else inside
        assert mask is not None
        return mask

    def _fill(self, x: Value, shape: Shape, axis: int, number: Any) -> Value:
        if axis not in _odd_axes(shape) or self._padding_of(x) == number:
            return x
        return self.value("select", self._real(shape, [axis]), x, self.const(number, x.dtype, x.shape))

    def _padding_of(self, x: Value) -> Any:
        """What a loaded tile's added lanes hold. Unfilled, it can go from memory straight into a dot."""
        while op := x.made_by("permute"):
            x = op.operands[0]
        op = x.made_by("load")
        return constant_of(op.operands[2]) if op and len(op.operands) == 3 else None

    def _arange(self, op: Op) -> list[Value]:
        start = op.attrs["start"]
        return [self.value("arange", start=start, end=start + _padded(op.result.shape)[0])]

    def _broadcast(self, op: Op, x: Value) -> list[Value]:
        return [self.broadcast(x, _padded(op.result.shape))]

    def _hint(self, op: Op, x: Value) -> list[Value]:
        return [x]  # it says nothing of the added lanes

    def _reshape(self, op: Op, x: Value) -> list[Value]:
        before, after = op.operands[0].shape, op.result.shape
        shape = _padded(after)
        if _runs(before) == _runs(after):
            return [self.reshape(x, shape)]
        position = self.const(0, types.i32, shape)
        for axis, extent in enumerate(after):
            position = self.value("add", self.binary("mul", position, extent), self.iota(shape, axis))
        source = self.const(0, types.i32, shape)
        for axis, extent in enumerate(before):
            index = self.binary("rem", self.binary("quot", position, math.prod(before[axis + 1 :])), extent)
            source = self.value("add", self.binary("mul", source, x.shape[axis]), index)
        lanes, indices = self.reshape(x, [x.type.size]), self.reshape(source, [source.type.size])
        return [self.reshape(self.value("gather", lanes, indices, axis=0), shape)]

    def _gather(self, op: Op, x: Value, index: Value) -> list[Value]:
        last = min(op.operands[0].shape[op.attrs["axis"]] - 1, index.dtype.highest)
        return self.copy(op, [x, self.binary("min", index, last)])

    def _reduce(self, op: Op, x: Value) -> list[Value]:
        identity = identity_of(op.attrs["kind"], x.dtype)
        return self.copy(op, [self._fill(x, op.operands[0].shape, op.attrs["axis"], identity)])

    def _reduce_with(self, op: Op, *xs: Value) -> list[Value]:
        """The user's function has no known identity, so each lane carries whether it is real."""
        shape, axis, count = op.operands[0].shape, op.attrs["axis"], len(xs)
        if axis not in _odd_axes(shape):
            return self.copy(op, xs)

        def combine(*params: Value) -> list[Value]:
            (*left, has_left), (*right, has_right) = params[: count + 1], params[count + 1 :]
            both = self.inline(op.regions[0], [*left, *right])
            chosen = [
                self.value("select", has_left, self.value("select", has_right, ab, a), b)
                for a, b, ab in zip(left, right, both)
            ]
            return [*chosen, self.value("or", has_left, has_right)]

        operands = [*xs, self._real(shape, [axis])]
        region = self.region([TileType(x.dtype) for x in operands] * 2, combine)
        return self.append(op.name, operands, [region], **op.attrs).results[:count]

    def _sort(self, op: Op, x: Value) -> list[Value]:
        last = identity_of("max" if op.attrs["descending"] else "min", x.dtype)
        return self.copy(op, [self._fill(x, op.result.shape, len(x.shape) - 1, last)])

    def _histogram(self, op: Op, x: Value) -> list[Value]:
        counted = self._fill(x, op.operands[0].shape, 0, -1)
        return [self.value("histogram", counted, bins=_padded(op.result.shape)[0])]

    def _dot(self, op: Op, a: Value, b: Value, acc: Value) -> list[Value]:
        rank = len(a.shape)
        a = self._fill(a, op.operands[0].shape, rank - 1, 0)
        return self.copy(op, [a, self._fill(b, op.operands[1].shape, rank - 2, 0), acc])

    def _mask(self, op: Op, mask: Value | None = None) -> Value:
        shape = op.operands[0].shape
        return self._real(shape, _odd_axes(shape), mask)

    def _load(
        self, op: Op, pointer: Value, mask: Value | None = None, other: Value | None = None
    ) -> list[Value]:
        other = other or self.const(0, op.result.dtype, pointer.shape)
        return self.copy(op, [pointer, self._mask(op, mask), other])

    def _store(self, op: Op, pointer: Value, x: Value, mask: Value | None = None) -> list[Value]:
        return self.copy(op, [pointer, x, self._mask(op, mask)])

    _atomic = _store

    def _atomic_cas(self, op: Op, pointer: Value, expected: Value, x: Value) -> list[Value]:
        """It has no mask, so an added lane swaps a real lane's memory for the same bits."""
        shape = op.result.shape
        for axis in _odd_axes(shape):
            index = self.binary("min", self.iota(pointer.shape, axis), shape[axis] - 1)
            pointer = self.value("gather", pointer, index, axis=axis)
        return self.copy(op, [pointer, expected, self.value("select", self._mask(op), x, expected)])

    def _assert(self, op: Op, condition: Value) -> list[Value]:
        passes = self.const(True, types.i1, condition.shape)
        return self.copy(op, [self.value("select", self._mask(op), condition, passes)])

    _assume = _assert
