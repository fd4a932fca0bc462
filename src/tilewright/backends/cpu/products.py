"""`dot`: blocks of the result stay in registers while the shared axis streams past."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.reductions import fold_lanes, only_active
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, constant_of, types

_BLOCK_ROWS = 6
_FEW_ROWS = 8  # up to here, packing the right operand costs more than it saves
_CACHE_LINE = 64


class Product:
    def __init__(self, tiles: Tiles, op: Op, out: Dense) -> None:
        self.tiles, self.code, self.out = tiles, tiles.code, out
        self.a, self.b, self.initial = op.operands
        *self.batch, self.m, self.k = self.a.shape
        self.n, self.dtype = self.b.shape[-1], op.result.dtype
        self.from_zero = constant_of(self.initial) == 0
        self.accumulators = tiles.isa.registers * 3 // 4 * 32 // max(self.dtype.bits, 32)

    def emit(self) -> None:
        tiles, rank = self.tiles, len(self.b.shape)
        # A cache line of padding keeps a column's elements from competing for a few cache sets.
        padding = _CACHE_LINE // self.dtype.itemsize
        self.left = tiles.dense(self.a, padding * (self.k >= 256))
        along_k = tiles.natural_axis(self.b) == rank - 2
        inner_products = along_k and self.m <= max(_FEW_ROWS, min(self.k // 8, 32))
        read: Callable[[Position], str] = lambda position: tiles.vector(self.b, position)  # noqa: E731
        if not inner_products and (along_k or self.m > _FEW_ROWS):
            packed = tiles.allocate(self.b.type, "packed", inner=rank - 1, padding=padding)
            tiles.fill(packed, self.b)
            read = lambda position: tiles.read(packed, position).code  # noqa: E731
        if not self.from_zero:
            tiles.fill(self.out, self.initial)
        with tiles.nest(), tiles.each(self.batch) as batch:
            if inner_products:
                self._inner_products(batch, read)
            else:
                self._outer_products(batch, read)

    def _blocks(self, extent: int, size: int) -> Iterator[tuple[Index, int]]:
        """Opens a loop over the whole blocks, and then a block for the rest."""
        whole = extent - extent % size
        if whole:
            with self.code.loop("block", whole, size) as start:
                yield Index(start, self.code.level), size
        if whole < extent:
            with self.code.block():
                yield Index(str(whole), self.code.level), extent - whole

    def _declare(self, hint: str, value: str) -> str:
        return self.code.declare(lanes.vector_type(self.dtype), hint, value)

    def _accumulate(self, total: str, a: str, b: str) -> None:
        fused = f"multiply_add({a}, {b}, {total})" if self.dtype is types.fp32 else f"{total} + {a} * {b}"
        self.code.line(f"{total} = {fused};")

    def _outer_products(self, batch: Position, read: Callable[[Position], str]) -> None:
        """Lanes run along the result's rows; each element of the left operand is broadcast."""
        tiles, code, width = self.tiles, self.code, self.tiles.isa.lanes
        # Among few blocks, a short last one counts: it has too few sums to hide the multiplier's latency.
        uneven = self.m <= 32 and self.m % _BLOCK_ROWS and self.m % 4 in (0, 3)
        rows = self.m if self.m <= _BLOCK_ROWS else 4 if uneven else _BLOCK_ROWS
        vectors = min(self.accumulators // rows, 8)
        vectors = 1 << (vectors.bit_length() - 1) if self.n < 8 * vectors * width else vectors
        for left, span in self._blocks(self.n, vectors * width):
            counts = {j: "W" if span - j >= width else str(span - j) for j in range(0, span, width)}
            columns = [replace(left.plus(j), count=count) for j, count in counts.items()]
            for top, height in self._blocks(self.m, rows):
                places = {(i, j): [*batch, top.plus(i), j] for i in range(height) for j in columns}
                totals = {
                    key: self._declare("c", "{0}" if self.from_zero else tiles.read(self.out, place).code)
                    for key, place in places.items()
                }
                with code.loop("k", self.k, unroll_below=60) as k:
                    step = Index(k, code.level)
                    right = [read([*batch, step, column]) for column in columns]
                    for i in range(height):
                        element = f"*{self.left.address([*batch, top.plus(i), step])}"
                        factor = self._declare("a", lanes.splat(element, self.dtype))
                        for column, vector in zip(columns, right):
                            self._accumulate(totals[i, column], factor, vector)
                for key, place in places.items():
                    tiles.write(self.out, place, totals[key])

    def _inner_products(self, batch: Position, read: Callable[[Position], str]) -> None:
        """Lanes run along the shared axis, so a transposed right operand is read as it lies."""
        tiles, zero = self.tiles, lanes.splat("0", self.dtype)
        rows = min(self.m, 4)
        for left, span in self._blocks(self.n, 4 if 5 * rows <= self.accumulators + 3 else 2):
            for top, height in self._blocks(self.m, rows):
                totals = {
                    key: self._declare("c", "{0}") for key in itertools.product(range(height), range(span))
                }
                for chunk in tiles.chunks(self.k, unroll=False):
                    step = chunk if self.k > 1 else ZERO
                    right = [read([*batch, step, left.plus(j)]) for j in range(span)]
                    right = [self._declare("b", only_active(x, chunk, self.dtype, zero)) for x in right]
                    for i in range(height):
                        factor = tiles.read(self.left, [*batch, top.plus(i), chunk]).code
                        factor = self._declare("a", only_active(factor, chunk, self.dtype, zero))
                        for j, vector in enumerate(right):
                            self._accumulate(totals[i, j], factor, vector)
                for (i, j), total in totals.items():
                    place, folded = (
                        [*batch, top.plus(i), left.plus(j)],
                        fold_lanes(tiles, "add", self.dtype, total),
                    )
                    self.code.line(f"*{self.out.address(place)} {'=' if self.from_zero else '+='} {folded};")
