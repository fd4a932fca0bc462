"""The memory that a launch may touch: real addresses, checked against the arguments' storage."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.analysis.footprint import ProgramFootprint
from tilewright.backends.base import Grid
from tilewright.backends.interpreter.races import Race, Shadow
from tilewright.backends.interpreter.views import holds
from tilewright.buffers import Buffer
from tilewright.errors import KernelFault, LaunchError
from tilewright.ir import Op
from tilewright.ir.arithmetic import Array


def _turns(offsets: Array) -> list[Array]:
    """Lanes with one address take turns: the first lane of each address, then the second, and so on."""
    order = np.argsort(offsets, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def _element_size(op: Op) -> int:
    return int(op.pointer.dtype.element_ty.itemsize)


def _choice(variable: str, *choices: str) -> str:
    chosen = os.environ.get(variable) or choices[0]
    if chosen not in choices:
        raise LaunchError(f"{variable} must be {', '.join(choices[:-1])} or {choices[-1]}, not {chosen!r}")
    return chosen


class Region:
    """One allocation, which several arguments may be views of."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high
        self.shadow: Shadow | None = None
        self._views: dict[np.dtype[np.generic], Array] = {}

    def at_each_byte(self, dtype: np.dtype[np.generic]) -> Array:
        """The region as elements that start one byte apart, so a byte offset indexes it."""
        if dtype not in self._views:
            raw: Any = (ctypes.c_char * (self.high - self.low)).from_address(self.low)
            self._views[dtype] = np.ndarray((len(raw) - dtype.itemsize + 1,), dtype, raw, strides=(1,))
        return self._views[dtype]


class Memory:
    def __init__(self, footprint: ProgramFootprint, buffers: Mapping[str, Buffer], grid: Grid) -> None:
        self.buffers, self.grid, self.footprint = buffers, grid, footprint
        self.program = 0  # counted from 1
        self.warned: set[Op] = set()  # each op warns once a launch
        self.on_race = _choice("TILEWRIGHT_RACES", "error", "warn", "off")
        self.keeps_to_views = _choice("TILEWRIGHT_BOUNDS", "storage", "view") == "view"
        self.bounds = {name: buffer.storage for name, buffer in buffers.items()}
        self.regions = _merge_overlapping(self.bounds)
        if self.on_race != "off" and math.prod(grid) > 1:
            for region in set(self.regions.values()):
                ops = [
                    op for op in self.footprint.accesses if region in map(self.regions.get, self._names(op))
                ]
                if any(op.traits.writes for op in ops):
                    region.shadow = Shadow(region.high - region.low, min(map(_element_size, ops)))

    def begin_program(self) -> None:
        self.program += 1

    def load(self, op: Op, addresses: Array) -> Array:
        dtype = op.result.dtype
        result = np.empty(len(addresses), f"u{dtype.itemsize}")
        for region, lanes, offsets in self._locate(op, addresses):
            if region.shadow:
                self._report(op, addresses[lanes], region.shadow.read(offsets, dtype.itemsize, self.program))
            result[lanes] = region.at_each_byte(result.dtype)[offsets]
        return result != 0 if dtype.is_bool() else result.view(dtype.numpy)

    def store(self, op: Op, addresses: Array, values: Array) -> None:
        bits = values.view(f"u{values.itemsize}")
        for region, lanes, offsets in list(self._locate(op, addresses)):
            cells = region.at_each_byte(bits.dtype)
            if region.shadow:
                changes = cells[offsets] != bits[lanes]
                race = region.shadow.write(offsets, bits.itemsize, self.program, changes)
                self._report(op, addresses[lanes], race)
            cells[offsets] = bits[lanes]

    def update(self, op: Op, addresses: Array, compute: Callable[[Array, Array], Array]) -> Array:
        """Atomically stores `compute(old values, lane numbers)`, and returns the old values."""
        old = np.empty(len(addresses), op.result.dtype.numpy)
        for region, selected, offsets in list(self._locate(op, addresses)):
            if region.shadow:
                self._report(
                    op, addresses[selected], region.shadow.update(offsets, old.itemsize, self.program)
                )
            cells, lanes = region.at_each_byte(old.dtype), np.arange(len(addresses))[selected]
            for turn in _turns(offsets):
                old[lanes[turn]] = cells[offsets[turn]]
                cells[offsets[turn]] = compute(old[lanes[turn]], lanes[turn])
        return old

    def _names(self, op: Op) -> list[str]:
        origins = self.footprint.through(op)
        return [name for name in self.buffers if name in origins or None in origins]

    def _locate(self, op: Op, addresses: Array) -> Iterator[tuple[Region, Array, Array]]:
        """Splits the lanes by region: the region, the lanes in it and their byte offsets."""
        if not len(addresses):
            return
        size, names = _element_size(op), self._names(op)
        if size > 1 and int(np.bitwise_or.reduce(addresses)) % size:
            raise self._fault(op, int(addresses[np.argmax(addresses % size)]), "is misaligned")
        if self.keeps_to_views and None not in self.footprint.through(op):
            self._check_views(op, addresses, names)
        spans = [(*self.bounds[name], self.regions[name]) for name in names]
        if spans and spans[0][0] <= addresses.min() and addresses.max() <= spans[0][1] - size:
            yield spans[0][2], slice(None), addresses - spans[0][2].low
            return
        if None in self.footprint.through(op):  # a table of pointers may lead anywhere in this process
            spans += [(r.low, r.high, r) for r in _mapped_regions(writable=op.traits.writes)]
        left = np.ones(len(addresses), bool)
        for low, high, region in spans:
            lanes = left & (addresses >= low) & (addresses <= high - size)
            if lanes.any():
                left &= ~lanes
                yield region, lanes, addresses[lanes] - region.low
        if left.any():
            raise self._fault(op, int(addresses[np.argmax(left)]), "is out of bounds")

    def _check_views(self, op: Op, addresses: Array, names: list[str]) -> None:
        inside = np.zeros(len(addresses), bool)
        for name in names:
            buffer = self.buffers[name]
            pieces = range(0, _element_size(op), buffer.dtype.itemsize)  # a cast pointer may span elements
            inside |= np.logical_and.reduce([holds(buffer, addresses + piece) for piece in pieces])
        if not inside.all():
            address = int(addresses[np.argmin(inside)])
            if any(low <= address < high for low, high in map(self.bounds.__getitem__, names)):
                view = min((self.buffers[name] for name in names), key=lambda b: abs(address - b.address))
                layout = f"the shape {list(view.shape)} and the strides {list(view.strides)}"
                raise self._fault(op, address, f"is out of bounds of its view, which has {layout}")

    def _report(self, op: Op, addresses: Array, race: Race | None) -> None:
        if race is None:
            return
        problem = f"races with {race.other_access} in program {self._coordinates(race.other_program)}"
        if any(other.traits.atomic for other in self.footprint.accesses):
            problem += "; if a lock or a counter made of atomics orders them, set TILEWRIGHT_RACES=off"
        fault = self._fault(op, int(addresses[race.lane]), problem)
        if self.on_race == "error":
            raise fault
        warnings.warn(str(fault), stacklevel=2)
        for region in self.regions.values():
            region.shadow = None  # one warning a launch

    def _coordinates(self, program: int) -> tuple[int, ...]:
        return tuple(int(k) for k in np.unravel_index(program - 1, self.grid, order="F"))

    def _fault(self, op: Op, address: int, problem: str) -> KernelFault:
        place, index, me = f"address {address:#x}", None, self._coordinates(self.program)
        if names := [name for name in self.buffers if name in self.footprint.through(op)]:
            name = min(names, key=lambda n: abs(address - self.buffers[n].address))
            low, high, index = (
                (a - self.buffers[name].address) // _element_size(op) for a in (*self.bounds[name], address)
            )
            place = f"{name}[{index}]"
            problem += f" (its storage has the indices {low} to {high - 1})" if "bounds" in problem else ""
        return KernelFault(f"in program {me}, the {op.name} at {place} {problem}", op.loc, me, index)


def _merge_overlapping(bounds: Mapping[str, tuple[int, int]]) -> dict[str, Region]:
    regions: dict[str, Region] = {}
    last = None
    for name, (low, high) in sorted(bounds.items(), key=lambda item: item[1]):
        if last is None or low >= last.high:
            last = Region(low, high)
        last.high = max(last.high, high)
        regions[name] = last
    return regions


def _mapped_regions(writable: bool) -> Iterator[Region]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            low, high = (int(bound, 16) for bound in span.split("-"))
            if permissions.startswith("rw" if writable else "r") and high < 1 << 63:
                yield Region(low, high)
