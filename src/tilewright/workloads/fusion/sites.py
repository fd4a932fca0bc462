"""Finds a guest's coordinates at the lanes of one of its host's accesses, from the addresses that they share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.analysis.affine import Affine, Lanes, Monomial
from tilewright.analysis.spans import Spans
from tilewright.ir import Op
from tilewright.workloads.fusion.guests import Guest, split_term
from tilewright.workloads.fusion.launches import Launch, NotFused

ONE: Monomial = ((), None)


class Index(NamedTuple):
    """A form over the host's lanes, with what the launch's arguments decide as numbers."""

    form: Affine
    literal: frozenset[Monomial]  # the terms whose coefficient no argument has a part in


@dataclass(frozen=True)
class Site:
    host: Launch
    access: Op
    guest: Guest
    link: Op
    strides: tuple[int, ...]  # of the link
    offset: Index  # from the link's element at the origin
    indices: tuple[Index, ...] | None  # the coordinates; None where they must be divided out of the offset

    @functools.cached_property
    def slacks(self) -> list[Affine]:
        """Forms that are positive at the lanes that lie in the guest's box."""
        counts = [Affine.number(c.count) for c in self.guest.coordinates]
        forms = [index.form for index in self.indices or ()]
        return [s for form, count in zip(forms, counts) for s in (form + Affine.number(1), count - form)]

    def values_of(self, form: Affine) -> Spans:
        return self.host.execution.values_of(form, self.access, self.slacks)

    @functools.cached_property
    def inside(self) -> Spans:
        """The bytes of the lanes that the coordinates can be trusted at."""
        return self.host.bytes(self.access, self.values_of(self.host.facts.forms[self.access.pointer]))

    @functools.cached_property
    def is_partial(self) -> bool:
        """Whether some lanes that the mask keeps lie outside the box."""
        own = self.host.bytes(self.access)
        return self.inside.size < own.size or not self.guest.launch.bytes(self.link).covers(own)

    def can_be_negative(self, index: Index) -> bool:
        return self.host.execution.bounds(index.form, self.access, masked=False)[0] < 0

    def whole_row(self, k: int) -> int | None:
        """The host's axis that is coordinate k, if each of its tiles has all of that as the guest's has."""
        coordinate, shape = self.guest.coordinates[k], self.access.pointer.shape
        for axis, extent in enumerate(shape if self.indices and not coordinate.scalar else ()):
            forms = [index.form for index in self.indices or ()]
            if extent == coordinate.extent and forms[k] == Affine.index(shape, axis):
                values, is_alone = self.values_of(forms[k]), sum(f.varies_along(axis) for f in forms) == 1
                if is_alone and not values.start.any() and (values.stop == coordinate.count).all():
                    return axis
        return None


def site_of(host: Launch, access: Op, guest: Guest, link: Op) -> Site:
    """`link` has the lanes of the guest's own link."""
    view, size = host.facts.view(access), access.pointer.dtype.element_ty.itemsize
    theirs = guest.launch.facts.view(link)
    layout = guest.layout(theirs.offset, guest.position) if theirs.shape == guest.link.pointer.shape else None
    gap, misaligned = divmod(host.place(access).address - guest.launch.place(link).address, size)
    if access.pointer.dtype != link.pointer.dtype or misaligned:
        raise NotFused("they take the shared array for different types")
    if (
        layout is None
        or view.base not in host.function.params
        or theirs.base not in guest.launch.function.params
    ):
        raise NotFused("they do not step evenly through the shared array")
    own = guest.launch.execution.spans(link)
    if not (
        own.exact and own.size == own.merged().size == guest.size and guest.stays_inside(link, guest.position)
    ):
        raise NotFused(f"{guest.launch.function.name} takes other elements of one array than of another")
    terms, varying = Affine.number(gap - layout.start), set()
    for term, coefficient in view.offset.terms.items():
        n, rest = split_term(term, coefficient, host)
        terms += Affine({rest: n})
        varying |= {rest} if rest != term else set()
    offset = Index(terms, frozenset(terms.terms) - varying - {ONE})
    strides = tuple(stride * (c.count > 1) for stride, c in zip(layout.strides, guest.coordinates))
    site = Site(host, access, guest, link, strides, offset, _split(offset, strides, access, guest))
    wanted = host.bytes(access).shared_size(guest.launch.bytes(link))
    if site.indices is not None and site.inside.merged().size == wanted:
        return site
    if not _are_nested(strides, guest):
        raise NotFused("they step through the shared array in different ways")
    return Site(host, access, guest, link, strides, offset, None)


def _split(offset: Index, strides: Sequence[int], access: Op, guest: Guest) -> tuple[Index, ...] | None:
    """Each term as digits, with the strides for their places."""
    digits: list[dict[Monomial, int]] = [{} for _ in strides]
    for term, rest in offset.form.terms.items():
        for k in by_stride(strides):
            digit = abs(rest) // abs(strides[k]) * (1 if (rest < 0) == (strides[k] < 0) else -1)
            digits[k] |= {term: digit} if digit else {}
            rest -= digit * strides[k]
        if rest:
            return None
    return tuple(
        Index(Affine(own), frozenset(t for t, n in own.items() if _is_literal(t, n, stride, offset, access)))
        for own, stride in zip(digits, strides)
    )


def _is_literal(term: Monomial, digit: int, stride: int, offset: Index, access: Op) -> bool:
    """Also a digit that is a tile's extent, as where a program takes so many rows of any stride."""
    is_small = term != ONE and abs(digit) in (1, *access.pointer.shape)
    return is_small or (term in offset.literal and abs(stride) == 1)


def by_stride(strides: Sequence[int]) -> list[int]:
    return sorted((k for k, stride in enumerate(strides) if stride), key=lambda k: -abs(strides[k]))


def _are_nested(strides: Sequence[int], guest: Guest) -> bool:
    """Whether division finds the coordinates."""
    order = by_stride(strides)
    reaches = [
        sum(strides[k] * (guest.coordinates[k].count - 1) for k in order[at:]) for at in range(len(order))
    ]
    fits = all(strides[k] > reach for k, reach in zip(order, reaches[1:]))
    return bool(order) and min(strides) >= 0 and strides[order[-1]] == 1 and fits


def lane_axes(lanes: Lanes) -> dict[int, int]:
    return {k: axis for k, axis in enumerate(lanes.axes) if axis is not None}
