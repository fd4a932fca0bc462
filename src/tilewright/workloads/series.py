"""An integer for every task of a loop nest, stored as steps so that its size doesn't grow with the loops."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.limits import MOST_LISTED, check_count

Shape = tuple[int, ...]
Selection = (
    Any  # a tuple that fixes some axes (an int) and keeps the rest (None), or an array of flat indices
)

_WORD_BITS, _MOST_BITS = 63, 1024


@dataclass(frozen=True, eq=False, slots=True)
class Series:
    """At an index of `shape`: base + steps · index + table[index]. The table broadcasts.

    It holds int64, or Python's integers where those are too narrow: nothing wraps.
    """

    shape: Shape
    base: int
    steps: tuple[int, ...]
    table: Any = None

    @staticmethod
    def counter(shape: Shape, axis: int) -> Series:
        return Series(shape, 0, tuple(int(k == axis) for k in range(len(shape))))

    @staticmethod
    def of(shape: Shape, table: Any) -> Series:
        with contextlib.suppress(OverflowError):
            table = np.asarray(table, np.int64)
        return Series(shape, 0, (0,) * len(shape), table)

    def __add__(self, other: Number) -> Number:
        if not isinstance(other, Series):
            return Series(self.shape, self.base + other, self.steps, self.table)
        steps = tuple(a + b for a, b in zip(self.steps, other.steps))
        tables = [table for table in (self.table, other.table) if table is not None]
        if len(tables) == 2:
            check_listed(np.broadcast_shapes(*(table.shape for table in tables)))
            if max(bits(self), bits(other)) >= _WORD_BITS:
                return tabulated(operator.add, self, other)
        return _made(self.shape, self.base + other.base, steps, sum(tables) if tables else None)

    def __mul__(self, other: Number) -> Number:
        if isinstance(other, Series) or (self.table is not None and bits(self) + bits(other) > _WORD_BITS):
            return tabulated(operator.mul, self, other)
        table = None if self.table is None or not other else self.table * other
        return _made(self.shape, self.base * other, tuple(step * other for step in self.steps), table)

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __rsub__(self, other: int) -> Number:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Number = int | Series


def _made(shape: Shape, base: int, steps: tuple[int, ...], table: Any) -> Number:
    return Series(shape, base, steps, table) if table is not None or any(steps) else base


def _along(axis: int, rank: int, values: Any) -> Any:
    return np.reshape(values, [-1 if k == axis else 1 for k in range(rank)])


def array_of(x: Any, corners: bool = False) -> Any:
    """The values, with extent 1 on each axis that they don't vary along. `corners` keeps each axis's ends."""
    if not isinstance(x, Series):
        return x
    check_listed(varying_shape(x, corners))
    dtype = np.int64 if bits(x) <= _WORD_BITS else object
    total = np.full((1,) * len(x.shape), x.base, dtype) + (0 if x.table is None else x.table)
    for axis, (extent, step) in enumerate(zip(x.shape, x.steps)):
        if step:
            positions = np.array([0, extent - 1] if corners else np.arange(extent), dtype)
            total = total + step * _along(axis, len(x.shape), positions)
    return total


def tabulated(function: Callable[[Any, Any], Any], left: Number, right: Number) -> Series:
    """What Python's operator gives for each task. One side at least is a Series."""
    series = [side for side in (left, right) if isinstance(side, Series)]
    check_listed(np.broadcast_shapes(*map(varying_shape, series)))
    width = max(bits(left), bits(right)) + 1
    if function is operator.mul:
        width = bits(left) + bits(right)
    elif function is operator.lshift:
        width = max(width, bits(left) + bounds(right)[1])
    if width > _MOST_BITS:
        raise WorkloadError(f"arithmetic on a loop variable needs {width} bits; the limit is {_MOST_BITS}")
    dtype = np.int64 if width <= _WORD_BITS else object
    with np.errstate(all="ignore"):
        return Series.of(series[0].shape, function(*(np.asarray(array_of(x), dtype) for x in (left, right))))


def bits(x: Number) -> int:
    """Enough, besides the sign, for each value and for each partial sum of one."""
    if not isinstance(x, Series):
        return int(x).bit_length()
    largest = 0 if x.table is None else max(int(x.table.max(initial=0)), -int(x.table.min(initial=0)))
    return (
        abs(x.base) + largest + sum(abs(s) * max(n - 1, 1) for s, n in zip(x.steps, x.shape))
    ).bit_length()


def varying_shape(x: Series, corners: bool = False) -> Shape:
    """The shape of `array_of(x, corners)`."""
    spans = (1,) * len(x.shape) if x.table is None else x.table.shape
    return tuple((2 if corners else n) if step else span for n, step, span in zip(x.shape, x.steps, spans))


def check_listed(shape: Shape) -> None:
    what = (
        "tasks are listed where a loop is ragged or sparse, or where a loop variable is in a condition "
        "or under any operator but +, - and * by a constant"
    )
    check_count(math.prod(shape), MOST_LISTED, what)


def flatten(x: Number, shape: Shape) -> Any:
    """One value per task, in order."""
    check_listed(shape)
    return np.broadcast_to(array_of(x), shape).reshape(-1)


def is_affine(x: Any) -> bool:
    return not isinstance(x, Series) or x.table is None


def steps_of(x: Number, rank: int) -> tuple[int, ...]:
    return x.steps if isinstance(x, Series) else (0,) * rank


def base_of(x: Any) -> Any:
    return x.base if isinstance(x, Series) else x


def lowest(x: Number) -> tuple[int, Shape]:
    """The smallest value, and an index that has it; the index is () if every task has it."""
    if not isinstance(x, Series):
        return x, ()
    if 0 in x.shape:
        return x.base, ()
    index = [0 if step >= 0 else extent - 1 for extent, step in zip(x.shape, x.steps)]
    if x.table is not None:
        spanned = tuple(step if n > 1 else 0 for step, n in zip(x.steps, x.table.shape))
        values = array_of(Series(x.shape, 0, spanned, x.table))
        found = np.unravel_index(values.argmin(), values.shape)
        index = [int(at) if n > 1 else end for at, end, n in zip(found, index, values.shape)]
    return value_at(x, index), tuple(index)


def bounds(x: Number) -> tuple[int, int]:
    """The smallest and the largest value."""
    return (lowest(x)[0], -lowest(x * -1)[0]) if isinstance(x, Series) else (x, x)


def settled(x: Number) -> Number:
    """`x` as an int if it is a table of one repeated value."""
    if not isinstance(x, Series) or x.table is None or 0 in x.shape:
        return x
    low, high = bounds(x)
    return low if low == high else x


def value_at(x: Any, index: Sequence[int]) -> Any:
    if not isinstance(x, Series):
        return x
    value = x.base + sum(step * at for step, at in zip(x.steps, index))
    if x.table is None:
        return value
    return value + int(x.table[tuple(at if n > 1 else 0 for at, n in zip(index, x.table.shape))])


def spacing(x: Number) -> int:
    """A number that divides the difference between any two values, whatever the loops' extents."""
    if not isinstance(x, Series):
        return 0
    return math.gcd(*x.steps, 0 if x.table is None else int(np.gcd.reduce(x.table, axis=None, initial=0)))


def selected_shape(shape: Shape, selection: Selection) -> Shape:
    if isinstance(selection, tuple):
        return tuple(extent for extent, fixed in zip(shape, selection) if fixed is None)
    return (len(selection),)


def select(x: Any, selection: Selection) -> Any:
    """The values of the selected tasks."""
    if not isinstance(x, Series):
        return x
    shape = selected_shape(x.shape, selection)
    if not isinstance(selection, tuple):
        return Series.of(
            shape, x.base + x.steps[0] * selection + (0 if x.table is None else x.table[selection])
        )
    if not shape:
        return value_at(x, selection)
    base = x.base + sum(step * fixed for step, fixed in zip(x.steps, selection) if fixed is not None)
    steps = tuple(step for step, fixed in zip(x.steps, selection) if fixed is None)
    if x.table is None:
        return _made(shape, base, steps, None)
    cut = tuple(slice(None) if at is None else at if n > 1 else 0 for at, n in zip(selection, x.table.shape))
    return Series(shape, base, steps, x.table[cut])


def table_steps(table: Any) -> tuple[int, ...]:
    """How far each axis moves in the table, once it is laid out row by row."""
    return tuple(math.prod(table.shape[k + 1 :]) if n > 1 else 0 for k, n in enumerate(table.shape))


def expand(counts: Any) -> tuple[Any, Any]:
    """Every pair (k, position) with position below counts[k], in order, as two arrays."""
    parent = np.repeat(np.arange(len(counts)), counts)
    return parent, np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
