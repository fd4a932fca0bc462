"""Generates a kernel's C function: its control flow, and the loop nest of each op that is not lazy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.c import scalars
from tilewright.backends.c.plan import Plan
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu.accesses import Accesses
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.products import Product
from tilewright.backends.cpu.reductions import reduce
from tilewright.backends.cpu.serial import Serial
from tilewright.backends.cpu.storage import ZERO, Dense, dense_strides, last_long_axis
from tilewright.backends.cpu.tiles import Tiles, scalar_expression
from tilewright.errors import SourceLine
from tilewright.ir import OPS, Block, Function, Op, Value, constant_of, types

HEADERS = ("scalars.h", "vectors.h", "functions.h", "transfers.h")
_SIGNATURE = (
    "void body(const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena)"
)

Home = Dense | str  # of a value that control flow carries: memory for a tile, a variable for a scalar


@dataclass(frozen=True)
class Generated:
    source: str
    arena_bytes: int


def generate(function: Function, isa: Isa) -> Generated:
    emitter = _Emitter(function, isa)
    emitter.emit_kernel()
    slots, arena_bytes = emitter.tiles.arena.layout()
    preamble = [
        f"#define W {isa.lanes}",
        f"#define USE_{isa.name.upper()}",
        *(f'#include "{h}"' for h in HEADERS),
    ]
    return Generated("\n".join([*preamble, "", *slots, "", emitter.code.text]), arena_bytes)


class _Emitter:
    def __init__(self, function: Function, isa: Isa) -> None:
        self.function, self.code, self.plan = function, Writer(), Plan(function)
        self.tiles = Tiles(self.code, self.plan, isa)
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
            case _ if OPS[op.name].elementwise:
                self._name(op.result, scalar_expression(op, [self.tiles.scalars[v] for v in op.operands]))
            case _:  # a tile of one or two lanes becomes scalars
                for result in op.results:
                    name = self._name(result, None)
                    with self.tiles.nest():
                        self.code.line(f"{name} = {self.tiles.compute(result, ()).code};")

    def _keep(self, op: Op) -> None:
        tiles, result = self.tiles, op.result
        home = self.destinations.get(result) or tiles.allocate(
            result.type, result.name, self.plan.last_use(result)
        )
        if op.name == "dot":
            Product(tiles, op, home).emit()
        elif op.name == "reshape" and op.operands[0].shape:
            source = op.operands[0]
            tiles.fill(
                Dense(home.pointer, source.type, dense_strides(source.shape, last_long_axis(source.shape))),
                source,
            )
        else:
            tiles.fill(home, result)
        tiles.storage[result] = home

    def _join(self, op: Op) -> None:
        home = self.tiles.allocate(op.result.type, op.result.name, self.plan.last_use(op.result))
        for half, source in enumerate(op.operands):
            if source.shape:
                self.tiles.fill(Dense(f"({home.pointer} + {half})", source.type, home.strides[:-1]), source)
            else:
                self.code.line(f"{home.pointer}[{half}] = {self.tiles.scalars[source]};")
        self.tiles.storage[op.result] = home

    def _home(self, op: Op, result: Value) -> Home:
        if not result.shape:
            return self.code.declare(c_type(result.dtype), result.name)
        return self.tiles.allocate(
            result.type, result.name, max(self.plan.end[op], self.plan.last_use(result))
        )

    def _bind(self, values: Sequence[Value], homes: Sequence[Home]) -> None:
        for value, home in zip(values, homes, strict=True):
            if isinstance(home, Dense):
                self.tiles.storage[value] = home
            else:
                self.tiles.scalars[value] = home

    def _assign(self, homes: Sequence[Home], values: Sequence[Value]) -> None:
        """All at once: a scalar that is yielded may be another slot's variable, and lazy tiles read them."""
        for home, value in zip(homes, values, strict=True):
            if isinstance(home, Dense):
                self.tiles.fill(home, value)
        pairs = [(home, value) for home, value in zip(homes, values) if isinstance(home, str)]
        copies = [self.code.declare(c_type(v.dtype), "next", self.tiles.scalars[v]) for _, v in pairs]
        for (home, _), copy in zip(pairs, copies):
            self.code.line(f"{home} = {copy};")

    def _run_into(self, block: Block, homes: Sequence[Home]) -> None:
        for slot, home in enumerate(homes):
            if isinstance(home, Dense) and self.plan.producer(block, slot):
                self.destinations[block.yields[slot]] = home
        self._block(block)
        self._assign(homes, block.yields)

    def _if(self, op: Op) -> None:
        homes = [self._home(op, result) for result in op.results]
        for header, arm in zip((f"if ({self.tiles.scalars[op.operands[0]]})", "else"), op.regions):
            with self.code.block(header):
                self._run_into(arm, homes)
        self._bind(op.results, homes)

    def _enter_loop(self, op: Op) -> tuple[list[Home], list[Home]]:
        """Where an iteration finds the carried values, and where it puts the next ones."""
        body, first = op.regions[-1], len(op.operands) - len(op.results)
        params = body.params[len(body.params) - len(op.results) :]
        current = [self._home(op, result) for result in op.results]
        following = [
            home
            if not param.shape or self.plan.updates_in_place(body, slot, param)
            else self._home(op, result)
            for slot, (home, param, result) in enumerate(zip(current, params, op.results))
        ]
        self._assign(current, op.operands[first:])
        self._bind(params, current)
        self._bind(op.results, current)
        return current, following

    def _iterate(self, body: Block, current: Sequence[Home], following: Sequence[Home]) -> None:
        self._run_into(body, following)
        for a, b in zip(current, following):
            if isinstance(a, Dense) and isinstance(b, Dense) and a is not b:
                self.code.line(
                    f"{{ void *old = {a.pointer}; {a.pointer} = {b.pointer}; {b.pointer} = old; }}"
                )

    def _for(self, op: Op) -> None:
        (body,), code, dtype = op.regions, self.code, op.operands[0].dtype
        current, following = self._enter_loop(op)
        start, stop, step = (self.tiles.scalars[bound] for bound in op.operands[:3])
        down = (constant_of(op.operands[2]) or 0) < 0
        low, high, stride = (stop, start, f"-(uint64_t){step}") if down else (start, stop, step)
        # Counting the distance covered cannot overflow, as the index would just short of its type's end.
        runs = f"{low} < {high}" + f" && {step} > 0" * (not down)
        span = code.declare("uint64_t", "span", f"{runs} ? (uint64_t){high} - (uint64_t){low} : 0")
        done = code.fresh("done")
        advance = f"{done} = {span} - {done} > (uint64_t){stride} ? {done} + {stride} : {span}"
        with code.block(f"for (uint64_t {done} = 0; {done} < {span}; {advance})"):
            self._name(body.params[0], f"({c_type(dtype)})({start} {'-' if down else '+'} {done})")
            self._iterate(body, current, following)

    def _while(self, op: Op) -> None:
        test, body = op.regions
        current, following = self._enter_loop(op)
        self._bind(test.params, current)
        with self.code.block("for (;;)"):
            self._block(test)
            self.code.line(f"if (!{self.tiles.scalar(test.yields[0], [ZERO])}) break;")
            self._iterate(body, current, following)
