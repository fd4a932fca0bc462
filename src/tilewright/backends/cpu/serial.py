"""The ops that go one lane at a time: scans, sorts, gathers within a tile, atomics and printing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.c import scalars
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.storage import Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Block, Op, Value, types
from tilewright.ir.arithmetic import is_narrow_float


class Serial:
    def __init__(self, tiles: Tiles, call: Callable[[Block, Sequence[str]], list[str]]) -> None:
        self.tiles, self.code, self.call = tiles, tiles.code, call

    def _new_location(self, value: Value, last: int = 0) -> Dense:
        """Memory for a result; a scalar's is its variable."""
        if not value.shape:
            self.tiles.scalars[value] = self.code.declare(c_type(value.dtype), value.name)
            return Dense(f"&{self.tiles.scalars[value]}", value.type, ())
        location = self.tiles.allocate(value.type, value.name, max(last, self.tiles.plan.last_use(value)))
        self.tiles.storage[value] = location
        return location

    def _dense(self, value: Value) -> Dense:
        if value.shape:
            return self.tiles.dense(value)
        copy = self.code.declare(c_type(value.dtype), value.name, self.tiles.scalars[value])
        return Dense(f"&{copy}", value.type, ())

    def combine(self, op: Op) -> None:
        """scan, scan_with and reduce_with."""
        tiles, code, axis, end = self.tiles, self.code, op.attrs["axis"], self.tiles.plan.end[op]
        inputs = [tiles.allocate(x.type, x.name, end) for x in op.operands]
        for copy, x in zip(inputs, op.operands):
            tiles.fill(copy, x)
        outputs = [self._new_location(result, end) for result in op.results]
        with tiles.each(op.operands[0].shape, but=axis) as row, code.block():
            totals = [code.declare(c_type(x.type.element), "total", f"*{x.address(row)}") for x in inputs]
            with code.loop("j", op.operands[0].shape[axis]) as j:
                here = moved_to(row, axis, Index(j))
                with code.block(f"if ({j})"):
                    given = [
                        code.declare(c_type(x.type.element), "next", f"*{x.address(here)}") for x in inputs
                    ]
                    if op.regions:
                        merged = self.call(op.regions[0], totals + given)
                    else:
                        merged = [scalars.arithmetic(op.attrs["kind"], op.result.dtype, totals + given)]
                    merged = [code.declare(c_type(x.dtype), "merged", m) for x, m in zip(op.operands, merged)]
                    code.line(" ".join(f"{total} = {m};" for total, m in zip(totals, merged)))
                place = [*row[:axis], *row[axis + 1 :]] if op.traits.reduces else here
                code.line(
                    " ".join(f"*{out.address(place)} = {total};" for out, total in zip(outputs, totals))
                )

    def gather(self, op: Op) -> None:
        source, indices, out = (
            self.tiles.dense(op.operands[0]),
            self.tiles.dense(op.operands[1]),
            self._new_location(op.result),
        )
        last = source.type.shape[op.attrs["axis"]] - 1
        with self.tiles.each(op.result.shape) as position:
            k = self.code.declare("int64_t", "k", f"*{indices.address(position)}")
            clamped = moved_to(
                position, op.attrs["axis"], Index(f"({k} < 0 ? 0 : {k} > {last} ? {last} : {k})")
            )
            self.code.line(f"*{out.address(position)} = *{source.address(clamped)};")

    def histogram(self, op: Op) -> None:
        source, out = self.tiles.dense(op.operands[0]), self._new_location(op.result)
        self.code.line(f"__builtin_memset({out.pointer}, 0, {op.result.type.nbytes});")
        with self.tiles.each(source.type.shape) as position:
            bin = f"*{source.address(position)}"
            self.code.line(f"if ((uint32_t){bin} < {op.attrs['bins']}) {out.pointer}[{bin}]++;")

    def sort(self, op: Op) -> None:
        """Shell's sort, with NaN above everything."""
        out, code, axis = self._new_location(op.result), self.code, len(op.result.shape) - 1
        self.tiles.fill(out, op.operands[0])
        n, element = op.result.shape[axis], c_type(op.result.dtype)
        low, high = ("row[k - gap]", "x") if op.attrs["descending"] else ("x", "row[k - gap]")
        with self.tiles.each(op.result.shape, but=axis) as row, code.block():
            code.line(f"{element} *row = {out.address(row)};")
            gaps = f"int64_t gap = {n} / 2; gap; gap = gap == 2 ? 1 : gap * 5 / 11"
            with code.block(f"for ({gaps}) for (int64_t i = gap, k; i < {n}; i++)"):
                code.line(f"{element} x = row[i];")
                misplaced = f"({low} < {high} || ({high} != {high} && {low} == {low}))"
                code.line(f"for (k = i; k >= gap && {misplaced}; k -= gap) row[k] = row[k - gap];")
                code.line("row[k] = x;")

    def atomic(self, op: Op) -> None:
        operands, out, dtype = (
            [self._dense(v) for v in op.operands],
            self._new_location(op.result),
            op.result.dtype,
        )
        unsigned = types.integer_type(dtype.bits, signed=False)
        with self.tiles.each(op.result.shape) as position, self.code.block():
            pointer, value, *rest = (f"(*{x.address(position)})" for x in operands)
            cell, old = f"({c_type(unsigned)} *){pointer}", self.code.declare(c_type(unsigned), "old", "0")

            def swap(new: str) -> str:
                bits = scalars.reinterpret(new, dtype, unsigned)
                return f"__atomic_compare_exchange_n({cell}, &{old}, {bits}, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)"

            previous = scalars.reinterpret(old, unsigned, dtype)
            if op.name == "atomic_cas":
                self.code.line(f"{old} = {scalars.reinterpret(value, dtype, unsigned)};")
                self.code.line(f"{swap(rest[0])};")
            else:
                with self.code.block(f"if ({rest[0] if rest else 1})"):
                    self.code.line(f"{old} = __atomic_load_n({cell}, __ATOMIC_RELAXED);")
                    self.code.line(f"while (!{swap(_updated(op, previous, value))}) {{}}")
            self.code.line(f"*{out.address(position)} = {previous};")

    def print(self, op: Op) -> None:
        prefix = "".join(f"\\{byte:03o}" for byte in op.attrs["prefix"].encode())
        self.code.line(
            f'__builtin_printf("pid (%d, %d, %d) %s", program[0], program[1], program[2], "{prefix}");'
        )
        for value in op.operands:
            source = self._dense(value)
            with self.tiles.each(value.shape) as position:
                self.code.line(f"__builtin_printf({_formatted(source, position)});")
        self.code.line('{ int fflush(void *); __builtin_printf("\\n"); fflush(0); }')


def _updated(op: Op, old: str, value: str) -> str:
    kind, dtype = op.attrs["kind"], op.result.dtype
    if kind == "xchg":
        return value
    if not is_narrow_float(dtype):
        return scalars.arithmetic(kind, dtype, [old, value])
    wide = [scalars.convert(x, dtype, types.fp32) for x in (old, value)]
    return scalars.convert(scalars.arithmetic(kind, types.fp32, wide), types.fp32, dtype)


def _formatted(source: Dense, position: Position) -> str:
    dtype, number = source.type.element, f"(*{source.address(position)})"
    if dtype.is_floating():
        return f'" %g", {scalars.convert(number, dtype, types.fp64)}'
    return (
        f'" %llu", (unsigned long long){number}'
        if dtype.is_int_unsigned()
        else f'" %lld", (long long){number}'
    )
