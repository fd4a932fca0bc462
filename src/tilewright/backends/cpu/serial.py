"""The ops that go one lane at a time: histograms, printing, and combining functions that branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.lines import c_string
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Block, Op, types


class Serial:
    def __init__(self, tiles: Tiles, call: Callable[[Block, Sequence[str]], list[str]]) -> None:
        self.tiles, self.code, self.call = tiles, tiles.code, call

    def combine(self, op: Op) -> None:
        """scan_with and reduce_with."""
        self.tiles.note(op, "the combining function has branches, loops or tiles")
        tiles, code, axis, end = self.tiles, self.code, op.attrs["axis"], self.tiles.plan.end[op]
        inputs = [tiles.allocate(x.type, x.name, end) for x in op.operands]
        for copy, x in zip(inputs, op.operands):
            tiles.fill(copy, x)
        outputs = [tiles.place(result, last=end) for result in op.results]
        with tiles.each(op.operands[0].shape, but=axis) as row, code.block():
            totals = [code.declare(c_type(x.type.element), "total", f"*{x.address(row)}") for x in inputs]
            with code.loop("j", op.operands[0].shape[axis]) as j:
                here = moved_to(row, axis, Index(j))
                with code.block(f"if ({j})"):
                    given = [
                        code.declare(c_type(x.type.element), "next", f"*{x.address(here)}") for x in inputs
                    ]
                    merged = self.call(op.body, totals + given)
                    merged = [code.declare(c_type(x.dtype), "merged", m) for x, m in zip(op.operands, merged)]
                    code.line(" ".join(f"{total} = {m};" for total, m in zip(totals, merged)))
                place = [*row[:axis], *row[axis + 1 :]] if op.traits.reduces else here
                code.line(
                    " ".join(f"*{out.address(place)} = {total};" for out, total in zip(outputs, totals))
                )

    def histogram(self, op: Op) -> None:
        self.tiles.note(op, "histogram has no vector form")
        source, out = self.tiles.dense(op.operands[0]), self.tiles.place(op.result)
        self.code.line(f"__builtin_memset({out.pointer}, 0, {op.result.type.nbytes});")
        with self.tiles.each(source.type.shape) as position:
            bin = f"*{source.address(position)}"
            self.code.line(f"if ((uint32_t){bin} < {op.attrs['bins']}) {out.pointer}[{bin}]++;")

    def print(self, op: Op) -> None:
        prefix = c_string(op.attrs["prefix"])
        self.code.line(
            f'__builtin_printf("pid (%d, %d, %d) %s", program[0], program[1], program[2], {prefix});'
        )
        for value in op.operands:
            source = self.tiles.dense(value)
            with self.tiles.each(value.shape) as position:
                self.code.line(f"__builtin_printf({_formatted(source, position, 'hex' in op.attrs)});")
        self.code.line('{ int fflush(void *); __builtin_printf("\\n"); fflush(0); }')


def _formatted(source: Dense, position: Position, as_bits: bool) -> str:
    dtype, number = source.type.element, f"(*{source.address(position)})"
    if as_bits:
        bits = scalars.reinterpret(number, dtype, types.integer_type(8 * dtype.itemsize, signed=False))
        return f'" 0x%0{2 * dtype.itemsize}llx", (unsigned long long){bits}'
    if dtype.is_floating():
        return f'" %g", {scalars.convert(number, dtype, types.fp64)}'
    return (
        f'" %llu", (unsigned long long){number}'
        if dtype.is_int_unsigned()
        else f'" %lld", (long long){number}'
    )
