"""The consumers' function: the kernel, with its staged loads taken from their rings and its products on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tilewright.analysis.lanes import long_axes
from tilewright.backends.gpu.coordinates import BoxAddress
from tilewright.backends.gpu.hopper.layouts import Layout, Place, blocked, of_products
from tilewright.backends.gpu.hopper.ops import GROUP_WARPS, Barrier, Face, NotSpecialized, Ring, Tile
from tilewright.backends.gpu.hopper.plan import Plan, Sent
from tilewright.backends.gpu.hopper.uniform import are_uniform
from tilewright.backends.gpu.tensor_maps import GRANULE
from tilewright.ir import Block, Function, Op, Rewriter, Value, types
from tilewright.passes.lanes import LaneReader


def as_consumer(function: Function, plan: Plan, leads: bool) -> Function:
    return _Consumer(plan, leads).run(function)


def drain_at_end(function: Function) -> Function:
    """Shared memory must outlast the sends that read it."""
    if not any(op.name == "shared.send" for op in function.walk()):
        return function
    body = function.body
    return replace(function, body=replace(body, ops=[*body.ops, Op("shared.drain", [], {"written": False})]))


class _Consumer(Rewriter):
    def __init__(self, plan: Plan, leads: bool) -> None:
        super().__init__()
        self.leads = leads
        self.plan, self.lanes, self.products = plan, LaneReader(self), of_products(plan.groups)
        self.taken: dict[tuple[Block, Ring], Value] = {}
        self.slots: dict[Op, Value] = {}
        self.uniform: Collection[Op] = ()
        self.heard: dict[Value, Value] = {}  # the slot of each value that the lead has handed over
        self.meeting = Barrier("groups_met", 1, plan.team.consumers)
        self.needless: set[Op] = set()
        self.awaiting: set[Op] = set()

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """A barrier that only parts a loop's iterations is signalled at their start, and so seldom holds anyone up."""
        first = next((op for op in block.ops if any(map(self._is_ordered, op.walk()))), None)
        leading = self._leading_barriers([first]) if first and not self.plan.sent else []
        order = self.plan.facts.order
        if first and leading and order.loops(block) and order.owner(block).traits.loop:
            self.needless.update(leading)
            self.awaiting.add(first)
            self.append("barrier.arrive", [self.const(0, types.i32)], barrier=self.meeting)
        return super().inline(block, arguments)

    def _is_ordered(self, op: Op) -> bool:
        return op.name == "barrier" or (op.traits.accesses and self.plan.stager.touches_written(op))

    def _leading_barriers(self, ops: Sequence[Op]) -> list[Op]:
        first = next((op for op in ops if any(map(self._is_ordered, op.walk()))), None)
        if first and first.name == "if":
            return [barrier for region in first.regions for barrier in self._leading_barriers(region.ops)]
        return [first] if first and first.name == "barrier" else []

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.awaiting:
            self.append("ring.next", [], barrier=self.meeting)
        if grouped := self.plan.grouped_loads(op):
            results = list(self._versioned(op, operands, grouped))
        elif op in self.plan.staged:
            results = [self._take(op)]
        elif op in self.plan.stager.draws:
            slot = self.value("ring.next", barrier=self.plan.rings[op].full, then=self.plan.rings[op].empty)
            results = [self.value("shared.hear", slot, tile=self.plan.tiles[op])]
        elif op.name == "dot":
            results = [self._multiply(op, operands)]
        elif op.traits.writes:
            results = self._write(op, operands)
        elif op.name == "barrier":
            results = [] if op in self.needless else self._meet()
        elif op.traits.ordered and op.name not in ("assume", "launch.wait", "launch.dependents"):
            raise NotSpecialized(f"{op.name} is not taken beside a product", op.loc)
        else:
            results = [] if op.name == "assume" else self.copy(op, operands)
        for old, new in zip(op.results, results):
            if tile := self.plan.kept.get(old):
                self._put(self.value("group"), new, tile)
        return [
            self._hand(old, new) if old in self.plan.handed else new for old, new in zip(op.results, results)
        ]

    def _put(self, slot: Value, x: Value, tile: Tile) -> None:
        dims = (0,) if len(tile.shape) == 1 else (1, 0) if self.plan.flipped else (0, 1)
        self.append("shared.put", [slot, x], face=Face(tile), place=Place(self.products, dims))
        if len(dims) > 1:  # which the matrix units will read
            self.append("shared.fence", [])

    def _hand(self, old: Value, new: Value) -> Value:
        tile, ring = self.plan.handed[old]
        if self.leads:
            slot = self.value("ring.next", barrier=ring.empty, is_open=True)
            self._put(slot, new, tile)
            self.append("barrier.arrive", [slot], barrier=ring.full)
            return new
        self.heard[old] = self.value("ring.next", barrier=ring.full, then=ring.empty)
        read = self.value("shared.read", self.heard[old], face=Face(tile))
        return self.reshape(self._transposed(read, self.plan.flipped and len(tile.shape) > 1), old.shape)

    def _versioned(self, loop: Op, operands: list[Value], grouped: dict[Op, Value]) -> Sequence[Value]:
        def version(uniform: Collection[Op]) -> Sequence[Value]:
            self.uniform = uniform
            return self.copy(loop, operands)

        return self.branch(are_uniform(self, grouped), lambda: version(grouped), lambda: version(()))

    def _take(self, load: Op) -> Value:
        ring, staged = self.plan.rings[load], self.plan.staged[load]
        if (self.block, ring) not in self.taken:
            self.taken[self.block, ring] = self.value("ring.next", barrier=ring.full, then=ring.empty)
        self.slots[load] = self.taken[self.block, ring]
        if load in self.uniform:
            first = self.value("shared.hear", self.slots[load], tile=self.plan.tiles[load])
            return self.broadcast(first, load.result.shape)
        tile = self.value("shared.read", self.slots[load], face=Face(self.plan.tiles[load]))
        return self.reshape(
            self._transposed(tile, list(staged.axes) != sorted(staged.axes)), load.result.shape
        )

    def _transposed(self, x: Value, wanted: bool) -> Value:
        return self.value("permute", x, order=(1, 0)) if wanted else x

    def _in_shared(self, operand: Value, shares: int) -> tuple[Value, Face] | None:
        if found := self.plan.stager.operand(operand):
            staged, transposed = found
            return self.slots[staged.load], Face(
                self.plan.tiles[staged.load], transposed != self.plan.flipped, shares
            )
        if operand in self.heard:
            return self.heard[operand], Face(self.plan.handed[operand][0])
        tile = self.plan.kept.get(operand)
        return (self.value("group"), Face(tile)) if tile else None

    def _multiply(self, dot: Op, operands: list[Value]) -> Value:
        flipped, (a, b) = self.plan.flipped, self.plan.sides(dot)
        left, right = self._in_shared(a, self.plan.groups), self._in_shared(b, 1)
        assert right
        right = (
            right[0],
            right[1]._replace(abreast=self.plan.team.abreast if dot in self.plan.halving.dots else 1),
        )
        if left and left[1].transposed and a.dtype.bits == 8:  # the matrix units transpose only 16 bits
            left = None
        columns = right[1].shape[1]
        x, face = left or (
            self.value("mma.left", self._transposed(self.new[a], flipped), columns=columns),
            None,
        )
        acc = self._transposed(operands[2], flipped)
        return self._transposed(self.value("mma", acc, x, right[0], left=face, right=right[1]), flipped)

    def _meet(self) -> list[Value]:
        """No group goes on until all have done their memory operations."""
        if self.plan.sent:
            self.append("shared.drain", [], written=True)
        self.append("barrier.arrive", [self.const(0, types.i32)], barrier=self.meeting)
        self.append("ring.next", [], barrier=self.meeting)
        return []

    def _write(self, op: Op, operands: list[Value]) -> list[Value]:
        if any(result in self.plan.facts.uses for result in op.results):
            raise NotSpecialized("the result of this atomic is used", op.loc)
        axes, row_axis = long_axes(op.pointer.shape), self.plan.row_axis.get(op)

        def write(layout: Layout, first: int | None, value: Value = operands[1]) -> list[Value]:
            place = Place(layout).keeping([int(axis != first) for axis in axes])
            self.append(op.name, [operands[0], value, *operands[2:]], **op.attrs, place=place)
            return []

        if self.plan.team.abreast > 1 and op in self.plan.halving.writes and row_axis is not None:
            write(of_products(1, self.plan.team.abreast), row_axis)
        elif not self.leads:
            pass
        elif row_axis is None:
            layout = blocked(GROUP_WARPS, op.pointer.shape[axes[-1]] if axes else 1)
            is_first = self.binary("eq", self.value("group"), 0)
            self.branch(is_first, lambda: write(layout, axes[0] if axes[1:] else None), list)
        elif sent := self.plan.sent.get(op):
            holds, send = self._send(
                sent, operands[1], Place(self.products, tuple(int(a != row_axis) for a in axes))
            )
            self.branch(holds, send, lambda: write(self.products, row_axis))
        elif self.plan.is_relaid(op):
            fast = next(a for a in axes[::-1] if self.plan.facts.view(op).offset.constant_stride(a) == 1)
            extent = op.pointer.shape[fast] // (self.plan.groups if fast == row_axis else 1)
            vector = min(GRANULE // operands[1].dtype.itemsize, extent)
            layout = blocked(GROUP_WARPS, extent, vector, int(fast != row_axis), self.plan.groups)
            write(layout, row_axis, self.value("relayout", operands[1]))
        else:
            write(self.products, row_axis)
        return [self.const(0, result.dtype, result.shape) for result in op.results]

    def _send(self, sent: Sent, value: Value, place: Place) -> tuple[Value, Callable[[], list[Value]]]:
        box, face, parts = sent
        tile, group, order = face.tile, self.value("group"), -1 if face.transposed else 1
        (own, columns), (height, width) = face.shape, tile.shape
        address = BoxAddress(box, self.plan.facts, (own, columns * parts)[::order], (height, tile.width))
        placed = address.place(self.lanes, (self.binary("mul", group, own), 0)[::order])

        def send() -> list[Value]:
            *outer, row, column = placed.coordinates
            for part in range(parts):
                self.append("shared.drain", [], written=False, requires=address.requires)
                self.append("shared.put", [group, value], face=face, part=part, parts=parts, place=place)
                self.append("shared.fence", [])
                down, across = (0, part * columns)[::order]
                for strip, first in zip(itertools.count(), range(across, across + width, tile.width)):
                    at = [*outer, self.binary("add", row, down), self.binary("add", column, first)]
                    self.append(
                        "shared.send", [group, self.const(strip, types.i32), *at], tile=tile, map=address.map
                    )
            return []

        return placed.holds, send
