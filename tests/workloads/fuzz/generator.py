"""Writes a random workload as Python source, with several bindings to run it under.

Its arrays are views of one memory that overlap in every way. Views are often reused, so that one task
feeds the next, or works in place. The model decides which loops may be parallel.
"""

import random
from dataclasses import dataclass, field

import numpy as np

import tilewright as tw
from tests.workloads.fuzz.tasks import REAL, IllFormed, Model, Positions

GUARD, SIZE = 256, 16384  # elements: those that no task may touch on either side, and those between
ROWS = 4  # of the ragged axis and of the sparse one


def arrays_of(memory, shift, backwards):
    """`shift` changes their alignment. Only NumPy has `backwards` views."""
    flat = memory[GUARD + shift :][:SIZE]
    skewed = flat[96 : 96 + 60 * 48].reshape(60, 48)
    return {
        "grid": flat[:4096].reshape(64, 64),
        "turned": flat[32:4128].reshape(64, 64).T,
        "skewed": skewed[::-1] if backwards else skewed,
        "flat": flat,
        "tail": flat[SIZE // 2 + 4 :],
    }


@dataclass
class Binding:
    batch: int
    lengths: list
    listed: list  # the sparse axis's indices, for each row
    salt: int
    shift: int

    @property
    def pattern(self):
        return np.cumsum([0, *map(len, self.listed)]), [e for row in self.listed for e in row]


@dataclass
class Statement:
    """A call, or the head of a loop or a branch, as the workload spells it and as the model does."""

    real: str
    modelled: str
    body: list = field(default_factory=list)
    loop: str = ""  # "P({})", "P.seq({})" and so on; `real` has a place for it
    axis: str = ""

    def lines(self, modelled):
        head = self.modelled if modelled else self.real.format(self.loop.format(self.axis))
        return [head, *(f"    {line}" for inner in self.body for line in inner.lines(modelled))]

    def walk(self):
        return [self, *(nested for inner in self.body for nested in inner.walk())]


@dataclass
class Case:
    statements: list
    bindings: list
    backwards: bool
    may_conflict: bool = (
        False  # one parallel loop is kept though it conflicts: it is refused, or runs in order
    )

    def source(self, modelled=False):
        lines = [line for statement in self.statements for line in statement.lines(modelled)]
        return "\n    ".join(
            ["def tasks(grid, turned, skewed, flat, tail, batch, rows, sparse, salt):", *lines]
        )

    def initial(self):
        return np.random.default_rng(0).integers(-1000, 1000, SIZE + 2 * GUARD + 4, dtype=np.int32)

    def modelled(self, binding):
        """The model after a run from `initial()`."""
        model = Model(self.initial())
        arrays = arrays_of(np.arange(len(model.memory)), binding.shift, self.backwards)
        names = {name: getattr(model, name) for name in [*REAL, "loop"] if name != "P"}
        exec(self.source(modelled=True), names)
        axes = binding.batch, _ModelledRows(binding.lengths), binding.listed
        names["tasks"](*map(Positions, arrays.values()), *axes, binding.salt)
        return model

    def workload(self, memory, binding):
        """On a NumPy array or a torch tensor like `initial()`."""
        names = dict(REAL)
        exec(self.source(), names)
        arrays = arrays_of(memory, binding.shift, self.backwards)
        axes = tw.DenseDyn(binding.batch), tw.Ragged(ROWS, binding.lengths), tw.Sparse(ROWS, *binding.pattern)
        return tw.workload(names["tasks"])(
            *map(tw.Tensor, arrays.values()), *axes, tw.Symbol("salt", binding.salt)
        )

    def rebind(self, program, memory, binding):
        named = {"batch": binding.batch, "rows": binding.lengths, "sparse": binding.pattern}
        named |= arrays_of(memory, binding.shift, self.backwards)
        program.bind(named | ({"salt": binding.salt} if "+ salt" in self.source() else {}))


class _ModelledRows:
    def __init__(self, lengths):
        self.length = lengths.__getitem__
        self.offset = lambda row: sum(lengths[:row])
        self.entries = [(row, t) for row, n in enumerate(lengths) for t in range(n)]


class _Writer:
    """`variables` are those of the loops around a statement."""

    def __init__(self, rng, host_tasks):
        self.rng, self.host_tasks = rng, host_tasks
        self.count = 0
        self.used = {"tile": [], "start": [], "length": []}

    def index(self, variables, steps):
        rng, terms = self.rng, []
        for v in variables:
            forms = [v] * 8 + [f"({v} % 3)", f"({v} // 2)", f"(7 - {v})", f"({v} * {v} % 5)"]
            if step := rng.choice(steps):
                terms.append(f" + {step} * {rng.choice([*forms, f'rows.offset({v} % {ROWS})'])}")
        return "".join(terms)

    def reused(self, kind, variables, make):
        """An earlier piece whose variables are still in scope, or a new one."""
        usable = [text for text, scope in self.used[kind][-5:] if set(scope) <= set(variables)]
        text = self.rng.choice(usable) if usable and self.rng.random() < 0.5 else make()
        self.used[kind].append((text, [v for v in variables if v in text]))
        return text

    def tile(self, variables, columns=4):
        def make():
            rng = self.rng
            row, col = (f"{rng.randrange(24)}{self.index(variables, [0, 1, 4, 4, 8])}" for _ in "rc")
            array, step = rng.choice(["grid", "grid", "turned", "skewed"]), rng.choice([1, 1, 1, 2])
            return f"{array}[{row} : {row} + 4, {col} : {col} + {columns * step} : {step}]"

        return self.reused("tile", variables, make) if columns == 4 else make()

    def run(self, variables, length):
        """The view may be longer than what the kernel touches."""

        def make():
            rng = self.rng
            first = rng.choice([rng.randrange(4096), 1024 * rng.randrange(12)])
            return f"{rng.choice(['flat', 'flat', 'tail'])}[{first}{self.index(variables, [0, 1, 64, 256, 1024])}"

        start = self.reused("start", variables, make)
        return f"{start} : {start.partition('[')[2]} + {length}{self.rng.choice([''] * 6 + [' + 300'])}]"

    def length(self, variables):
        def make():
            fixed = map(str, [1, 7, 64, 65, 200, 256, 1000, 1024, 4000])
            varying = [n for v in variables for n in (f"rows.length({v} % {ROWS}) * 50", f"{v} * 40")]
            return self.rng.choice([*fixed, *varying])

        return self.reused("length", variables, make)

    def call(self, variables):
        rng = self.rng
        salt = f"{rng.randrange(2, 50)}{self.index(variables, [0, 1])}{rng.choice(['', ' + salt'])}"
        kinds = ["fill", "mix", "mix", "row_sums", "blend", "blend", "block_sums", "add_total", "rotate"]
        kind = rng.choice(kinds + ["host"] * self.host_tasks)
        if kind in ("fill", "mix", "host"):
            arguments = [*(self.tile(variables) for _ in range(1 + (kind != "fill"))), salt]
            arguments += [str(rng.random() < 0.3)] * (kind == "host")
        elif kind == "row_sums":
            arguments = [self.tile(variables), self.tile(variables, columns=1)]
        else:
            n = self.length(variables)
            lengths = {"blend": [n] * 3, "rotate": [n] * 2, "add_total": [1, n]}.get(
                kind, [f"({n} + 63) // 64", n]
            )
            arguments = [n, f"[{', '.join(self.run(variables, length) for length in lengths)}]"]
            arguments += [salt] * (kind == "blend")
        text = f"{kind}({', '.join(arguments)})"
        return Statement(text, text)

    def block(self, variables, depth):
        count = self.rng.choice([1, 1, 2, 3])
        return [statement for _ in range(count) for statement in self.statements(variables, depth + 1)]

    def loop(self, variables, depth):
        rng = self.rng
        self.count += 1
        name, extent = f"i{self.count}_", rng.choice([0, 1, 2, 3, 3, 3, 5, 8])
        row = f"{rng.choice(variables) if variables else rng.randrange(ROWS)} % {ROWS}"
        forms = [(name, str(extent), f"range({extent})")] * 5 + [(name, "batch", "range(batch)")] * 2
        forms += [(name, f"{v} + 1", f"range({v} + 1)") for v in variables[-1:]]
        forms += [
            (name, f"rows[{row}]", f"range(rows.length({row}))"),
            (name, f"sparse[{row}]", f"sparse[{row}]"),
        ]
        forms += [(f"{name}b, {name}t", "rows", "rows.entries")]
        targets, axis, values = rng.choice(forms)
        body = self.block([*variables, *targets.split(", ")], depth)
        loop = rng.choice(["P({})"] * 3 + ["P({}, independent=True)", "P.seq({})"])
        modelled = f"for {targets} in loop({targets!r}, {values}):"
        return Statement(f"for {targets} in {{}}:", modelled, body, loop, axis)

    def branch(self, variables, depth):
        rng, v = self.rng, self.rng.choice([*variables, "(0 + salt)"])
        condition = rng.choice([f"{v} % 2", f"{v} < 2", f"({v} > 0) & ({v} != 3)"])
        arms = [Statement(f"with P.when({condition}):", f"if {condition}:", self.block(variables, depth))]
        if rng.random() < 0.5:
            arms.append(Statement("with P.otherwise():", "else:", self.block(variables, depth)))
        return arms

    def statements(self, variables, depth):
        roll = self.rng.random()
        if depth >= 3 or roll < 0.35 + 0.25 * depth:
            return [self.call(variables)]
        return self.branch(variables, depth) if self.rng.random() < 0.2 else [self.loop(variables, depth)]


def _binding(rng):
    lengths = [rng.choice([0, 1, 2, 3]) for _ in range(ROWS)]
    listed = [rng.sample(range(7), rng.randrange(4)) for _ in range(ROWS)]
    return Binding(rng.randrange(6), lengths, listed, rng.randrange(100), rng.choice([0, 0, 1, 4]))


def generate(seed, portable=False):
    """A `portable` case also runs on torch tensors."""
    rng = random.Random(seed)
    case = Case([], [_binding(rng) for _ in range(2)], rng.random() < 0.3 and not portable)
    writer, wanted = _Writer(rng, host_tasks=rng.random() < 0.4), rng.choice([2, 6, 12])
    keeps_conflicts = rng.random() < 0.2
    while len(case.statements) < wanted:
        part = Case(writer.statements([], 0), case.bindings, case.backwards)
        try:
            conflicting = set().union(*(part.modelled(binding).conflicting for binding in case.bindings))
        except IllFormed:
            continue
        for statement in (nested for outer in part.statements for nested in outer.walk()):
            if any(f"loop({label!r}," in statement.modelled for label in conflicting):
                statement.loop = "P({})" if keeps_conflicts and not case.may_conflict else "P.seq({})"
                case.may_conflict |= keeps_conflicts
        case.statements += part.statements
    return case
