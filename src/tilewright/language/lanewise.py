"""Runs scalar code for every lane of a tile at once: its branches become selects, and its loops get a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import Block, Op, TileType, Value, types
from tilewright.language import reductions
from tilewright.language.constants import static_int
from tilewright.language.context import builder, following
from tilewright.language.math import where
from tilewright.language.shapes import interleave, reshape, split
from tilewright.language.tensor import Tensor, broadcast_all, constant, stretch, to_tensor

Tiles = Sequence[Tensor]


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> Any:
    """Applies a jit function of scalars, which may branch, loop and load, to each lane of the tiles.

    With `pack`, it takes that many lanes of each tile in a row, and returns as many of each result.
    """
    if not args or static_int(pack, "pack") < 1:
        raise CompileError("map_elementwise needs at least one tile, and a pack of at least 1")
    tiles = broadcast_all(*map(to_tensor, args))
    lanes = [lane for tile in tiles for lane in dealt(tile, pack)]
    returned: list[Any] = []

    def trace(*scalars: Value) -> list[Value]:
        returned.append(result := scalar_fn(*map(Tensor, scalars)))
        return [to_tensor(x).value for x in (result if isinstance(result, tuple) else [result])]

    region = builder().region([TileType(lane.dtype) for lane in lanes], trace)
    if len(region.yields) % pack or any(value.shape for value in region.yields):
        raise CompileError(f"the function must return scalars, {pack} for each result")
    with following(None):
        results = _Lanes(lanes[0].shape).run(region, lanes, constant(True, types.i1, lanes[0].shape))
    whole = [collected(results[k : k + pack], tiles[0].shape) for k in range(0, len(results), pack)]
    return tuple(whole) if isinstance(returned[0], tuple) else whole[0]


def dealt(x: Tensor, pack: int) -> list[Tensor]:
    """Lane k of each run of `pack` lanes, for each k. If the runs don't come out even, each repeats one lane."""
    if pack == 1 or pack & (pack - 1) or x.numel % pack:
        return [x] * pack
    even, odd = (dealt(half, pack // 2) for half in split(reshape(x, x.numel // 2, 2)))
    return [lane for pair in zip(even, odd) for lane in pair]


def collected(lanes: Tiles, shape: tuple[int, ...]) -> Tensor:
    """Undoes `dealt`."""
    if len({lane.dtype for lane in lanes}) > 1:
        raise CompileError(f"the lanes of a pack must have one dtype, not {[lane.dtype for lane in lanes]}")
    if lanes[0].shape == shape:
        return lanes[0]
    while len(lanes) > 1:
        lanes = [interleave(a, b) for a, b in zip(lanes, lanes[len(lanes) // 2 :])]
    return reshape(lanes[0], shape)


def repeat_while_any(state: Tiles, advance: Callable[..., Tiles]) -> list[Tensor]:
    """Repeats `state = advance(*state)` while any lane of the last tile of the state is true."""

    def test(*values: Value) -> list[Value]:
        return [(reductions.max(Tensor(values[-1])) != 0).value]

    def body(*values: Value) -> list[Value]:
        return [x.value for x in advance(*map(Tensor, values))]

    regions = [builder().region([x.value.type for x in state], build) for build in (test, body)]
    return [Tensor(v) for v in builder().append("while", [x.value for x in state], regions).results]


class _Lanes:
    """Emits a region of scalars again, on tiles. `active` marks the lanes that would have come this way."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.tiles: dict[Value, Tensor] = {}

    def _tile(self, value: Value) -> Tensor:
        return self.tiles[value] if value in self.tiles else stretch(Tensor(value), self.shape)

    def run(self, block: Block, arguments: Tiles, active: Tensor) -> list[Tensor]:
        self.tiles.update(zip(block.params, arguments))
        outer = builder().loc
        for op in block.ops:
            builder().loc = op.loc
            if any(value.shape for value in op.results):
                raise CompileError("the function of map_elementwise works on scalars, but this is a tile")
            self.tiles.update(zip(op.results, self._widened(op, [*map(self._tile, op.operands)], active)))
        builder().loc = outer
        return [self._tile(value) for value in block.yields]

    def _widened(self, op: Op, operands: list[Tensor], active: Tensor) -> Tiles:
        if op.name in ("hint", "assume"):
            return operands[: len(op.results)]
        if op.traits.control:
            return getattr(self, f"_{op.name}")(op, operands, active)
        if op.name == "load":
            pointer, mask, other = operands if op.mask else (operands[0], True, constant(0, op.result.dtype))
            operands = [pointer, active & mask, stretch(other, self.shape)]
        elif op.name == "assert":
            operands = [operands[0] | ~active, *operands[1:]]
        elif op.has_effects and op.name not in ("warn", "stop"):
            raise CompileError(f"the function of map_elementwise cannot have an effect, as '{op.name}' has")
        elif op.has_effects:
            return []
        results = builder().append(op.name, [x.value for x in operands], **op.attrs).results
        return [stretch(Tensor(result), self.shape) for result in results]

    def _if(self, op: Op, operands: Tiles, active: Tensor) -> Tiles:
        (holds,) = operands
        arms = [self.run(arm, [], active & taken) for arm, taken in zip(op.regions, (holds, ~holds))]
        return [where(holds, a, b) for a, b in zip(*arms)]

    def _while(self, op: Op, initial: Tiles, active: Tensor) -> Tiles:
        def advance(*state: Tensor) -> Tiles:
            *carried, going = state
            carried = [where(going, a, b) for a, b in zip(self.run(op.body, carried, going), carried)]
            return [*carried, going & self.run(op.regions[0], carried, going)[0]]

        return repeat_while_any([*initial, active & self.run(op.regions[0], initial, active)[0]], advance)[
            :-1
        ]

    def _for(self, op: Op, operands: Tiles, active: Tensor) -> Tiles:
        start, stop, step, *initial = operands

        def precedes(a: Any, b: Any) -> Tensor:
            return a > b if op.counts_down else a < b

        def advance(index: Tensor, *state: Tensor) -> Tiles:
            *carried, going = state
            after, following = self.run(op.body, [index, *carried], going), index + step
            more = going & precedes(following, stop) & precedes(index, following)  # unless it overflowed
            return [following, *(where(going, a, b) for a, b in zip(after, carried)), more]

        first = active & precedes(start, stop) & precedes(0, step)
        return repeat_while_any([start, *initial, first], advance)[1:-1]
