"""Statements that compute. Whatever a back end may reorder or fuse gets small whole numbers."""

import math

from tests.fuzz import masks, memory
from tests.fuzz.draft import EXACT_UP_TO, Variable
from tests.fuzz.indices import Index
from tests.fuzz.operands import filling, fitting, ordered, some_dtype, typed, whole
from tests.fuzz.places import Place
from tests.fuzz.program import FLOAT8, FLOATS, SIGNED, UNSIGNED

_TOLERANCES = {"float32": 2e-5, "float64": 1e-12}  # the language's
_BASIC_FUNCTIONS = ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid"]
_LIBDEVICE = ["exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh"]
_LIBDEVICE += ["cosh", "tanh", "asin", "acos", "atan", "erf", "rsqrt"]
_LARGEST_TILE = 1 << 17


def _combined(rule, a, b):
    return None if None in (a.bound, b.bound) else rule(a.bound, b.bound)


def arithmetic(d, a, symbol, b):
    """Its text, and its bound."""
    if a.dtype in FLOATS and d.options["enable_fp_fusion"]:
        limit = EXACT_UP_TO[a.dtype] // 2 if symbol != "*" else math.isqrt(EXACT_UP_TO[a.dtype])
        a, b = (whole(d, x, a.dtype, limit) for x in (a, b))
    return f"{a.name} {symbol} {b.name}", _combined(int.__mul__ if symbol == "*" else int.__add__, a, b)


def _unsigned_zero(x):
    """The sign of a zero or a NaN is not defined after `max` or arithmetic, so nothing may show it."""
    return f"tl.where(tl.abs({x.name}) > 0, {x.name}, 0)"


def binary(d):
    x, choice = d.pick(), d.rng.choice
    dtype = x.dtype if d.rng.random() < 0.7 else some_dtype(d)
    a, b = typed(d, x, dtype), fitting(d, x.shape, dtype, besides=x)
    is_float, is_int = dtype in FLOATS, dtype in SIGNED + UNSIGNED
    if d.sometimes("comparison", 0.12):
        return d.define(f"{a.name} {choice(['<', '<=', '>', '>=', '==', '!='])} {b.name}", "int1", x.shape, 1)
    if dtype == "int1":
        return d.define(f"{a.name} {choice('&|^')} {b.name}", dtype, x.shape, 1)
    count = b.name if d.allows("divisor of 0") else f"(({b.name} & 3) + 1)"
    divisors = [count, count, 3, 7, 8]

    def multiply_add():
        product = Variable(f"({a.name} * {b.name})", dtype, x.shape)
        return arithmetic(d, product, choice("+-"), fitting(d, x.shape, dtype))

    text, bound = d.do({
        "sum": (5, lambda: arithmetic(d, a, choice("+-"), b)),
        "product": (3, lambda: arithmetic(d, a, "*", b)),
        "multiply and add": (3 * (not d.options["enable_fp_fusion"]), multiply_add),
        "extremum": (2, lambda: (f"tl.{choice(['maximum', 'minimum'])}({a.name}, {b.name})", _combined(max, a, b))),
        "float division": (dtype == "float32", lambda: (f"tl.div_rn({a.name}, {_unsigned_zero(b)})", None)),
        "copysign or fmod": (
            0.5 * (is_float and dtype in _TOLERANCES),
            lambda: (f"libdevice.{choice(['copysign', 'fmod'])}({a.name}, {_unsigned_zero(b)})", None),
        ),
        "bit operation": (2 * is_int, lambda: (f"{a.name} {choice('&|^')} {b.name}", None)),
        "integer division": (3 * is_int, lambda: (f"{a.name} {choice(['//', '%'])} {choice(divisors)}", None)),
        "shift": (1.5 * is_int, lambda: (f"{a.name} {choice(['<<', '>>'])} {choice([count, count, 2])}", None)),
        "umulhi": (0.3 * (dtype in ("int32", "uint32", "uint64")), lambda: (f"tl.umulhi({a.name}, {b.name})", None)),
    })  # fmt: skip
    return d.define(text, dtype, x.shape, bound)


def unary(d):
    x, choice = d.pick(), d.rng.choice
    wide = typed(d, x, x.dtype if x.dtype in _TOLERANCES else "float32")
    word = typed(d, x, x.dtype if x.dtype in ("int32", "int64") else "int32")
    roundings, single = ["trunc", "rint", "round"], _unsigned_zero(typed(d, x, "float32"))

    def sign():
        if x.dtype == "int1":
            return f"~{x.name}", x.dtype, 1
        return choice([f"-{x.name}", f"tl.abs({x.name})"]), x.dtype, x.bound

    text, dtype, bound = d.do({
        "sign": (3, sign),
        "floor or ceil": (1, lambda: (f"tl.{choice(['floor', 'ceil'])}({wide.name})", wide.dtype, wide.bound)),
        "libdevice rounding": (1.5, lambda: (f"libdevice.{choice(roundings)}({wide.name})", wide.dtype, wide.bound)),
        "libdevice test": (0.5, lambda: (f"libdevice.{choice(['isnan', 'isinf'])}({wide.name}) != 0", "int1", 1)),
        "libdevice bit count": (0.5, lambda: (f"libdevice.{choice(['popc', 'clz', 'ffs'])}({word.name})", "int32", 64)),
        "exact square root": (0.5, lambda: (f"tl.sqrt_rn({typed(d, x, 'float32').name})", "float32", None)),
        "bitcast": (0.5, lambda: (f"{single}.to(tl.int32, bitcast=True)", "int32", None)),
    })  # fmt: skip
    return d.define(text, dtype, x.shape, bound)


def cast(d):
    x = typed(d, d.pick(), some_dtype(d, stored=True))
    x = typed(d, x, d.rng.choice(FLOATS)) if x.dtype in FLOAT8 else x
    return d.define(x.name, x.dtype, x.shape, x.bound)


def _lines(d, shape):
    if place := d.pick(lambda place: place.shape == shape, Place):
        return place.lines
    return [masks.Line(Index.lanes(n), axis, len(shape)) for axis, n in enumerate(shape)]


def select(d):
    x = d.pick()
    condition = d.do({
        "select by data": (1, lambda: f"{fitting(d, x.shape, 'float32').name} > {d.rng.randrange(3)}"),
        "select by a mask": (1, lambda: masks.mask(d, _lines(d, x.shape))),
    })  # fmt: skip
    other = fitting(d, x.shape, x.dtype, besides=x)
    a, b = d.rng.sample([x.name, other.name], 2)
    return d.define(f"tl.where({condition}, {a}, {b})", x.dtype, x.shape, _combined(max, x, other))


def indices(d):
    """An index or a mask as a value, or the random numbers that an index gives."""
    shape = d.pick().shape
    lines = _lines(d, shape)
    index = sum((line.spread() * d.rng.choice([1, 1, 5]) for line in lines), d.pid)
    seed = d.number(d.rng.choice([0, 7, 2**31 - 1, 2**40 + 5]), "seed")
    is_wide = d.rng.random() < 0.2
    counter = index.to("int64") + 2**33 if is_wide else index.to("int32")

    def mask():
        return f"tl.broadcast({masks.mask(d, lines)}, tl.zeros({shape}, tl.int32))[0]"

    return d.do({
        "index as a value": (1, lambda: d.define(index.to("int32"), "int32", shape, max(index.high, -index.low))),
        "mask as a value": (1, lambda: d.define(mask(), "int1", shape, 1)),
        "rand": (1, lambda: d.define(f"tl.rand({seed}, {counter})", "float32", shape)),
        "randint": (0.4, lambda: d.define(f"tl.randint({seed}, {counter}).to(tl.int32)", "int32", shape)),
        "randn": (0.4, lambda: memory.output(d, Variable(f"tl.randn({seed}, {counter})", "float32", shape), 1e-4)),
    })  # fmt: skip


def approximate(d):
    """These go straight to an output, so that nothing magnifies their last bits."""
    dtype = d.choose({"float32": 3, "float64": 1})
    x, choice = typed(d, d.pick(), dtype), d.rng.choice
    operands = x, fitting(d, x.shape, dtype)
    if d.sometimes("function of any float", 0.6):
        a, b = map(_unsigned_zero, operands)
    else:
        a, b = (f"tl.where(({y.name} > 0.01) & ({y.name} < 8), {y.name} * 0.125, 0.75)" for y in operands)
    text = d.do({
        "basic function": (3, lambda: f"tl.{choice(_BASIC_FUNCTIONS)}({a})"),
        "sin, cos or erf": (2, lambda: f"tl.{choice(['sin', 'cos', 'erf'])}({a})"),
        "libdevice function": (4, lambda: f"libdevice.{choice(_LIBDEVICE)}({a})"),
        "pow or atan2": (1, lambda: f"libdevice.{choice(['pow', 'atan2'])}({a}, {b})"),
        "fma": (0.3, lambda: f"tl.fma({a}, {b}, {a})"),
        "quotient of floats": (0.5, lambda: f"({a} / {b})"),
    })  # fmt: skip
    memory.output(d, Variable(text, dtype, x.shape), _TOLERANCES[dtype])


def _terms(d, x, count):
    """x as something that adds up exactly over so many lanes, and the bound of the sum."""
    if x.dtype in FLOATS:
        dtype = x.dtype if 4 * count <= EXACT_UP_TO[x.dtype] else "float32"
        x = whole(d, x, dtype, EXACT_UP_TO[dtype] // count)
    x = typed(d, x, "int32") if x.dtype == "int1" else x
    return x, x.bound and x.bound * count


def reduce(d):
    x = d.pick(lambda x: x.shape) or memory.load_input(d, d.shapes[0])
    axis = d.rng.randrange(len(x.shape)) if x.shape else None
    axis = None if d.sometimes("reduction of all axes", 0.12) else axis
    keeps = axis is not None and len(x.shape) > 1 and d.sometimes("keep_dims", 0.2)
    shape = () if axis is None else x.shape[:axis] + x.shape[axis + 1 :]
    terms, total = _terms(d, x, math.prod(x.shape) // math.prod(shape))
    wide = typed(d, x, "int32") if x.dtype == "int1" else x
    extreme = d.rng.choice(["max", "min"])
    function, operand, dtype, bound = d.do({
        "tl.sum": (4, lambda: ("sum", terms.name, terms.dtype, total)),
        "tl.max or tl.min": (3, lambda: (extreme, ordered(wide), wide.dtype, wide.bound)),
        "argmax or argmin": (axis is not None, lambda: (f"arg{extreme}", ordered(wide), "int32", math.prod(x.shape))),
        "xor_sum": (0.3, lambda: ("xor_sum", typed(d, x, "int32").name, "int32", None)),
    })  # fmt: skip
    if keeps:
        kept = f"tl.{function}({operand}, {axis}, keep_dims=True)"
        return d.define(f"tl.broadcast_to({kept}, {x.shape})", dtype, x.shape, bound)
    return d.define(f"tl.{function}({operand}, {axis})", dtype, shape, bound)


def scan(d):
    if not (x := d.pick(lambda x: x.shape)):
        return
    axis = d.rng.randrange(len(x.shape))
    reverse = ", reverse=True" * d.sometimes("reverse scan", 0.2)
    if d.sometimes("cumprod", 0.15):
        d.define(f"tl.cumprod({typed(d, x, 'int32').name} | 1, {axis}{reverse})", "int32", x.shape)
    else:
        terms, total = _terms(d, x, x.shape[axis])
        d.define(f"tl.cumsum({terms.name}, {axis}{reverse})", terms.dtype, x.shape, total)


def order(d):
    if not (x := d.pick(lambda x: x.shape and x.shape[-1] > 1 and x.dtype != "int1")):
        return
    width, size = x.shape[-1], math.prod(x.shape)
    k = d.rng.choice(
        [n for n in (1, 2, 4, 8, *d.extents, width) if n <= width and (n > 1 or d.allows("top 1"))]
    )
    bins, flat = d.rng.choice([2, 16, 32, *d.extents]), f"tl.reshape({typed(d, x, 'int32').name}, ({size},))"
    counted = flat if d.sometimes("histogram of values out of range", 0.5) else f"{flat} & {bins - 1}"
    counted += f", {bins}" + f", mask={flat} != 2" * (d.rng.random() < 0.3)
    down = d.rng.random() < 0.5
    d.do({
        "tl.sort": (3, lambda: d.define(f"tl.sort({ordered(x)}, descending={down})", x.dtype, x.shape, x.bound)),
        "tl.topk": (3, lambda: d.define(f"tl.topk({ordered(x)}, {k})", x.dtype, (*x.shape[:-1], k), x.bound)),
        "tl.histogram": (2, lambda: d.define(f"tl.histogram({counted})", "int32", (bins,), size)),
    })  # fmt: skip


def rearrange(d):
    x = d.pick()
    name, shape, rank, size = x.name, x.shape, len(x.shape), math.prod(x.shape)
    wider = [s for s in d.shapes if len(s) == rank + 1 and shape in (s[:-1], s[1:])]
    axes, axis = tuple(d.rng.sample(range(rank), rank)), d.rng.randrange(rank or 1)

    def broadcast():
        to = d.rng.choice(wider)
        return f"tl.broadcast_to(tl.expand_dims({name}, {rank if to[:-1] == shape else 0}), {to})", to

    def reshape():
        halves = [(2, size // 2), (size // 2, 2)] * (size % 2 == 0)
        to = d.rng.choice([shape[::-1], (size,), *halves])
        return f"tl.reshape({name}, {to})", to

    def joined():
        pair = (
            f"tl.interleave({name}, {name} + {name})"
            if x.dtype in SIGNED
            else f"tl.interleave({name}, {name})"
        )
        return (
            f"tl.split(tl.reshape(tl.flip({pair}, {rank - 1}), {(*shape, 2)}))[{d.rng.randrange(2)}]",
            shape,
        )

    def gather():
        at = f"({filling(d, shape, 'int32').name} & 1023) % {shape[axis]}"
        return f"tl.gather({name}, {at}, {axis})", shape

    text, to = d.do({
        "copy": (0.2, lambda: (name, shape)),
        "broadcast": (3 * bool(wider), broadcast),
        "tl.trans": (4 * (rank == 2), lambda: (f"tl.trans({name})", shape[::-1])),
        "tl.permute": (3 * (rank == 3), lambda: (f"tl.permute({name}, {axes})", tuple(shape[k] for k in axes))),
        "tl.reshape": (2 * bool(rank), reshape),
        "tl.flip": (bool(rank), lambda: (f"tl.flip({name}, {axis})", shape)),
        "interleave and split": (0 < rank < 3, joined),
        "tl.gather": (0.7 * bool(rank), gather),
    })  # fmt: skip
    return d.define(text, x.dtype, to, x.bound and x.bound * (1 + ("interleave" in text)))


def _factor(d, shape, dtype):
    """Usually straight from memory, since back ends read such a factor where it lies."""
    x = d.pick(lambda x: x.shape == shape)
    if x is None or d.rng.random() < 0.6:
        fill = "any" if dtype == "int8" else "whole"
        if len(shape) == 2 and d.sometimes("transposed factor", 0.3):
            x = memory.load_input(d, shape[::-1], dtype, fill)
            x = Variable(f"tl.trans({x.name})", dtype, shape, x.bound)
        else:
            x = memory.load_input(d, shape, dtype, fill)
    return typed(d, x, dtype) if dtype == "int8" else whole(d, x, dtype, 8)


def dot(d):
    choice, recent = d.rng.choice, d.pick(lambda x: len(x.shape) == 2)
    dtype = d.choose(
        {"float32": 3, "float16": 2, "bfloat16": 2, "int8": 2, "float64": 0.3 * d.allows("float64 dot")}
    )
    m, k = recent.shape if recent and d.rng.random() < 0.5 else (choice(d.extents), choice(d.extents))
    m, n = 1 if d.sometimes("dot of one row", 0.15) else m, choice(d.extents)
    k = k if d.allows("dot over a short axis") else max(k, 32)
    if max(m * k, k * n, m * n) > _LARGEST_TILE:
        n = m = min(m, n, 16)
    batch = (2,) * (max(m * k, k * n) <= 1024 and d.sometimes("batched dot", 0.08))
    a, b = _factor(d, (*batch, m, k), dtype), _factor(d, (*batch, k, n), dtype)
    result, shape = {"int8": "int32", "float64": "float64"}.get(dtype, "float32"), (*batch, m, n)
    bound = k * (128 * 128 if dtype == "int8" else 64)
    wanted = ", out_dtype=tl.float64" * (dtype == "float64") + ", out_dtype=tl.int32" * (dtype == "int8")
    if d.loops and d.sometimes("dot that accumulates in a loop", 0.7):
        with d.before_loop():
            total = d.define(f"tl.zeros({shape}, tl.{result})", result, shape, 0)
            d.scope.known.remove(total)
        forms = [
            f"= tl.dot({a.name}, {b.name}, {total.name}{wanted})",
            f"+= tl.dot({a.name}, {b.name}{wanted})",
        ]
        d.emit(f"{total.name} {choice(forms)}")
        d.loops[0].results.append(Variable(total.name, result, shape))
    elif d.sometimes("dot with an accumulator", 0.4):
        start = whole(d, filling(d, shape, result), result, 1000)
        d.define(f"tl.dot({a.name}, {b.name}, {start.name}{wanted})", result, shape, bound + 1000)
    else:
        d.define(f"tl.dot({a.name}, {b.name}{wanted})", result, shape, bound)
