"""Statements that load, store and update memory."""

import math
from dataclasses import replace

from tests.fuzz import places
from tests.fuzz.accesses import access, packed
from tests.fuzz.draft import Variable
from tests.fuzz.indices import Index
from tests.fuzz.operands import filling, fitting, some_dtype, some_shape, typed, whole
from tests.fuzz.program import FLOAT8, FLOATS, LARGEST_WHOLE


def work(d):
    """The array that a kernel both reads and writes, perhaps through two arguments."""
    if d.work is None:
        d.work = d.storage("work", some_dtype(d), is_private=True)
        if d.sometimes("two arguments for one array", 0.35):
            overlaps = d.sometimes("overlapping views", 0.6)
            distance = places.shift(d, math.prod(d.shapes[0])) * d.unit if overlaps else 0
            d.work.shifts[d.fresh("alias")] = distance
    return d.work


def _with_loaded_mask(d, through):
    if through.is_tile and d.allows("mask") and d.visible(Variable) and d.sometimes("mask from data", 0.1):
        x = fitting(d, through.shape, d.rng.choice(["int32", "float32"]))
        return through.masked(f"({x.name} {d.rng.choice(['>', '<=', '!='])} {d.rng.randrange(3)})")
    return through


def _scattered_by_data(d, through):
    """Adds offsets that the generator cannot know, so the array has room for all of them."""
    room = d.rng.choice([1, 7, 15, 63])
    through.storage.touches.append((through.offsets + room, through.active))
    return replace(
        through, pointer=f"{through.pointer} + ({fitting(d, through.shape, 'int32').name} & {room})"
    )


def _fenced(d, line):
    """Triton itself orders nothing within a program."""
    is_fenced = not d.allows("accesses without a barrier")
    d.emit(f"tl.debug_barrier()\n{line}\ntl.debug_barrier()" if is_fenced else line)


def read(d, through):
    storage, through, keywords = through.storage, _with_loaded_mask(d, through), {}
    bound = LARGEST_WHOLE if storage.fill == "whole" and through.padding == "zero" else None
    dtype = "float32" if storage.dtype in FLOAT8 else storage.dtype
    if through.mask:
        other = d.do({
            "no other": (3, lambda: None),
            "constant other": (3, lambda: Variable(d.rng.choice(["0", "1"]), dtype, (), 1)),
            "infinite other": (dtype in FLOATS and not bound, lambda: Variable("float('-inf')", dtype, ())),
            "tile as other": (2, lambda: fitting(d, through.shape, dtype)),
        })  # fmt: skip
        if other:
            keywords["other"] = other.name
            bound = None if None in (bound, other.bound) else max(bound, other.bound)
    text = through.call("load", **keywords)
    if storage.dtype in FLOAT8:
        return d.define(f"{text}.to(tl.float32)", dtype, through.shape)
    return d.define(text, dtype, through.shape, 1 if dtype == "int1" else bound if dtype[0] != "u" else None)


def write(d, through, x):
    _fenced(d, _with_loaded_mask(d, through).call("store", typed(d, x, through.storage.dtype).name))


def load_input(d, shape, dtype=None, fill=None):
    earlier = [storage for storage in d.storages if next(iter(storage.shifts)).startswith("in")]
    if earlier and dtype is None and d.sometimes("input that is loaded again", 0.2):
        storage = d.rng.choice(earlier)
    else:
        storage = d.storage("in", dtype or some_dtype(d, stored=True), fill or d.rng.choice(["any", "whole"]))
    through = access(d, storage, shape, distinct=False)
    if through.is_tile and d.visible(Variable) and d.sometimes("gather by data", 0.06):
        through = _scattered_by_data(d, through)
    return read(d, through)


def load(d):
    recent = d.pick()
    shape = recent.shape if recent and d.rng.random() < 0.5 else some_shape(d)
    return d.do({
        "load of an input": (3, lambda: load_input(d, shape)),
        "load of what is also stored": (2, lambda: read(d, access(d, work(d), shape, distinct=False))),
    })  # fmt: skip


def output(d, x, tolerance=0):
    dtype = some_dtype(d, stored=True) if not tolerance and d.sometimes("cast on a store", 0.1) else x.dtype
    dtype = dtype if d.allows(dtype) and (dtype != "int1" or d.allows("array of bools")) else "int32"
    storage = d.storage("out", dtype, is_private=True, tolerance=tolerance)
    is_short = all(loop.position.high - loop.position.low < 4 for loop in d.loops)
    if is_short and d.sometimes("output of every lane", 0.55):
        write(d, packed(d, storage, x.shape), x)
    else:
        write(d, access(d, storage, x.shape, distinct=True), x)


def store(d):
    x = d.pick()
    d.do({
        "store to an output": (2, lambda: output(d, x)),
        "store to what is also loaded": (3, lambda: write(d, access(d, work(d), x.shape, distinct=True), x)),
    })  # fmt: skip


def update(d):
    shape, dtype = d.pick().shape, work(d).dtype
    through = access(d, work(d), shape, distinct=True)
    add_to(d, through, fitting(d, shape, dtype))


def add_to(d, through, term):
    shape, dtype, old = through.shape, through.storage.dtype, read(d, through)
    if dtype in FLOATS and d.options["enable_fp_fusion"]:
        term, old = whole(d, term, dtype, 100), whole(d, old, dtype, 100)
    symbol = "^" if dtype == "int1" else d.rng.choice("+-")
    write(d, through, d.define(f"{old.name} {symbol} {term.name}", dtype, shape))


def _atomic_dtype(d):
    common = {"int32": 4, "float32": 4, "int64": 1, "uint32": 0.5}
    return d.choose(common | {"float64": d.allows("float64 atomic"), "uint64": 0.3})


def _shared_atomic(d, x):
    """Programs and lanes meet, with an operation whose order does not matter."""
    dtype = _atomic_dtype(d)
    kind = d.rng.choice(["add"] * 4 + ["max", "min"] + ["and", "or", "xor"] * (dtype not in FLOATS))
    storage = d.storage("sums", dtype, "whole" if dtype in FLOATS or kind == "add" else "any")
    through = access(d, storage, x.shape, distinct=False, blocks=False)
    if d.sometimes("histogram by atomics", 0.3):
        bins = Index(next(iter(storage.shifts)), Index.of(0).values)
        zeros = f"tl.zeros({x.shape}, tl.int32)"
        through = replace(through, pointer=f"{bins} + {zeros}", offsets=through.offsets * 0)
        through = _scattered_by_data(d, through)
    value = whole(d, x, dtype, 16) if dtype in FLOATS else typed(d, x, dtype)
    text = d.rng.choice([value.name, value.name, "1"])
    d.emit(_with_loaded_mask(d, through).call(f"atomic_{kind}", text))


def _own_atomic(d, x):
    """No two lanes meet, so the old values are defined too."""
    is_work = work(d).dtype in ("int32", "int64") and d.rng.random() < 0.6
    storage = work(d) if is_work else d.storage("out", _atomic_dtype(d), "whole", is_private=True)
    through, dtype = access(d, storage, x.shape, distinct=True, blocks=False), storage.dtype
    kinds = ["add", "max", "min", "xchg"] + ["and", "or", "xor"] * (dtype not in FLOATS)
    kind = d.rng.choice(kinds + ["cas"] * (not through.mask and dtype not in FLOATS))
    operands = [filling(d, x.shape, dtype).name] * (kind == "cas")
    value = whole(d, x, dtype, 16) if dtype in FLOATS else typed(d, x, dtype)
    _fenced(d, f"{(old := d.fresh('old'))} = {through.call(f'atomic_{kind}', *operands, value.name)}")
    d.define(f"tl.where({through.mask}, {old}, 0)" if through.mask else old, dtype, x.shape)


def atomic(d):
    x = d.pick()
    d.do({"shared atomic": (3, lambda: _shared_atomic(d, x)), "own atomic": (1, lambda: _own_atomic(d, x))})
