"""The C++ of a core: plain loops, cut into functions wherever the design moves data, over one state buffer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import source_position
from tilewright.backends.aie.design import CORE, STACK_BYTES, WORD
from tilewright.backends.aie.streams import OWN_MATH, split, streams_inside
from tilewright.backends.c import scalars
from tilewright.backends.c.loops import loop_clauses
from tilewright.backends.c.plan import TilePlan
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.errors import SourceLine
from tilewright.ir import Block, Function, Op, Value, constant_of
from tilewright.ir.arithmetic import identity_of
from tilewright.onchip.packing import extent_of, pack
from tilewright.onchip.planning import Planned, capacities
from tilewright.onchip.report import BufferReport, MemoryReport
from tilewright.targets import ChipTarget

HEADERS = ("scalars.h", "core_math.h")
_FIELD_BYTES = 8


def plan_core(function: Function, target: ChipTarget, multibuffer: bool) -> Planned:
    return Planned(function, Block(), CoreProgram(function, target, multibuffer).report)


class CoreProgram:
    """`begin` takes a task's scalars. `move<k>` copies one object of stream k, and `step<k>` computes."""

    def __init__(self, function: Function, target: ChipTarget, multibuffer: bool) -> None:
        self.split, self.target = split(function, multibuffer), target
        self.facts = Facts(self.split.core)
        self.code, self.plan = Writer(), TilePlan(self.facts)
        self.functions: dict[str, tuple[str, ...]] = {}  # those that are not empty, with their parameters
        self.given: list[
            str | tuple[str, int]
        ] = []  # what `begin` takes: parameters, and queries of the grid
        self._fields: list[str] = ["uint32_t moved"]
        self._tiles: list[BufferReport] = []
        self._locations: dict[Value, str] = {}
        self._open = contextlib.ExitStack()
        self._now = 0
        self._begin()
        self._block(self.split.core.body)
        self._open.close()
        self.source, self.state_words, self.report = self._laid_out(function)

    def _laid_out(self, function: Function) -> tuple[str, int, MemoryReport]:
        space, alignment, end = self.target.vector_space, self.target.alignment, self._now + 1
        lives = [(tile.first_write, tile.last_read, tile.bytes) for tile in self._tiles]
        offsets = pack(lives, alignment)
        tile_bytes = -(-max(extent_of(lives, offsets), 1) // alignment) * alignment
        fixed = [("(scalars)", _FIELD_BYTES * len(self._fields), 1), ("(stack)", STACK_BYTES, 1)]
        for is_input in (True, False):
            size = self.split.object_words(is_input) * WORD
            channels = self.split.channels(is_input, CORE.channels)
            fixed += [(f"(FIFO of {', '.join(share)})", size * depth, depth) for share, depth in channels]
        buffers, top = [replace(tile, offset=at) for tile, at in zip(self._tiles, offsets)], tile_bytes
        for name, size, copies in fixed:
            buffers.append(BufferReport(name, space, size, top, 0, end, function.loc, copies, "scratch"))
            top += size
        report = MemoryReport(
            function.name, self.target.name, {space: top}, capacities(function, self.target), tuple(buffers)
        )
        state_bytes = tile_bytes + fixed[0][1]
        lines = [f'#include "{name}"' for name in HEADERS] + [
            "",
            *(f"#define TILE{k} {at}" for k, at in enumerate(offsets)),
        ]
        lines += [
            "",
            "struct State {",
            f"    char tiles[{tile_bytes}];",
            *(f"    alignas(8) {field};" for field in self._fields),
        ]
        lines += [
            "};",
            f'static_assert(sizeof(State) == {state_bytes}, "the design reserves this much");',
            "",
        ]
        return "\n".join([*lines, self.code.text]), state_bytes // WORD, report

    @contextlib.contextmanager
    def _function(self, name: str, *parameters: str) -> Iterator[None]:
        start = len(self.code.scopes[0].lines)
        with self.code.block(f'extern "C" void {name}({", ".join(["State &s", *parameters])})'):
            yield
            is_empty = not self.code.scopes[-1].lines
        if is_empty:
            del self.code.scopes[0].lines[start:]
        else:
            self.functions[name] = parameters

    def _begin(self) -> None:
        core = self.split.core
        values = [p for p in core.params if p in self.facts.uses]
        queries = [op for op in core.walk() if op.traits.asks_grid]
        self.given = [*(p.name for p in values), *((op.name, op.attrs["axis"]) for op in queries)]
        with self._function("begin", *(f"int64_t bits{k}" for k in range(len(self.given)))):
            self.code.line("s.moved = 0;")
            for k, value in enumerate([*values, *(op.result for op in queries)]):
                bits = f"float_of_bits((uint32_t)bits{k})" if c_type(value.dtype) == "float" else f"bits{k}"
                self.code.line(f"{self._new_location(value)} = {bits};")

    def _place(self, like: Value, last: int, loc: SourceLine | None) -> str:
        """New memory for a value like this one, from now to the position `last`."""
        if not like.shape:
            self._fields.append(f"{c_type(like.dtype)} {self.code.fresh(like.name)}")
            return f"s.{self._fields[-1].split()[-1]}"
        name, life = (
            like.name or f"({like.op.name if like.op else 'tile'})",
            (self._now, max(last, self._now)),
        )
        self._tiles.append(BufferReport(name, self.target.vector_space, like.type.nbytes, 0, *life, loc))
        return f"(({c_type(like.dtype)} *)(s.tiles + TILE{len(self._tiles) - 1}))"

    def _new_location(self, value: Value, until: int = 0) -> str:
        last = max(self.plan.last_use(value), until)
        self._locations[value] = self._place(value, last, value.op.loc if value.op else None)
        return self._locations[value]

    @contextlib.contextmanager
    def _each(self, shape: Sequence[int]) -> Iterator[list[str]]:
        with contextlib.ExitStack() as loops:
            names = [self.code.fresh("i") for _ in shape]
            for i, extent in zip(names, shape):
                loops.enter_context(self.code.block(f"for (int32_t {i} = 0; {i} < {extent}; {i}++)"))
            if not shape:
                loops.enter_context(self.code.block())
            yield names

    @staticmethod
    def _cell(location: str, shape: Sequence[int], index: Sequence[str]) -> str:
        terms = [f"{i} * {math.prod(shape[axis + 1 :])}" for axis, i in enumerate(index) if shape[axis] > 1]
        return f"{location}[{' + '.join(terms).removesuffix(' * 1') or 0}]" if shape else location

    def _lane(self, value: Value, index: Sequence[str]) -> str:
        if value in self._locations:
            return self._cell(self._locations[value], value.shape, index)
        known, key = self.code.scopes[-1].known, (value, *index)
        if key not in known:
            known[key] = self._computed(value, index)
        return known[key]

    def _computed(self, value: Value, index: Sequence[str]) -> str:
        op = value.op
        assert op is not None
        if op.name == "const":
            return scalars.literal(op.attrs["value"], value.dtype)
        if op.name == "arange":
            return f"({index[0]} + {op.attrs['start']})"
        if op.traits.layout:
            return self._lane(op.operands[0], source_position(op, index, "0"))
        operands = [self._lane(operand, index) for operand in op.operands]
        expression = (
            f"core_{op.name}({operands[0]})" if op.name in OWN_MATH else scalars.expression(op, operands)
        )
        return self.code.declare(c_type(value.dtype), value.name, expression)

    def _fill(self, location: str, value: Value) -> None:
        with self._each(value.shape) as index:
            self.code.line(f"{self._cell(location, value.shape, index)} = {self._lane(value, index)};")

    def _block(self, block: Block) -> None:
        for op in block.ops:
            self._now = self.plan.start[op]
            if op in self.plan.lazy or op.name == "const" or op.traits.asks_grid:
                continue
            if op.name == "aie.step":
                self._open.close()
                self._open.enter_context(self._function(op.attrs["function"]))
            elif op.name in ("load", "store", "for", "if", "dot", "reduce", "scan"):
                getattr(self, f"_{op.name}")(op)
            else:
                self._keep(op)
        self._now = self.plan.end[block]

    def _keep(self, op: Op) -> None:
        location = self._place(op.result, self.plan.last_use(op.result), op.loc)
        regroups = op.name == "reshape" and op.result.shape and op.operands[0].shape
        self._fill(location, op.operands[0] if regroups else op.result)
        self._locations[op.result] = location

    def _load(self, op: Op) -> None:
        self._move(op, self._new_location(op.result), op.result, "{tile}, object")

    def _store(self, op: Op) -> None:
        value = op.operands[1]
        if (location := self._locations.get(value)) is None:
            self._fill(location := self._place(value, 0, op.loc), value)
        self._move(op, location, value, "object, {tile}")

    def _move(self, op: Op, location: str, value: Value, direction: str) -> None:
        self._open.close()
        size = self.split.object_words(op.traits.reads) * WORD
        tile = f"(char *){'' if value.shape else '&'}{location} + s.moved"
        with self._function(f"move{op.attrs['stream']}", "int32_t *object"):
            self.code.comment(f"line {op.loc.line}: {op.loc.text}" if op.loc else op.name)
            self.code.line(f"__builtin_memcpy({direction.format(tile=tile)}, {size});")
            self.code.line(f"s.moved = (s.moved + {size}) % {value.type.nbytes};")

    def _dot(self, op: Op) -> None:
        a, b, initial = op.operands
        self._fill(location := self._new_location(op.result), initial)
        with self._each(a.shape) as (*batch, i, k):
            factor = self.code.declare(c_type(a.dtype), "a", self._lane(a, [*batch, i, k]))
            with self._each(b.shape[-1:]) as (j,):
                product = f"{factor} * {self._lane(b, [*batch, k, j])}"
                self.code.line(f"{self._cell(location, op.result.shape, [*batch, i, j])} += {product};")

    def _reduce(self, op: Op) -> None:
        (x,), axis, kind, location = (
            op.operands,
            op.attrs["axis"],
            op.attrs["kind"],
            self._new_location(op.result),
        )
        with self._each(x.shape[:axis] + x.shape[axis + 1 :]) as rest:
            total = self.code.declare(
                c_type(x.dtype), "total", scalars.literal(identity_of(kind, x.dtype), x.dtype)
            )
            with self._each([x.shape[axis]]) as (k,):
                index = [*rest[:axis], k, *rest[axis:]]
                self.code.line(
                    f"{total} = {scalars.arithmetic(kind, x.dtype, [total, self._lane(x, index)])};"
                )
                self.code.line(
                    f"{self._cell(location, op.result.shape, index if op.traits.scans else rest)} = {total};"
                )

    _scan = _reduce

    def _assign(self, locations: Sequence[str], values: Sequence[Value], loc: SourceLine | None) -> None:
        """All at once. Whatever may still read one of the locations goes through a copy."""
        staged = []
        for location, value in zip(locations, values):
            is_settled = (
                constant_of(value) is not None or self._locations.get(value, location) not in locations
            )
            if not is_settled:
                copy = Value(value.type, value.name)
                self._locations[copy] = self._place(value, 0, loc)
                self._fill(self._locations[copy], value)
            staged.append(value if is_settled else copy)
        for location, value in zip(locations, staged):
            self._fill(location, value)

    def _region(self, op: Op, header: str) -> contextlib.AbstractContextManager[None]:
        """Control flow around a transfer is the design's, so it has no C++ of its own."""
        return contextlib.nullcontext() if streams_inside(op) else self.code.block(header)

    def _for(self, op: Op) -> None:
        (body,), end = op.regions, self.plan.end[op]
        locations, index = (
            [self._new_location(result, end) for result in op.results],
            self._new_location(op.index),
        )
        for location, first in zip(locations, op.initial):
            self._fill(location, first)
        self._locations.update(zip(op.carried, locations))
        bounds = [self._lane(bound, ()) for bound in op.bounds]
        test, advance = loop_clauses(op, index, bounds)
        self.code.line(f"{index} = {bounds[0]};")
        with self._region(op, f"while ({test})"):
            self._block(body)
            self._assign(locations, body.yields, op.loc)
            self.code.line(f"{advance};")

    def _if(self, op: Op) -> None:
        locations = [self._new_location(result, self.plan.end[op]) for result in op.results]
        for header, arm in zip((f"if ({self._lane(op.operands[0], ())})", "else"), op.regions):
            with self._region(op, header):
                self._block(arm)
                for location, value in zip(locations, arm.yields):
                    self._fill(location, value)
