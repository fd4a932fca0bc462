"""Lets one program on each multiprocessor run many of the grid's, so that one's loads overlap another's stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.flow import depending_on
from tilewright.ir import Block, Function, Names, Op, Rewriter, TileType, Value, types


def is_worth_persisting(function: Function, loops: Sequence[Op]) -> bool:
    """Not if the author has done it, or if data decide a program's length: the GPU deals those out better."""
    ops = list(function.walk())
    loaded = [op.result for op in ops if op.traits.reads]
    return not any(op.name == "num_programs" for op in ops) and not _lengths_depend_on(
        function, loops, loaded
    )


def _lengths_depend_on(function: Function, loops: Sequence[Op], values: Sequence[Value]) -> bool:
    dependent = depending_on(function.body, values, through_control=False)
    around = [op for op in function.walk() if op.traits.loop and any(inner in loops for inner in op.walk())]
    return any(value in dependent for loop in around for value in loop.steering)


def is_uneven(function: Function, loops: Sequence[Op]) -> bool:
    return _lengths_depend_on(function, loops, [op.result for op in function.walk() if op.traits.asks_grid])


def persist(function: Function, uneven: bool) -> Function:
    """Adds the grid's three extents as parameters.

    Uneven programs, which mostly grow along the grid, go last first and are dealt out back and forth.
    """
    names = Names(p.name for p in function.params)
    grid = [Value(TileType(types.i32), names.fresh(f"grid_{axis}")) for axis in "xyz"]
    body = _Persister(function.body, grid, uneven).run(function).body
    return replace(function, body=replace(body, params=[*body.params, *grid]))


class _Persister(Rewriter):
    def __init__(self, body: Block, grid: list[Value], uneven: bool) -> None:
        super().__init__()
        self.body, self.grid, self.uneven = body, grid, uneven
        self.ids: list[Value] = []

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        if block is not self.body:
            return super().inline(block, arguments)
        x, y, z = self.grid
        total = self.value("mul", self.value("mul", x, y), z)
        own, count = self.value("program_id", axis=0), self.value("num_programs", axis=0)

        def run(at: Value) -> list[Value]:
            rest = self.value("quot", at, x)
            self.ids = [self.value("rem", at, x), self.value("rem", rest, y), self.value("quot", rest, y)]
            return Rewriter.inline(self, block, arguments)

        if not self.uneven:
            return self.loop([own, total, count], [], run)
        mirrored = self.value("sub", self.binary("sub", count, 1), own)

        def place(turn: Value) -> Value:
            return self.value("select", self.binary("eq", self.binary("and", turn, 1), 0), own, mirrored)

        def run_turn(turn: Value) -> list[Value]:
            at = self.value("add", self.value("mul", turn, count), place(turn))
            return run(self.value("sub", self.binary("sub", total, 1), at))

        whole = self.value("quot", total, count)
        has_more = self.value("lt", place(whole), self.value("rem", total, count))
        turns = self.value("add", whole, self.cast(has_more, types.i32))
        return self.loop([self.const(0, types.i32), turns, self.const(1, types.i32)], [], run_turn)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return [self.ids[op.attrs["axis"]]] if op.name == "program_id" else self.copy(op, operands)
