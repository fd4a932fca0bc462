"""Random conditions on the lanes of a tile."""

from dataclasses import dataclass

from tests.fuzz.indices import INT32, INT64, Index

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_EXTREMES = [end for type in (INT32, INT64, INT64) for end in (type.min, type.max)] * 2
_EXTREMES += [INT32.min + 1, INT32.max - 1, INT64.min + 1, INT64.max - 1, INT64.min + 5, INT64.max - 5]
_EXTREMES += [2**31, -(2**31) - 1, 2**32, 2**32 + 3, 3 - 2**32, 2**62]


@dataclass(frozen=True)
class Line:
    """An index along one axis of a tile. Kernels add the other axes before or after they compare it."""

    index: Index
    axis: int
    rank: int

    def spread(self, index=None):
        return (index or self.index).spread(self.axis, self.rank)


def some_value(d, index):
    return int(index.values.flat[d.rng.randrange(index.values.size)])


def divisor(d, extent):
    value = d.do({
        "divisor": (12, lambda: d.rng.choice([2, 3, 4, 5, 7, 8, 16, 20, 32, extent, extent + 1, extent // 2 + 1])),
        "divisor of 1": (1, lambda: 1),
        "divisor of 0": (1, lambda: 0),
        "negative divisor": (0.5, lambda: -d.rng.randrange(1, 6)),
    })  # fmt: skip
    return d.number(value, "divisor")


def dividend(d, index):
    if d.sometimes("negative dividend", 0.2):
        return index - d.number(some_value(d, index) + 1, "offset")
    return index if index.low >= 0 or d.allows("negative dividend") else index - index.low


def compare(d, a, symbol, b):
    return Index.of(b).apply(_MIRRORED[symbol], a) if d.sometimes("limit first", 0.25) else a.apply(symbol, b)


def _symbol(d):
    return d.choose({"<": 4, "<=": 3, ">": 1.5, ">=": 2.5, "==": 0.5, "!=": 0.3})


def _limit(d, index):
    value = some_value(d, index)

    def less(moving):
        return d.number(value + some_value(d, moving), "limit") - moving

    return d.do({
        "limit inside": (8, lambda: d.number(value, "limit")),
        "limit at an end": (2, lambda: d.number(d.rng.choice([index.low, index.high]) + d.rng.randint(-1, 1), "limit")),
        "limit far outside": (0.5, lambda: d.number(d.rng.choice([-1000, -1, 0, 100_000]), "limit")),
        "extreme limit": (2.5, lambda: d.number(d.rng.choice(_EXTREMES), "limit")),
        "limit by program": (1.5, lambda: less(d.pid * d.rng.choice([1, 3, 16]))),
        "limit by iteration": (3 * bool(d.loops), lambda: less(d.loops[0].position * d.rng.choice([1, 5]))),
        "loaded limit": (0.7, lambda: d.looked_up(d.pid) + (value - 2)),
    })  # fmt: skip


def _bound_near_an_end(d, index):
    """The index is moved as far as it can go, since the language lets no bounded index overflow."""
    type, gap = d.rng.choice([INT32, INT64]), d.rng.choice([0, 0, 1, 9])
    start = d.rng.choice([type.max - gap - max(index.high, 0), type.min + gap - min(index.low, 0)])
    moved = d.number(start, "offset") + index
    limit = d.rng.choice([some_value(d, moved)] * 3 + [type.min, type.max, 0])
    return compare(d, moved, _symbol(d), d.number(limit, "limit"))


def _bound(d, index):
    if d.sometimes("index near an end of its type", 0.08):
        return _bound_near_an_end(d, index)
    if (
        index.high > index.low
        and d.allows("extreme limit")
        and d.sometimes("limit that means no limit", 0.07)
    ):
        symbol, limit = d.rng.choice(
            [("<=", INT64.max), ("<=", INT64.max), ("<", INT64.max), (">=", INT64.min)]
        )
        return compare(d, index - d.rng.choice([0, 0, 5]), symbol, d.number(limit, "limit"))
    extent = index.high - index.low + 1
    if d.sometimes("unsigned bound", 0.03):
        return (index - some_value(d, index)).to("uint32") < d.rng.randint(1, extent)
    index = d.do({
        "bound": (10, lambda: index),
        "bound on a shifted index": (2, lambda: index + d.number(d.rng.randint(-9, 9), "offset")),
        "bound on a scaled index": (2, lambda: index * d.number(d.rng.choice([2, 3, 4, -1, -2, 0]), "scale")),
        "bound on a falling index": (1, lambda: d.number(index.high, "offset") - index),
        "bound on a quotient": (1, lambda: dividend(d, index) // divisor(d, extent)),
        "bound on a remainder": (1, lambda: dividend(d, index) % divisor(d, extent)),
        "bound on an int64 index": (1, lambda: index.to("int64")),
    })  # fmt: skip
    return compare(d, index, _symbol(d), _limit(d, index))


def scalar_condition(d):
    index = d.rng.choice([d.pid, *d.program_ids])
    return _bound(d, index + d.rng.choice(d.loops).position if d.loops else index)


def _on_one_line(d, line, make):
    return line.spread(make(line.index)) if d.rng.random() < 0.5 else make(line.spread())


def _triangle(d, a, b):
    if d.rng.random() < 0.3:
        return _bound(d, a + b if d.rng.random() < 0.5 else a - b)
    return compare(d, a, _symbol(d), b + d.number(d.rng.choice([0, some_value(d, a - b)]), "offset"))


def _band(d, a, b):
    middle, width = some_value(d, a - b), d.rng.choice([1, 2, 5, 17])
    if d.rng.random() < 0.3:
        return (a - b - middle).call("abs") <= d.number(width, "limit")
    return compare(d, a, "<=", b + middle) & compare(d, a - b, ">", d.number(middle - width, "limit"))


def _window(d, index):
    low, high = sorted(some_value(d, index) for _ in range(2))
    above = compare(d, index, d.rng.choice([">", ">="]), d.number(low, "limit"))
    return above & compare(d, index, d.rng.choice(["<", "<="]), d.number(high + 1, "limit"))


def condition(d, lines, depth=0):
    if not lines:
        return scalar_condition(d)
    line, nests = d.rng.choice(lines), depth < 2
    across = [other.spread() for other in lines if other.axis != line.axis]

    def inner():
        return condition(d, lines, depth + 1)

    return d.do({
        "one bound": (10, lambda: _on_one_line(d, line, lambda i: _bound(d, i))),
        "two bounds": (2, lambda: _on_one_line(d, line, lambda i: _window(d, i))),
        "triangle": (3 * bool(across), lambda: _triangle(d, line.spread(), d.rng.choice(across))),
        "band": (1.5 * bool(across), lambda: _band(d, line.spread(), d.rng.choice(across))),
        "periodic mask": (0.7, lambda: _on_one_line(d, line, lambda i: (i & d.rng.choice([1, 2, 5])).apply("!=", 0))),
        "loaded mask": (0.7, lambda: _on_one_line(d, line, lambda i: _bound(d, d.looked_up(i)))),
        "scalar mask": (1, lambda: scalar_condition(d)),
        "~": (1.2 * nests, lambda: ~inner()),
        "|": (1.2 * nests, lambda: inner() | inner()),
        "&": (2.5 * nests, lambda: inner() & inner()),
    })  # fmt: skip


def mask(d, lines):
    """Few are empty, since those hide what the rest of the kernel does."""
    least = 0 if d.sometimes("mask that may be empty", 0.15) else 0.1
    return d.until(lambda: condition(d, lines), lambda made: made.values.mean() >= least)
