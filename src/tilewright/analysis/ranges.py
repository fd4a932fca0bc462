"""The bounds of each integer, and a power of two that divides it. Both hold even where arithmetic wraps."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ir import Function, Op, Value, constant_of, types

_ANY_MULTIPLE = 1 << 62  # stands for what divides 0


class Interval(NamedTuple):
    """Both ends are included, and either may be infinite."""

    low: Any
    high: Any

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: Interval) -> Interval:
        return _corners(lambda a, b: a * b if a and b else 0, self, other)

    @property
    def number(self) -> int | None:
        return self.low if self.low == self.high else None


EVERYTHING = Interval(-math.inf, math.inf)


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    results = [function(x, y) for x, y in itertools.product(a, b)]
    return Interval(min(results), max(results))


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _of_type(value: Value) -> Interval:
    return Interval(value.dtype.lowest, value.dtype.highest) if value.dtype.is_int() else EVERYTHING


class Ranges:
    """With `numbers`, the parameters by name, and `grid`, they are those of one launch."""

    def __init__(
        self, function: Function, numbers: Mapping[str, int] | None = None, grid: Sequence[int] | None = None
    ) -> None:
        self._grid = grid
        self._bounds: dict[Value, Interval] = {}
        self._multiples: dict[Value, int] = {}
        for param in (p for p in function.params if p.dtype.is_int()):
            self._multiples[param] = 16 if param.name in function.aligned else 1
            if numbers and param.name in numbers:
                self._bounds[param] = Interval(numbers[param.name], numbers[param.name])
        for op in function.walk():
            self._bound(op)
        while any([self._divide(op) for op in function.walk()]):  # noqa: C419
            pass

    def __getitem__(self, value: Value) -> Interval:
        return self._bounds.get(value) or _of_type(value)

    def multiple(self, value: Value) -> int:
        return self._multiples.get(value, 1)

    def most_trips(self, loop: Op) -> Any:
        if loop.name != "for":
            return math.inf
        start, stop, step = (self[bound] for bound in loop.bounds)
        distance = start.high - stop.low if loop.counts_down else stop.high - start.low
        return max(-(-distance // (-step.high if loop.counts_down else max(step.low, 1))), 0)

    def _bound(self, op: Op) -> None:
        if op.name == "for":
            start, stop = (self[bound] for bound in op.bounds[:2])
            low, high = (stop.low + 1, start.high) if op.counts_down else (start.low, stop.high - 1)
            step = self[op.bounds[2]]
            if start.low == start.high and step.low == step.high > 0:
                high -= (high - low) % step.low
            self._bounds[op.index] = Interval(low, max(low, high))
        elif len(op.results) == 1 and op.result.dtype.is_int():
            found, whole = self._exact(op, [self[x] for x in op.operands]), _of_type(op.result)
            if found and whole.low <= found.low and found.high <= whole.high:
                self._bounds[op.result] = found

    def _exact(self, op: Op, xs: list[Interval]) -> Interval | None:
        """The result's bounds if its type had no end."""
        if op.traits.layout or op.name in ("hint", "cast"):
            return xs[0]
        if op.traits.asks_grid:
            size = self._grid[op.attrs["axis"]] if self._grid else None
            most = size or types.i32.highest
            return Interval(0, most - 1) if op.name == "program_id" else Interval(size or 1, most)
        match op.name, xs:
            case "const", _:
                return Interval(int(op.attrs["value"]), int(op.attrs["value"]))
            case "arange", _:
                return Interval(op.attrs["start"], op.attrs["end"] - 1)
            case "select", [_, a, b]:
                return Interval(min(a.low, b.low), max(a.high, b.high))
            case "add" | "sub" | "mul", [a, b]:
                return _corners(getattr(operator, op.name), a, b)
            case "min" | "max", [a, b]:
                return _corners(min if op.name == "min" else max, a, b)
            case "quot", [a, b] if b.low > 0:
                return _corners(_truncated, a, b)
            case "rem", [a, b] if a.number is not None and b.number:
                return Interval(*[a.number - _truncated(a.number, b.number) * b.number] * 2)
            case "rem", [a, b]:
                most = max(abs(b.low), abs(b.high), 1) - 1
                return Interval(max(min(a.low, 0), -most), min(max(a.high, 0), most))
            case "shl" | "shr", [a, b] if b.low >= 0 and b.high < op.result.dtype.bits:
                return _corners(operator.lshift if op.name == "shl" else operator.rshift, a, b)
            case "and", _ if any(x.low >= 0 for x in xs):
                return Interval(0, min(x.high for x in xs if x.low >= 0))
        return None

    def _divide(self, op: Op) -> bool:
        """Lowers what is hoped to divide the op's values, and says whether that changed anything."""

        def least(values: Sequence[Value]) -> int:
            return min(self._multiples.get(v, _ANY_MULTIPLE if v.op else 1) for v in values)

        found = {name: least(sources) for sources, names in op.slots for name in names}
        if op.name == "for":
            found[op.index] = least(op.bounds[::2])
        elif op.name in ("add", "sub", "min", "max", "select", "shl"):
            found[op.result] = least(op.operands[:1] if op.name == "shl" else op.operands[-2:])
        elif op.name == "mul":
            found[op.result] = min(math.prod(map(self.multiple, op.operands)), _ANY_MULTIPLE)
        elif op.name == "quot" and (divisor := constant_of(op.operands[1])):
            whole = self.multiple(op.operands[0])
            found[op.result] = 1 if whole % divisor else whole // abs(divisor)
        elif op.traits.layout or op.name in ("hint", "cast"):
            found[op.result] = self.multiple(op.operands[0])
        elif op.name == "const" and op.result.dtype.is_int():
            found[op.result] = math.gcd(int(op.attrs["value"]), _ANY_MULTIPLE)
        elif not op.traits.control:
            found = dict.fromkeys(op.results, 1)
        found = {
            v: min(n if v.dtype.bits >= 8 and v.dtype.is_int() else 1, 1 << v.dtype.bits)
            for v, n in found.items()
        }
        changed = {v: n for v, n in found.items() if n < self._multiples.get(v, _ANY_MULTIPLE + 1)}
        self._multiples.update(changed)
        return bool(changed)
