"""Finds two programs that touch one byte, at least one changing it, not both atomically."""

from __future__ import annotations

import mmap
import sys
from dataclasses import dataclass

import numpy as np

from tilewright.ir.arithmetic import Array

# Programs run in order, so the first to touch a cell differs from the current one iff another has.
_READER, _WRITER, _UPDATER, _CHANGER, _LAST_WRITER = range(5)
_ACCESSES = {_READER: "a load", _WRITER: "a store", _UPDATER: "an atomic", _CHANGER: "a store"}
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # the mmap module names it only from Python 3.13


@dataclass(frozen=True)
class Race:
    lane: int
    other_program: int
    other_access: str


class Shadow:
    """Which programs have touched each cell of a region. Only the pages that are used take memory."""

    def __init__(self, size: int, cell_size: int) -> None:
        self.cell_size = cell_size
        pages = mmap.mmap(-1, (size // cell_size + 2) * 5 * 4, mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
        self.state = np.frombuffer(pages, np.uint32).reshape(5, -1)

    def read(self, offsets: Array, size: int, program: int) -> Race | None:
        cells = self._cells(offsets, size)
        # Having stored the same bits itself, this program reads the same whoever ran first.
        exposed = self.state[_LAST_WRITER][cells] != program
        race = self._rival(cells, program, [_CHANGER], exposed) or self._rival(cells, program, [_UPDATER])
        self._mark(_READER, cells, program)
        return race

    def write(self, offsets: Array, size: int, program: int, changes: Array) -> Race | None:
        cells = self._cells(offsets, size)
        race = self._rival(cells, program, [_WRITER, _READER], changes[:, None])
        self._mark(_WRITER, cells, program)
        self._mark(_CHANGER, cells[changes], program)
        self.state[_LAST_WRITER][cells] = program
        return race or self._rival(cells, program, [_UPDATER])

    def update(self, offsets: Array, size: int, program: int) -> Race | None:
        cells = self._cells(offsets, size)
        self._mark(_UPDATER, cells, program)
        return self._rival(cells, program, [_WRITER, _READER])

    def _cells(self, offsets: Array, size: int) -> Array:
        return (offsets // self.cell_size)[:, None] + np.arange(size // self.cell_size)

    def _mark(self, role: int, cells: Array, program: int) -> None:
        self.state[role][cells[self.state[role][cells] == 0]] = program

    def _rival(self, cells: Array, program: int, roles: list[int], among: Array = True) -> Race | None:
        for role in roles:
            first = self.state[role][cells]
            if first.any() and (clashes := (first != 0) & (first != program) & among).any():
                lane, part = np.argwhere(clashes)[0]
                return Race(int(lane), int(first[lane, part]), _ACCESSES[role])
        return None
