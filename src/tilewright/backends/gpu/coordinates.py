"""Addresses a box through a tensor map so that TMA touches just the lanes that the mask keeps.

The map has four axes: two that spell out any aligned distance from an argument, and then the box's rows and columns.
Those two are as long as the box, so shifting the box along them pushes its masked lanes outside, where TMA reads
zeros and writes nothing. The address is shifted back to match. So a map never depends on an array's bounds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.backends.gpu.boxes import Bound, Box, Side, Steady
from tilewright.backends.gpu.tensor_maps import (
    GRANULE,
    Number,
    Requirement,
    TensorMap,
    computed,
    divisibility,
    fixed_part,
)
from tilewright.ir import Value, types
from tilewright.passes.lanes import LaneReader

_LOW_BITS = 30  # of an address in granules, on the second axis


@dataclass(frozen=True)
class Placed:
    coordinates: list[Value]
    holds: Value  # whether they are right. If not, the lanes must be moved another way


class BoxAddress:
    """For spans of so many rows and columns, of which one copy takes a `piece`."""

    def __init__(self, box: Box, facts: Facts, spans: Sequence[int], piece: Sequence[int]) -> None:
        self.box, self.spans, (rows, columns) = box, spans, spans
        self.dtype = box.access.pointer.dtype.element_ty
        self.granule = GRANULE // self.dtype.itemsize
        self.requires: list[Requirement] = list(box.requires)
        # Where the rows end inside a granule, the map's rows do too; but TMA stores a granule whole.
        self.ragged, self.ends_are_known = Affine({}), not box.columns.uppers
        if len(box.columns.uppers) == 1:
            (count,) = box.columns.uppers.values()
            if box.access.traits.reads:
                self.ragged = fixed_part(count, facts)
            if divisibility(self.ragged, self.granule, facts) == ([], Affine({})):
                self.ragged = Affine({})
            found = divisibility(count - self.ragged, self.granule, facts)
            self.ends_are_known = not found.unproved.terms and not found.requires
            if not self.ends_are_known:
                self.ragged = Affine({})
        # For a box that lies wholly outside, TMA touches the map's base, so that must be mapped memory.
        names = facts.footprint.through(box.access)
        pointers = [p for p in facts.function.params if p.dtype.is_ptr()]
        self.anchor = Affine.opaque(next((p for p in pointers if p.name in names), pointers[0]))
        anchor = Number.of(self.anchor)
        self.requires += [Requirement(anchor, GRANULE, types.i64.highest)]
        self.requires += divisibility(self.anchor, GRANULE, facts).requires
        stride = Number.of(box.stride, self.dtype.itemsize)
        self.map = TensorMap(
            self.dtype,
            (1, 1, *piece),
            anchor,
            (
                *[Number(plus=1 << _LOW_BITS)] * 2,
                Number(plus=rows),
                Number.of(self.ragged, modulus=self.granule, plus=columns),
            ),
            (Number(plus=GRANULE << _LOW_BITS), Number(plus=GRANULE), stride),
        )

    @property
    def is_sure(self) -> bool:
        """Whether its coordinates are right for every launch that meets the requirements."""
        is_plain = not any(side.assumed or side.lowers for side in (self.box.rows, self.box.columns))
        return is_plain and self.box.is_aligned and self.ends_are_known

    def place(self, lanes: LaneReader, first: Sequence[Value | int] = (0, 0)) -> Placed:
        """For the span that starts at this row and column; or for one span in each lane, if given a tile of rows."""
        return _Placer(self, lanes, [lanes.index(n) for n in first]).placed()


class _Placer:
    def __init__(self, address: BoxAddress, lanes: LaneReader, first: Sequence[Value | None]) -> None:
        self.address, self.box, self.lanes, self.b = address, address.box, lanes, lanes.b
        self.sides = (self.box.rows, self.box.columns)
        self.corner: list[Value | None] = [None] * len(self.box.access.pointer.shape)
        for side, index in zip(self.sides, first):
            self.corner[side.axis] = index
        self.shape = first[0].shape if first[0] else ()
        self.checks: list[Value] = []
        self.gates = [lanes.at(c.value, c.position(self.corner, None), self.shape) for c in self.box.gates]

    def placed(self) -> Placed:
        b, box, address = self.b, self.box, self.address
        row, column = (self._shift(side, span) for side, span in zip(self.sides, address.spans))
        size = address.dtype.itemsize
        at = b.value("bitcast", self.lanes.at(box.access.pointer, self.corner, self.shape), to=types.i64)
        if not box.is_aligned:
            self.checks.append(b.binary("eq", b.binary("and", at, GRANULE - 1), 0))
        back = b.binary("mul", b.cast(row, types.i64), computed(b, box.stride, b.new, size))
        at = b.value("sub", at, b.value("add", back, b.cast(b.binary("mul", column, size), types.i64)))
        at = b.binary("sub", at, computed(b, address.anchor, b.new))
        granules = b.binary("shr", at, GRANULE.bit_length() - 1)
        high, low = b.binary("shr", granules, _LOW_BITS), b.binary("and", granules, (1 << _LOW_BITS) - 1)
        is_open = self._all(self.gates)
        row = b.value("select", is_open, row, self._number(address.spans[0]))
        high = b.binary("and", high, (1 << _LOW_BITS) - 1)  # the address of a closed box may be anything
        coordinates = [b.cast(high, types.i32), b.cast(low, types.i32), row, column]
        return Placed(coordinates, self._all(self.checks))

    def _number(self, n: int) -> Value:
        return self.b.const(n, types.i32, self.shape)

    def _all(self, conditions: Sequence[Value]) -> Value:
        return functools.reduce(
            functools.partial(self.b.value, "and"), conditions, self.b.const(True, types.i1, self.shape)
        )

    def _shift(self, side: Side, span: int) -> Value:
        """The coordinate at which just the active lanes lie inside the map."""
        b, granule = self.b, self.address.granule if side is self.box.columns else 1
        end, start = self._number(span), self._number(0)
        if ends := [self._count(bound, side, span) for bound in side.uppers]:
            end = functools.reduce(functools.partial(b.value, "min"), ends)
        if starts := [self._count(Bound(sides.negated(), axis), side, span) for sides, axis in side.lowers]:
            start = functools.reduce(functools.partial(b.value, "max"), starts)
        is_cut = b.binary("lt", end, span)
        shift = b.value("sub", self._number(span), end)
        if granule > 1 and self.address.ragged.terms:
            shift = b.binary("and", b.binary("add", shift, granule - 1), -granule)
            self.gates.append(b.binary("gt", end, 0))
        elif granule > 1 and not self.address.ends_are_known:
            self.checks.append(b.binary("eq", b.binary("and", shift, granule - 1), 0))
        if side.lowers:
            self.gates.append(b.value("lt", start, end))
            is_whole = b.value("or", b.binary("eq", start, 0), b.value("ge", start, end))
            fits = b.binary("eq", b.binary("and", start, granule - 1), 0)
            if self.box.access.traits.reads:  # a store may not start outside its map
                is_whole = b.value("or", is_whole, b.value("and", fits, b.binary("xor", is_cut, True)))
                shift = b.value(
                    "select", is_cut, shift, b.binary("mul", b.binary("and", start, -granule), -1)
                )
            self.checks.append(is_whole)
        last = b.binary("max", b.binary("sub", end, 1), 0)
        self.checks += [self._is_steady(steady, side, last) for steady in side.assumed]
        return shift

    def _read(self, value: Value, axis: int, index: Value | None) -> Value:
        return self.lanes.at(
            value, [index if a == axis else None for a in range(len(value.shape))], self.shape
        )

    def _count(self, bound: Bound, side: Side, span: int) -> Value:
        """For how many of the span's first lanes the comparison holds. Nothing here can overflow."""
        b, sides = self.b, bound.sides
        low, high = (self._read(x, bound.axis, self.corner[side.axis]) for x in (sides.low, sides.high))
        gap = b.cast(b.value("sub", high, low), types.integer_type(low.dtype.bits, signed=False))
        count = b.binary(
            "add", b.cast(b.binary("min", gap, span - sides.inclusive), types.i32), sides.inclusive
        )
        holds = b.value("le" if sides.inclusive else "lt", low, high)
        return b.value("select", holds, count, self._number(0))

    def _is_steady(self, steady: Steady, side: Side, last: Value) -> Value:
        b, first = self.b, self.corner[side.axis]
        ends = []
        for index in (first, b.value("add", first, last) if first else last):
            ends.append(self._read(steady.value, steady.axis, index))
            if steady.minus:
                ends[-1] = b.value("sub", ends[-1], self._read(steady.minus, steady.axis, index))
        if steady.equals is None:
            return b.value("eq", *ends)
        return self._all([b.binary("eq", end, steady.equals) for end in ends])
