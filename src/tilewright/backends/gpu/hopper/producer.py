"""A producer's function: the kernel's control flow and addresses, with each of its loads filling a ring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.analysis.lanes import long_axes
from tilewright.backends.gpu.boxes import Box
from tilewright.backends.gpu.coordinates import BoxAddress
from tilewright.backends.gpu.hopper.layouts import Place, blocked
from tilewright.backends.gpu.hopper.ops import SWIZZLE_ROWS, Face, Ring
from tilewright.backends.gpu.hopper.plan import Crew, Plan
from tilewright.backends.gpu.hopper.staging import Copy, Staged
from tilewright.backends.gpu.tensor_maps import computed
from tilewright.ir import Block, Function, Op, Rewriter, Value, types
from tilewright.passes.lanes import LaneReader

_THREADS = 32
_PATCH_COLUMNS = 32  # so that a patch fits the producer's few registers

Position = list[Value | None]
Fill = Callable[[Value], None]  # given the slot; it arrives once at the ring's full barrier


def as_producer(function: Function, plan: Plan, crew: Crew) -> Function:
    return _Producer(plan, crew).run(function)


class _Producer(Rewriter):
    def __init__(self, plan: Plan, crew: Crew) -> None:
        super().__init__()
        self.plan, self.crew, self.lanes = plan, crew, LaneReader(self)
        self.slots: dict[tuple[Block, Ring], Value] = {}
        # Loads in one block share these, and so what is read at them.
        self.threads: dict[Block, Value] = {}
        self.firsts: dict[tuple[Value, int, int], Value] = {}

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.plan.stager.draws:
            return [self._draw(op, operands)]
        if op.traits.writes or (op.traits.ordered and op.name != "launch.wait"):
            return [self.const(0, result.dtype, result.shape) for result in op.results]
        if op.name == "launch.wait" and self.plan.stager.need_no_wait(self.crew.ops):
            return []
        if op in self.crew.ops:
            self._stage(self.plan.staged[op])
        return self.copy(op, operands)

    def _draw(self, op: Op, operands: list[Value]) -> Value:
        """Waiting first keeps a program from claiming work far ahead."""
        ring, tile = self.plan.rings[op], self.plan.tiles[op]
        if op not in self.crew.ops:
            return self.value(
                "shared.hear", self.value("ring.next", barrier=ring.full, then=ring.empty), tile=tile
            )
        slot = self.value("ring.next", barrier=ring.empty, is_open=True)
        (drawn,) = self.copy(op, operands)
        self.append("shared.tell", [slot, drawn], tile=tile)
        self.append("barrier.arrive", [slot], barrier=ring.full)
        return drawn

    def _stage(self, staged: Staged) -> None:
        way, ring = staged.way, self.plan.rings[staged.load]
        conditions, fill = self._fetch(staged, way) if isinstance(way, Box) else self._copy(staged, way)
        holds = functools.reduce(functools.partial(self.value, "and"), conditions, self.const(True, types.i1))
        if (self.block, ring) not in self.slots:
            self.slots[self.block, ring] = self.value("ring.next", barrier=ring.empty, is_open=True)
        slot = self.slots[self.block, ring]
        if conditions:
            self.branch(holds, lambda: fill(slot) or [], lambda: self._patch(staged, slot))
        else:
            fill(slot)

    def _number(self, n: int) -> Value:
        return self.const(n, types.i32)

    def _fetch(self, staged: Staged, box: Box) -> tuple[list[Value], Fill]:
        tile, full = self.plan.tiles[staged.load], self.plan.rings[staged.load].full
        (rows, columns), span = tile.shape, box.rows.span
        address = BoxAddress(box, self.plan.facts, (span, columns), (span, tile.width))
        count, strips = rows // span, columns // tile.width
        hint = {name: x for name, x in staged.load.attrs.items() if name == "eviction_policy"}
        # With several spans, such as pages, each of the warp's threads works out one.
        if count > 1 and self.block not in self.threads:
            self.threads[self.block] = self.arange(_THREADS)
        thread = self.threads[self.block] if count > 1 else None
        if thread and (thread, span, count) not in self.firsts:
            self.firsts[thread, span, count] = self.binary("mul", self.binary("and", thread, count - 1), span)
        placed = address.place(self.lanes, [self.firsts[thread, span, count] if thread else 0, 0])
        is_rolled = count > 2  # unrolled, the copies' coordinates would not fit the warp's uniform registers
        is_fixed = [
            False,
            False,
            not (box.gates or box.rows.is_bounded or box.columns.is_bounded),
            not box.columns.is_bounded,
        ]

        def pick(x: Value, is_zero: bool, k: Value) -> Value:
            if thread is None or is_zero:
                return self._number(0) if is_zero else x
            own = self.value("select", self.binary("eq", thread, k), x, self.const(0, x.dtype, x.shape))
            return self.value("reduce", own, kind="add", axis=0)

        def fill(slot: Value) -> None:
            def fetch(k: Value) -> list[Value]:
                if is_rolled:
                    self.append("keep_rolled", [])
                *outer, column = (pick(x, zero, k) for x, zero in zip(placed.coordinates, is_fixed))
                for strip in range(strips):
                    at = [
                        self.binary("add", k, strip * count),
                        *outer,
                        self.binary("add", column, strip * tile.width),
                    ]
                    self.append("shared.fetch", [slot, *at], tile=tile, map=address.map, barrier=full, **hint)
                return []

            self.append("barrier.expect", [slot], barrier=full, bytes=tile.bytes, requires=address.requires)
            end = self.value("opaque_number", value=count) if is_rolled else self._number(count)
            self.loop([self._number(0), end, self._number(1)], [], fetch)

        if thread is None or address.is_sure:
            return [placed.holds] * (not address.is_sure), fill
        everywhere = self.value("reduce", self.cast(placed.holds, types.i32), kind="min", axis=0)
        return [self.binary("ne", everywhere, 0)], fill

    def _place(self, staged: Staged, vector: int) -> Place:
        axes = long_axes(staged.load.result.shape)
        dims = tuple(int(axis == staged.axes[-1]) for axis in axes)
        return Place(blocked(self.crew.warps, staged.shape[-1], vector), dims)

    def _copy(self, staged: Staged, copy: Copy) -> tuple[list[Value], Fill]:
        load, full = staged.load, self.plan.rings[staged.load].full

        tile = self.plan.tiles[load]
        attrs: dict[str, Any] = {"vector": copy.vector, "requires": copy.requires}

        def fill(slot: Value) -> None:
            def copy_piece(piece: Value, position: Position, column: int) -> None:
                given = [self.lanes.at(x, position, (SWIZZLE_ROWS, tile.width)) for x in load.operands[:2]]
                # Each thread keeps to one row, whose address it then works out once.
                across = min(tile.width, self.crew.warps * _THREADS // SWIZZLE_ROWS * copy.vector)
                place = Place(blocked(self.crew.warps, across, copy.vector), (0, 1))
                self.append("shared.copy_piece", [slot, piece, *given], tile=tile, place=place, **attrs)

            if self.plan.is_copied_in_pieces(staged):
                self._for_each_piece(staged, tile.width, copy_piece)
            else:
                given, place = [self.new[x] for x in load.operands[:2]], self._place(staged, copy.vector)
                self.append("shared.copy", [slot, *given], face=Face(tile), place=place, **attrs)
            self.append("barrier.await_copies", [slot], barrier=full)
            self.append("barrier.arrive", [slot], barrier=full)

        rests = (
            self.binary("and", computed(self, f, self.new, scale), n - 1) for f, scale, n in copy.unproved
        )
        return [self.binary("eq", rest, 0) for rest in rests], fill

    def _patch(self, staged: Staged, slot: Value) -> list[Value]:
        """The slow way, for what the others cannot do: the load itself, a few lanes at a time."""
        load, tile = staged.load, self.plan.tiles[staged.load]
        columns = min(tile.width, _PATCH_COLUMNS)
        place = Place(blocked(self.crew.warps, columns, 4), (0, 1))

        def patch(piece: Value, position: Position, column: int) -> None:
            lanes = self.lanes.at(load.result, position, (SWIZZLE_ROWS, columns))
            self.append("shared.patch", [slot, piece, lanes], tile=tile, column=column, place=place)

        self._for_each_piece(staged, columns, patch)
        self.append("shared.fence", [])
        self.append("barrier.arrive", [slot], barrier=self.plan.rings[load].full)
        return []

    def _for_each_piece(
        self, staged: Staged, columns: int, visit: Callable[[Value, Position, int], None]
    ) -> None:
        """Visits so many columns of a piece at a time, with their place in the load and in the piece."""
        tile, shape = self.plan.tiles[staged.load], (SWIZZLE_ROWS, columns)
        in_strip = tile.shape[0] // SWIZZLE_ROWS

        def rows(band: Value) -> list[Value]:
            position: Position = [None] * len(staged.load.result.shape)
            position[staged.axes[0]] = self.binary(
                "add", self.iota(shape, 0), self.binary("mul", band, SWIZZLE_ROWS)
            )
            for first in range(0, tile.shape[1], columns):
                position[staged.axes[1]] = self.binary("add", self.iota(shape, 1), first)
                visit(self.binary("add", band, first // tile.width * in_strip), position, first % tile.width)
            return []

        self.loop([*map(self._number, (0, in_strip, 1))], [], rows)
