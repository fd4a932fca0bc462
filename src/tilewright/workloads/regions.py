"""A view as each task of a loop nest sees it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.buffers import Buffer
from tilewright.footprints import Footprint, Summand, byte_offsets
from tilewright.workloads.series import Number, Selection, Series, bounds, select, spacing, value_at


@functools.lru_cache(maxsize=4096)
def _at_zero(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Footprint | None:
    terms = byte_offsets(shape, strides, itemsize)
    return None if terms is None else Footprint.of(0, terms)


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    array: Buffer  # that it is a view of
    address: Number
    shape: tuple[Number, ...]
    strides: tuple[int, ...]

    @staticmethod
    def whole(array: Buffer) -> Region:
        return Region(array, array.address, array.shape, array.strides)

    @property
    def has_one_shape(self) -> bool:
        return not any(isinstance(extent, Series) for extent in self.shape)

    def _buffer(self, address: int, shape: Sequence[int]) -> Buffer:
        a = self.array
        return Buffer(a.owner, address, a.dtype, tuple(shape), self.strides, a.device, a.readonly)

    def at(self, index: Sequence[int]) -> Buffer:
        """One task's view."""
        return self._buffer(value_at(self.address, index), [value_at(extent, index) for extent in self.shape])

    def least_favourable(self) -> Buffer:
        """A view as large and as badly aligned as any task's: its variant of a kernel suits them all."""
        address = bounds(self.address)[0]
        if address % 16 == 0:
            address += spacing(self.address) % 16
        return self._buffer(address, [bounds(extent)[1] for extent in self.shape])

    def selected(self, selection: Selection) -> Region:
        shape = tuple(select(extent, selection) for extent in self.shape)
        return Region(self.array, select(self.address, selection), shape, self.strides)

    def terms(self) -> list[Summand] | None:
        """The byte offsets within the largest of the views; None if all are empty."""
        return byte_offsets([bounds(n)[1] for n in self.shape], self.strides, self.array.dtype.itemsize)

    def footprint_at(self, index: Sequence[int]) -> Footprint | None:
        """Of one task's view, were it as large as any."""
        shape = tuple(bounds(n)[1] for n in self.shape)
        own, address = _at_zero(shape, self.strides, self.array.dtype.itemsize), value_at(self.address, index)
        return own and Footprint(own.low + address, own.high + address, own.dims)

    def footprint(self) -> Footprint | None:
        """Covers the views of all tasks, and exactly so where they are evenly spaced and of one shape."""
        if not isinstance(address := self.address, Series):
            return self.footprint_at(())
        if (terms := self.terms()) is None:
            return None
        terms += [(step, 0, extent - 1) for step, extent in zip(address.steps, address.shape)]
        if address.table is not None and (unit := spacing(Series.of(address.shape, address.table))):
            terms.append((unit, int(address.table.min()) // unit, int(address.table.max()) // unit))
        return Footprint.of(address.base, terms)
