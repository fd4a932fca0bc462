"""Generates a kernel's C function: its control flow, and the loop nest of each op that is not lazy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.backends.c import scalars
from tilewright.backends.c.loops import loop_header
from tilewright.backends.c.plan import TilePlan
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu.accesses import Accesses, ops_of_runs
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.products import Product
from tilewright.backends.cpu.reductions import reduce
from tilewright.backends.cpu.serial import Serial
from tilewright.backends.cpu.storage import ZERO, Dense, dense_strides, last_long_axis
from tilewright.backends.cpu.tiles import Tiles, scalar_expression
from tilewright.errors import SourceLine
from tilewright.ir import Block, Function, Op, Value, types
from tilewright.notes import Note

HEADERS = ("scalars.h", "vectors.h", "functions.h", "transfers.h", "runs.h")
_LANE_BY_LANE = ("atomic", "atomic_cas", "scan", "scan_with", "reduce_with", "gather", "histogram", "sort")
_SIGNATURE = (
    "void body(const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena)"
)

Location = Dense | str  # of a value that control flow carries: memory for a tile, a variable for a scalar


@dataclass(frozen=True)
class Generated:
    function: Function
    source: str
    arena_bytes: int
    notes: list[Note]


def generate(function: Function, isa: Isa) -> Generated:
    emitter = _Emitter(function, isa)
    emitter.emit_kernel()
    slots, arena_bytes = emitter.tiles.arena.layout()
    preamble = [
        f"#define W {isa.lanes}",
        f"#define USE_{isa.name.upper()}",
        *(f'#include "{h}"' for h in HEADERS),
    ]
    return Generated(
        function,
        "\n".join([*preamble, "", *slots, "", emitter.code.text]),
        arena_bytes,
        list(emitter.tiles.notes),
    )


class _Emitter:
    def __init__(self, function: Function, isa: Isa) -> None:
        facts = Facts(function)
        self.function, self.code, self.plan = function, Writer(), TilePlan(facts, ops_of_runs(facts))
        self.tiles = Tiles(self.code, facts, self.plan, isa)
        self.accesses, self.serial = Accesses(self.tiles), Serial(self.tiles, self._call)
        self.destinations: dict[Value, Dense] = {}  # of the tiles that are computed where they are yielded to
        self.last_line: SourceLine | None = None

    def emit_kernel(self) -> None:
        code = self.code
        code.comment(
            f"{self.function.name}: runs the programs first .. last - 1, counting along axis 0 first."
        )
        with code.block(_SIGNATURE):
            for slot, param in enumerate(self.function.params):
                given = f"slots[{slot}]"
                if param.dtype.is_floating():
                    given = scalars.convert(f"double_of_bits({given})", types.fp64, param.dtype)
                self._name(param, given)
            code.line(
                "int32_t program[3] = {first % grid[0], first / grid[0] % grid[1], first / grid[0] / grid[1]};"
            )
            with code.block("for (; first < last; first++)"):
                self._block(self.function.body)
                code.line("if (++program[0] == grid[0] && (program[0] = 0, ++program[1] == grid[1]))")
                code.line("    program[1] = 0, program[2]++;")

    def _name(self, value: Value, expression: str | None) -> str:
        self.tiles.scalars[value] = self.code.declare(c_type(value.dtype), value.name, expression)
        return self.tiles.scalars[value]

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op in self.plan.lazy:
                continue
            if op.loc and op.loc != self.last_line and op.name != "const":
                self.code.comment(f"line {op.loc.line}: {op.loc.text}")
                self.last_line = op.loc
            self.tiles.now = self.plan.start[op]
            self._op(op)
        self.tiles.now = self.plan.end[block]

    def _call(self, block: Block, arguments: Sequence[str]) -> list[str]:
        self.tiles.scalars.update(zip(block.params, arguments))
        self._block(block)
        return [self.tiles.scalars[value] for value in block.yields]

    def _op(self, op: Op) -> None:
        if op.name in _LANE_BY_LANE and op.operands[0].type.size > 1:
            self.tiles.note(op, f"{op.name.removesuffix('_with')} has no vector form")
        match op.name:
            case "const":
                self.tiles.scalars[op.result] = scalars.literal(op.attrs["value"], op.result.dtype)
            case "program_id" | "num_programs":
                self._name(
                    op.result, f"{'program' if op.name == 'program_id' else 'grid'}[{op.attrs['axis']}]"
                )
            case "load" | "store":
                getattr(self.accesses, op.name)(op)
            case "atomic" | "atomic_cas":
                self.accesses.protect()  # all of them: this may be the release of a lock
                self.serial.atomic(op)
            case "scan" | "scan_with" | "reduce_with":
                self.serial.combine(op)
            case "gather" | "histogram" | "sort" | "print":
                getattr(self.serial, op.name)(op)
            case "reduce":
                reduce(self.tiles, op)
            case "for" | "while" | "if" | "join":
                getattr(self, f"_{op.name}")(op)
            case _ if op.results[0].shape:
                self._keep(op)
            case _ if op.traits.elementwise:
                self._name(op.result, scalar_expression(op, [self.tiles.scalars[v] for v in op.operands]))
            case _:  # a tile of one or two lanes becomes scalars
                for result in op.results:
                    name = self._name(result, None)
                    with self.tiles.nest():
                        self.code.line(f"{name} = {self.tiles.compute(result, ()).code};")

    def _keep(self, op: Op) -> None:
        tiles, result = self.tiles, op.result
        location = self.destinations.get(result) or tiles.allocate(
            result.type, result.name, self.plan.last_use(result)
        )
        if op.name == "dot":
            Product(tiles, op, location).emit()
        elif op.name == "reshape" and op.operands[0].shape:
            source = op.operands[0]
            tiles.fill(
                Dense(
                    location.pointer, source.type, dense_strides(source.shape, last_long_axis(source.shape))
                ),
                source,
            )
        else:
            tiles.fill(location, result)
        tiles.storage[result] = location

    def _join(self, op: Op) -> None:
        location = self.tiles.allocate(op.result.type, op.result.name, self.plan.last_use(op.result))
        for half, source in enumerate(op.operands):
            if source.shape:
                self.tiles.fill(
                    Dense(f"({location.pointer} + {half})", source.type, location.strides[:-1]), source
                )
            else:
                self.code.line(f"{location.pointer}[{half}] = {self.tiles.scalars[source]};")
        self.tiles.storage[op.result] = location

    def _new_location(self, op: Op, result: Value) -> Location:
        if not result.shape:
            return self.code.declare(c_type(result.dtype), result.name)
        return self.tiles.allocate(
            result.type, result.name, max(self.plan.end[op], self.plan.last_use(result))
        )

    def _bind(self, values: Sequence[Value], locations: Sequence[Location]) -> None:
        for value, location in zip(values, locations, strict=True):
            if isinstance(location, Dense):
                self.tiles.storage[value] = location
            else:
                self.tiles.scalars[value] = location

    def _assign(self, locations: Sequence[Location], values: Sequence[Value]) -> None:
        """All at once: a scalar that is yielded may be another slot's variable, and lazy tiles read them."""
        for location, value in zip(locations, values, strict=True):
            if isinstance(location, Dense):
                self.tiles.fill(location, value)
        pairs = [(location, value) for location, value in zip(locations, values) if isinstance(location, str)]
        copies = [self.code.declare(c_type(v.dtype), "next", self.tiles.scalars[v]) for _, v in pairs]
        for (location, _), copy in zip(pairs, copies):
            self.code.line(f"{location} = {copy};")

    def _run_into(self, block: Block, locations: Sequence[Location]) -> None:
        for slot, location in enumerate(locations):
            if isinstance(location, Dense) and self.plan.producer(block, slot):
                self.destinations[block.yields[slot]] = location
        self._block(block)
        self._assign(locations, block.yields)

    def _if(self, op: Op) -> None:
        locations = [self._new_location(op, result) for result in op.results]
        for header, arm in zip((f"if ({self.tiles.scalars[op.operands[0]]})", "else"), op.regions):
            with self.code.block(header):
                self._run_into(arm, locations)
        self._bind(op.results, locations)

    def _enter_loop(self, op: Op) -> tuple[list[Location], list[Location]]:
        """Where an iteration finds the carried values, and where it puts the next ones."""
        body, params = op.body, op.carried
        current = [self._new_location(op, result) for result in op.results]
        following = [
            location
            if not param.shape or self.plan.updates_in_place(body, slot, param)
            else self._new_location(op, result)
            for slot, (location, param, result) in enumerate(zip(current, params, op.results))
        ]
        self._assign(current, op.initial)
        self._bind(params, current)
        self._bind(op.results, current)
        return current, following

    def _iterate(self, body: Block, current: Sequence[Location], following: Sequence[Location]) -> None:
        self._run_into(body, following)
        for a, b in zip(current, following):
            if isinstance(a, Dense) and isinstance(b, Dense) and a is not b:
                self.code.line(
                    f"{{ void *old = {a.pointer}; {a.pointer} = {b.pointer}; {b.pointer} = old; }}"
                )

    def _for(self, op: Op) -> None:
        current, following = self._enter_loop(op)
        header, self.tiles.scalars[op.index] = loop_header(
            self.code, op, [self.tiles.scalars[v] for v in op.bounds]
        )
        with self.code.block(header):
            self._iterate(op.body, current, following)

    def _while(self, op: Op) -> None:
        test, body = op.regions
        current, following = self._enter_loop(op)
        self._bind(test.params, current)
        with self.code.block("for (;;)"):
            self._block(test)
            self.code.line(f"if (!{self.tiles.scalar(test.yields[0], [ZERO])}) break;")
            self._iterate(body, current, following)
