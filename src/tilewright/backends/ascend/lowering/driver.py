"""Walks a function in order, and hands each op to the part that lowers it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.backends.ascend.lowering import atomics, picking, printing, reductions, transfers
from tilewright.backends.ascend.lowering.context import Index, label
from tilewright.backends.ascend.lowering.placement import Placement
from tilewright.backends.ascend.lowering.products import MatrixCore, multiply_on_vector_unit
from tilewright.backends.ascend.lowering.selects import SelectLowering
from tilewright.ir import Block, Function, Op, TileType, Value, constant_of, types
from tilewright.onchip.plan import stages_of
from tilewright.onchip.steps import Ref, remove_dead_steps
from tilewright.targets import ChipTarget

_PICKING = ("arange", "join", "split", "gather")  # each lane is an index, or a lane of an operand
_IGNORED = ("barrier", "assume", "assert")
_DEEPEST_LAZY = 24  # operations in a chain that is computed lane by lane
_MOST_HELD = 3  # stored tiles that one lazy tile may keep alive


def lower(function: Function, target: ChipTarget, multibuffer: bool) -> Block:
    lowering = _Lowering(function, target, multibuffer)
    lowering.run(function.body)
    remove_dead_steps(lowering.block)
    return lowering.block


def _is_scalar(value: Value) -> bool:
    return value.type.size == 1


def _corner(value: Value) -> Index:
    return (0,) * len(value.shape)


class _Lowering(SelectLowering):
    def __init__(self, function: Function, target: ChipTarget, multibuffer: bool) -> None:
        super().__init__(function, target)
        self.multibuffer = multibuffer
        self.placement = Placement(self.facts, target)
        self.matrix = MatrixCore(self, self.placement, target.matrix) if target.matrix else None
        self.lazy: dict[Value, tuple[int, frozenset[Value]]] = {}  # its depth, and the stored tiles it reads

    def run(self, block: Block) -> None:
        for op in block.ops:
            self.loc = op.loc
            if op.traits.elementwise or op.traits.layout or op.name in _PICKING:
                for result in op.results:
                    self._pure(op, result)
            elif op.name == "const" or op.traits.asks_grid:
                self.scalars[op.result] = self.scalar_op(op, [])
            elif op.name not in _IGNORED:
                getattr(self, f"_{op.name.removesuffix('_with').removesuffix('_cas')}")(op)
            for result in op.results:
                if result in self.known:
                    self._deepen(self.known[result], op)

    def _deepen(self, ref: Ref, op: Op) -> None:
        if not op.regions:
            ref.storage.copies = max(ref.storage.copies, op.attrs.get("depth", 1))

    def _define(self, value: Value, ref: Ref) -> None:
        if _is_scalar(value):
            self.scalars[value] = self.get(ref, 0)
            self.scalars[value].name = value.name
        else:
            self.known[value] = ref

    def _pure(self, op: Op, value: Value) -> None:
        if _is_scalar(value):
            self.scalars[value] = self._single_lane(op, value)
            return
        tiles = [x for x in op.operands if not _is_scalar(x)]
        parts = [self.lazy.get(x, (0, frozenset([x]))) for x in tiles]
        depth = 1 + max((depth for depth, _ in parts), default=0)
        held = frozenset().union(*(held for _, held in parts))
        if op.traits.layout or op.name in ("arange", "addptr"):
            lazy, depth = True, 0 if value.dtype.is_ptr() else depth
        elif value.dtype.is_floating() or (held and self.can_vectorize(op)):
            lazy = False
        else:
            lazy = depth <= _DEEPEST_LAZY and len(held) <= _MOST_HELD * (1 + value.dtype.is_bool())
        if not lazy:
            self.tile(value)
            return
        self.lazy[value] = depth, held
        if not held:
            self.indexlike.add(value)

    def _single_lane(self, op: Op, value: Value) -> Value:
        if op.traits.elementwise:
            return self.scalar_op(op, [self.scalars[x] for x in op.operands])
        return self.scalars[op.operands[0]] if op.traits.layout else self.computed_lane(value, _corner(value))

    def _load(self, op: Op) -> None:
        if _is_scalar(op.result):
            self.scalars[op.result] = transfers.load_lane(self, op, _corner(op.result))
            self.scalars[op.result].name = op.result.name
        elif self.matrix and (staged := self.matrix.load_operand(op)):
            self._deepen(staged, op)
        else:
            self.known[op.result] = transfers.load(self, op)

    def _store(self, op: Op) -> None:
        if not (self.matrix and self.matrix.store_result(op)):
            transfers.store(self, op)

    def _atomic(self, op: Op) -> None:
        if old := atomics.lower(self, op):
            self._define(op.result, old)

    def _extract_slice(self, op: Op) -> None:
        part = picking.extract_slice(self, op)
        (self.known if isinstance(part, Ref) else self.scalars)[op.result] = part  # type: ignore[assignment]

    def _insert_slice(self, op: Op) -> None:
        self.known[op.result] = picking.insert_slice(self, op)

    def gathered(self, op: Op) -> Ref | None:
        return picking.gather(self, op)

    def _wait(self, op: Op) -> None:
        self.step("wait", None, unit="scalar", attrs=op.attrs)

    def _print(self, op: Op) -> None:
        printing.lower(self, op)

    def _reduce(self, op: Op) -> None:
        def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
            if not op.regions:
                return [self.value(op.attrs["kind"], left[0], right[0])]
            (region,) = op.regions
            self.scalars.update(zip(region.params, [*left, *right]))
            self.run(region)
            self.loc = op.loc
            return [self.scalars[v] for v in region.yields]

        in_vectors = reductions.reduce_on_vector_unit if op.traits.reduces else picking.scan_across_rows
        whole = None if op.regions else in_vectors(self, op)
        for result, ref in zip(
            op.results, [whole] if whole else reductions.fold_lane_by_lane(self, op, combine)
        ):
            self._define(result, ref)

    _scan = _reduce

    def _sort(self, op: Op) -> None:
        self._define(op.result, reductions.sort(self, op))

    def _histogram(self, op: Op) -> None:
        self._define(op.result, reductions.histogram(self, op))

    def _dot(self, op: Op) -> None:
        if self.matrix and op in self.placement.on_matrix_core:
            self.matrix.multiply(op)
        else:
            self.known[op.result] = multiply_on_vector_unit(self, op, self.placement.on_vector_core[op])

    # Control flow carries scalars alone. A carried tile has a storage, which each path copies into.

    def _holders(self, values: Sequence[Value]) -> list[Ref | None]:
        return [None if _is_scalar(v) else self.allocate(label(v), v.dtype, v.shape) for v in values]

    def _hand_over(self, values: Sequence[Value], holders: Sequence[Ref | None]) -> list[Value]:
        """Copies the tiles to their holders, all at once, and returns the scalars."""
        taken = {holder.storage for holder in holders if holder}
        moves = [(holder, self.tile(value)) for value, holder in zip(values, holders) if holder]
        moves = [(holder, src) for holder, src in moves if src.storage is not holder.storage]
        moves = [(h, self.copy(self.like(s, "(swap)"), s) if s.storage in taken else s) for h, s in moves]
        for holder, src in moves:
            self.copy(holder, src)
        return [self.scalars[value] for value, holder in zip(values, holders) if not holder]

    def _take_over(
        self, values: Sequence[Value], holders: Sequence[Ref | None], scalars: Sequence[Value]
    ) -> None:
        self.known.update((value, holder) for value, holder in zip(values, holders) if holder)
        for value, scalar in zip(
            (value for value, holder in zip(values, holders) if not holder), scalars, strict=True
        ):
            self.scalars[value], scalar.name = scalar, value.name

    def _resident(self, loop: Op, slot: int) -> Ref | None:
        """The accumulator of a carried tile that can stay in the matrix core."""
        if not self.matrix or not self.placement.accumulates(loop, slot):
            return None
        initial = loop.initial[slot]
        if initial in self.matrix.accumulators and self.placement.is_consumed_by(initial, loop):
            return self.matrix.accumulators[initial]
        last = loop.body.yields[slot]
        while last.op and last.op.name == "for":
            last = last.op.body.yields[last.op.results.index(last)]
        assert last.op is not None
        return (
            self.matrix.zeros(loop.results[slot], last.op.operands[0].dtype)
            if constant_of(initial) == 0
            else None
        )

    def _for(self, op: Op) -> None:
        (body,) = op.regions
        resident = {slot: ref for slot in range(len(op.results)) if (ref := self._resident(op, slot))}

        def others(values: Sequence[Value]) -> list[Value]:
            return [value for slot, value in enumerate(values) if slot not in resident]

        def iteration(index: Value, *scalars: Value) -> list[Value]:
            self._take_over([op.index, *others(op.carried)], [None, *holders], [index, *scalars])
            self.run(body)
            self.loc = op.loc
            return self._hand_over(others(body.yields), holders)

        if self.matrix:
            self.matrix.accumulators.update((op.carried[slot], ref) for slot, ref in resident.items())
        holders = self._holders(others(op.results))
        initial = self._hand_over(others(op.initial), holders)
        hints = {key: op.attrs[key] for key in ("num_stages", "overlap") if key in op.attrs}
        bounds = [self.scalars[bound] for bound in op.bounds]
        with self._overlapping(op):
            self._take_over(others(op.results), holders, self.loop(bounds, initial, iteration, **hints))
        for slot, ref in resident.items():
            assert self.matrix is not None
            self.matrix.publish(op.results[slot], ref)

    @contextmanager
    def _overlapping(self, loop: Op) -> Iterator[None]:
        if self.matrix is None:
            yield
            return
        outer, is_piped = self.matrix.overlaps, stages_of(loop, self.multibuffer) > 1
        self.matrix.overlaps |= is_piped and "compute" in loop.attrs.get("overlap", ("compute",))
        yield
        self.matrix.overlaps = outer

    def _while(self, op: Op) -> None:
        """The test moves into the body, so that every loop has one block of steps."""
        (test, body), holders = op.regions, self._holders(op.results)
        initial = [self.number(True, types.i1), *self._hand_over(op.operands, holders)]

        def iteration(_: Value, *scalars: Value) -> list[Value]:
            def proceed() -> list[Value]:
                self._take_over(body.params, holders, scalars)
                self.run(body)
                self.loc = op.loc
                return self._hand_over(body.yields, holders)

            self._take_over(test.params, holders, scalars)
            self.run(test)
            go_on, self.loc = self.scalars[test.yields[0]], op.loc
            return [go_on, *self.branch(go_on, proceed, lambda: scalars)]

        carried = [TileType(value.dtype) for value in initial]
        regions = [self.region(carried, lambda go_on, *_: [go_on]), self.region(carried, iteration)]
        self._take_over(op.results, holders, self.append("while", initial, regions).results[1:])

    def _if(self, op: Op) -> None:
        holders = self._holders(op.results)

        def arm(block: Block) -> list[Value]:
            self.run(block)
            self.loc = op.loc
            return self._hand_over(block.yields, holders)

        condition = self.scalars[op.operands[0]]
        scalars = self.branch(condition, lambda: arm(op.regions[0]), lambda: arm(op.regions[1]))
        self._take_over(op.results, holders, scalars)
