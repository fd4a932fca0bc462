"""Index expressions whose values the generator knows, for every program, iteration and lane.

That is how it fits arrays exactly, puts bounds where they cut a tile, and keeps stores free of races.
"""

import operator
from dataclasses import dataclass

import numpy as np

LOOP_DEPTH, MAX_RANK = 2, 3
AXES = 1 + LOOP_DEPTH + MAX_RANK  # the program, the loops' iterations, the lanes
INT32, INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


def along(axis, values):
    shape = [1] * AXES
    shape[axis] = -1
    return np.reshape(values, shape)


def _remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b))


def _quotient(a, b):
    return np.where(b == 0, 0, (a - _remainder(a, b)) // np.where(b == 0, 1, b))


_MEANINGS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": _quotient, "%": _remainder}
_MEANINGS |= {"&": operator.and_, "|": operator.or_, "^": operator.xor, ">>": operator.rshift}
_MEANINGS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MEANINGS |= {"==": operator.eq, "!=": operator.ne}


def _operator(symbol):
    return lambda self, other: self.apply(symbol, other)


@dataclass(frozen=True, eq=False)
class Index:
    text: str
    values: np.ndarray

    @staticmethod
    def of(x):
        if isinstance(x, Index):
            return x
        # A bare literal takes the other operand's type, or is even unsigned.
        text = f"({x})" if INT32.min <= x <= INT32.max else f"tl.full((), {x}, tl.int64)"
        return Index(text, along(0, np.int64(x)))

    @staticmethod
    def lanes(extent, start=0):
        return Index(f"tl.arange({start}, {start + extent})", along(-1, start + np.arange(extent)))

    def __str__(self):
        return self.text

    @property
    def low(self):
        return int(self.values.min())

    @property
    def high(self):
        return int(self.values.max())

    def apply(self, symbol, other):
        other = Index.of(other)
        if (symbol, other.text) in (("+", "(0)"), ("-", "(0)"), ("*", "(1)")):
            return self
        if (self.text, symbol) in (("(0)", "+"), ("(1)", "*")):
            return other
        return Index(f"({self} {symbol} {other})", _MEANINGS[symbol](self.values, other.values))

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_operator, ["+", "-", "*", "//", "%"])
    __and__, __or__, __xor__, __rshift__ = map(_operator, ["&", "|", "^", ">>"])
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["<", "<=", ">", ">="])

    def __invert__(self):
        return Index(f"(~{self})", ~self.values)

    def call(self, function, *others):
        """`function` has one name in `tl` and in NumPy."""
        operands = [self, *map(Index.of, others)]
        values = getattr(np, function)(*(x.values for x in operands))
        return Index(f"tl.{function}({', '.join(map(str, operands))})", values)

    def to(self, dtype):
        return Index(f"tl.cast({self}, tl.{dtype})", self.values.astype(dtype).astype(np.int64))

    def spread(self, axis, rank):
        """A line of lanes as one axis of a tile."""
        if rank == 1:
            return self
        subscript = ", ".join(":" if k == axis else "None" for k in range(rank))
        return Index(f"{self}[{subscript}]", self.values.swapaxes(-1, axis - rank))


def lanes_are_distinct(offsets, active):
    """Whether no two active lanes of one tile have the same offset."""
    offsets, active = (
        x.reshape(-1, np.prod(x.shape[-MAX_RANK:])) for x in np.broadcast_arrays(offsets, active)
    )
    ordered = np.sort(np.where(active, offsets, INT64.min + np.arange(offsets.shape[1])), kind="stable")
    return not (ordered[:, 1:] == ordered[:, :-1]).any()
