"""`dot`: blocks of the result stay in registers while the shared axis streams past.

Where the CPU has an instruction for narrow operands, two or four neighbours along the shared axis travel as one
32-bit word, and everything here works on tiles of those words.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.views import View
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.packing import has_no_negative_byte, packed_words
from tilewright.backends.cpu.reductions import fold_lanes, only_active
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, Rows, moved_to
from tilewright.backends.cpu.tiles import Extent, Tiles
from tilewright.ir import ElementType, Op, TileType, Value, constant_of, types

_BLOCK_ROWS = 6
_FEW_ROWS = 8  # up to here, packing the right operand costs more than it saves
_TALLEST_PADDED_TILE = 128
_CACHE_LINE = 64
_SIGN_BITS = "integers(0x80808080)"
# For each dtype of operand, the steps that can take it, best first, with the dtype that each wants.
_STEPS = {
    types.bf16: {"bf16": types.bf16},
    types.i8: {"i8": types.i8, "u8_i8": types.i8, "i16": types.i16},
    types.u8: {"i16": types.i16},
    types.i16: {"i16": types.i16},
}


def _step_for(op: Op, isa: Isa) -> str | None:
    (a, *_), is_32_bits = op.operands, op.result.dtype in (types.fp32, types.i32)
    steps = _STEPS.get(a.dtype, {}).items() if is_32_bits else ()
    return next((s for s, dtype in steps if s in isa.dots and not a.shape[-1] * dtype.itemsize % 4), None)


def operand_type(op: Op, isa: Isa) -> ElementType:
    """What the operands of a `dot` are to be converted to."""
    if packed_words(op):
        return types.i8
    step = _step_for(op, isa)
    return _STEPS[op.operands[0].dtype][step] if step else op.result.dtype


def _as_words(stored: Dense | Rows, axis: int) -> Dense | Rows:
    if isinstance(stored, Rows):
        spare = _as_words(stored.spare, axis)
        assert isinstance(spare, Dense)
        return replace(stored, spare=spare)
    group = 4 // stored.type.element.itemsize
    shape = tuple(n // group if k == axis else n for k, n in enumerate(stored.type.shape))
    strides = tuple(1 if k == axis else stride // group for k, stride in enumerate(stored.strides))
    return Dense(f"((int32_t *){stored.pointer})", TileType(types.i32, shape), strides)


def multiply(tiles: Tiles, op: Op, out: Dense) -> None:
    a, b, initial = op.operands
    left = a
    while left not in tiles.storage and (cast := left.made_by("cast")):
        left = cast.operands[0]
    rows, load = tiles.storage.get(left), left.made_by("load")
    may_repeat = load and len(a.shape) == 2 and _FEW_ROWS < a.shape[0] <= _TALLEST_PADDED_TILE
    if not (
        load
        and may_repeat
        and isinstance(rows, Rows)
        and rows.axis == 1
        and _is_padded(tiles.facts.view(load))
    ):
        return Product(tiles, op, a, initial, out).emit()
    # A product of one or two rows is written with a tile of sixteen, whose other rows are masked or wrap around.
    code, (m, k), n = tiles.code, a.shape, b.shape[1]
    likeness, most = tiles.allocate(TileType(types.u8, (m,)), "likeness"), min(m // 4, _FEW_ROWS)
    distinct = code.declare(
        "int", "distinct", f"distinct_rows({rows.table}, {m}, {most}, {likeness.pointer})"
    )
    needed = _rows_needed(tiles, op) if tiles.storage.get(initial) == out else m
    with code.block(f"if (!{distinct})"):
        Product(tiles, op, a, initial, out).emit()
    with code.block("else"):
        row, sums = (
            tiles.allocate(TileType(a.dtype, (1, k)), "row"),
            tiles.allocate(TileType(out.type.element, (most, n)), "sums", inner=1),
        )
        with code.loop("i", f"lanes_below(0, {distinct}, 0, {needed})") as i:
            with tiles.nest():
                for chunk in tiles.chunks(k):
                    tiles.write(row, [ZERO, chunk], tiles.vector(a, [Index(i), chunk]))
            one = Dense(sums.address([Index(i), ZERO]), TileType(out.type.element, (1, n)), sums.strides)
            Product(tiles, op, tiles.bound(row), None, one).emit()
        with tiles.nest([initial], 1), tiles.each((needed, n), but=1) as (here, _):
            like = Index(code.declare("int64_t", "like", f"{likeness.pointer}[{here.code}]"), here.level)
            for chunk in tiles.chunks(n):
                tiles.write(
                    out,
                    [here, chunk],
                    f"({tiles.vector(initial, [here, chunk])} + {tiles.read(sums, [like, chunk]).code})",
                )


def _rows_needed(tiles: Tiles, op: Op) -> Extent:
    """The others are masked off in the end, so they may keep whatever numbers they hold."""
    demand = tiles.demands.of(op.result, len(op.result.shape) - 2)
    return tiles.count(demand, op) if demand else op.result.shape[-2]


def _is_padded(view: View) -> bool:
    return view.kind(0) != "affine" or any(c.varies_along(0) for c in view.conditions)


class Product:
    def __init__(self, tiles: Tiles, op: Op, a: Value, initial: Value | None, out: Dense) -> None:
        self.tiles, self.code, self.out, self.dtype = tiles, tiles.code, out, op.result.dtype
        self.a, self.b, self.initial = (
            a,
            op.operands[1],
            None if initial is None or constant_of(initial) == 0 else initial,
        )
        self.step = _step_for(op, tiles.isa) if self.a.dtype is not self.dtype else None
        words = packed_words(op)
        if words and "i16" in tiles.isa.dots and has_no_negative_byte(words):
            self.step = "i8_u7_vnni" if "u8_i8" in tiles.isa.dots else "i8_u7"
        elif self.a.dtype is types.i8 and self.step not in ("i8", "u8_i8"):
            self.step = "bytes"
        self.group = 4 // self.a.dtype.itemsize if self.step else 1
        self.word = types.i32 if self.step else self.dtype
        *self.batch, self.m, depth = self.a.shape
        self.n, self.k, self.k_axis = self.b.shape[-1], depth // self.group, len(self.batch)
        self.b = words or self.b
        loops, leaves = tiles.facts.order.loops, tiles.plan.leaves([(self.a, True), (self.b, True)])
        sources = [tiles.storage.get(leaf) for leaf, _ in leaves if leaf.op and loops(leaf) == loops(op)]
        self.moving = [rows for rows in sources if isinstance(rows, Rows) and rows.motion and not self.batch]
        self.from_zero = self.initial is None
        self.needed = self.m if self.from_zero else _rows_needed(tiles, op)
        self.accumulators = (
            tiles.isa.registers * 3 // 4 // (1 + (self.dtype.bits == 64 and not tiles.has_doubles))
        )

    def emit(self) -> None:
        tiles = self.tiles
        # A cache line of padding keeps a column's elements from competing for a few cache sets.
        padding = _CACHE_LINE // self.word.itemsize
        self.left = self._left_words(padding * (self.k >= 256))
        along_k = tiles.adjacent_axis(self.b) == self.k_axis
        if along_k and self.b.dtype is not self.word:
            self.b = self._right_words()
        few = max(_FEW_ROWS * min(self.k, 2 * tiles.width) // (2 * tiles.width), min(self.k // 8, 32))
        inner_products = (along_k and self.m <= few) or (self.n == 1 and self.b.dtype is self.word)
        if not inner_products and (along_k or self.m > _FEW_ROWS):
            self._pack_right(padding)
        if self.initial:
            tiles.fill(self.out, self.initial)
        with tiles.nest([self.b], self.k_axis + (not inner_products)), tiles.each(self.batch) as batch:
            self._inner_products(batch) if inner_products else self._outer_products(batch)

    def _left_words(self, padding: int) -> Dense | Rows:
        tiles, axis = self.tiles, self.k_axis + 1
        left = tiles.stored_as(self.a)
        if not isinstance(left, Rows) or not left.lies_along(axis):
            left = tiles.dense(self.a, padding * self.group)
        words = _as_words(left, axis) if self.step else left
        if self.step != "u8_i8":
            return words
        # That instruction takes its left operand as unsigned. So 128 is added here, and its products are taken off.
        raised = tiles.allocate(words.type, "raised", inner=axis, padding=padding)
        with tiles.nest(), tiles.each(raised.type.shape, but=axis) as row:
            for chunk in tiles.chunks(self.k):
                position = moved_to(row, axis, chunk)
                tiles.write(raised, position, f"({tiles.read(words, position).code} ^ {_SIGN_BITS})")
        return raised

    def _right_words(self) -> Value:
        stored = self.tiles.stored_as(self.b)
        if not isinstance(stored, Rows) or not stored.lies_along(self.k_axis):
            stored = self.tiles.allocate(self.b.type, "right", inner=self.k_axis)
            self.tiles.fill(stored, self.b)
        return self.tiles.bound(_as_words(stored, self.k_axis))

    def _right(self, position: Position) -> str:
        tiles, dtype, k = self.tiles, self.b.dtype, position[self.k_axis]
        if dtype is self.word:
            return tiles.vector(self.b, position)
        rows = (Index(f"({k.code} * {self.group} + {part})", k.level) for part in range(self.group))
        vectors = [tiles.vector(self.b, moved_to(position, self.k_axis, row)) for row in rows]
        parts = (
            f"widen_u{dtype.bits}((vu{dtype.bits}){x}) << {dtype.bits * n}" for n, x in enumerate(vectors)
        )
        return self.code.declare("vi32", "words", " | ".join(parts))

    def _pack_right(self, padding: int) -> None:
        tiles, axis = self.tiles, self.k_axis + 1
        padding *= self.n * self.word.itemsize * self.k > 16384
        packed = tiles.allocate(
            TileType(self.word, (*self.batch, self.k, self.n)), "packed", inner=axis, padding=padding
        )
        if self.b.dtype is self.word:
            tiles.fill(packed, self.b)
        else:
            with tiles.nest([self.b], axis), tiles.each(packed.type.shape, but=axis) as row:
                for chunk in tiles.chunks(self.n):
                    position = moved_to(row, axis, chunk)
                    tiles.write(packed, position, self._right(position))
        self.b = self.tiles.bound(packed)

    def _blocks(self, extent: int, size: int, needed: Extent = 0) -> Iterator[tuple[Index, int]]:
        """Opens a loop over the whole blocks, and then a block for the rest."""
        whole, is_cut = extent - extent % size, isinstance(needed, str)
        if whole:
            with self.code.loop(
                "block", f"lanes_below(0, {needed}, 0, {whole})" if is_cut else whole, size
            ) as start:
                yield Index(start, self.code.level), size
        if whole < extent:
            with self.code.block(f"if ({needed} > {whole})" * is_cut):
                yield Index(str(whole), self.code.level), extent - whole

    def _declare(self, hint: str, value: str, dtype: ElementType | None = None) -> str:
        return self.code.declare(lanes.vector_type(dtype or self.dtype), hint, value)

    def _accumulate(self, total: str, a: str, b: str) -> None:
        fused = (
            f"dot_{self.step}" if self.step else f"multiply_add_{self.dtype.name}" * self.dtype.is_floating()
        )
        self.code.line(f"{total} = {fused}({a}, {b}, {total});" if fused else f"{total} += {a} * {b};")

    def _outer_products(self, batch: Position) -> None:
        """Lanes run along the result's rows; each element of the left operand is broadcast."""
        tiles, code, width = self.tiles, self.code, self.tiles.width
        # Among few blocks, a short last one counts: it has too few sums to hide the multiplier's latency.
        uneven = self.m <= 32 and self.m % _BLOCK_ROWS and self.m % 4 in (0, 3)
        rows = self.m if self.m <= _BLOCK_ROWS else 4 if uneven else _BLOCK_ROWS
        vectors = min(self.accumulators // rows, 8)
        vectors = 1 << (vectors.bit_length() - 1) if self.n < 8 * vectors * width else vectors
        if self.n <= 2 * width < vectors * width:  # narrow blocks are made taller, for the same reason
            rows = min(self.m, 8 if self.n > width else 16, self.accumulators * 2 // 3)
        for left, span in self._blocks(self.n, vectors * width):
            counts = {j: "W" if span - j >= width else str(span - j) for j in range(0, span, width)}
            columns = [replace(left.plus(j), count=count) for j, count in counts.items()]
            excess = self._excess(batch, columns)
            for top, height in self._blocks(self.m, rows, self.needed):
                self._fetch_ahead(top, height, left, span)
                places = {(i, j): [*batch, top.plus(i), j] for i in range(height) for j in columns}
                totals = {
                    key: self._declare("c", "{0}" if self.from_zero else tiles.read(self.out, place).code)
                    for key, place in places.items()
                }
                # Unrolled, the assembly forms make GCC spill.
                with code.loop("k", self.k, unroll_below=0 if self.step else 60) as k:
                    step = Index(k, code.level)
                    right = [self._right([*batch, step, column]) for column in columns]
                    for i in range(height):
                        element = f"*{self.left.address([*batch, top.plus(i), step])}"
                        factor = self._declare("a", lanes.splat(element, self.word), self.word)
                        for column, vector in zip(columns, right):
                            self._accumulate(totals[i, column], factor, vector)
                extra = {column: self._declare("excess", kept) for column, kept in excess.items()}
                for (i, j), place in places.items():
                    tiles.write(self.out, place, f"({totals[i, j]} - {extra[j]})" if extra else totals[i, j])

    def _fetch_ahead(self, top: Index, height: int, left: Index, span: int) -> None:
        """Each block asks for its share of the rows that the enclosing loop will load next."""
        for rows in self.moving:
            (count, size), cells = rows.entries, self.m * self.n
            done = f"{left.code} * {self.m} + {top.code} * {span}"
            share = f"({done}) * {count} / {cells}, ({done} + {height * span}) * {count} / {cells}"
            self.code.line(f"prefetch_rows({rows.table}, {share}, {rows.motion}, {size});")

    def _excess(self, batch: Position, columns: Sequence[Index]) -> dict[Index, str]:
        """What raising the left operand adds to each column. It waits in memory: the sums need every register."""
        if self.step != "u8_i8":
            return {}
        totals = {column: self._declare("excess", "{0}") for column in columns}
        with self.code.loop("k", self.k) as k:
            for column, total in totals.items():
                self._accumulate(total, _SIGN_BITS, self._right([*batch, Index(k, self.code.level), column]))
        kept = self.code.fresh("excess")
        self.code.line(f"volatile vi32 {kept}[] = {{{', '.join(totals.values())}}};")
        return {column: f"{kept}[{k}]" for k, column in enumerate(columns)}

    def _inner_products(self, batch: Position) -> None:
        """Lanes run along the shared axis, so a transposed right operand is read as it lies."""
        tiles, zero, is_raised = self.tiles, lanes.splat("0", self.word), self.step == "u8_i8"
        rows = min(self.m, 4)
        room = (self.accumulators + 3) // (rows + 1 + is_raised)
        for left, span in self._blocks(self.n, min(1 << (room.bit_length() - 1), tiles.width)):
            for top, height in self._blocks(self.m, rows, self.needed):
                self._fetch_ahead(top, height, left, span)
                keys = itertools.product(range(height + is_raised), range(span))
                totals = {key: self._declare("c", "{0}") for key in keys}
                for chunk in tiles.chunks(self.k, unroll=False):
                    right = [
                        self._right([*batch, chunk if self.k > 1 else ZERO, left.plus(j)])
                        for j in range(span)
                    ]
                    right = [
                        self._declare("b", only_active(x, chunk, self.word, zero), self.word) for x in right
                    ]
                    for i in range(height + is_raised):
                        factor = (
                            tiles.read(self.left, [*batch, top.plus(i), chunk]).code
                            if i < height
                            else _SIGN_BITS
                        )
                        factor = self._declare("a", only_active(factor, chunk, self.word, zero), self.word)
                        for j, vector in enumerate(right):
                            self._accumulate(totals[i, j], factor, vector)
                for i, j in itertools.product(range(height * is_raised), range(span)):
                    self.code.line(f"{totals[i, j]} -= {totals[height, j]};")
                starts = [[*batch, top.plus(i), replace(left, count=str(span))] for i in range(height)]
                self._fold_into(starts, [[totals[i, j] for j in range(span)] for i in range(height)])

    def _fold_into(self, starts: Sequence[Position], rows: Sequence[list[str]]) -> None:
        """Adds up each vector's lanes, as many vectors at a time as there are lanes."""
        tiles, width, span = self.tiles, self.tiles.width, len(rows[0])
        for first in range(0, len(rows), width // span):
            vectors = [vector for row in rows[first : first + width // span] for vector in row]
            spare = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
            folded = fold_lanes(tiles, "add", self.dtype, vectors + vectors[:spare])
            for k, start in enumerate(starts[first : first + width // span]):
                sums = tiles.shuffler(self.dtype).pick(
                    [folded], [(0, (k * span + j) % width) for j in range(width)]
                )
                tiles.write(
                    self.out,
                    start,
                    sums if self.from_zero else f"({sums} + {tiles.read(self.out, start).code})",
                )
