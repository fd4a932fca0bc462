"""Reductions, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.c.scalars import c_type, literal
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.masks import with_and_without_masks
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Extent, Tiles
from tilewright.ir import Op, ScalarType, TileType, Value
from tilewright.ir.arithmetic import identity_of

_ACCUMULATORS = 4  # enough to hide the latency of an addition
_SHORT_ROW = 8  # vectors: its totals fit in registers, and folding its lanes is much of its cost


def fold_lanes(tiles: Tiles, kind: str, dtype: ScalarType, vectors: Sequence[str]) -> str:
    """Lane l of the result combines the lanes of `vectors[l % len(vectors)]`, whose number is a power of two."""
    width, code, declared, bits = tiles.width, tiles.code, lanes.vector_type(dtype), lanes.bits_type(dtype)
    distance = width
    while distance := distance // 2:
        half = len(vectors) // 2 if len(vectors) > distance else 0
        pairs, vectors = list(zip(vectors, vectors[half:])), []
        for a, b in pairs:
            own = [lane + width * bool(half and lane & distance) for lane in range(width)]
            sides = [
                code.declare(
                    declared, "side", f"SHUFFLE({bits}, {a}, {b}, {', '.join(str(k ^ flip) for k in own)})"
                )
                if half or flip
                else a
                for flip in (distance, 0)
            ]
            vectors.append(code.declare(declared, "folded", lanes.combine(kind, dtype, *sides)))
    return vectors[0]


def only_active(vector: str, chunk: Index, dtype: ScalarType, filler: str) -> str:
    return (
        vector if chunk.count == "W" else lanes.select(dtype, f"first_lanes({chunk.count})", vector, filler)
    )


def with_axis_kept(tiles: Tiles, result: Value, axis: int, along: int) -> Dense:
    """New memory for a reduction's result, addressed by positions in its operand."""
    out = tiles.place(result, None if along == axis else along - (along > axis))
    kept = TileType(result.dtype, (*result.shape[:axis], 1, *result.shape[axis:]))
    return Dense(out.pointer, kept, (*out.strides[:axis], 0, *out.strides[axis:]))


class Reduction:
    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.code, self.x, self.dtype = tiles, tiles.code, op.operands[0], op.result.dtype
        self.kind, self.axis, self.along = op.attrs["kind"], op.attrs["axis"], tiles.natural_axis(self.x)
        self.identity = lanes.splat(literal(identity_of(self.kind, self.dtype), self.dtype), self.dtype)
        self.out = with_axis_kept(tiles, op.result, self.axis, self.along)
        self.is_short = self.x.shape[self.along] <= _SHORT_ROW * tiles.width
        demand, self.extent = tiles.demands.of_reduction(op), self.x.shape[self.axis]
        self.needed: Extent = tiles.count(demand, op) if demand else self.extent
        self.adds_the_rest = (
            demand is not None and self.kind == "add"
        )  # as copies of the last lane that it reads

    def emit(self) -> None:
        with self.tiles.nest([self.x], self.along):
            if self.along == self.axis:
                self._along_lanes()
            elif self.is_short:
                self._across_short_rows()
            else:
                self._across_rows()

    def _declare(self, hint: str, vector: str) -> str:
        return self.code.declare(lanes.vector_type(self.dtype), hint, vector)

    def _combine(self, part: str, total: str) -> str:
        return lanes.combine(self.kind, self.dtype, part, total)

    def _along_lanes(self) -> None:
        tiles, code, out, across = self.tiles, self.code, self.out, self.out.axis
        together = min(tiles.width, out.type.shape[across] & -out.type.shape[across]) if self.is_short else 1
        if together == 1:
            with tiles.each(out.type.shape) as row:
                folded = fold_lanes(tiles, self.kind, self.dtype, [self._total_of(row)])
                code.line(f"*{out.address(row)} = {folded}[0]{' != 0' * self.dtype.is_bool()};")
            return
        with (
            tiles.each(out.type.shape, but=across) as at,
            code.loop("i", out.type.shape[across], together) as first,
        ):
            totals, level = code.fresh("totals"), code.level
            code.line(f"{lanes.vector_type(self.dtype)} {totals}[{together}];")
            with code.loop("i", together) as i:
                total = self._total_of(moved_to(at, across, Index(f"({first} + {i})", code.level)))
                code.line(f"{totals}[{i}] = {total};")
            folded = fold_lanes(tiles, self.kind, self.dtype, [f"{totals}[{k}]" for k in range(together)])
            count = "W" if together == tiles.width else str(together)
            tiles.write(out, moved_to(at, across, Index(first, level, count)), folded)

    def _total_of(self, row: Position) -> str:
        tiles, x, axis = self.tiles, self.x, self.axis
        count = _ACCUMULATORS if x.shape[axis] >= 4 * _ACCUMULATORS * tiles.width else 1
        totals = [self._declare("total", self.identity) for _ in range(count)]
        last = self._declare("last", "{0}") if self.adds_the_rest else ""
        for _ in with_and_without_masks(tiles, x, row, axis):
            for chunk in tiles.chunks(self.needed):
                part = tiles.vector(x, moved_to(row, axis, chunk))
                if last:
                    self.code.line(f"{last} = {part};")
                if chunk.count != "W":
                    part = self._declare("part", only_active(part, chunk, self.dtype, self.identity))
                updated = self._declare("sum", self._combine(part, totals[0]))
                # Rotating the accumulators spreads the work over them without repeating the loop's body.
                self.code.line(
                    " ".join(f"{to} = {source};" for to, source in zip(totals, [*totals[1:], updated]))
                )
        for other in totals[1:]:
            self.code.line(f"{totals[0]} = {self._combine(other, totals[0])};")
        if last:
            rest = self._times(
                lanes.splat(f"{last}[W - 1]", self.dtype), f"({self.extent} - {self.needed}) / W"
            )
            self.code.line(f"if ({self.needed} < {self.extent}) {totals[0]} += {rest};")
        return totals[0]

    def _times(self, vector: str, count: str) -> str:
        return f"({vector} * ({c_type(self.dtype)})({count}))"

    def _part(self, position: Position) -> str:
        part, i = self.tiles.vector(self.x, position), position[self.axis].code
        if not self.adds_the_rest:
            return part
        return self._declare("part", self._times(part, f"{i} + 1 < {self.needed} ? 1 : {self.extent} - {i}"))

    def _across_short_rows(self) -> None:
        tiles, code, extent, width = self.tiles, self.code, self.x.shape[self.along], self.tiles.width
        with tiles.each(self.out.type.shape, but=self.along) as at:
            counts = {j: "W" if extent - j >= width else str(extent - j) for j in range(0, extent, width)}
            places = [
                moved_to(at, self.along, Index(str(j), code.level, count)) for j, count in counts.items()
            ]
            totals = [self._declare("total", self.identity) for _ in places]
            with code.loop("i", self.needed) as i:
                for place, total in zip(places, totals):
                    part = self._part(moved_to(place, self.axis, Index(i, code.level)))
                    code.line(f"{total} = {self._combine(part, total)};")
            for place, total in zip(places, totals):
                tiles.write(self.out, place, total)

    def _across_rows(self) -> None:
        tiles, out, along, x = self.tiles, self.out, self.along, self.x
        with tiles.each(out.type.shape, but=along) as row:
            for chunk in tiles.chunks(x.shape[along]):
                tiles.write(out, moved_to(row, along, chunk), self.identity)
        needed = [self.needed if axis == self.axis else extent for axis, extent in enumerate(x.shape)]
        with tiles.each(needed, but=along) as row:
            for chunk in tiles.chunks(x.shape[along]):
                position = moved_to(row, along, chunk)
                here = moved_to(position, self.axis, Index("0", self.code.level))
                tiles.write(out, position, self._combine(self._part(position), tiles.read(out, here).code))
