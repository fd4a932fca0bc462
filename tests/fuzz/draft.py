"""A kernel while it is being written: its choices, names, scopes and arguments."""

import contextlib
import functools
import itertools
import math
import random
import re
from dataclasses import dataclass, field, replace

import numpy as np

from tests.fuzz.indices import INT32, Index, along
from tests.fuzz.program import Array, Program

# Up to here a type holds every whole number and its negative.
EXACT_UP_TO = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**53, "int1": 1}
EXACT_UP_TO |= {f"int{bits}": 2 ** (bits - 1) - 1 for bits in (8, 16, 32, 64)}


@dataclass(eq=False)
class Variable:
    name: str
    dtype: str
    shape: tuple
    bound: int | None = None  # if its lanes are whole numbers, on their size


@dataclass
class Loop:
    position: Index  # small, even where the loop's own index is not
    iteration: np.ndarray  # from 0
    trips: np.ndarray
    ending: list = field(default_factory=list)  # the body's last lines, last first
    results: list = field(default_factory=list)  # what can be used after it


@dataclass
class Scope:
    parent: "Scope | None" = None
    loop: Loop | None = None
    lines: list = field(default_factory=list)
    known: list = field(default_factory=list)  # variables, places and accesses

    def outward(self):
        return [self, *(self.parent.outward() if self.parent else [])]


@dataclass(eq=False)
class Storage:
    shifts: dict  # of each argument that points into it
    dtype: str
    fill: str
    is_private: bool  # whether each element must belong to one program
    tolerance: float = 0
    touches: list = field(default_factory=list)  # (offsets, which lanes are active)

    def reached(self, programs):
        """For each program, the offsets that it may touch."""
        lanes = [np.broadcast_arrays(offsets, active) for offsets, active in self.touches]
        return [
            np.concatenate([np.zeros(0, int), *(at[k % len(at)][on[k % len(on)]] for at, on in lanes)])
            for k in range(programs)
        ]

    @property
    def is_used_in_place(self):
        first = self.touches[0][0] if self.touches else None
        return all(np.array_equal(offsets, first) for offsets, _ in self.touches)


class Draft:
    def __init__(self, seed, weights):
        self.rng, self.weights = random.Random(seed), weights
        self.forms, self.leanings, self.counter = [], {}, itertools.count()
        self.scope = self.top = Scope()
        self.storages, self.tables, self.scalars, self.declared = [], [], {}, {}
        self.options, self.work = {}, None
        self.grid, self.shapes, self.extents = (1,), [], []
        self.unit = 1  # of all offsets, where programs take the columns of an array

    def allows(self, form):
        return self.weights.get(form, 1) > 0

    def _weight(self, form):
        """Each kernel leans to some forms and away from others, so that rare ones meet each other."""
        if form not in self.leanings:
            self.leanings[form] = self.rng.choice([0.05, 0.5, 1, 1, 3])
        return self.leanings[form] * self.weights.get(form, 1)

    def choose(self, weights):
        (form,) = self.rng.choices(list(weights), [w * self._weight(form) for form, w in weights.items()])
        self.forms.append(form)
        return form

    def do(self, choices):
        """Calls one of `{form: (weight, function)}`."""
        return choices[self.choose({form: weight for form, (weight, _) in choices.items()})][1]()

    def sometimes(self, form, chance):
        odds = chance / (1 - chance) * self._weight(form)
        taken = self.rng.random() < odds / (1 + odds)
        self.forms += [form] * taken
        return taken

    def until(self, make, is_good):
        """Undoes each attempt that is no good."""
        while True:
            scope, lines, forms = self.scope, len(self.scope.lines), len(self.forms)
            if is_good(made := make()):
                return made
            del scope.lines[lines:], self.forms[forms:]

    def fresh(self, prefix):
        return f"{prefix}{next(self.counter)}"

    def emit(self, line):
        self.scope.lines.append(line)

    def named(self, prefix, index):
        self.emit(f"{(name := self.fresh(prefix))} = {index}")
        return replace(index, text=name)

    def define(self, expression, dtype, shape, bound=None):
        bound = bound if bound is not None and bound <= EXACT_UP_TO.get(dtype, -1) else None
        x = Variable(self.fresh("v" if bound is None else "w"), dtype, tuple(shape), bound)
        is_promoted = dtype not in ("int1", "int32", "int64", "float32", "float64")
        self.emit(f"{x.name} = ({expression})" + f".to(tl.{dtype})" * is_promoted)
        self.scope.known.append(x)
        return x

    def visible(self, kind):
        return [x for scope in reversed(self.scope.outward()) for x in scope.known if isinstance(x, kind)]

    def pick(self, condition=lambda x: True, kind=Variable):
        """Prefers recent ones, so that few are dead."""
        found = [x for x in self.visible(kind) if condition(x)]
        return found[-1 - int(self.rng.expovariate(0.7)) % len(found)] if found else None

    @property
    def loops(self):
        """Innermost first."""
        return [scope.loop for scope in self.scope.outward() if scope.loop]

    @contextlib.contextmanager
    def inside(self, scope):
        outer, self.scope = self.scope, scope
        yield scope
        self.scope = outer

    def before_loop(self):
        return self.inside(next(scope.parent for scope in self.scope.outward() if scope.loop))

    @functools.cached_property
    def program_ids(self):
        ids = np.unravel_index(np.arange(math.prod(self.grid)), self.grid, order="F")
        return [Index(f"tl.program_id({axis})", along(0, values)) for axis, values in enumerate(ids)]

    @functools.cached_property
    def pid(self):
        number = Index.of(0)
        for axis in reversed(range(len(self.grid))):
            extent = Index(f"tl.num_programs({axis})", along(0, self.grid[axis]))
            number = (number * extent if axis < len(self.grid) - 1 else number) + self.program_ids[axis]
        return number

    def scalar(self, value):
        """An argument with this value. Equal ones are often the same argument, as a width and a stride are."""
        same = [name for name, known in self.scalars.items() if known == value and type(known) is type(value)]
        name = same[0] if same and self.rng.random() < 0.8 else self.fresh("n")
        if name not in self.scalars and isinstance(value, int):
            if value == 1 and self.rng.random() < 0.6:
                self.declared[name] = "unspecialized"
            elif INT32.min <= value <= INT32.max and self.sometimes("int64 argument", 0.1):
                self.declared[name] = "int64"
        self.scalars[name] = value
        return Index(name, along(0, value))

    def number(self, value, role):
        is_constant = self.choose({f"constant {role}": 1, f"run-time {role}": 1}).startswith("constant")
        return Index.of(int(value)) if is_constant else self.scalar(int(value))

    def looked_up(self, index, fill="indices"):
        """A load from a table of indices."""
        low, name = min(index.low, 0), self.fresh("table")
        dtype, size = self.rng.choice(["int32", "int32", "int64"]), max(index.high, 0) - low + 1
        self.tables.append(table := Array({name: -low}, dtype, size, fill, self.rng.randrange(1000)))
        return Index(f"tl.load({name} + {index})", table.contents().astype(np.int64)[index.values - low])

    def storage(self, prefix, dtype, fill="any", is_private=False, tolerance=0):
        self.storages.append(Storage({self.fresh(prefix): 0}, dtype, fill, is_private, tolerance))
        return self.storages[-1]

    def finish(self):
        body, arrays = "\n".join(self.top.lines), []
        for storage in self.storages:
            first, *aliases = storage.shifts
            if aliases and not self.allows("overlapping views") and not storage.is_used_in_place:
                body = re.sub(rf"\b{aliases[0]}\b", first, body)
                del storage.shifts[aliases[0]]
            reached = storage.reached(math.prod(self.grid))
            if storage.is_private and _overlap(reached):  # then each program gets a stretch of its own
                span = int(np.ptp(np.concatenate(reached))) + 1
                step = self.pid * self.number(span + self.rng.choice([0, 0, -span % 16]), "program step")
                body = "".join(f"{name} += {step}\n" for name in storage.shifts) + body
                reached = [offsets + start for offsets, start in zip(reached, step.values.ravel())]
            every = np.concatenate([list(storage.shifts.values()), *reached])
            low, high = int(every.min()), int(every.max())
            views = {name: shift - low for name, shift in storage.shifts.items()}
            seed = self.rng.randrange(1000)
            arrays.append(Array(views, storage.dtype, high - low + 1, storage.fill, seed, storage.tolerance))
        arrays = (*self.tables, *arrays)
        program = Program(
            "", self.grid, arrays, self.scalars, self.declared, self.options, frozenset(self.forms)
        )
        return program.with_body(body)


def _overlap(reached):
    every = np.concatenate(reached)
    if len(reached) == 1 or not len(every):
        return False
    low, taken = every.min(), np.zeros(np.ptp(every) + 1, bool)
    for offsets in reached:
        if taken[offsets - low].any():
            return True
        taken[offsets - low] = True
    return False
