"""Writes a random kernel that is well typed, free of races, and has one right result."""

import math
import re
import textwrap
from dataclasses import replace

import numpy as np

from tests.fuzz import arithmetic, masks, memory
from tests.fuzz.accesses import pointer_tile
from tests.fuzz.draft import Draft, Loop, Scope, Variable
from tests.fuzz.indices import INT32, INT64, LOOP_DEPTH, Index, along
from tests.fuzz.operands import filling, fitting
from tests.fuzz.places import shift

_EXTENTS = [1, 2, 4, 8, 8, 16, 16, 32, 32, 64], [3, 5, 7, 10, 12, 17, 24, 33, 48]
_LONG = [128, 256, 1024], [100, 130, 300]
# Each overflows an NPU's buffer, with two or three tiles of float32.
_LARGE = [(32768,), (65536,), (65536,), (40000,), (50001,), (256, 256), (128, 300), (16, 4096), (3, 20000)]
_LARGE += [(4096, 12)]
# One odd form takes an access off its fast path, so many kernels have few.
_ORDINARY = [
    "affine",
    "stride 1",
    "packed rows",
    "no offset",
    "one bound",
    "bound",
    "limit inside",
    "divisor",
]
_OVERLAPPING = [
    "load of what is also stored",
    "store to what is also loaded",
    "read, modify and write",
    "store",
]
_OVERLAPPING += [
    "earlier place",
    "earlier place, shifted",
    "step of less than a tile",
    "iterations along an axis",
]


def generate(seed, weights=None):
    """`weights` scales how often each form is chosen, by its name. 0 leaves it out."""
    d = Draft(seed, weights or {})
    if d.sometimes("mostly ordinary accesses", 0.4):
        d.leanings |= dict.fromkeys(_ORDINARY, 5)
    d.options["enable_fp_fusion"] = not d.sometimes("enable_fp_fusion=False", 0.6)
    d.do({
        "small tiles": (10, lambda: _small_tiles(d)),
        "many programs": (2.5, lambda: _many_programs(d)),
        "tiles that overflow an NPU": (0.1, lambda: _large_tiles(d)),
    })  # fmt: skip
    if d.grid[0] > 1 and d.sometimes(
        "one program for each column", 0.5 if "many programs" in d.forms else 0.05
    ):
        d.unit = d.grid[0] + d.rng.choice([0, 0, 3])
    if d.sometimes("loop that carries tiles over overlapping memory", 0.15):
        _overlapping_loop(d)
    else:
        memory.load(d)
        for _ in range(d.rng.randint(1, 3 if "tiles that overflow an NPU" in d.forms else 5)):
            _statement(d)
    _store_the_unused(d, 3)
    if d.sometimes("multibuffer", 0.3) and not (d.work and len(d.work.shifts) > 1):
        d.options["multibuffer"] = True  # which orders only what goes through one argument
    return d.finish()


def _overlapping_loop(d):
    """Few kernels would be this by chance, and it is where a reordered or repeated access shows."""
    d.leanings |= dict.fromkeys(_ORDINARY, 5) | dict.fromkeys(_OVERLAPPING, 12)
    d.leanings["output of every lane"] = d.leanings["zero trips"] = 0.1
    if d.sometimes("loop around one place", 0.5):
        return _loop_around_one_place(d)
    memory.load(d)
    _loop(d)


def _loop_around_one_place(d):
    """It does so little that the re-tiler has no other reason to refuse it."""
    d.leanings["extreme loop bounds"] = d.leanings["static_range"] = 0.1
    shape, work = d.shapes[0], memory.work(d)
    through = pointer_tile(d, work, shape, distinct=True)
    is_own = d.sometimes("tile from where the loop writes", 0.5)
    x = memory.read(d, through) if is_own else memory.load_input(d, shape, work.dtype)

    def sliding():
        distance = d.loops[0].position * d.number(shift(d, math.prod(shape)) * d.unit, "step")
        moved = replace(
            through, pointer=f"{through.pointer} + {distance}", offsets=through.offsets + distance.values
        )
        memory.write(d, moved, x)

    if d.sometimes("carried tile that slides", 0.5):
        x.bound = None
        _loop(d, [x], sliding)
    else:
        _loop(d, [], lambda: memory.add_to(d, through, x))


def _extent(d, choices):
    return d.rng.choice(choices[d.sometimes("extent that is no power of two", 0.45)])


def _grid(d, sizes):
    rank = int(d.choose({"1-D grid": 6, "2-D grid": 2.5, "3-D grid": 1})[0])
    return tuple(d.rng.choice(sizes if axis == 0 else [1, 2, 2, 3][: 5 - rank]) for axis in range(rank))


def _small_tiles(d):
    d.grid, d.extents = _grid(d, [1, 2, 2, 3, 4]), [_extent(d, _EXTENTS) for _ in range(3)]
    a, b, c = d.extents
    main = d.do({
        "1-D tile": (3, lambda: (a,)),
        "long 1-D tile": (3, lambda: (_extent(d, _LONG),)),
        "2-D tile": (7, lambda: (a, b)),
        "3-D tile": (0.7, lambda: (d.rng.choice([2, 4]), a, min(b, 16))),
    })  # fmt: skip
    d.shapes = [main] * 10 + [main[:1], main[-1:], main[::-1], (b, c), ()]


def _many_programs(d):
    d.grid, d.extents = _grid(d, [5, 8, 9, 16, 17, 35]), [_extent(d, _EXTENTS) for _ in range(3)]
    main = d.do({"scalar programs": (1, lambda: ()), "short rows": (3, lambda: (d.extents[0],))})
    d.shapes = [main] * 5 + [()]


def _large_tiles(d):
    main = d.rng.choice(_LARGE)
    d.grid, d.extents = (d.rng.choice([1, 1, 2]),), [16, 32, 100, 256]
    d.shapes = [main] * 20 + [main[:1], main[-1:], ()]


def _statement(d):
    nests = len(d.scope.outward()) <= LOOP_DEPTH
    kinds = {
        "load": (4, memory.load),
        "store": (5 if d.loops else 2.5, memory.store),
        "read, modify and write": (3 if d.loops else 1, memory.update),
        "atomic": (1.2, memory.atomic),
        "binary": (5, arithmetic.binary),
        "unary": (1.2, arithmetic.unary),
        "cast": (1.2, arithmetic.cast),
        "select": (1.2, arithmetic.select),
        "indices": (0.8, arithmetic.indices),
        "approximate function": (1.2, arithmetic.approximate),
        "reduction": (2.5, arithmetic.reduce),
        "scan": (1, arithmetic.scan),
        "sort or count": (1, arithmetic.order),
        "rearrangement": (1.5, arithmetic.rearrange),
        "dot": (1.8, arithmetic.dot),
        "loop": (nests * (2 if d.loops else 6), _loop),
        "branch": (nests * 1.5, _branch),
        "return": (0.2 * (d.scope is d.top), _leave),
    }
    kinds[d.choose({kind: weight for kind, (weight, _) in kinds.items()})][1](d)


def _store_the_unused(d, most):
    """Those of this scope that no line reads after the last that assigns them."""
    lines = "\n".join(d.scope.lines).split("\n")

    def is_unused(x):
        last = next(line for line in reversed(lines) if re.search(rf"\b{x.name}\b", line))
        return re.match(rf"\s*(\w+, )*{x.name}(, \w+)* \+?= ", last)

    defined = [x for x in d.scope.known if isinstance(x, Variable)]
    for x in [x for x in defined if is_unused(x)][::-1][:most]:
        memory.output(d, x)


def _carried(d):
    """A variable with a bound may have been used for it, so only its own scope can take that away."""
    chosen = (
        d.pick(lambda x: x.bound is None or x in d.scope.known) for _ in range(d.rng.choice([0, 1, 1, 2, 3]))
    )
    carried = list(dict.fromkeys(filter(None, chosen)))
    for x in carried:
        x.bound = None
    return carried


def _block(d, header, carried, loop=None, given=(), body=None):
    with d.inside(Scope(d.scope, loop)) as scope:
        for x in given:
            d.define(x.name, x.dtype, x.shape)
        assigns_first = d.rng.random() < 0.3
        _assign(d, carried if assigns_first else [])
        if body:
            body()
        elif carried and d.sometimes("body without memory accesses", 0.15):
            d.rng.choice([arithmetic.binary, arithmetic.select])(d)
        else:
            for _ in range(d.rng.choice([1, 1, 2, 2, 3])):
                _statement(d)
        _assign(d, [] if assigns_first else carried)
        _store_the_unused(d, 1)
    lines = [*scope.lines, *(loop.ending[::-1] if loop else [])]
    d.emit(header + "\n" + textwrap.indent("\n".join(lines) or "pass", "    "))


def _assign(d, carried):
    """All at once, so that they may trade values."""

    def next_value(x):
        if d.sometimes("carried value that is replaced", 0.25):
            return filling(d, x.shape, x.dtype, besides=x).name
        term = fitting(d, x.shape, x.dtype, besides=x if d.rng.random() < 0.8 else None)
        return f"{x.name} ^ {term.name}" if x.dtype == "int1" else arithmetic.arithmetic(d, x, "+", term)[0]

    if carried:
        d.emit(f"{', '.join(x.name for x in carried)} = {', '.join(map(next_value, carried))}")


def _extreme_range(d, trips):
    """One whose index, or the index after its last, or its length, is at or past an end of the type."""
    type, gap = d.rng.choice([INT32, INT32, INT64]), d.rng.choice([0, 0, 1, 3])
    size, sign = d.rng.choice([1, 2, 7, 16]), -1 if d.sometimes("negative step", 0.3) else 1
    near, far = (type.min + gap, type.max - gap)[::sign]
    length = max(trips * size - d.rng.randrange(size), 0) * sign
    return d.do({
        "loop up to an end of its type": (4, lambda: (far - length, far, size * sign)),
        "loop from an end of its type": (1.5, lambda: (near, near + length, size * sign)),
        "loop across its whole type": (1, lambda: (near, far, d.rng.choice([type.max // 2 + 1, type.max]) * sign)),
        "loop with a huge step": (0.7, lambda: (size, 100 * sign, (type.max - gap) * sign)),
        "empty loop between the ends": (0.7, lambda: (far, near, size * sign)),
    })  # fmt: skip


def _range(d):
    """A loop's start, stop and step, and how to make a small number of its index."""
    trips = 0 if d.sometimes("zero trips", 0.06) else d.rng.choice([1, 2, 2, 3, 3, 3])
    if is_extreme := d.sometimes("extreme loop bounds", 0.2):
        start, stop, size = _extreme_range(d, trips)
    else:
        start, size = d.rng.choice([(0, 1)] * 6 + [(1, 1), (0, 2), (-2, 3)])
        start, size = (start + trips * size, -size) if d.sometimes("negative step", 0.12) else (start, size)
        stop = start + trips * size - (d.rng.randrange(size) if size > 0 else 0)
    start, stop = (d.number(end, "loop bound") for end in (start, stop))
    if not is_extreme and d.sometimes("loop bound by program", 0.15):
        start, stop = d.rng.choice([(start + (d.pid & 1), stop), (start, stop - (d.pid & 3))])
    # Only a constant step counts down, and a wide literal would not be one.
    step = d.number(size, "step") if size > 0 else Index(str(size), along(0, size))
    if not is_extreme:
        return start, stop, step, lambda index: index
    return (
        start,
        stop,
        step,
        lambda index: index - start if abs(size) <= 16 else index >> abs(size).bit_length() - 1,
    )


def _loop(d, carried=None, body=None):
    carried, name, depth = _carried(d) if carried is None else carried, d.fresh("k"), len(d.loops) + 1
    start, stop, step, position = _range(d)
    trips = np.vectorize(lambda *ends: len(range(*map(int, ends))))(start.values, stop.values, step.values)
    # A program whose loop is shorter repeats its last iteration here, which reaches nothing new.
    iteration = np.minimum(along(depth, np.arange(max(trips.max(), 1))), np.maximum(trips - 1, 0))
    index = Index(name, start.values + iteration * step.values)
    loop, ends = Loop(position(index), iteration, trips), f"{start}, {stop}, {step}"
    is_small = max(abs(end) for x in (start, stop, step) for end in (x.low, x.high)) < 1000
    is_constant = is_small and not re.search("[a-z]", ends)
    kind = d.choose({"range": 8, "tl.range": 1, "static_range": 3 * is_constant, "while": 1.5 * is_small})
    if kind == "while":
        d.emit(
            f"{name} = tl.cast({start}, tl.int64)" if "int64" in d.declared.values() else f"{name} = {start}"
        )
        header = f"while {name} {'<' if step.low > 0 else '>'} {stop}:"
        loop.ending.append(f"{name} += {step}")
    else:
        function = {"static_range": "tl.static_range"}.get(kind, kind)
        header = f"for {name} in {function}({ends}{', num_stages=2' * (kind == 'tl.range')}):"
    given = []
    if not is_small and not body and d.sometimes("extreme loop that only counts", 0.3):
        # On an AIE, a loop around a transfer belongs to the design. Only one without becomes C++.
        counter = d.define("tl.full((), 0, tl.int32)", "int32", ())
        d.emit(f"{header}\n    {counter.name} += 1")
        return memory.output(d, d.define(f"tl.zeros((8,), tl.int32) + {counter.name}", "int32", (8,)))
    if d.sometimes("loop index as a value", 0.3):
        dtype = "int32" if is_small else "int64"
        given.append(Variable(f"tl.cast({name}, tl.{dtype})", dtype, ()))
    _block(d, header, carried, loop, given, body)
    d.scope.known += loop.results


def _branch(d):
    carried = _carried(d)
    condition = d.do({
        "branch on an index": (2, lambda: masks.scalar_condition(d)),
        "branch on data": (1, lambda: f"{fitting(d, (), 'float32').name} > 1"),
    })  # fmt: skip
    _block(d, f"if {condition}:", carried)
    if d.rng.random() < 0.5:
        _block(d, "else:", carried)


def _leave(d):
    d.emit(f"if {d.pid} == 1:\n    return")
