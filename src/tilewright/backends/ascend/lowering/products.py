"""Matrix products, on the matrix core or else on the vector unit."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.lanes import origin
from tilewright.backends.ascend.lowering import transfers
from tilewright.backends.ascend.lowering.context import Index, label
from tilewright.backends.ascend.lowering.placement import Placement
from tilewright.backends.ascend.lowering.selects import SelectLowering
from tilewright.backends.ascend.lowering.vector import as_column
from tilewright.ir import ElementType, Op, Value, constant_of, types
from tilewright.onchip.steps import WORKSPACE, Number, Ref, Storage, round_up
from tilewright.targets import MatrixUnit


class MatrixCore:
    def __init__(self, c: SelectLowering, placement: Placement, unit: MatrixUnit) -> None:
        self.c, self.placement, self.unit = c, placement, unit
        self.accumulators: dict[Value, Ref] = {}
        self.overlaps = (
            False  # whether the current loop is to overlap its products with the moves that feed them
        )

    def _box(self, dtype: ElementType) -> int:
        return max(self.unit.box, self.c.target.alignment // dtype.itemsize)

    def _allocate(self, name: str, space: str, dtype: ElementType, shape: tuple[int, ...], box: int) -> Ref:
        rows, cols = (round_up(extent, box) for extent in shape)
        storage = Storage(name, space, rows * cols * dtype.itemsize, self.c.loc)
        return Ref(storage, dtype, rows, cols, cols, valid=(shape[0], shape[1]))

    def _in_workspace(self, ref: Ref) -> Ref:
        rows, cols = ref.valid or (ref.rows, ref.cols)
        assert isinstance(rows, int) and isinstance(cols, int)
        nbytes = round_up(rows * cols * ref.dtype.itemsize, self.c.target.alignment)
        return Ref(
            Storage(ref.storage.name, WORKSPACE, nbytes, self.c.loc, "scratch"), ref.dtype, rows, cols, cols
        )

    def _staging(self, value: Value, by_columns: bool) -> Ref:
        ref = self._allocate(
            label(value), self.unit.staging, value.dtype, value.shape, self._box(value.dtype)
        )
        return replace(ref, by_columns=by_columns)

    def _block(self, op: Op) -> tuple[transfers.View, transfers.Bounds] | None:
        """The view of a load or store, if it is a rectangle whose place this core can work out."""
        view, hidden = self.c.facts.view(op), self.placement.hidden
        bounds = transfers.contiguous_bounds(self.c, view)
        if bounds is None or op in hidden or not transfers.is_block(view, bounds):
            return None
        used: list[Value | None] = [view.base, *(condition.value for condition in view.conditions)]
        used += [v for scalars, lanes in view.offset.terms for v in (*scalars, lanes.tile if lanes else None)]
        return (view, bounds) if hidden.isdisjoint(used) else None

    def load_operand(self, load: Op) -> Ref | None:
        """Loads straight into the matrix core's memory, if nothing else needs the tile."""
        operand = self.placement.as_operand(load.result)
        if operand is None or (load.other and constant_of(load.other) != 0):
            return None
        if (block := self._block(load)) is None:
            return None
        view, bounds = block
        ref = self._staging(operand, by_columns=(bounds.axes[0] == 1) == (operand is load.result))
        ref.storage.name = load.result.name or ref.storage.name
        transfers.move_block(self.c, load, ref, view, bounds, "stage")
        self.c.known["staged", operand] = ref
        return ref

    def store_result(self, store: Op) -> bool:
        acc = self.accumulators.get(store.operands[1])
        block = self._block(store) if acc else None
        if acc is None or block is None or block[1].axes[0] != 0:
            return False
        transfers.move_block(self.c, store, acc, *block, "drain")
        return True

    def _staged(self, value: Value) -> Ref:
        c = self.c
        if ("staged", value) not in c.known:
            source, axes = origin(value)
            by_columns = axes == (1, 0)
            tile = c.tile(source if by_columns else value)
            passing = self._in_workspace(tile)
            c.step("store", passing, tile, unit="store")
            ref = replace(self._staging(value, by_columns), valid=(tile.rows, tile.cols))
            c.step("load", ref, passing, unit="stage")
            c.known["staged", value] = ref
        return c.known["staged", value]

    def _accumulator(self, value: Value, box: int) -> Ref:
        return self._allocate(label(value), self.unit.accumulator, value.dtype, value.shape, box)

    def zeros(self, value: Value, operand_type: ElementType) -> Ref:
        """Only a product can write an accumulator, so this multiplies zeros."""
        box = self._box(operand_type)
        acc = self._accumulator(value, box)
        shapes = (acc.rows, box), (box, acc.cols)
        a, b = (self._allocate("(zeros)", self.unit.staging, operand_type, shape, box) for shape in shapes)
        for ref in (a, b):
            self.c.step("clear", ref, unit="stage")
        self._multiply(acc, a, b, fresh=True)
        return acc

    def multiply(self, dot: Op) -> None:
        a, b, acc = dot.operands
        left, right = self._staged(a), self._staged(b)
        continues = acc in self.accumulators and self.placement.is_consumed_by(acc, dot)
        total = self.accumulators[acc] if continues else self._accumulator(dot.result, self._box(a.dtype))
        self._multiply(total, left, right, fresh=not continues)
        if continues or constant_of(acc) == 0:
            self.publish(dot.result, total)
        else:
            product = self._to_vector_core(total, dot.result)
            self.c.known[dot.result] = result = self.c.like(product, label(dot.result))
            self.c.step("add", result, self.c.tile(acc), product, in_place=True)

    def _multiply(self, acc: Ref, a: Ref, b: Ref, fresh: bool) -> None:
        c, unit, box = self.c, self.unit, self._box(a.dtype)
        room = (
            min(c.target.memory[unit.left] // a.rows, c.target.memory[unit.right] // b.cols)
            // a.dtype.itemsize
        )
        # Two slices at a time lie side by side, so that one moves in while the other is multiplied.
        together = 2 if self.overlaps and min(room, a.cols) >= 2 * box else 1
        asked = c.function.attrs.get("tile_policy", {}).get("tk") or room
        most = min(min(room, a.cols) // together, unit.max_extent, asked)
        depth = max((k for k in range(box, most + 1, box) if a.cols % k == 0), default=box)

        def fed(number: Number) -> tuple[Ref, Ref]:
            start, zero = c.number(c.compute("mul", number, depth)), c.number(0)
            left = self._allocate(a.storage.name, unit.left, a.dtype, (a.rows, depth), box)
            right = self._allocate(b.storage.name, unit.right, a.dtype, (depth, b.cols), box)
            c.step("extract", left, replace(a, valid=None), scalars=[zero, start], unit="feed")
            c.step("extract", right, replace(b, valid=None), scalars=[start, zero], unit="feed")
            return left, right

        def slices(first: Number, count: int, fresh: bool = False) -> None:
            whole = replace(acc, valid=None)
            for k, factors in enumerate([fed(c.compute("add", first, k)) for k in range(count)]):
                c.step("multiply", whole, *factors, *[whole] * bool(k or not fresh), unit="multiply")

        done = together * fresh
        slices(0, done, fresh)
        rounds, rest = divmod(a.cols // depth - done, together)
        if rounds:
            c.repeat(
                rounds, lambda i: slices(c.compute("add", c.compute("mul", i, together), done), together)
            )
        slices(done + rounds * together, rest)

    def publish(self, value: Value, acc: Ref) -> None:
        """The way to the vector core is dropped later if nothing there needs the value."""
        self.accumulators[value] = acc
        self.c.known[value] = self._to_vector_core(acc, value)

    def _to_vector_core(self, acc: Ref, value: Value) -> Ref:
        passing, tile = self._in_workspace(acc), self.c.allocate(label(value), value.dtype, value.shape)
        self.c.step("store", passing, acc, unit="drain")
        self.c.step("load", tile, passing, unit="load")
        return tile


def multiply_on_vector_unit(c: SelectLowering, dot: Op, reason: str) -> Ref:
    """A row of the result is a sum of the rows of b, each scaled by one lane of a's row."""
    a, b, acc = dot.operands
    dtype, (m, k) = acc.dtype, a.shape[-2:]
    dst = c.allocate(label(dot.result), dtype, acc.shape)
    widens = a.dtype is dtype or (a.dtype.name, dtype.name) in c.target.conversions
    if not (widens and c.has("reduce_columns", dtype)):
        return c.lanewise(dst, acc.shape, lambda index: _inner_product(c, dot, index), f"dot: {reason}")
    left, right = (_widened(c, x, dtype) for x in (a, b))
    c.copy(dst, c.tile(acc))
    depth = next((n for n in (16, 8) if k % n == 0), k)
    products, partial = (c.scratch("dot", dtype, rows, dst.cols) for rows in (depth, 1))

    def one_slice(row: Number, number: Number) -> None:
        start = c.compute("mul", number, depth)
        first = c.compute("add", c.compute("mul", c.compute("quot", row, m) if dst.rows > m else 0, k), start)
        weights = as_column(replace(left, at=c.compute("add", c.row(left, row).at, start)), depth)
        c.by_column("mul", products, replace(c.row(right, first), rows=depth), weights)
        c.step("add_of_columns", partial, products)
        c.step("add", c.row(dst, row), c.row(dst, row), partial)

    note = f"dot on the vector unit ({reason})"
    c.repeat(dst.rows, lambda row: c.repeat(k // depth, lambda number: one_slice(row, number)), note=note)
    return dst


def _widened(c: SelectLowering, x: Value, dtype: ElementType) -> Ref:
    if x.dtype is dtype:
        return c.tile(x)
    wide = c.allocate(label(x), dtype, x.shape)
    c.step("cast", wide, c.tile(x))
    return wide


def _inner_product(c: SelectLowering, dot: Op, index: Index) -> Value:
    a, b, acc = dot.operands

    def add_term(k: Value, total: Value) -> list[Value]:
        factors = c.lane(a, (*index[:-1], k)), c.lane(b, (*index[:-2], k, index[-1]))
        return [c.value("add", total, c.value("mul", *(c.cast(x, acc.dtype) for x in factors)))]

    bounds = [c.number(n, types.i32) for n in (0, a.shape[-1], 1)]
    return c.loop(bounds, [c.lane(acc, index)], add_term, per_lane=True)[0]
