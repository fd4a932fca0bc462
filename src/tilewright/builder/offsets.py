"""Parses the builder's offset and condition strings. They are never evaluated as Python."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import BuildError, SourceLine
from tilewright.ir.ops import COMPARISONS

_COMPARISON_NAMES = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_LONGEST = 400  # characters, which bounds the parser's recursion
_LARGEST = 2**62


@dataclass(frozen=True)
class Offset:
    """constant + the sum of coefficient × name, over loop variables and integer scalars."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.terms}

    def plus(self, other: Offset) -> Offset:
        terms = dict(self.terms)
        for name, coefficient in other.terms:
            terms[name] = terms.get(name, 0) + coefficient
        return Offset(self.constant + other.constant, tuple(terms.items()))

    def times(self, factor: int) -> Offset:
        return Offset(self.constant * factor, tuple((name, c * factor) for name, c in self.terms))

    def at(self, values: Mapping[str, Any]) -> Any:
        """Its value, for integers or arrays of them."""
        return sum((values[name] * coefficient for name, coefficient in self.terms), self.constant)


@dataclass(frozen=True)
class Condition:
    comparison: str  # an op of the IR
    left: Offset
    right: Offset

    @property
    def names(self) -> set[str]:
        return self.left.names | self.right.names

    def at(self, values: Mapping[str, Any]) -> Any:
        return COMPARISONS[self.comparison](self.left.at(values), self.right.at(values))


class _NotAffine(Exception):
    pass


def parse_offset(text: Any, known: Mapping[str, Offset], loc: SourceLine | None) -> Offset:
    """Reads an int, or a string such as "i*32 + n" over the names in `known`."""
    try:
        if isinstance(text, numbers.Integral):
            return _bounded(Offset(int(text)))
        return known[text] if isinstance(text, str) and text in known else _affine(_tree(text), known, loc)
    except _NotAffine:
        raise BuildError(
            f"{text!r} is no affine offset: use a 64-bit integer, or a string of integers, loop variables "
            "and integer scalars joined by +, - and * by a constant",
            loc,
        ) from None


def parse_condition(text: Any, known: Mapping[str, Offset], loc: SourceLine | None) -> Condition:
    """Reads one comparison of offsets, or an offset, which is true where it is not zero."""
    try:
        if isinstance(text, str) and text in known:
            return Condition("ne", known[text], Offset())
        match tree := _tree(text):
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISON_NAMES:
                sides = _affine(left, known, loc), _affine(right, known, loc)
                return Condition(_COMPARISON_NAMES[type(op)], *sides)
        return Condition("ne", _affine(tree, known, loc), Offset())
    except _NotAffine:
        raise BuildError(
            f"{text!r} is no condition: name a scalar or a loop variable, "
            'or compare two affine terms, as in "i*32 < n"',
            loc,
        ) from None


def _tree(text: Any) -> ast.expr:
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise _NotAffine
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise _NotAffine from None


def _bounded(offset: Offset) -> Offset:
    if any(abs(number) > _LARGEST for number in (offset.constant, *dict(offset.terms).values())):
        raise _NotAffine
    return offset


def _affine(node: ast.expr, known: Mapping[str, Offset], loc: SourceLine | None) -> Offset:
    match node:
        case ast.Constant(value=int(value)):
            return _bounded(Offset(int(value)))
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.Name(id=name):
            usable = ", ".join(known) or "none here"
            raise BuildError(
                f"'{name}' is no enclosing loop's variable or integer scalar (those are: {usable})",
                loc,
            )
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _affine(operand, known, loc).times(-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() as op):
            left, right = _affine(node.left, known, loc), _affine(node.right, known, loc)
            if not isinstance(op, ast.Mult):
                return _bounded(left.plus(right.times(-1 if isinstance(op, ast.Sub) else 1)))
            if not (left.terms and right.terms):
                return _bounded(right.times(left.constant) if right.terms else left.times(right.constant))
    raise _NotAffine
