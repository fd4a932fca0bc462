"""Writes random, well-typed kernels whose results do not depend on how a back end orders its arithmetic.

Sums and products of tiles get small whole numbers, which every order adds exactly. Only the
results of transcendental functions are approximate, and they go straight to an output.
"""

import math
import random
import re
from dataclasses import dataclass, field

SIGNED, UNSIGNED = ["int8", "int16", "int32", "int64"], ["uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMMON = ["float32"] * 6 + ["int32"] * 4 + ["int64", "int1", "float16", "bfloat16"] * 2
INPUTS, PROGRAMS = 3, 3


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: tuple


@dataclass
class Program:
    """`plain` ones keep to what Triton itself defines, so that it can run them too."""

    seed: int
    plain: bool
    span: int = 0  # elements that one program may reach in each array
    inputs: list = field(default_factory=list)  # dtypes
    outputs: list = field(default_factory=list)  # (dtype, size, is it exact?)
    work_dtype: str = "float32"
    scalars: dict = field(default_factory=dict)
    statements: list = field(default_factory=list)

    @property
    def parameters(self):
        arrays = [f"in{k}" for k in range(len(self.inputs))] + [f"out{k}" for k in range(len(self.outputs))]
        return [*arrays, "work", "alias", "counts", *self.scalars]

    def source(self, library="tilewright"):
        body = "\n".join(["pid = tl.program_id(0)", *self.statements]).replace("\n", "\n    ")
        header = f"import {library}\nimport {library}.language as tl\n\n\n@{library}.jit\n"
        return f"{header}def fuzzed({', '.join(self.parameters)}):\n    {body}\n"


def generate(seed, plain=False, simple=False, streamed=False):
    """A `simple` program keeps to the dtypes and ops that an NPU has. A `streamed` one also suits a DMA."""
    return (_StreamedGenerator if streamed else _Generator)(seed, plain, simple).program


class _Generator:
    def __init__(self, seed, plain, simple):
        self.rng = rng = random.Random(seed)
        self.plain, self.simple, self.count, self.depth, self.live = plain, simple, 0, 0, []
        self.dtypes = COMMON if simple else COMMON + SIGNED + UNSIGNED + FLOATS
        sizes = [1, 2, 4, 8, 16, 16, 32, 32, 64] + ([] if plain else [3, 5, 7, 12, 17, 24, 33, 48])
        self.sizes = [rng.choice(sizes) for _ in range(3)]
        self.long = rng.choice([128, 256, 1024] + ([] if plain else [100, 300]))
        largest = max(self.long, max(self.sizes) ** 2)
        self.program = program = Program(seed, plain, 8 * largest + 512)
        program.inputs = [rng.choice(self.dtypes) for _ in range(INPUTS)]
        program.work_dtype = rng.choice([dtype for dtype in self.dtypes if dtype != "int1"])
        program.scalars = {
            "n": rng.choice([0, 1, 5, 16, 30, 64, 200, 5000]),
            "m": rng.choice([2, 3, 7, 16, 40]),
        }
        program.scalars |= {
            "step": rng.choice([1, 1, 2]),
            "trips": rng.randrange(4),
            "real": rng.uniform(-3, 3),
        }
        program.statements = [self.load() for _ in range(2)]
        program.statements += [self.statement() for _ in range(rng.randrange(3, 9))]
        text = "\n".join(program.statements)
        unused = [x for x in self.live if len(re.findall(rf"\b{x.name}\b", text)) == 1]
        for x in dict.fromkeys(unused[-4:] + self.live[-1:] + rng.sample(self.live, 1)):
            program.statements.append(self.output(x.name, x))

    def define(self, expression, dtype, shape):
        self.count += 1
        self.live.append(Variable(f"v{self.count}", dtype, tuple(shape)))
        return f"v{self.count} = ({expression}).to(tl.{dtype})"

    def pick(self, condition=lambda x: True):
        """Prefers recent values, so that few are dead."""
        found = [x for x in self.live if condition(x)]
        return found[-1 - min(int(self.rng.expovariate(0.6)), len(found) - 1)] if found else None

    def shape(self):
        rng = self.rng
        rank = rng.choices([0, 1, 2, 3], [1, 5, 7, 0 if self.simple else 1])[0]
        if rank == 3:
            return (2, *rng.sample(self.sizes, 2))
        return (self.long,) if rank == 1 and rng.random() < 0.3 else tuple(rng.sample(self.sizes, rank))

    def typed(self, x, dtype):
        """x as another dtype. Triton leaves a float that is out of an integer's range undefined."""
        if x.dtype in FLOATS and dtype not in (*FLOATS, "int1") and self.plain:
            return f"tl.where(({x.name} > 0) & ({x.name} < 100), {x.name}, 0).to(tl.{dtype})"
        return x.name if x.dtype == dtype else f"{x.name}.to(tl.{dtype})"

    def fitting(self, shape, dtype):
        """An expression that broadcasts to this shape."""
        x = self.pick(lambda x: x.shape in (shape, (), shape[-1:], shape[:1]))
        if x is None or self.rng.random() < 0.15:
            scalar = "real" if dtype in FLOATS else self.rng.choice(["n", "m", "pid"])
            return f"tl.full((), {self.rng.choice([scalar, 0, 1, 1 if dtype == 'int1' else 3])}, tl.{dtype})"
        is_column = len(shape) > 1 and x.shape == shape[:1]
        return self.typed(x, dtype) + f"[:{', None' * (len(shape) - 1)}]" * is_column

    def whole(self, shape, dtype):
        return f"tl.broadcast({self.fitting(shape, dtype)}, tl.zeros({shape}, tl.int32))[0]"

    @staticmethod
    def small(name):
        return f"(tl.where(({name} > -99) & ({name} < 99), {name}, 1).to(tl.int32) % 4)"

    @staticmethod
    def indices(shape):
        if len(shape) == 1:
            return [f"tl.arange(0, {shape[0]})"]
        return [
            f"tl.arange(0, {n})[{', '.join(':' if a == axis else 'None' for a in range(len(shape)))}]"
            for axis, n in enumerate(shape)
        ]

    def offsets(self, shape, distinct):
        rng, indices = self.rng, self.indices(shape)
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
        terms, stride = [str(rng.choice([0, 0, 1, 3, 16]))], 1
        for position, axis in enumerate(reversed(order)):
            index, n = indices[axis], shape[axis]
            forms = [index] * 6 + [f"({n - 1} - {index})", f"({index} + m) % {n}"]
            forms += [f"{index} * step"] * 2 if position == 0 else []
            forms += (
                []
                if distinct
                else [f"{index} % m", f"{index} // 2", f"({index} * {index}) % {n}", f"{index} * 0"]
            )
            terms.append(f"{rng.choice(forms)} * {stride}")
            stride *= 2 * n if position == 0 else n
        if not distinct and rng.random() < 0.15:
            terms.append(f"({self.fitting(shape, 'int32')} & 15)")
        return " + ".join(terms + ["i"] * (self.depth > 0 and rng.random() < 0.5))

    def mask(self, shape):
        rng, conditions = self.rng, []
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            a, b = (rng.choice(self.indices(shape) or ["pid"]) for _ in range(2))
            forms = [f"{a} < n"] * 3 + [
                f"{a} + pid <= m",
                f"n > {a}",
                f"{a} >= m",
                f"{a} + {b} < n",
                f"{a} >= {b}",
            ]
            forms += [
                f"2 * {a} < n",
                f"{a} % 3 != 0",
                "pid != 1",
                f"{a}.to(tl.int64) - m < n",
                self.fitting(shape, "int1"),
            ]
            conditions.append(f"({rng.choice(forms)})")
        return f", mask={' & '.join(conditions)}" if conditions else ""

    def work(self):
        return f"{self.rng.choice(['work', 'alias'])} + pid * {self.program.span}"

    def statement(self):
        kinds = {self.load: 4, self.binary: 8, self.unary: 2, self.cast: 2, self.select: 2, self.reduce: 4}
        kinds |= {self.rearrange: 3, self.dot: 2, self.store: 3, self.atomic: 0 if self.simple else 1}
        if self.depth < 2:
            kinds |= {self.loop: 3, self.branch: 1.5}
        if self.depth == 0:
            kinds |= {self.transcendental: 1.5, self.leave: 0.3}
        while not (text := self.rng.choices(list(kinds), list(kinds.values()))[0]()):
            pass
        return text

    def load(self):
        rng, k = self.rng, self.rng.randrange(INPUTS + 1)
        shape = self.pick().shape if self.live and rng.random() < 0.5 else self.shape()
        base, dtype = (
            (f"in{k} + pid * 5", self.program.inputs[k])
            if k < INPUTS
            else (self.work(), self.program.work_dtype)
        )
        mask = self.mask(shape)
        other = (
            f", other={rng.choice([1, 0, self.fitting(shape, dtype)])}"
            if mask and (self.plain or rng.random() < 0.6)
            else ""
        )
        return self.define(f"tl.load({base} + {self.offsets(shape, False)}{mask}{other})", dtype, shape)

    def store(self):
        x = self.pick()
        at = f"{self.work()} + {self.offsets(x.shape, True)}"
        text = f"tl.store({at}, {self.typed(x, self.program.work_dtype)}{self.mask(x.shape)})"
        return f"tl.debug_barrier()\n{text}\ntl.debug_barrier()" if self.plain else text

    def atomic(self):
        x, (place, kind) = self.pick(), self.rng.choice(list(enumerate(["add", "max", "min", "or", "xor"])))
        at = f"counts + {8 * place} + ({self.offsets(x.shape, False)}) % 8"
        return f"tl.atomic_{kind}({at}, {self.typed(x, 'int32')}{self.mask(x.shape)})"

    def binary(self):
        rng, x = self.rng, self.pick()
        dtype = x.dtype if rng.random() < 0.7 else rng.choice(self.dtypes)
        a, b = self.typed(x, dtype), self.fitting(x.shape, dtype)
        if rng.random() < 0.2:
            return self.define(f"{a} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {b}", "int1", x.shape)
        if dtype == "int1":
            return self.define(f"{a} {rng.choice('&|^')} {b}", dtype, x.shape)
        forms = [f"{a} {op} {b}" for op in "+-*+-*"] + [
            f"tl.maximum({a}, {b})",
            f"tl.minimum({a}, {b})",
            f"{a} * 3",
            f"2 - {a}",
        ]
        if dtype in FLOATS:
            forms += [f"tl.div_rn({a}, {b} + 0.0)"] * (dtype == "float32" and not self.simple)
        else:
            divisor, count = (f"(({b} & 7) + 1)", f"({b} & 7)") if self.plain else (b, b)
            forms += [f"{a} {op} {b}" for op in "&|^"] + [
                f"{a} // {divisor}",
                f"{a} % {divisor}",
                f"{a} // 3",
                f"{a} % 8",
            ]
            forms += [f"{a} << {count}", f"{a} >> {count}", f"{a} >> 2"]
        return self.define(rng.choice(forms), dtype, x.shape)

    def unary(self):
        x = self.pick()
        forms = [f"~{x.name}"] if x.dtype not in FLOATS else []
        forms += [f"-{x.name}", f"tl.abs({x.name})"] if x.dtype != "int1" else []
        forms += (
            [f"tl.{f}({x.name})" for f in ("floor", "ceil", "sqrt_rn")]
            if x.dtype == "float32" and not self.simple
            else []
        )
        return self.define(self.rng.choice(forms), x.dtype, x.shape)

    def cast(self):
        x, dtype = self.pick(), self.rng.choice(self.dtypes)
        if (
            dtype in ("float16", "bfloat16") and x.dtype != "float32"
        ):  # a GPU may round once where others round twice
            return self.define(self.typed(x, "float32"), dtype, x.shape)
        return self.define(self.typed(x, dtype), dtype, x.shape)

    def select(self):
        x = self.pick()
        return self.define(
            f"tl.where({self.fitting(x.shape, 'int1')}, {x.name}, {self.fitting(x.shape, x.dtype)})",
            x.dtype,
            x.shape,
        )

    def reduce(self):
        rng, x = self.rng, self.pick(lambda x: x.shape)
        if x is None:
            return None
        axis = rng.randrange(len(x.shape))
        rest, dtype = (
            x.shape[:axis] + x.shape[axis + 1 :],
            x.dtype if x.dtype in SIGNED + UNSIGNED else "float32",
        )
        terms = self.typed(x, dtype) if dtype != "float32" else f"{self.small(x.name)}.to(tl.float32)"
        ordered = f"tl.where({x.name} == {x.name}, {x.name}, 0)" if x.dtype in FLOATS else x.name
        forms = [
            (f"tl.sum({terms}, {axis})", dtype, rest),
            (f"tl.sum({terms})", dtype, ()),
            (f"tl.cumsum({terms}, {axis})", dtype, x.shape),
        ]
        forms += [(f"tl.{kind}({ordered}, {axis})", x.dtype, rest) for kind in ("max", "min")]
        forms += [(f"tl.sum({terms}, {axis}, keep_dims=True) - {terms}", dtype, x.shape)]
        if not self.simple and x.dtype != "int1":
            forms += [
                (f"tl.argmax({ordered}, {axis})", "int32", rest),
                (f"tl.cumsum({terms}, {axis}, reverse=True)", dtype, x.shape),
            ]
            forms += [(f"tl.sort({terms})", dtype, x.shape)] * (1 < x.shape[-1] <= 32 and len(x.shape) < 3)
        return self.define(*rng.choice(forms))

    def rearrange(self):
        x, n = self.pick(), self.rng.choice(self.sizes)
        name, shape, size = x.name, x.shape, math.prod(x.shape)
        forms = []
        if len(shape) == 1 and size <= 64:
            forms += [
                (f"tl.broadcast_to({name}[:, None], ({size}, {n}))", (size, n)),
                (f"tl.broadcast_to({name}[None, :], ({n}, {size}))", (n, size)),
            ]
        if len(shape) == 2:
            forms += [(f"tl.trans({name})", shape[::-1])] * 2
        if len(shape) >= 2 and not self.simple:
            forms += [
                (f"tl.reshape({name}, {shape[::-1]})", shape[::-1]),
                (f"tl.reshape({name}, ({size},))", (size,)),
            ]
        if len(shape) == 3:
            forms += [(f"tl.split(tl.permute({name}, (1, 2, 0)))[1]", shape[1:])] * (shape[0] == 2)
        if shape and not self.simple:
            pair = f"tl.interleave({name}, {self.whole(shape, x.dtype)})"
            forms += [
                (f"tl.split(tl.reshape(tl.flip({pair}, {len(shape) - 1}), {(*shape, 2)}))[0]", shape)
            ] * (len(shape) < 3)
        if not forms:
            return None
        expression, result = self.rng.choice(forms)
        return self.define(expression, x.dtype, result)

    def dot(self):
        rng, a = self.rng, self.pick(lambda x: len(x.shape) == 2 and x.shape[1] >= (16 if self.plain else 1))
        if a is None:
            return None
        shape, dtype = (
            (a.shape[1], rng.choice(self.sizes)),
            rng.choice(["float32", "float32", "float16", "bfloat16"]),
        )
        flipped, k = rng.random() < 0.5, rng.randrange(INPUTS)
        stored = shape[::-1] if flipped else shape
        loaded = self.define(
            f"tl.load(in{k} + {self.offsets(stored, False)})", self.program.inputs[k], stored
        )
        right = f"{self.small(self.live[-1].name)}.to(tl.{dtype})" + ".T" * flipped
        result = (a.shape[0], shape[1])
        start = rng.choice(["", f", {self.small(self.whole(result, 'int32'))}.to(tl.float32)"])
        return (
            loaded
            + "\n"
            + self.define(f"tl.dot({self.small(a.name)}.to(tl.{dtype}), {right}{start})", "float32", result)
        )

    def transcendental(self):
        x, function = (
            self.pick(),
            self.rng.choice(
                ["exp", "exp2", "log", "log2", "sigmoid", "sqrt", "rsqrt", "sin", "erf"][
                    : 7 if self.simple else 9
                ]
            ),
        )
        wide = self.typed(x, "float32")
        shift = 3.5 if function in ("log", "log2", "sqrt", "rsqrt") else 0
        argument = f"tl.where(tl.abs({wide}) < 3, {wide}, 1) + {shift}"
        return self.output(f"tl.{function}({argument})", Variable("", "float32", x.shape), exact=False)

    def output(self, expression, x, exact=True):
        size = math.prod(x.shape)
        self.program.outputs.append((x.dtype, size, exact))
        offsets = [
            f"{index} * {math.prod(x.shape[axis + 1 :])}" for axis, index in enumerate(self.indices(x.shape))
        ]
        mask = self.mask(x.shape) if self.rng.random() < 0.3 else ""
        at = " + ".join([f"out{len(self.program.outputs) - 1} + pid * {size}", *offsets])
        return f"tl.store({at}, {expression}{mask})"

    def body(self, carried, closing=()):
        """A nested block that ends by giving new values to the carried variables, all at once."""
        outer = list(self.live)
        self.depth += 1
        lines = [self.statement() for _ in range(self.rng.randrange(1, 4))]
        values = [self.whole(x.shape, x.dtype) for x in carried]
        for k, x in enumerate(carried):
            if self.rng.random() < 0.5:
                values[k] = f"{x.name} {'^' if x.dtype == 'int1' else '+'} {values[k]}"
        lines += [f"{', '.join(x.name for x in carried)} = {', '.join(values)}", *closing]
        self.depth -= 1
        self.live = [x for x in outer if x not in carried] + carried
        return "\n".join(["", *lines]).replace("\n", "\n    ")

    def carried(self):
        return list({self.pick(): None for _ in range(self.rng.randrange(1, 4))})

    def loop(self):
        rng, carried, index = self.rng, self.carried(), f"i{self.count}_{self.depth}"
        if rng.random() < 0.15:
            return f"{index} = pid\nwhile {index} < trips:\n    i = {index}" + self.body(
                carried, [f"{index} += 1"]
            )
        header = rng.choice(
            [
                "range(trips)",
                "range(3)",
                "range(pid, trips + 2, 2)",
                "range(trips, 0, -1)",
                "tl.static_range(2)",
            ]
        )
        shape, k, pointers = carried[0].shape, rng.randrange(INPUTS), f"p{index}"
        start = f"{pointers} = in{k} + {self.offsets(shape, False)}\n"
        fetch = self.define(f"tl.load({pointers})", self.program.inputs[k], shape)
        fetched = self.live[-1]
        body = self.body(carried, [f"{pointers} += {rng.choice(['m', '8'])}"])
        self.live.remove(fetched)
        return f"{start}for {index} in {header}:\n    i = {index}\n    {fetch}{body}"

    def branch(self):
        carried, condition = (
            self.carried(),
            self.rng.choice(["pid == 1", "pid < trips", f"{self.fitting((), 'int1')}"]),
        )
        text = f"if {condition}:\n    i = pid" + self.body(carried)
        return text + "\nelse:\n    i = pid" + self.body(carried) if self.rng.random() < 0.5 else text

    def leave(self):
        return "if pid == 2:\n    return"


class _StreamedGenerator(_Generator):
    def load(self):
        self.dtypes = ["float32", "float32", "int32", "int64"]
        if not self.live:
            self.program.inputs = [self.rng.choice(self.dtypes) for _ in range(INPUTS)]
            self.program.work_dtype = self.rng.choice(self.dtypes)
        return super().load()

    def offsets(self, shape, distinct):
        strides = [math.prod(shape[axis + 1 :]) * 2 ** (axis < len(shape) - 1) for axis in range(len(shape))]
        terms = [f"{index} * {stride}" for index, stride in zip(self.indices(shape), strides)]
        return " + ".join([str(self.rng.randrange(4)), *terms, *["i"] * (self.depth > 0)])

    def mask(self, shape):
        return ""

    def output(self, expression, x, exact=True):
        widened = Variable(x.name, "int32", x.shape) if x.dtype == "int1" else x
        return super().output(expression, widened, exact)
