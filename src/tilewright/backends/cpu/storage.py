"""Where a tile's lanes lie: in the thread's arena, or still in the rows that they were loaded from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.lanes import long_axes
from tilewright.analysis.views import View
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu.shuffles import SHORT_STEPS
from tilewright.ir import TileType
from tilewright.onchip.packing import Interval, extent_of, pack

_ALIGNMENT = 64
_SLACK = 512  # a whole vector may be read where only its first lanes belong to the tile


@dataclass(frozen=True)
class Index:
    """A position along one axis: a C expression that is valid from `level` inwards."""

    code: str
    level: int = 0
    count: str | None = None  # how many lanes run along the axis from there: "W" or fewer; None for one

    def plus(self, offset: int) -> Index:
        return replace(self, code=f"({self.code} + {offset})") if offset else self


ZERO = Index("0")
Position = Sequence[Index]


def lane_axis_of(position: Position) -> int | None:
    return next((axis for axis, index in enumerate(position) if index.count), None)


def moved_to(position: Position, axis: int, index: Index) -> list[Index]:
    return [index if k == axis else other for k, other in enumerate(position)]


def last_long_axis(shape: Sequence[int]) -> int:
    return max((axis for axis, extent in enumerate(shape) if extent > 1), default=len(shape) - 1)


def adjacent_axis(view: View) -> int:
    """The axis along which neighbouring lanes are, or are likeliest to be, neighbours in memory."""
    axes = long_axes(view.shape)[::-1]
    unscaled = [
        lanes for (scalars, lanes), c in view.offset.terms.items() if lanes and not scalars and c == 1
    ]
    candidates = [
        *(a for step in (1, -1) for a in axes if view.offset.constant_stride(a) == step),
        *(a for a in axes if any(a in lanes.axes for lanes in unscaled)),
        *(a for a in axes if view.offset.constant_stride(a) in SHORT_STEPS),
    ]
    return candidates[0] if candidates else last_long_axis(view.shape)


def lane_axis(shape: Sequence[int], width: int, adjacent: int | None = None) -> int:
    """The axis that is adjacent in memory, by default the last; unless it is too short to fill vectors."""
    axis = last_long_axis(shape) if adjacent is None else adjacent
    longer = [other for other, extent in enumerate(shape) if extent >= max(width, 4 * shape[axis])]
    return longer[-1] if longer and shape[axis] <= min(max(SHORT_STEPS), width // 2) else axis


def dense_strides(shape: Sequence[int], inner: int, padding: int = 0) -> tuple[int, ...]:
    """Row-major, but with the axis `inner` innermost."""
    rows = [1 if axis == inner else extent for axis, extent in enumerate(shape)]
    return tuple(
        1 if a == inner else math.prod(rows[a + 1 :]) * (shape[inner] + padding) for a in range(len(shape))
    )


def linear(position: Position, strides: Sequence[int], lane: str = "") -> str:
    """With `lane`, the offset of that lane instead of the first."""
    codes = [f"({index.code} + {lane})" if lane and index.count else index.code for index in position]
    terms = [
        code if stride == 1 else f"{code} * {stride}" for code, stride in zip(codes, strides) if code != "0"
    ]
    return " + ".join(terms) or "0"


@dataclass(frozen=True)
class Dense:
    pointer: str
    type: TileType
    strides: tuple[int, ...]

    @property
    def axis(self) -> int:
        """The axis whose lanes are adjacent."""
        long = [axis for axis, extent in enumerate(self.type.shape) if extent > 1]
        return min(long, key=self.strides.__getitem__, default=len(self.strides) - 1)

    def step_along(self, axis: int) -> int | None:
        return self.strides[axis]

    def lies_along(self, axis: int) -> bool:
        return self.strides[axis] == 1

    def address(self, position: Position, lane: str = "") -> str:
        return f"({self.pointer} + {linear(position, self.strides, lane)})"


@dataclass(frozen=True)
class Rows:
    """A loaded tile, as a table of whole rows. Those that cannot be read in place are copies in `spare`."""

    table: str
    spare: Dense
    axis: int
    step: int = 1  # elements from one lane of a row to the next, in a copy too
    motion: str = ""  # bytes by which the rows move by the next turn of their loop, or the next program
    edge: str = (
        ""  # a vector that starts at this lane or past it is in `spare`, wherever the rest of its row is
    )

    @property
    def type(self) -> TileType:
        return self.spare.type

    @property
    def extent(self) -> int:
        return self.type.shape[self.axis]

    @property
    def span(self) -> int:
        return span_of(self.extent, self.step)

    @property
    def entries(self) -> tuple[str, str]:
        """How many there are, and the bytes that each covers."""
        size = self.type.element.itemsize
        return str(self.type.size // self.extent), str(self.span * size)

    @property
    def bytes_in_place(self) -> str:
        """Of each entry."""
        if not self.edge:
            return self.entries[1]
        return f"({self.edge} < {self.extent} ? {self.edge} + W - 1 : {self.extent}) * {self.type.element.itemsize}"

    @property
    def back(self) -> int:
        """How many of a row's elements lie before its first lane."""
        return self.span - 1 if self.step < 0 else 0

    @property
    def table_strides(self) -> list[int]:
        return [stride // self.span for stride in self.spare.strides]

    def step_along(self, axis: int) -> int | None:
        return self.step if axis == self.axis else None

    def entry(self, position: Position, lane: str = "") -> str:
        return f"{self.table}[{linear(moved_to(position, self.axis, ZERO), self.table_strides, lane)}]"

    def lies_along(self, axis: int) -> bool:
        """Whether each row is one stretch of memory."""
        return self.step_along(axis) == 1 and not self.edge

    def address(self, position: Position, lane: str = "", row: str = "") -> str:
        """`row` is a variable that holds the entry."""
        column = linear([position[self.axis]], [self.step], lane)
        row = row or f"({c_type(self.type.element)} *){self.entry(position, lane)}"
        if self.edge:
            row = f"({column} < {self.edge} ? {row} : {self.spare.address(moved_to(position, self.axis, ZERO), lane)})"
        return f"({row} + {column})"


def span_of(extent: int, step: int) -> int:
    return (extent - 1) * abs(step) + 1


class Arena:
    """Hands out named offsets, and works out their values once every lifetime is known."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._intervals: list[Interval] = []

    def reserve(self, size: int, first: int, last: int) -> str:
        self._intervals.append((first, max(first, last), size))
        return f"(arena + {self._prefix}{len(self._intervals) - 1})"

    def layout(self) -> tuple[list[str], int]:
        """The definitions of the offsets, and the arena's size."""
        offsets = pack(self._intervals, _ALIGNMENT)
        lines = [f"#define {self._prefix}{k} {offset}" for k, offset in enumerate(offsets)]
        return lines, extent_of(self._intervals, offsets) + _SLACK
