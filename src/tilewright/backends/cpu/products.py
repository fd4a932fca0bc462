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
from tilewright.backends.cpu.packing import packed_words
from tilewright.backends.cpu.reductions import fold_lanes, only_active
from tilewright.backends.cpu.steps import BF16_HALVES, RAISED, step_for
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, Rows, moved_to
from tilewright.backends.cpu.tiles import Extent, Tiles
from tilewright.ir import ElementType, Op, TileType, Value, constant_of, types

_BLOCK_ROWS = 6
_FEW_ROWS = 8  # up to here, packing the right operand costs more than it saves
_TALLEST_PADDED_TILE = 128
_SHORT_HEIGHT, _SHORT_DEPTH = 4, 8  # rows and words, of a product of integers that is unrolled
_CACHE_LINE = 64
_SIGN_BITS = "integers(0x80808080)"


def _as_words(stored: Dense | Rows, axis: int) -> Dense | Rows:
    if isinstance(stored, Rows):
        spare = _as_words(stored.spare, axis)
        assert isinstance(spare, Dense)
        return replace(stored, spare=spare)
    group = 4 // stored.type.element.itemsize
    shape = tuple(n // group if k == axis else n for k, n in enumerate(stored.type.shape))
    strides = tuple(1 if k == axis else stride // group for k, stride in enumerate(stored.strides))
    return Dense(f"((int32_t *){stored.pointer})", TileType(types.i32, shape), strides)


def multiply_into(tiles: Tiles, value: Value, out: Dense) -> None:
    """Fills `out` with a tile that has a product still to be made, one of `tiles.epilogues`."""
    op = tiles.epilogues[value][0]
    product = Product(tiles, op, op.operands[0], None, out)
    if (
        not product.is_inner
        and product.run == product.k
        and out.lies_along(1)
        and not _padded_rows(tiles, op)
    ):
        return product.emit(value)
    multiply(tiles, op, sums := tiles.allocate(op.result.type, op.result.name))
    tiles.storage[op.result] = sums
    tiles.fill(out, value)


def _padded_rows(tiles: Tiles, op: Op) -> Rows | None:
    """The left operand's, if they may repeat each other."""
    left = a = op.operands[0]
    while left not in tiles.storage and (cast := left.made_by("cast")):
        left = cast.operands[0]
    rows, load = tiles.storage.get(left), left.made_by("load")
    may_repeat = load and len(a.shape) == 2 and _FEW_ROWS < a.shape[0] <= _TALLEST_PADDED_TILE
    if load and may_repeat and isinstance(rows, Rows) and rows.axis == 1:
        return rows if _is_padded(tiles.facts.view(load)) else None
    return None


def multiply(tiles: Tiles, op: Op, out: Dense) -> None:
    a, b, initial = op.operands
    if not (rows := _padded_rows(tiles, op)):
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
        self.a, self.b = a, packed_words(op) or op.operands[1]
        self.initial = None if initial is None or constant_of(initial) == 0 else initial
        self.group = 4 // a.dtype.itemsize if a.dtype is not self.dtype else 1
        self.word = types.i32 if self.group > 1 else self.dtype
        *self.batch, self.m, depth = a.shape
        self.n, self.k, self.k_axis = self.b.shape[-1], depth // self.group, len(self.batch)
        self.along_k = tiles.adjacent_axis(self.b) == self.k_axis
        few = max(_FEW_ROWS * min(self.k, 2 * tiles.width) // (2 * tiles.width), min(self.k // 8, 32))
        self.is_inner = (self.along_k and self.m <= few) or (
            self.n == 1 and (self.along_k or self.b.dtype is self.word)
        )
        self.step = step_for(op, tiles.isa, not self.is_inner)
        loops, leaves = tiles.facts.order.loops, tiles.plan.leaves([(self.a, True), (self.b, True)])
        sources = [tiles.storage.get(leaf) for leaf, _ in leaves if leaf.op and loops(leaf) == loops(op)]
        self.moving = [rows for rows in sources if isinstance(rows, Rows) and rows.motion and not self.batch]
        self.streams: list[Rows] = []
        self.run = min(self.step.run or self.k, self.k) if self.step else self.k
        self.is_short = (
            bool(self.step) and self.dtype is types.i32 and self.k <= _SHORT_DEPTH and self.m <= _SHORT_HEIGHT
        )
        self.from_zero = self.initial is None and self.run == self.k
        self.needed = _rows_needed(tiles, op) if initial else self.m
        self.accumulators = (
            tiles.isa.registers * 3 // 4 // (1 + (self.dtype.bits == 64 and not tiles.has_doubles))
        )
        self.packed: list[Value] = []  # each part of the right operand
        self.result, self.stored = op.result, op.result

    def emit(self, stored: Value | None = None) -> None:
        """`stored` is computed from the sums lane for lane, and takes their place in `out`."""
        tiles, self.stored = self.tiles, stored or self.result
        tiles.fetches_ahead = False  # the blocks share that
        # A cache line of padding keeps a column's elements from competing for a few cache sets.
        padding = _CACHE_LINE // self.word.itemsize
        if halves := self._right_halves():
            self.step, self.b, self.k = BF16_HALVES, tiles.bound(halves), self.k // 2
            self.lefts = self._left_halves(padding)
        else:
            self.lefts = self._left_words(padding * (self.k >= 256))
            if self.along_k and self.b.dtype is not self.word:
                self.b = self._right_words()
        if not self.is_inner and (self.along_k or self.m > _FEW_ROWS):
            self._pack_right(padding)
        if self.initial:
            tiles.fill(self.out, self.initial)
        elif (first := self.needed if self.from_zero else 0) != self.m:
            self._clear_rows_from(first)
        rights = [*(self.packed or [self.b]), stored]
        with tiles.nest(rights, self.k_axis + (not self.is_inner)), tiles.each(self.batch) as batch:
            self._inner_products(batch) if self.is_inner else self._outer_products(batch)
        tiles.fetches_ahead = True

    def _clear_rows_from(self, first: Extent) -> None:
        tiles, code = self.tiles, self.code
        with tiles.nest(), tiles.each(self.batch) as batch, code.loop("i", self.m, start=first) as i:
            row = Index(i, code.level)
            for chunk in tiles.chunks(self.n):
                tiles.write(self.out, [*batch, row, chunk], self._declare("zero", "{0}"))

    def _right_halves(self) -> Dense | Rows | None:
        """The words of a right operand that is widened from bfloat16, and would be read as it lies."""
        if self.step or self.dtype is not types.fp32 or not self.is_inner or self.k % (2 * self.tiles.width):
            return None
        stored = self.tiles.stored_as(self.b, types.bf16)
        fits = stored and stored.type.element is types.bf16 and stored.lies_along(self.k_axis) and self.n > 1
        return _as_words(stored, self.k_axis) if stored and fits else None

    def _left_halves(self, padding: int) -> list[Dense | Rows]:
        """The even and the odd lanes along the shared axis."""
        tiles, axis, width = self.tiles, self.k_axis + 1, self.tiles.width
        tile = TileType(self.dtype, (*self.batch, self.m, self.k))
        halves = [tiles.allocate(tile, "half", inner=axis, padding=padding) for _ in range(2)]
        with tiles.nest([self.a], axis), tiles.each(tile.shape, but=axis) as row:
            for chunk in tiles.chunks(self.k):
                starts = (replace(chunk, code=f"(2 * {chunk.code})").plus(j) for j in (0, width))
                pair = [tiles.vector(self.a, moved_to(row, axis, start)) for start in starts]
                for part, half in enumerate(halves):
                    tiles.write(
                        half,
                        moved_to(row, axis, chunk),
                        tiles.shuffler(self.dtype).every_other(pair, (part, part)),
                    )
        return [*halves]

    def _left_words(self, padding: int) -> list[Dense | Rows]:
        tiles, axis = self.tiles, self.k_axis + 1
        left = tiles.stored_as(self.a)
        if not isinstance(left, Rows) or not left.lies_along(axis):
            left = tiles.dense(self.a, padding * self.group)
        words = _as_words(left, axis) if self.step else left
        forms = [f"{taker}({{}})" for taker, _ in self.step.parts] if self.step else []
        if self.step == RAISED:
            # That instruction takes its left operand as unsigned. So 128 is added here, and its products are taken off.
            forms = [f"({{}} ^ {_SIGN_BITS})"]
        if not forms:
            return [words]
        parts = [tiles.allocate(words.type, "left", inner=axis, padding=padding) for _ in forms]
        with tiles.nest(), tiles.each(words.type.shape, but=axis) as row:
            for chunk in tiles.chunks(self.k):
                whole = tiles.read(words, position := moved_to(row, axis, chunk)).code
                for part, form in zip(parts, forms):
                    tiles.write(part, position, form.format(whole))
        return [*parts]

    def _right_words(self) -> Value:
        stored = self.tiles.stored_as(self.b)
        if not isinstance(stored, Rows) or not stored.lies_along(self.k_axis):
            stored = self.tiles.allocate(self.b.type, "right", inner=self.k_axis)
            self.tiles.fill(stored, self.b)
        return self.tiles.bound(_as_words(stored, self.k_axis))

    def _right(self, position: Position, part: int = 0) -> str:
        tiles, dtype, k = self.tiles, self.b.dtype, position[self.k_axis]
        if self.packed:
            return tiles.vector(self.packed[part], position)
        if self.step and self.step.parts:
            return self._declare(
                "part", f"{self.step.parts[part][1]}({tiles.vector(self.b, position)})", self.word
            )
        if dtype is self.word:
            return tiles.vector(self.b, position)
        rows = (Index(f"({k.code} * {self.group} + {n})", k.level) for n in range(self.group))
        vectors = [tiles.vector(self.b, moved_to(position, self.k_axis, row)) for row in rows]
        parts = (
            f"widen_u{dtype.bits}((vu{dtype.bits}){x}) << {dtype.bits * n}" for n, x in enumerate(vectors)
        )
        return self.code.declare("vi32", "words", " | ".join(parts))

    def _pack_right(self, padding: int) -> None:
        tiles, axis, tile = self.tiles, self.k_axis + 1, TileType(self.word, (*self.batch, self.k, self.n))
        padding *= self.n * self.word.itemsize * self.k > 16384
        is_whole, stored = self.b.dtype is self.word and len(self.lefts) == 1, tiles.storage.get(self.b)
        if is_whole and not padding and isinstance(stored, Dense) and stored.lies_along(axis):
            return
        packed = [tiles.allocate(tile, "packed", inner=axis, padding=padding) for _ in self.lefts]
        if is_whole:
            tiles.fill(packed[0], self.b)
        else:
            with tiles.nest([self.b], axis), tiles.each(tile.shape, but=axis) as row:
                for chunk in tiles.chunks(self.n):
                    position = moved_to(row, axis, chunk)
                    for part, to in enumerate(packed):
                        tiles.write(to, position, self._right(position, part))
        self.packed = list(map(tiles.bound, packed))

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
            self.step.function if self.step else f"multiply_add_{self.dtype.name}" * self.dtype.is_floating()
        )
        self.code.line(f"{total} = {fused}({a}, {b}, {total});" if fused else f"{total} += {a} * {b};")

    def _outer_products(self, batch: Position) -> None:
        """Lanes run along the result's rows; each element of the left operand is broadcast."""
        width = self.tiles.width
        # Among few blocks, a short last one counts: it has too few sums to hide the multiplier's latency.
        uneven = self.m <= 32 and self.m % _BLOCK_ROWS and self.m % 4 in (0, 3)
        rows = self.m if self.m <= _BLOCK_ROWS else 4 if uneven else _BLOCK_ROWS
        vectors = min(self.accumulators // rows, 8)
        vectors = 1 << (vectors.bit_length() - 1) if self.n < 8 * vectors * width else vectors
        if self.n <= 2 * width < vectors * width:  # narrow blocks are made taller, for the same reason
            rows = min(self.m, 8 if self.n > width else 16, self.accumulators * 2 // 3)
        if self.is_short:
            vectors = 2
        elif self.m <= rows and not self.packed:
            self._find_streams(self.k)
        for left, span in self._blocks(self.n, vectors * width):
            counts = {j: "W" if span - j >= width else str(span - j) for j in range(0, span, width)}
            columns = [replace(left.plus(j), count=count) for j, count in counts.items()]
            excess = self._excess(batch, columns)
            for top, height in self._blocks(self.m, rows, self.needed):
                self._fetch_ahead(top, height, left, span)
                for first, depth in self._blocks(self.k, self.run) if self.run < self.k else [(ZERO, self.k)]:
                    self._outer_block(
                        batch, [top.plus(i) for i in range(height)], columns, first, depth, excess
                    )

    def _outer_block(
        self, batch: Position, rows: Sequence[Index], columns: Sequence[Index], first: Index, depth: int,
        excess: dict[Index, str],
    ) -> None:  # fmt: skip
        """Adds the products of `depth` words from `first` on."""
        tiles, code, finish = self.tiles, self.code, self.step.finish if self.step else ""
        places = {(i, j): [*batch, i, j] for i in rows for j in columns}
        totals = {
            key: self._declare("c", "{0}" if self.from_zero or finish else tiles.read(self.out, place).code)
            for key, place in places.items()
        }
        span = sum(tiles.width if j.count == "W" else int(j.count or 1) for j in columns)
        # Unrolled, the assembly forms make GCC spill in a tall block.
        with code.loop("k", depth, unroll_below=0 if self.step else 60, is_unrolled=self.is_short) as k:
            at = Index(k if first is ZERO else f"({first.code} + {k})", code.level)
            for x in self.streams:
                size = int(x.entries[1])
                done = code.declare("uint64_t", "done", f"{columns[0].code} * {self.k} + {at.code} * {span}")
                ahead = f"{x.table}[{done} / {self.n}] + {x.motion} + {done} % {self.n} * {size // self.n}"
                code.line(f"PREFETCH_ROW({ahead}, {span * size // self.n}, 0, 2);")
            for part, left in enumerate(self.lefts):
                right = [self._right([*batch, at, column], part) for column in columns]
                for row in rows:
                    element = f"*{left.address([*batch, row, at])}"
                    factor = self._declare("a", lanes.splat(element, self.word), self.word)
                    for column, vector in zip(columns, right):
                        self._accumulate(totals[row, column], factor, vector)
        extra = {column: self._declare("excess", kept) for column, kept in excess.items()}
        for (i, j), place in places.items():
            total = f"({totals[i, j]} - {extra[j]})" if extra else f"{finish}({totals[i, j]})"
            if self.stored is not self.result:
                tiles.given(self.result, place, self._declare("sums", total))
                total = tiles.vector(self.stored, place)
            elif finish and not self.from_zero:  # read here, as each run changes it
                so_far = tiles.read(self.out, [replace(index, level=code.level) for index in place])
                total = f"({total} + {so_far.code})"
            tiles.write(self.out, place, total)

    def _find_streams(self, count: int) -> None:
        """Rows that are read once are asked for bit by bit, as a burst of requests would stall the arithmetic."""
        self.streams = [x for x in self.moving if int(x.entries[0]) == count and x.step == 1]
        self.moving = [x for x in self.moving if x not in self.streams]

    def _fetch_ahead(self, top: Index, height: int, left: Index, span: int) -> None:
        """Each block asks for its share of the rows that the enclosing loop will load next."""
        for rows in self.moving:
            (count, size), cells = rows.entries, self.m * self.n
            done = f"{left.code} * {self.m} + {top.code} * {span}"
            first = self.code.declare("int64_t", "first", f"(uint64_t)({done}) * {count} / {cells}")
            share, rest = divmod(height * span * int(count), cells)
            end = (
                f"(uint64_t)({done} + {height * span}) * {count} / {cells}" if rest else f"{first} + {share}"
            )
            self.code.line(f"prefetch_rows({rows.table}, {first}, {end}, {rows.motion}, {size});")

    def _excess(self, batch: Position, columns: Sequence[Index]) -> dict[Index, str]:
        """What raising the left operand adds to each column. It waits in memory: the sums need every register."""
        if self.step != RAISED:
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
        tiles, is_raised = self.tiles, self.step == RAISED
        rows = min(self.m, 4)
        room = (self.accumulators + 3) // (rows + 1 + is_raised)
        if self.m == rows:
            self._find_streams(self.n)
        for left, span in self._blocks(self.n, min(1 << (room.bit_length() - 1), tiles.width)):
            for top, height in self._blocks(self.m, rows, self.needed):
                self._fetch_ahead(top, height, left, span)
                keys = itertools.product(range(height + is_raised), range(span))
                totals = {key: self._declare("c", "{0}") for key in keys}
                coming = [
                    (self.code.declare("char *", "coming", f"{x.table}[{left.plus(j).code}] + {x.motion}"), x)
                    for x in self.streams
                    for j in range(span)
                ]
                for chunk in tiles.chunks(self.k, unroll=False):
                    for row, x in coming:
                        ahead = f"{row} + {chunk.code} * {int(x.entries[1]) // self.k}"
                        self.code.line(f"__builtin_prefetch({ahead}, 0, 2);")
                    for part in range(len(self.lefts)):
                        self._inner_step([*batch, top, chunk], left, part, totals)
                for i, j in itertools.product(range(height * is_raised), range(span)):
                    self.code.line(f"{totals[i, j]} -= {totals[height, j]};")
                starts = [[*batch, top.plus(i), replace(left, count=str(span))] for i in range(height)]
                self._fold_into(starts, [[totals[i, j] for j in range(span)] for i in range(height)])

    def _inner_step(self, at: Position, left: Index, part: int, totals: dict[tuple[int, int], str]) -> None:
        """`at` is in the left operand. With a raised one, the last row of `totals` gathers the excess."""
        (*batch, top, chunk), (last, last_column), zero = at, max(totals), lanes.splat("0", self.word)
        word, k = self.word, chunk if self.k > 1 else ZERO
        right = [self._right([*batch, k, left.plus(j)], part) for j in range(last_column + 1)]
        right = [self._declare("b", only_active(x, chunk, word, zero), word) for x in right]
        for i in range(last + 1):
            factor = _SIGN_BITS
            if i < last or self.step != RAISED:
                factor = self.tiles.read(self.lefts[part], [*batch, top.plus(i), chunk]).code
            factor = self._declare("a", only_active(factor, chunk, word, zero), word)
            for j, vector in enumerate(right):
                self._accumulate(totals[i, j], factor, vector)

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
