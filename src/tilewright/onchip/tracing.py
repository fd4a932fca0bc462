"""The base of memory models that give each tile a storage and follow the control flow, but emit no code."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import SourceLine
from tilewright.ir import Block, Op, Value
from tilewright.onchip.steps import Ref, Step, Storage, matrix_shape, round_up


class Tracer:
    def __init__(self, space: str, alignment: int) -> None:
        self.space, self.alignment = space, alignment
        self.block = Block()
        self.refs: dict[Value, Ref] = {}
        self.loc: SourceLine | None = None

    def visit(self, op: Op) -> None:
        """Appends the steps of an op that is no control flow."""
        raise NotImplementedError

    def carries(self, value: Value) -> bool:
        return value.type.size > 1

    def ref(self, value: Value) -> Ref:
        return self.refs[value]

    def size_of(self, shape: Sequence[int], bits: int) -> int:
        rows, cols = matrix_shape(shape)
        return rows * round_up(-(-cols * bits // 8), self.alignment)

    def allocate(self, value: Value, nbytes: int | None = None, name: str = "", kind: str = "tile") -> Ref:
        nbytes = self.size_of(value.shape, 8 * value.dtype.itemsize) if nbytes is None else nbytes
        name = name or value.name or f"({value.op.name if value.op else 'carried'})"
        storage = Storage(name, self.space, round_up(nbytes, self.alignment), self.loc, kind)
        rows, cols = matrix_shape(value.shape)
        return Ref(storage, value.dtype, rows, cols, cols)

    def step(
        self, name: str, dst: Ref | None, *srcs: Ref, in_place: bool = False, scratch: Sequence[Ref] = ()
    ) -> None:
        self.block.ops.append(
            Step(name, [], loc=self.loc, dst=dst, srcs=srcs, in_place=in_place, scratch=scratch)
        )

    def trace(self, block: Block) -> None:
        for op in block.ops:
            self.loc = op.loc
            if op.traits.control:
                self._control(op)
            else:
                self.visit(op)

    def _control(self, op: Op) -> None:
        slots = [k for k, result in enumerate(op.results) if self.carries(result)]
        holders = [self.allocate(op.results[k]) for k in slots]

        def hand_over(values: Sequence[Value]) -> None:
            for slot, holder in zip(slots, holders):
                self.step("copy", holder, self.ref(values[slot - len(op.results)]), in_place=True)

        if op.traits.loop:
            hand_over(op.operands)
        outer, regions = self.block, []
        for region in op.regions:
            self.enter(op, region)
            regions.append(self.block)
            if op.traits.loop:
                self.refs.update(
                    (region.params[k - len(op.results)], holder) for k, holder in zip(slots, holders)
                )
            self.trace(region)
            if not op.traits.loop or region is op.body:
                hand_over(region.yields)
            self.leave()
            self.block = outer
        self.block.ops.append(Op(op.name, [], dict(op.attrs), regions, op.loc))
        self.refs.update((op.results[k], holder) for k, holder in zip(slots, holders))

    def enter(self, op: Op, region: Block) -> None:
        self.block = Block()

    def leave(self) -> None:
        pass
