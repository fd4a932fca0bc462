"""Carries each role's place in its rings, a slot and a phase, through loops and branches."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.gpu.hopper.ops import Barrier
from tilewright.ir import Block, Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.rewriter import region_params

_SCALAR = TileType(types.i32)


def carry_cursors(function: Function) -> Function:
    return _Carrier(function).run(function)


def _barriers(item: Op | Function) -> dict[Barrier, bool]:
    return {
        op.attrs["barrier"]: op.attrs.get("is_open", False) for op in item.walk() if op.name == "ring.next"
    }


class _Carrier(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function
        self.cursors: dict[Barrier, Sequence[Value]] = {}

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        if block is self.function.body:
            # A wait for parity 1 passes at once, as if a phase before the first had ended.
            for barrier, is_open in _barriers(self.function).items():
                self.cursors[barrier] = [self.const(n, types.i32) for n in (0, int(is_open))]
        return super().inline(block, arguments)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "ring.next":
            return [self._next(op.attrs["barrier"])]
        barriers = list(_barriers(op))
        if not barriers:
            return self.copy(op, operands)
        before, size = self._state(barriers), 2 * len(barriers)

        def region(block: Block) -> Block:
            def build(*params: Value) -> list[Value]:
                self._restore(barriers, params[-size:] if op.traits.loop else before)
                yields = self.inline(block, params[: len(block.params)])
                is_test = op.traits.loop and block is not op.body
                return yields if is_test else [*yields, *self._state(barriers)]

            return self.region([*region_params(op, operands), *[_SCALAR] * size * op.traits.loop], build)

        regions = [region(block) for block in op.regions]
        self.loc = op.loc
        results = self.append(op.name, [*operands, *before * op.traits.loop], regions, **op.attrs).results
        self._restore(barriers, results[-size:])
        return results[:-size]

    def _state(self, barriers: Sequence[Barrier]) -> list[Value]:
        return [value for barrier in barriers for value in self.cursors[barrier]]

    def _restore(self, barriers: Sequence[Barrier], state: Sequence[Value]) -> None:
        for k, barrier in enumerate(barriers):
            self.cursors[barrier] = cursor = state[2 * k : 2 * k + 2]
            for value, name in zip(cursor, ("slot", "phase")):
                value.name = f"{barrier.name}_{name}"

    def _next(self, barrier: Barrier) -> Value:
        slot, phase = self.cursors[barrier]
        self.append("barrier.wait", [slot, phase], barrier=barrier)
        following, flipped = self.binary("add", slot, 1), self.binary("xor", phase, 1)
        wraps = self.binary("eq", following, barrier.stages)
        following = self.value("select", wraps, self.const(0, types.i32), following)
        self.cursors[barrier] = [following, self.value("select", wraps, flipped, phase)]
        return slot
