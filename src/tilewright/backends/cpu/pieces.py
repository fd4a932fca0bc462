"""Cuts a row into pieces of a vector or a few, and finds how each lies in memory, for a vector of pieces at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.rows import SHORTEST_PIECE, RowAccess
from tilewright.backends.cpu.runs import Ends
from tilewright.backends.cpu.storage import Index, Position, moved_to
from tilewright.ir import types

_LONGEST_PIECE = 64
_BATCH = 64  # pieces, each with a bit in a word


def piece_shift(access: RowAccess) -> str:
    """A C variable: log2 of a piece's lanes. Pieces are as long as lets few of them hold the end of a run."""
    assert access.cone is not None
    longest = max(min(_LONGEST_PIECE, access.extent & -access.extent, access.extent // 4), SHORTEST_PIECE)
    shift = str(longest.bit_length() - 1)
    for period in [*access.cone.periods(), *access.cone.thresholds()]:
        known = "0" if period is None else period if isinstance(period, int) else access.tiles.scalars[period]
        shift = f"piece_shift({known}, {shift})"
    return access.code.declare("int", "shift", shift)


class Pieces:
    """A batch of a row's pieces, as C variables."""

    def __init__(self, access: RowAccess, shift: str, first: str) -> None:
        self.access, self.code, self.shift, self.size = access, access.code, shift, f"(1 << {shift})"
        self.first = first  # the lane at which the first piece starts
        self.starts, self.ends = map(
            self.code.fresh, ("starts", "ends")
        )  # each piece's first and last address
        self.code.line(f"int64_t {self.starts}[{_BATCH}], {self.ends}[{_BATCH}];")
        # A bit for each piece. In the first three all lanes are active, and one, no or some other step apart.
        self.adjacent, self.uniform, self.strided, self.inactive, self.uneven = (
            self.code.declare("uint64_t", hint, "0")
            for hint in ("adjacent", "uniform", "strided", "inactive", "uneven")
        )

    def classify(self, row: Position, count: str, table: str) -> None:
        access, code, tiles, size = self.access, self.code, self.access.tiles, self.size
        assert access.cone is not None

        def bits(hint: str, mask: str) -> str:
            return code.declare("uint64_t", hint, f"lane_bits({mask})")

        with code.loop("k", count, tiles.width) as k:
            at = f"{self.first} + ({k} << {self.shift})"
            ends = [
                moved_to(row, access.axis, Index(f"({j})", code.level, "W", size))
                for j in (at, f"{at} + {size} - 1")
            ]
            is_linear = Ends(tiles, access.cone, True).is_linear(
                [access.pointer, access.mask], access.axis, *ends
            )
            first, last = (tiles.vector(access.pointer, end) for end in ends)
            code.line(f"STORE({self.starts} + {k}, {first}); STORE({self.ends} + {k}, {last});")
            if table:
                code.line(f"STORE({table} + ({self.first} >> {self.shift}) + {k}, {first});")
            way = code.declare("vi64", "way", f"{last} - {first}")
            neighbours = lanes.splat(f"({size} - 1) * {access.dtype.itemsize}", types.i64)
            present, even = bits("present", f"first_lanes({count} - {k})"), bits("even", is_linear)
            active = bits("active", tiles.vector(access.mask, ends[0])) if access.mask else "-1"
            adjacent = bits("adjacent", lanes.compare("eq", types.i64, way, neighbours))
            uniform = bits("uniform", lanes.compare("eq", types.i64, way, lanes.splat("0", types.i64)))
            for word, which in (
                (self.adjacent, f"{even} & {active} & {adjacent}"),
                (self.uniform, f"{even} & {active} & {uniform}"),
                (self.strided, f"{even} & {active} & ~({adjacent} | {uniform})"),
                (self.inactive, f"{even} & ~{active}"),
                (self.uneven, f"~{even}"),
            ):
                code.line(f"{word} |= ({present} & {which}) << {k};")

    @contextlib.contextmanager
    def each(self, which: str) -> Iterator[tuple[str, Index]]:
        """Opens a loop over some of the pieces, and gives each one's number in the batch and its first lane."""
        k = self.code.fresh("k")
        with self.code.block(f"EACH_BIT({k}, {which})"):
            yield k, Index(f"({self.first} + ({k} << {self.shift}))", self.code.level)

    def vectors(self, first: Index) -> Iterator[Index]:
        """Opens a loop over the vectors of a piece."""
        with self.code.loop("j", self.size, self.access.tiles.width) as j:
            yield Index(f"({first.code} + {j})", self.code.level, "W")


def lanes_in_pieces(access: RowAccess) -> int:
    return access.extent - access.extent % SHORTEST_PIECE if access.has_pieces else 0


@contextlib.contextmanager
def each_batch(access: RowAccess, row: Position, shift: str, table: str = "") -> Iterator[Pieces]:
    """Opens a loop over a row's pieces, and enters each one's first address in `table`."""
    code, whole, j = access.code, lanes_in_pieces(access), access.code.fresh("j")
    with code.block(f"for (int64_t {j} = 0; {j} < {whole}; {j} += {_BATCH} << {shift})"):
        pieces = Pieces(access, shift, j)
        count = code.declare("int32_t", "count", f"lanes_below(0, ({whole} - {j}) >> {shift}, 0, {_BATCH})")
        pieces.classify(row, count, table)
        yield pieces
