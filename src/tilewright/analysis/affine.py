"""Writes an integer or pointer tile as a sum of terms, so that each axis can be judged by itself.

The forms hold in exact arithmetic: they describe a value as long as its computation doesn't wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.analysis.lanes import axis_mapping
from tilewright.ir import ElementType, Op, Value
from tilewright.ir.ops import view_parts

_MAX_TERMS = 48  # larger sums stay opaque, which bounds the cost of expanding products


@dataclass(frozen=True)
class Lanes:
    """The part of a term that varies over the tile.

    Without `tile` it is the lane's index along `axes[0]`. With it, it is that opaque tile, whose
    axis k lies along `axes[k]` (None where its extent is 1).
    """

    axes: tuple[int | None, ...]
    tile: Value | None = None


Monomial = tuple[tuple[Value, ...], Lanes | None]  # a product of opaque scalars, times what varies


@dataclass(frozen=True)
class Affine:
    """A sum of terms with integer coefficients. In a pointer's form, the base is a term like any other."""

    terms: Mapping[Monomial, int]

    @staticmethod
    def number(n: int) -> Affine:
        return Affine({((), None): n} if n else {})

    @staticmethod
    def index(shape: Sequence[int], axis: int) -> Affine:
        """Each lane's index along an axis."""
        return Affine({((), Lanes((axis,))): 1} if shape[axis] > 1 else {})

    @staticmethod
    def opaque(value: Value) -> Affine:
        if not value.shape:
            return Affine({((value,), None): 1})
        axes = tuple(axis if extent > 1 else None for axis, extent in enumerate(value.shape))
        return Affine({((), Lanes(axes, value)): 1})

    def __add__(self, other: Affine) -> Affine:
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return Affine({term: coefficient for term, coefficient in terms.items() if coefficient})

    def __sub__(self, other: Affine) -> Affine:
        return self + other * Affine.number(-1)

    def __mul__(self, other: Affine) -> Affine:
        """One of the two must be uniform."""
        product = Affine({})
        for (scalars, lanes), coefficient in self.terms.items():
            product += Affine(
                {
                    (tuple(sorted(scalars + more, key=id)), lanes or other_lanes): coefficient * factor
                    for (more, other_lanes), factor in other.terms.items()
                }
            )
        return product

    @property
    def constant(self) -> int | None:
        """The form's value, if it is one number."""
        return self.terms.get(((), None), 0) if all(term == ((), None) for term in self.terms) else None

    @property
    def is_uniform(self) -> bool:
        return all(lanes is None for _, lanes in self.terms)

    @property
    def uniform_part(self) -> Affine:
        return Affine({term: c for term, c in self.terms.items() if term[1] is None})

    @property
    def index_tiles(self) -> list[Lanes]:
        """The opaque tiles in the sum."""
        return [lanes for _, lanes in self.terms if lanes and lanes.tile]

    def varies_along(self, axis: int) -> bool:
        return any(lanes and axis in lanes.axes for _, lanes in self.terms)

    def stride(self, axis: int) -> Affine | None:
        """The uniform step between neighbours along `axis`, or None if an opaque tile varies along it."""
        if any(axis in lanes.axes for lanes in self.index_tiles):
            return None
        index = Lanes((axis,))
        return Affine({(scalars, None): c for (scalars, lanes), c in self.terms.items() if lanes == index})

    def constant_stride(self, axis: int) -> int | None:
        stride = self.stride(axis)
        return None if stride is None else stride.constant

    def moved(self, new_axis: Mapping[int, int]) -> Affine:
        """The same form over a tile whose axes are numbered otherwise."""

        def move(lanes: Lanes) -> Lanes:
            return Lanes(tuple(None if a is None else new_axis[a] for a in lanes.axes), lanes.tile)

        return Affine({(scalars, lanes and move(lanes)): c for (scalars, lanes), c in self.terms.items()})

    def without_base(self) -> tuple[Value | None, Affine]:
        """Of a pointer: the scalar pointer that every lane starts from, if there is one, and the rest."""
        base = next((s[0] for s, lanes in self.terms if not lanes and s and s[0].dtype.is_ptr()), None)
        return base, self if base is None else self - Affine.opaque(base)

    def substituted(self, replacement: Callable[[Value], Affine | None]) -> Affine:
        """With uniform forms in place of some scalars."""
        total = Affine.number(0)
        for (scalars, lanes), coefficient in self.terms.items():
            term = Affine({((), lanes): coefficient})
            for scalar in scalars:
                term *= replacement(scalar) or Affine.opaque(scalar)
            total += term
        return total


class AffineForms:
    """Finds the form of any value of one function, on demand."""

    def __init__(self, given: Callable[[Value], Affine | None] | None = None) -> None:
        self._given = given  # what is known of a scalar that would otherwise be opaque
        self._known: dict[Value, Affine] = {}

    def __getitem__(self, value: Value) -> Affine:
        pending = [value]  # a stack, because unrolled kernels chain deeper than Python recurses
        while pending:
            top = pending[-1]
            op = top.op if top not in self._known and _is_transparent(top) else None
            missing = [v for v in op.operands if v not in self._known] if op else []
            if missing:
                pending += missing
                continue
            pending.pop()
            if top not in self._known:
                form = self._combine(op) if op else None
                if form is None and self._given and not top.shape:
                    form = self._given(top)
                fits = form is not None and len(form.terms) <= _MAX_TERMS
                self._known[top] = form if form is not None and fits else Affine.opaque(top)
        return self._known[value]

    def _combine(self, op: Op) -> Affine | None:
        forms = [self._known[v] for v in op.operands]
        if op.traits.layout:
            mapping = axis_mapping(op)
            return forms[0] if forms[0].is_uniform else None if mapping is None else forms[0].moved(mapping)
        match op.name:
            case "const":
                return Affine.number(op.attrs["value"])
            case "arange":
                return Affine.index(op.result.shape, 0) + Affine.number(op.attrs["start"])
            case "view":
                _, strides, offsets = ([self._known[v] for v in part] for part in view_parts(op))
                indices = (at + Affine.index(op.result.shape, axis) for axis, at in enumerate(offsets))
                return sum((index * stride for index, stride in zip(indices, strides)), forms[0])
            case "add" | "addptr":
                return forms[0] + forms[1]
            case "sub":
                return forms[0] - forms[1]
            case "mul" if forms[0].is_uniform or forms[1].is_uniform:
                degree = sum(max((len(scalars) for scalars, _ in form.terms), default=0) for form in forms)
                return forms[0] * forms[1] if degree <= 8 else None
            case "shl" if forms[1].constant in range(31):
                return forms[0] * Affine.number(1 << (forms[1].constant or 0))
            case "hint":
                return forms[0]
            case "cast" if (
                _is_offset(op.operands[0].dtype) and op.operands[0].dtype.bits <= op.result.dtype.bits
            ):
                return forms[0]
        return None


_TRANSPARENT = {"const", "arange", "view", "hint", "cast", "add", "addptr", "sub", "mul", "shl"}


def _is_offset(dtype: ElementType) -> bool:
    """Narrow and unsigned integers wrap in ordinary use, so their arithmetic stays opaque."""
    return dtype.kind in ("int", "pointer") and dtype.bits >= 32


def _is_transparent(value: Value) -> bool:
    return bool(value.rearranged_by or (value.made_by(*_TRANSPARENT) and _is_offset(value.dtype)))
