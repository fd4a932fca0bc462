"""Scans, and reductions with a combining function. Both keep the lanes' order, which a function may depend on."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.c.scalars import c_type, literal
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.reductions import with_axis_kept
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles, Variable
from tilewright.ir import Op, TileType, Value, types

_SHORT_SUM = 256  # lanes, past which a running fp32 sum is carried as a double


def has_vector_form(op: Op) -> bool:
    steps = (step for region in op.regions for step in region.ops)
    return all((step.name == "const" or step.traits.elementwise) and not step.result.shape for step in steps)


class Scan:
    def __init__(self, tiles: Tiles, op: Op) -> None:
        self.tiles, self.code, self.op, self.xs = tiles, tiles.code, op, op.operands
        self.shape, self.axis = op.operands[0].shape, op.attrs["axis"]
        self.along = tiles.natural_axis(op.operands[0])
        is_sum = op.attrs.get("kind") == "add" and op.operands[0].dtype is types.fp32
        self.is_long_sum = is_sum and self.shape[self.axis] > _SHORT_SUM
        if op.traits.scans:
            self.outputs = [tiles.place(result, self.along) for result in op.results]
        else:
            self.outputs = [with_axis_kept(tiles, result, self.axis, self.along) for result in op.results]

    def emit(self) -> None:
        tiles = self.tiles
        outer = [1 if axis in (self.axis, self.along) else n for axis, n in enumerate(self.shape)]
        with tiles.nest(self.xs, self.along), tiles.each(outer) as row:
            if self.along != self.axis:
                self._across_rows(row)
            elif self.op.traits.scans:
                self._scan_lanes(row)
            else:
                self._reduce_lanes(row)

    def _declare(self, hint: str, vectors: Sequence[str]) -> list[str]:
        return [self.code.declare(lanes.vector_type(x.dtype), hint, v) for x, v in zip(self.xs, vectors)]

    def _assign(self, names: Sequence[str], vectors: Sequence[str]) -> None:
        self.code.line(" ".join(f"{name} = {v};" for name, v in zip(names, self._declare("next", vectors))))

    def _shuffled(self, firsts: Sequence[str], seconds: Sequence[str], picks: Sequence[int]) -> list[str]:
        numbers, triples = ", ".join(map(str, picks)), zip(self.xs, firsts, seconds)
        return self._declare(
            "moved", [f"SHUFFLE({lanes.bits_type(x.dtype)}, {a}, {b}, {numbers})" for x, a, b in triples]
        )

    def _combined(self, earlier: Sequence[str], later: Sequence[str]) -> list[str]:
        tiles, op = self.tiles, self.op
        if not op.regions:
            return self._declare(
                "both", [lanes.arithmetic(op.attrs["kind"], op.result.dtype, earlier[0], later[0])]
            )
        known = {p: Variable(v, self.code.level, True) for p, v in zip(op.body.params, [*earlier, *later])}

        def find(value: Value) -> Variable:
            return known.get(value) or Variable(tiles.scalars[value])

        for step in op.body.ops:
            if step.name == "const":
                known[step.result] = Variable(literal(step.attrs["value"], step.result.dtype))
            else:
                known[step.result] = tiles.apply(step, list(map(find, step.operands)))
        return [tiles.as_vector(find(value), value.dtype).code for value in op.body.yields]

    def _read(self, position: Position) -> list[str]:
        return [self.tiles.vector(x, position) for x in self.xs]

    def _write(self, position: Position, vectors: Sequence[str]) -> None:
        for out, vector in zip(self.outputs, vectors):
            self.tiles.write(out, position, vector)

    def _across_rows(self, row: Position) -> None:
        """Each lane has a column to itself, and the rows follow each other."""
        tiles, code, scans = self.tiles, self.code, self.op.traits.scans
        if self.is_long_sum:
            return self._sum_down_rows(row)
        for chunk in tiles.chunks(self.shape[self.along], unroll=False):
            top = moved_to(row, self.along, chunk)
            self._write(top, self._read(top))
        with code.loop("i", self.shape[self.axis], start=1) as i:
            here = Index(i, code.level)
            for chunk in tiles.chunks(self.shape[self.along], unroll=False):
                position = moved_to(moved_to(row, self.along, chunk), self.axis, here)
                before = moved_to(position, self.axis, here.plus(-1))
                totals = [tiles.read(out, before).code for out in self.outputs]
                self._write(position if scans else before, self._combined(totals, self._read(position)))

    def _sum_down_rows(self, row: Position) -> None:
        tiles, code, extent = self.tiles, self.code, self.shape[self.along]
        sums = tiles.allocate(TileType(types.fp64, (extent + -extent % tiles.width,)), "sums").pointer
        with code.loop("j", extent, tiles.width) as j:
            code.line(f"STORE({sums} + {j}, SPLAT(vfp64, -0.0));")
        with code.loop("i", self.shape[self.axis]) as i:
            here = Index(i, code.level)
            for chunk in tiles.chunks(extent, unroll=False):
                position, at = (
                    moved_to(moved_to(row, self.along, chunk), self.axis, here),
                    f"{sums} + {chunk.code}",
                )
                total = code.declare(
                    "vfp64", "sum", f"LOAD(vfp64, {at}) + CONVERT({self._read(position)[0]}, vfp64)"
                )
                code.line(f"STORE({at}, {total});")
                self._write(position, [f"CONVERT({total}, vfp32)"])

    def _scan_lanes(self, row: Position) -> None:
        """Scans each vector in doubling steps, and then puts what came before it in front."""
        code, width, extent = self.code, self.tiles.width, self.shape[self.axis]
        is_long_sum = self.is_long_sum
        carried = (
            [code.declare("double", "sum", "-0.0")]
            if is_long_sum
            else self._declare("carry", ["{0}"] * len(self.xs))
        )
        needed = self.tiles.needed(self.op.result)[self.axis] if self.op.name == "scan" else extent
        for chunk in self.tiles.chunks(needed, unroll=False):
            position = moved_to(row, self.axis, chunk)
            vectors = self._read(position)
            for distance in (1 << k for k in range((min(width, extent) - 1).bit_length())):
                earlier = self._shuffled(vectors, vectors, [max(lane - distance, 0) for lane in range(width)])
                picks = [lane + width * (lane >= distance) for lane in range(width)]
                vectors = self._shuffled(vectors, self._combined(earlier, vectors), picks)
            if is_long_sum:
                self._write(position, [f"({vectors[0]} + (float){carried[0]})"])
                code.line(f"{carried[0]} += {vectors[0]}[W - 1];")
                continue
            vectors = self._declare("scanned", vectors)
            if extent > width:
                with code.block(f"if ({chunk.code})"):
                    self._assign(vectors, self._combined(carried, vectors))
                self._assign(carried, self._shuffled(vectors, vectors, [width - 1] * width))
            self._write(position, vectors)

    def _reduce_lanes(self, row: Position) -> None:
        """Combines neighbours, which halves a copy of the row, until one lane is left."""
        tiles, code, width, extent = self.tiles, self.code, self.tiles.width, self.shape[self.axis]
        copies = [tiles.allocate(TileType(x.dtype, (extent,)), x.name, padding=2 * width) for x in self.xs]

        def put(index: Index, vectors: Sequence[str]) -> None:
            for copy, vector in zip(copies, vectors):
                tiles.write(copy, [Index(index.code, index.level, "W")], vector)

        def first(copy: Dense, at: str) -> str:
            return f"*{copy.address([Index(at)])}"

        for chunk in tiles.chunks(extent, unroll=False):
            put(chunk, self._read(moved_to(row, self.axis, chunk)))
        n = code.fresh("n")
        with code.block(f"for (int64_t {n} = {extent}; {n} > 1; {n} -= {n} / 2)"):
            odd = [code.declare(c_type(c.type.element), "odd", first(c, f"{n} - 1")) for c in copies]
            with code.loop("j", f"{n} / 2", width) as j:
                low, high = (
                    [tiles.read(copy, [Index(at, code.level, "W")]).code for copy in copies]
                    for at in (f"2 * {j}", f"2 * {j} + W")
                )
                halves = (self._shuffled(low, high, range(k, 2 * width, 2)) for k in (0, 1))
                put(Index(j, code.level), self._combined(*halves))
            for copy, last in zip(copies, odd):
                code.line(f"if ({n} % 2) {first(copy, f'{n} / 2')} = {last};")
        for out, copy in zip(self.outputs, copies):
            code.line(f"*{out.address(moved_to(row, self.axis, ZERO))} = {first(copy, '0')};")
