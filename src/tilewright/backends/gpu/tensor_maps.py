"""Tensor maps, by which Hopper's copy engine (TMA) moves boxes, and what a launch works out for them.

The launcher makes each map from the kernel's arguments. If a map cannot be made, or a requirement fails, the launch
goes to a variant that has no maps.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.ir import Function, Op, OpBuilder, ScalarType, TileType, Value, types
from tilewright.ir.traits import define

GRANULE = 16  # bytes, to which TMA and cp.async need their addresses aligned


@dataclass(frozen=True)
class Number:
    """`plus` and a sum of products of parameters, which is first taken modulo `modulus` if there is one."""

    terms: tuple[tuple[int, tuple[str, ...]], ...] = ()
    modulus: int = 0
    plus: int = 0

    @staticmethod
    def of(form: Affine, scale: int = 1, modulus: int = 0, plus: int = 0) -> Number:
        """A pointer counts in bytes already, so it is not scaled."""
        terms = (
            (
                c * (1 if any(v.dtype.is_ptr() for v in scalars) else scale),
                tuple(sorted(v.name for v in scalars)),
            )
            for (scalars, _), c in form.terms.items()
        )
        return Number(tuple(sorted(terms)), modulus, plus)

    def given(self, arguments: Mapping[str, int]) -> int:
        total = sum(c * math.prod(arguments[name] for name in names) for c, names in self.terms)
        return self.plus + (total % self.modulus if self.modulus else total)


class Requirement(NamedTuple):
    number: Number
    low: int = 0
    high: int = 0


@dataclass(frozen=True)
class TensorMap:
    """Axes are listed from the slowest. The last has no stride: its elements lie side by side."""

    dtype: ScalarType
    box: tuple[int, ...]
    base: Number
    extents: tuple[Number, ...]
    strides: tuple[Number, ...]  # in bytes
    pads_with_nan: bool = False

    @property
    def name(self) -> str:
        """As the kernel's parameter."""
        return f"map_{'x'.join(map(str, self.box))}_{zlib.crc32(repr(self).encode()):08x}"


@define("tma.load", ordered=True)
def _tma_load(op: Op) -> list[TileType]:
    """tma.load(*coordinates) {map}: the box at these i32 coordinates."""
    return [TileType(op.attrs["map"].dtype, op.attrs["map"].box)]


@define("tma.store", ordered=True)
def _tma_store(op: Op) -> list[TileType]:
    """tma.store(tile, *coordinates) {map}."""
    return []


def maps_of(*functions: Function) -> list[TensorMap]:
    return list(dict.fromkeys(op.attrs["map"] for f in functions for op in f.walk() if "map" in op.attrs))


def requirements_of(*functions: Function) -> list[Requirement]:
    found = (r for f in functions for op in f.walk() for r in op.attrs.get("requires", ()))
    return list(dict.fromkeys(found))


def is_fixed(form: Affine, facts: Facts) -> bool:
    """Whether a launch's arguments alone decide it."""
    params = facts.function.params
    return all(lanes is None and all(v in params for v in scalars) for scalars, lanes in form.terms)


def fixed_part(form: Affine, facts: Facts) -> Affine:
    return Affine({term: c for term, c in form.terms.items() if is_fixed(Affine({term: c}), facts)})


class Divisibility(NamedTuple):
    requires: list[Requirement]
    unproved: Affine  # the terms that only the running kernel can check


def divisibility(form: Affine, divisor: int, facts: Facts, scale: int = 1) -> Divisibility:
    """What it takes for `scale` times this form to be a multiple of a power of two, in every lane."""
    function, ranges = facts.function, facts.ranges
    groups: dict[tuple[object, ...], Affine] = {}
    unproved = Affine({})
    for (scalars, lanes), coefficient in form.terms.items():
        given = tuple(v for v in scalars if v in function.params)
        moving = [v for v in (*scalars, lanes and lanes.tile) if v and v not in given]
        factor = coefficient * math.prod(map(ranges.multiple, moving))
        known = math.prod(GRANULE if v.name in function.aligned else 1 for v in given)
        if factor * known * (1 if any(v.dtype.is_ptr() for v in scalars) else scale) % divisor == 0:
            continue
        if given:
            key = (*moving, lanes)
            groups[key] = groups.get(key, Affine({})) + Affine({(given, None): factor})
        else:
            unproved += Affine({(scalars, lanes): coefficient})
    return Divisibility([Requirement(Number.of(g, scale, divisor)) for g in groups.values()], unproved)


def computed(b: OpBuilder, form: Affine, values: Mapping[Value, Value], scale: int = 1) -> Value:
    """A uniform form as an i64, scaled as `Number.of` scales it."""

    def product(coefficient: int, scalars: Iterable[Value]) -> Value:
        result = b.const(coefficient * (1 if any(v.dtype.is_ptr() for v in scalars) else scale), types.i64)
        for scalar in scalars:
            kind = "bitcast" if scalar.dtype.is_ptr() else "cast"
            result = b.value("mul", result, b.value(kind, values[scalar], to=types.i64))
        return result

    total = b.const(0, types.i64)
    for (scalars, _), coefficient in form.terms.items():
        total = b.value("add", total, product(coefficient, scalars))
    return total
