"""Runs a grid that is over the target's limit as several launches, each told where it lies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.backends.base import Grid
from tilewright.ir import Function, Names, Op, Rewriter, TileType, Value, types


def take_grid_as_arguments(function: Function) -> Function:
    """Adds six parameters: the launch's first program id, then the whole grid's size, on each axis."""
    names = Names(p.name for p in function.params)
    added = [
        Value(TileType(types.i32), names.fresh(f"{what}_{axis}"))
        for what in ("first", "grid")
        for axis in "xyz"
    ]
    body = _GridReader(added[:3], added[3:]).run(function).body
    return replace(function, body=replace(body, params=[*body.params, *added]))


def split_grid(grid: Grid, limit: Grid) -> Iterator[tuple[Grid, tuple[int, ...]]]:
    """Each launch's own grid, and its values for the six added parameters."""
    for first in itertools.product(*(range(0, size, most) for size, most in zip(grid, limit))):
        x, y, z = (min(most, size - start) for start, size, most in zip(first, grid, limit))
        yield (x, y, z), (*first, *grid)


class _GridReader(Rewriter):
    def __init__(self, first: list[Value], sizes: list[Value]) -> None:
        super().__init__()
        self.first, self.sizes = first, sizes

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "num_programs":
            return [self.sizes[op.attrs["axis"]]]
        results = self.copy(op, operands)
        if op.name == "program_id":
            return [self.value("add", self.first[op.attrs["axis"]], results[0])]
        return results
