"""Proves from a stretch's two ends that an address made with `//`, `%`, `min` or `where` keeps one step over it.

Between two lanes that have the same quotients and take the same side of every comparison, each value is linear.
The ends may be scalars, or vectors that hold the ends of many stretches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import source_position
from tilewright.analysis.runs import Line, divisor_of
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.storage import ZERO, Position
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, Value, constant_of, splat_source

_LARGEST_STEP = 1 << 10  # of what is divided or compared: over a whole row, it then wraps at most once


def _reads_numbers(op: Op) -> bool:
    """Whether its result depends on more than its operands' values modulo their width."""
    is_test = op.traits.compares or (op.name == "cast" and op.result.dtype.is_bool())
    return (
        (is_test and not op.operands[0].dtype.is_bool()) or _divides(op) or op.name in ("min", "max", "abs")
    )


def _divides(op: Op) -> bool:
    return op.name in ("quot", "rem") or divisor_of(op) is not None


class Cone:
    """The values that vary along a row and from which an access's pointer and mask are computed."""

    def __init__(self, facts: Facts, lines: set[Line]) -> None:
        self.facts, self.lines = facts, lines
        self._steps: dict[Line, float] = {}

    @staticmethod
    def of(facts: Facts, roots: Sequence[Value | None], axis: int) -> Cone | None:
        lines = facts.runs.cone(filter(None, roots), axis)
        if lines is None:
            return None
        cone = Cone(facts, lines)
        read = (cone.step(x, along) for op, along in cone.ops() if _reads_numbers(op) for x in op.operands)
        return cone if all(step <= _LARGEST_STEP for step in read) else None

    def ops(self) -> list[tuple[Op, int]]:
        ops = [(value.op, axis) for value, axis in self.lines if value.op]
        return sorted(ops, key=lambda line: self.facts.order.start[line[0]])

    def step(self, value: Value, axis: int) -> float:
        """The most that a value gains or loses from lane to lane, where it is linear."""
        op = value.op
        if op is None or (value, axis) not in self.lines or value.dtype.is_bool():
            return 0
        if (value, axis) not in self._steps:
            steps = [self.step(*line) for line in self.facts.runs.sources(value, axis)]
            self._steps[value, axis] = self._combined(op, steps)
        return self._steps[value, axis]

    @staticmethod
    def _combined(op: Op, steps: list[float]) -> float:
        if op.name == "arange":
            return 1
        if op.name in ("quot", "shr") or not any(steps):
            return 0
        if op.name == "shl":
            return steps[0] * (1 << constant_of(op.operands[1]))
        if op.name == "mul":
            factor = next(filter(None, map(constant_of, op.operands)), math.inf)
            return max(steps) * abs(factor)
        return math.inf if op.name == "addptr" else sum(steps) if op.name in ("add", "sub") else max(steps)

    def periods(self) -> list[int | Value | None]:
        """The divisors that end runs again and again: numbers, scalars, or None for one that differs between rows."""
        ops = (op for op, axis in self.ops() if _divides(op) and self.step(op.operands[0], axis))
        return [divisor_of(op) or constant_of(op.operands[1]) or splat_source(op.operands[1]) for op in ops]

    def thresholds(self) -> list[int]:
        """The numbers that are compared with something that varies, where a run may end once in each period."""
        compared = (
            x
            for op, _ in self.ops()
            if op.traits.compares and not op.operands[0].dtype.is_bool()
            for x in op.operands
        )
        return [
            number for x in compared if (number := constant_of(x)) and abs(number) < 2**31 and self.periods()
        ]


class Ends:
    def __init__(self, tiles: Tiles, cone: Cone, are_vectors: bool) -> None:
        self.tiles, self.cone, self.are_vectors = tiles, cone, are_vectors

    def is_linear(self, roots: Sequence[Value | None], axis: int, first: Position, last: Position) -> str:
        """A C condition, or a mask."""
        tests: dict[str, None] = {}
        pending, seen = [(root, axis, first, last) for root in roots if root], set()
        while pending:
            value, along, *ends = pending.pop()
            op = value.op
            if op is None or (value, along) not in self.cone.lines or (key := (value, *ends[0])) in seen:
                continue
            seen.add(key)
            if op.traits.layout:
                ends = [source_position(op, end, ZERO) for end in ends]
            else:
                tests |= dict.fromkeys(self._tests(op, along, ends))
            pending += [(x, a, ends[0], ends[1]) for x, a in self.cone.facts.runs.sources(value, along)]
        return " & ".join(tests) or ("integers(-1)" if self.are_vectors else "1")

    def _at(self, value: Value, ends: Sequence[Position]) -> list[str]:
        return [(self.tiles.vector if self.are_vectors else self.tiles.scalar)(value, end) for end in ends]

    def _compare(self, name: str, dtype: Any, a: str, b: str) -> str:
        return (
            lanes.compare(name, dtype, a, b) if self.are_vectors else f"({a} {lanes.COMPARISONS[name]} {b})"
        )

    def _tests(self, op: Op, axis: int, ends: Sequence[Position]) -> list[str]:
        moving = [x for x in op.operands if x.shape and self.cone.step(x, axis)]
        if not moving:
            return []
        dtype = op.operands[0].dtype
        zeros = [lanes.splat("0", dtype) if self.are_vectors else "0"] * 2
        if op.name == "mul" and len(moving) == 2:  # one factor must stand still
            return ["(" + " | ".join(self._compare("eq", dtype, *self._at(x, ends)) for x in moving) + ")"]
        is_widening = op.name == "cast" and op.result.dtype.bits > dtype.bits
        if not _reads_numbers(op) and not (is_widening and self.cone.step(moving[0], axis) <= _LARGEST_STEP):
            return []
        tests = [  # that it has not wrapped
            f"({self._compare('lt', dtype, b, a)} == {self._compare('lt', dtype, f'({b} - {a})', zeros[0])})"
            for a, b in (self._at(x, ends) for x in moving if self.cone.facts.ranges[x].low == dtype.lowest)
        ]
        left, results = self._at(op.operands[0], ends), self._at(op.result, ends)
        if op.name in ("rem", "and"):
            tests.append(self._compare("eq", dtype, *(f"({a} - {rest})" for a, rest in zip(left, results))))
        elif _divides(op):
            tests.append(self._compare("eq", dtype, *results))
        elif not is_widening:
            right = self._at(op.operands[1], ends) if len(op.operands) == 2 else zeros
            orders = {"lt": ["lt"], "ge": ["lt"], "gt": ["gt"], "le": ["gt"]}.get(op.name, ["lt", "gt"])
            for order in orders[: 1 if op.name in ("min", "max", "abs") else 2]:
                tests.append(
                    "({} == {})".format(*(self._compare(order, dtype, a, b) for a, b in zip(left, right)))
                )
        return tests
