"""Operands for a new statement, from the values that a kernel has so far."""

from tests.fuzz.draft import EXACT_UP_TO, Variable
from tests.fuzz.program import FLOAT8, FLOATS, SIGNED, UNSIGNED

_DTYPES = dict.fromkeys(SIGNED + UNSIGNED + FLOATS, 0.6) | {"float32": 10, "int32": 5, "int1": 0.6}
_DTYPES |= dict.fromkeys(["int8", "int64", "float16", "bfloat16", "float64"], 1.5)


def some_dtype(d, stored=False):
    """float8 is only loaded, stored and cast."""
    return d.choose(_DTYPES | dict.fromkeys(FLOAT8 * stored, 0.6))


def some_shape(d):
    return d.rng.choice(d.shapes)


def typed(d, x, dtype):
    if x.dtype == dtype:
        return x
    text, is_narrow = x.name, dtype in ("float16", "bfloat16", *FLOAT8)
    if x.dtype in FLOATS and dtype in SIGNED + UNSIGNED and not d.allows("float outside an integer's range"):
        text = f"tl.where(({text} > 0) & ({text} < 100), {text}, 0)"
    if is_narrow and x.dtype != "float32" and not d.allows("cast that rounds twice"):
        text += ".to(tl.float32)"
    bound = 1 if "int1" in (dtype, x.dtype) else x.bound
    fits = bound is not None and bound <= EXACT_UP_TO.get(dtype, -1)
    return Variable(f"{text}.to(tl.{dtype})", dtype, x.shape, bound if fits else None)


def whole(d, x, dtype, limit):
    """x as whole numbers up to the limit, which add and multiply exactly in any order."""
    if x.bound is not None and x.bound <= min(limit, EXACT_UP_TO[dtype]):
        return typed(d, x, dtype)
    return typed(d, Variable(f"(({typed(d, x, 'int32').name} & 7) - 3)", "int32", x.shape, 4), dtype)


def ordered(x):
    """x without NaN, and with only one kind of zero."""
    if x.dtype not in FLOATS:
        return x.name
    return x.name if x.bound is not None else f"tl.where({x.name} == {x.name}, {x.name}, 0)"


def fitting(d, shape, dtype, besides=None):
    """A value that broadcasts to this shape."""
    shapes = (shape, (), shape[-1:], shape[:1])
    x = d.pick(lambda x: x.shape in shapes and x is not besides)
    if x is None or d.rng.random() < 0.15:
        number = d.rng.choice([0, 1, 1, 2, 3])
        if dtype in FLOATS and d.rng.random() < 0.5:
            return typed(d, Variable(d.scalar(d.rng.uniform(-3, 3)).text, "float32", ()), dtype)
        text = d.rng.choice([number, d.scalar(number)])
        return typed(d, Variable(f"tl.full((), {text}, tl.int32)", "int32", (), 3), dtype)
    x = typed(d, x, dtype)
    if len(shape) > 1 and x.shape == shape[:1] and (x.shape != shape[-1:] or d.rng.random() < 0.5):
        return Variable(f"{x.name}[:{', None' * (len(shape) - 1)}]", dtype, (*x.shape, 1), x.bound)
    return x


def filling(d, shape, dtype, besides=None):
    """A value of exactly this shape."""
    x = fitting(d, shape, dtype, besides)
    if x.shape == shape:
        return x
    return Variable(f"tl.broadcast({x.name}, tl.zeros({shape}, tl.int32))[0]", dtype, shape, x.bound)
