"""Generates a kernel's C function: its control flow, and the loop nest of each op that is not lazy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.backends.c import scalars
from tilewright.backends.c.loops import loop_header
from tilewright.backends.c.plan import estimate_nanoseconds
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import ordering
from tilewright.backends.cpu.atomics import atomic
from tilewright.backends.cpu.grouping import Grouped
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.lanes import SPECIAL
from tilewright.backends.cpu.lines import line_directive
from tilewright.backends.cpu.loads import Loads
from tilewright.backends.cpu.outlining import OutliningWriter
from tilewright.backends.cpu.products import multiply, multiply_into
from tilewright.backends.cpu.reductions import Reduction
from tilewright.backends.cpu.scans import Scan, has_vector_form
from tilewright.backends.cpu.serial import Serial
from tilewright.backends.cpu.storage import ZERO, Arena, Dense, dense_strides, last_long_axis
from tilewright.backends.cpu.stores import store, store_walk, walks_into_stores
from tilewright.backends.cpu.tiles import Tiles
from tilewright.backends.cpu.traversal import jumps
from tilewright.backends.cpu.walks import walk
from tilewright.errors import SourceLine
from tilewright.ir import Block, Function, Op, Value, types
from tilewright.notes import Note

_PARAMETERS = "const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena"
_CONTENDED = (
    8  # where atomics are more than one part in so many, their cache lines would go from core to core
)


Location = Dense | str  # of a value that control flow carries: memory for a tile, a variable for a scalar


@dataclass(frozen=True)
class Generated:
    function: Function
    source: str
    arena_bytes: int
    notes: list[Note]
    cost: float  # estimated nanoseconds for one program
    group: int = 1  # programs that are best run together
    contends: bool = (
        False  # whether atomics are so much of its work that threads would only wait for each other
    )


def generate(function: Function, isa: Isa, grouped: Grouped | None = None) -> Generated:
    """The C function `body` runs the programs from `first` up to `last`, counting along one axis of the grid first."""
    code, functions = OutliningWriter(), [function, *([grouped.function] if grouped else [])]
    facts = list(map(Facts, functions))
    width = min(_width(known, isa) for known in facts)
    emitters = [
        _Emitter(code, known, isa, width, Arena(prefix))
        for known, prefix in zip(facts, ("SLOT", "GROUP_SLOT"))
    ]
    code.comment(function.name)
    if grouped:
        emitters[0].emit_programs("OUTLINED void one_by_one", grouped.axis)
        emitters[1].emit_group(grouped)
    else:
        emitters[0].emit_programs("void body", None)
    headers = {header: None for emitter in emitters for header in emitter.tiles.headers}
    layouts = [emitter.tiles.arena.layout() for emitter in emitters]
    source = "\n".join([*headers, "", *(line for lines, _ in layouts for line in lines), "", code.text])
    group, main = grouped.size if grouped else 1, functions[-1].body
    cost = estimate_nanoseconds(main, width)
    contends = estimate_nanoseconds(main, width, _is_tile_atomic) * _CONTENDED > cost
    notes = list(emitters[-1].tiles.notes)
    return Generated(function, source, max(size for _, size in layouts), notes, cost / group, group, contends)


def _is_tile_atomic(op: Op) -> bool:
    return op.name == "atomic" and op.result.type.size > 1


def _width(facts: Facts, isa: Isa) -> int:
    """Vectors of doubles must fit a register, as GCC keeps wider ones in memory.

    So must int64s, if all data is, or if a whole tile of them is scanned: GCC would shuffle it lane by lane.
    """
    combining = {
        step for op in facts.order.start if not op.traits.control for r in op.regions for step in r.ops
    }
    vectors = (value for op in facts.order.start for value in op.results if value.shape or op in combining)
    moved = [op.pointer for op in facts.footprint.accesses if op.pointer.shape]
    most = max((pointer.type.size for pointer in moved), default=0)
    bits = {pointer.dtype.element_ty.itemsize * 8 for pointer in moved if pointer.type.size == most}
    has_dot = any(op.name == "dot" for op in facts.order.start)
    scanned = (x for op in facts.order.start if op.traits.scans for x in op.operands)
    has_long_integers = bits == {64} or any(x.dtype.bits == 64 and x.type.size >= most for x in scanned)
    is_wide = (has_long_integers and not has_dot) or any(value.dtype is types.fp64 for value in vectors)
    return isa.lanes // 2 if is_wide else isa.lanes


class _Emitter:
    def __init__(self, code: OutliningWriter, facts: Facts, isa: Isa, width: int, arena: Arena) -> None:
        self.tiles = tiles = Tiles(code, facts, isa, width, arena)
        self.function, self.code, self.plan = facts.function, code, tiles.plan
        self.loads, self.serial = Loads(tiles), Serial(tiles, self._call)
        tiles.include("compiler.h")
        tiles.include("scalars.h")
        tiles.include(
            "vectors.h", W=width, REGISTER_BYTES=isa.register_bytes, **{f"USE_{isa.family.upper()}": 1}
        )
        for header in (
            "x86.h" if isa.family.startswith("avx") else "generic.h",
            "numbers.h",
            "transfers.h",
        ):
            tiles.include(header)
        for bits in (32, 64)[: 1 + tiles.has_doubles]:
            tiles.include("functions.h", REAL=f"fp{bits}", REAL_BITS=bits)
            if any(op.name in SPECIAL for op in facts.order.start):
                tiles.include("special.h", REAL=f"fp{bits}", REAL_BITS=bits)
        self.destinations: dict[Value, Dense] = {}  # of the tiles that are computed where they are yielded to
        self.group_size = ""
        self.last_line: SourceLine | None = None

    def _read_parameters(self) -> None:
        self._locate(self.function.loc)
        for slot, param in enumerate(self.function.params):
            given = f"slots[{slot}]"
            if param.dtype.is_floating():
                given = scalars.convert(f"double_of_bits({given})", types.fp64, param.dtype)
            self._name(param, given)

    def _order_axes(self, axis: int | None) -> list[str]:
        """The grid's axes, from the one that counts fastest."""
        if axis is None and (found := jumps(self.tiles.facts, self.tiles.scalars)):
            order = self.code.declare("Axes", "order", f"by_rising_jumps(grid, {', '.join(found)})")
            self.tiles.fastest_axis = f"{order}.fast"
            return [f"{order}.{name}" for name in ("fast", "middle", "slow")]
        return [str(k) for k in sorted(range(3), key=lambda k: k != axis)]

    def _find_program(self, axis: int | None) -> list[str]:
        a, b, c = order = self._order_axes(axis)
        self.code.line(f"int32_t program[3]; program[{a}] = first % grid[{a}];")
        self.code.line(
            f"program[{b}] = first / grid[{a}] % grid[{b}], program[{c}] = first / grid[{a}] / grid[{b}];"
        )
        return order

    def emit_programs(self, declaration: str, axis: int | None) -> None:
        code = self.code
        with code.block(f"{declaration}({_PARAMETERS})"):
            self._read_parameters()
            a, b, c = self._find_program(axis)
            with code.block("for (; first < last; first++)"):
                self._block(self.function.body)
                code.line(
                    f"if (++program[{a}] == grid[{a}] && (program[{a}] = 0, ++program[{b}] == grid[{b}]))"
                )
                code.line(f"    program[{b}] = 0, program[{c}]++;")

    def emit_group(self, grouped: Grouped) -> None:
        code, a = self.code, grouped.axis
        fewest = max(grouped.size // 8, 8)  # fewer programs are faster one at a time
        with code.block(f"void body({_PARAMETERS})"):
            code.line(f"if (grid[{a}] < {fewest}) return one_by_one(slots, grid, first, last, arena);")
            self._read_parameters()
            self.group_size = size = code.declare("int32_t", "group")
            with code.block(f"for (; first < last; first += {size})"):
                self._find_program(a)
                code.line(
                    f"{size} = lanes_below(first, last, 0, lanes_below(program[{a}], grid[{a}], 0, {grouped.size}));"
                )
                with code.block(f"if ({size} < {fewest})"):
                    code.line(f"one_by_one(slots, grid, first, first + {size}, arena);")
                    code.line("continue;")
                self._block(self.function.body)

    def _locate(self, source: SourceLine | None) -> None:
        if source and source != self.last_line:
            self.code.comment(source.text)
            self.code.line(line_directive(source))
            self.last_line = source

    def _name(self, value: Value, expression: str | None) -> str:
        self.tiles.scalars[value] = self.code.declare(c_type(value.dtype), value.name, expression)
        return self.tiles.scalars[value]

    def _block(self, block: Block) -> None:
        waiting = walks_into_stores(self.tiles, block)
        for op in block.ops:
            if op in self.plan.lazy or op in waiting.values():
                continue
            if op.name != "const":
                self.code.may_cut(line_directive(op.loc) if op.loc else "")
                self._locate(op.loc)
            self.tiles.now = self.plan.start[waiting.get(op, op)]
            store_walk(self.loads, op) if op in waiting else self._op(op)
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
            case "cpu.group_size":
                self._name(op.result, self.group_size)
            case _ if op in self.tiles.walks.shared:
                walk(self.tiles, op)
            case "load":
                self.loads.load(op)
            case "store":
                store(self.loads, op)
            case "atomic" | "atomic_cas":
                atomic(self.loads, op)
            case "reduce":
                Reduction(self.tiles, op).emit()
            case "scan" | "scan_with" | "reduce_with":
                Scan(self.tiles, op).emit() if has_vector_form(op) else self.serial.combine(op)
            case "gather" | "sort":
                getattr(ordering, op.name)(self.tiles, op)
            case "histogram" | "print":
                getattr(self.serial, op.name)(op)
            case "for" | "while" | "if" | "join":
                getattr(self, f"_{op.name}")(op)
            case _ if op.results[0].shape:
                self._keep(op)
            case _ if op.traits.elementwise:
                self._name(
                    op.result, self.tiles.scalar_expression(op, [self.tiles.scalars[v] for v in op.operands])
                )
            case _:  # a tile of one or two lanes becomes scalars
                for result in op.results:
                    name = self._name(result, None)
                    with self.tiles.nest():
                        self.code.line(f"{name} = {self.tiles.compute(result, ()).code};")

    def _keep(self, op: Op) -> None:
        tiles, result = self.tiles, op.result
        inner = tiles.natural_axis(result) if op.traits.elementwise else None
        location = self.destinations.get(result) or tiles.allocate(
            result.type, result.name, self.plan.last_use(result), inner
        )
        if op.name == "dot":
            multiply(tiles, op, location)
        elif op.name == "reshape" and op.operands[0].shape:
            source = op.operands[0]
            tiles.fill(
                Dense(
                    location.pointer, source.type, dense_strides(source.shape, last_long_axis(source.shape))
                ),
                source,
            )
        else:
            tiles.fill(location, result, tiles.needed(result))
        tiles.storage[result] = location

    def _join(self, op: Op) -> None:
        """Keeps each half whole. Whoever needs their lanes side by side interleaves them."""
        tiles, half = self.tiles, op.operands[0]
        inner = tiles.natural_axis(half) if half.shape else 0
        strides, size = dense_strides(half.shape, inner), half.type.size
        location = tiles.allocate(op.result.type, op.result.name, self.plan.last_use(op.result))
        for k, source in enumerate(op.operands):
            if source.shape:
                tiles.fill(Dense(f"({location.pointer} + {k * size})", source.type, strides), source)
            else:
                self.code.line(f"{location.pointer}[{k}] = {tiles.scalars[source]};")
        tiles.storage[op.result] = Dense(location.pointer, op.result.type, (*strides, size))

    def _new_location(self, op: Op, result: Value) -> Location:
        if not result.shape:
            return self.code.declare(c_type(result.dtype), result.name)
        last = max(self.plan.end[op], self.plan.last_use(result))
        return self.tiles.allocate(
            result.type, result.name, last, self.tiles.natural_axis(op.body.yields[op.results.index(result)])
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
            if isinstance(location, Dense) and value in self.tiles.epilogues:
                multiply_into(self.tiles, value, location)
            elif isinstance(location, Dense):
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

    def _inherited(self, op: Op, slot: int) -> Dense | None:
        """The place of a tile that an enclosing loop carries only to hand it to this one and take it back."""
        order, uses, initial = self.tiles.facts.order, self.tiles.facts.uses, op.initial[slot]
        outer, stored = order.parent(op), self.tiles.storage.get(initial)
        if not outer or outer.name != "for" or initial not in outer.carried or uses.count(initial) != 1:
            return None
        is_returned = outer.body.yields[outer.carried.index(initial)] is op.results[slot]
        stays = self.plan.updates_in_place(op.body, slot, op.carried[slot])
        return stored if isinstance(stored, Dense) and is_returned and stays else None

    def _enter_loop(self, op: Op) -> tuple[list[Location], list[Location]]:
        """Where an iteration finds the carried values, and where it puts the next ones."""
        body, params = op.body, op.carried
        current = [self._inherited(op, k) or self._new_location(op, x) for k, x in enumerate(op.results)]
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
            self.code.scopes[-1].variables[self.tiles.scalars[op.index]] = c_type(op.index.dtype)
            self._iterate(op.body, current, following)

    def _while(self, op: Op) -> None:
        test, body = op.regions
        current, following = self._enter_loop(op)
        self._bind(test.params, current)
        with self.code.block("for (;;)"):
            self._block(test)
            self.code.line(f"if (!{self.tiles.scalar(test.yields[0], [ZERO])}) break;")
            self._iterate(body, current, following)
