"""Writes an integer or pointer tile as a sum of terms, so that each axis can be judged by itself.

The forms hold in exact arithmetic: they describe a value as long as its computation doesn't wrap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import ElementType, Op, OpBuilder, Value

_MAX_TERMS = 48  # larger sums stay opaque, which bounds the cost of expanding products


@dataclass(frozen=True)
class Lanes:
    """The part of a term that varies over the tile.

    Without `tile` it is the lane's index along `axes[0]`. With it, it is that opaque tile, whose
    axis k lies along `axes[k]` (None where its extent is 1).
    """

    axes: tuple[int | None, ...]
    tile: Value | None = None


Term = tuple[tuple[Value, ...], Lanes | None]  # a product of opaque scalars, times what varies


@dataclass(frozen=True)
class Affine:
    """A sum of terms with integer coefficients. In a pointer's form, the base is a term like any other."""

    terms: Mapping[Term, int]

    @staticmethod
    def number(n: int) -> Affine:
        return Affine({((), None): n} if n else {})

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

    def emit(self, builder: OpBuilder, dtype: ElementType, new: Mapping[Value, Value] | None = None) -> Value:
        """Computes a uniform form as a scalar of `dtype`. `new` translates its values, inside a Rewriter."""
        total = builder.const(0, dtype)
        for (scalars, lanes), coefficient in self.terms.items():
            assert lanes is None, "only a uniform form is a scalar"
            product = builder.const(coefficient, dtype)
            for scalar in sorted(scalars, key=lambda v: v.name):
                product = builder.value("mul", product, builder.cast(new[scalar] if new else scalar, dtype))
            total = builder.value("add", total, product)
        return total


def axis_mapping(op: Op) -> dict[int, int] | None:
    """Where a broadcast, reshape or permute puts its operand's axes of extent over 1.

    None for a reshape that regroups lanes instead of only adding or dropping axes of extent 1.
    """
    before, after = op.operands[0].shape, op.result.shape
    if op.name == "permute":
        return {old: new for new, old in enumerate(op.attrs["order"]) if before[old] > 1}
    if op.name == "broadcast":
        return {axis: axis for axis in long_axes(before)}
    if [before[a] for a in long_axes(before)] != [after[a] for a in long_axes(after)]:
        return None
    return dict(zip(long_axes(before), long_axes(after)))


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


class AffineForms:
    """Finds the form of any value of one function, on demand."""

    def __init__(self) -> None:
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
                fits = form is not None and len(form.terms) <= _MAX_TERMS
                self._known[top] = form if form is not None and fits else Affine.opaque(top)
        return self._known[value]

    def _combine(self, op: Op) -> Affine | None:
        forms = [self._known[v] for v in op.operands]
        match op.name:
            case "const":
                return Affine.number(op.attrs["value"])
            case "arange":
                index = Affine({((), Lanes((0,))): 1} if op.result.shape[0] > 1 else {})
                return index + Affine.number(op.attrs["start"])
            case "broadcast" | "reshape" | "permute":
                mapping = axis_mapping(op)
                return (
                    forms[0] if forms[0].is_uniform else None if mapping is None else forms[0].moved(mapping)
                )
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


_TRANSPARENT = {"const", "arange", "broadcast", "reshape", "permute", "hint", "cast"}
_TRANSPARENT |= {"add", "addptr", "sub", "mul", "shl"}


def _is_offset(dtype: ElementType) -> bool:
    """Narrow and unsigned integers wrap in ordinary use, so their arithmetic stays opaque."""
    return dtype.kind in ("int", "pointer") and dtype.bits >= 32


def _is_transparent(value: Value) -> bool:
    if value.op is None or value.op.name not in _TRANSPARENT:
        return False
    return _is_offset(value.dtype) or value.op.name in ("broadcast", "reshape", "permute")
