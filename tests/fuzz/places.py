"""Random offsets for the lanes of a tile, with their masks. A place can be used on any array."""

import functools
import math
from dataclasses import dataclass, replace

from tests.fuzz import masks
from tests.fuzz.indices import Index, lanes_are_distinct
from tests.fuzz.masks import Line, dividend, divisor, some_value

_LARGEST_REACH = 1 << 19


@dataclass(frozen=True, eq=False)
class Place:
    shape: tuple
    terms: tuple  # whose sum is the offset
    mask: Index | None
    lines: tuple  # what another mask can be about

    @functools.cached_property
    def offsets(self):
        return sum(self.terms, Index.of(0))

    @property
    def active(self):
        return self.mask.values if self.mask else True

    @functools.cached_property
    def is_distinct(self):
        return lanes_are_distinct(self.offsets.values, self.active)

    def masked(self, mask):
        return replace(self, mask=self.mask & mask if self.mask else mask)


def shift(d, extent):
    """Less than a tile, so that the two overlap."""
    size = d.rng.choice([1, 1, 2, 3, 8, 16, extent // 2, extent - 1, d.rng.randrange(extent)]) % extent or 1
    return -size if d.sometimes("negative shift", 0.25) else size


def step(d, extent):
    return d.do({
        "step of a tile": (3, lambda: extent),
        "step of less than a tile": (2, lambda: shift(d, extent)),
        "step back by a tile": (0.3, lambda: -extent),
    })  # fmt: skip


class Layout:
    """Hands each program id to one axis, and leaves the rest to tell whole tiles apart."""

    def __init__(self, d):
        self.d, self.ids = d, d.program_ids[d.unit > 1 :]
        if self.ids and self.ids[0].high > 2 and d.sometimes("program id split by // and %", 0.2):
            width = d.number(d.rng.randint(2, self.ids[0].high), "divisor")
            self.ids[:1] = self.ids[0] // width, self.ids[0] % width
        d.rng.shuffle(self.ids)

    def origin(self, extent):
        """Where a tile starts along one axis."""
        d, start = self.d, Index.of(0)
        if self.ids and d.sometimes("programs along an axis", 0.5):
            size = step(d, extent) if d.sometimes("odd step between programs", 0.15) else extent
            start += self.ids.pop() * (d.number(size, "step") if d.rng.random() < 0.2 else size)
        for loop in d.loops:
            if d.sometimes("iterations along an axis", 0.4):
                start += loop.position * d.number(step(d, extent), "step")
        return start + d.do({
            "no offset": (8, lambda: 0),
            "offset": (2, lambda: d.number(d.rng.choice([1, 2, 3, 16, 21]), "offset")),
            "negative offset": (1.5, lambda: d.number(-d.rng.choice([1, 2, 3, 16, extent]), "offset")),
            "loaded offset": (0.4, lambda: d.looked_up(d.pid)),
        })  # fmt: skip

    def strides(self, extents):
        """For axes that hold so many elements, and then the offset that the remaining program ids give."""
        d, order = self.d, list(reversed(range(len(extents))))
        if len(order) > 1 and d.sometimes("transposed", 0.25):
            order = d.rng.choice([order[::-1], order[1:] + order[:1]])
        sizes = {"stride 1": 14, "stride 2": 1.2, "stride 3": 1, "stride -1": 1.2, "stride -2": 0.3}
        size = int(d.choose(sizes | {"stride 0": 0.4, "stride 7": 0.4}).split()[1]) * d.unit
        strides, reach = {}, d.unit
        for axis in order:
            is_plain = size == 1 and not d.sometimes("run-time stride of 1", 0.12)
            strides[axis] = Index.of(1) if is_plain else d.number(size, "stride")
            reach = max(reach, abs(size) * extents[axis])
            size = reach if axis == order[-1] else self._row_stride(reach)
        start = d.program_ids[0] if d.unit > 1 else Index.of(0)
        for pid in self.ids:
            if not d.sometimes("tile that programs share", 0.12):
                start += pid * d.number(reach, "program step")
                reach *= pid.high + 1
        return [strides[axis] for axis in range(len(extents))], start

    def _row_stride(self, width):
        return self.d.do({
            "packed rows": (10, lambda: width),
            "padded rows": (4, lambda: width + self.d.rng.choice([1, 3, 16]) * self.d.unit),
            "rows in reverse": (0.7, lambda: -width),
            "overlapping rows": (0.7, lambda: self.d.rng.choice([1, width // 2 + 1])),
            "one row repeated": (0.4, lambda: 0),
        })  # fmt: skip


def _split(d, flat):
    """A flat index as the coordinates of another layout."""
    flat, extent = dividend(d, flat), flat.high - flat.low + 1
    width = divisor(d, min(extent, 64))
    row, column, rows = flat // width, flat % width, extent // max(abs(width.high), 1) + 1
    padding = d.rng.choice([0, 1, 5])

    def three_ways():
        height = divisor(d, min(rows, 8))
        middle = row % height * d.number(abs(width.high), "stride")
        return row // height * d.number(abs(width.high * height.high) + 3, "stride") + middle + column

    return d.do({
        "quotient": (2, lambda: row),
        "remainder": (2, lambda: column),
        "remainder by subtraction": (0.5, lambda: flat - row * width),
        "quotient and remainder": (3, lambda: row * d.number(abs(width.high) + padding, "stride") + column),
        "quotient and remainder, transposed": (1.5, lambda: column * d.number(rows, "stride") + row),
        "split three ways": (1.5, three_ways),
        "split by shift and mask": (0.7, lambda: (flat >> 2) * d.rng.choice([0, 4, 6]) + (flat & 3)),
    })  # fmt: skip


def _coordinate(d, index, extent):
    def limit():
        return d.number(some_value(d, index), "limit")

    def wrapped():
        return dividend(d, index) % d.number(
            max(d.rng.choice([extent, index.high, some_value(d, index)]), 1), "divisor"
        )

    return d.do({
        "affine": (20, lambda: index),
        "reversed": (1, lambda: d.number(index.high, "offset") - index),
        "split by // and %": (4, lambda: _split(d, index)),
        "wrapped by %": (2, wrapped),
        "index vector": (2, lambda: d.looked_up(index, d.rng.choice(["permutation", "indices"]))),
        "paged": (0.6, lambda: d.looked_up((index - index.low) // 4, "permutation") * 4 + (index - index.low) % 4),
        "clamped": (0.7, lambda: index.call(d.rng.choice(["minimum", "maximum"]), limit())),
        "selected": (0.4, lambda: (index < limit()).call("where", index, 0)),
        "swizzled": (0.4, lambda: index ^ d.rng.choice([1, 3, 8])),
        "wrapped by a cast": (0.3, lambda: (index + 120).to(d.rng.choice(["int8", "uint8"])).to("int32")),
    })  # fmt: skip


def edge(d, index):
    """An extent for the tensor, which usually ends inside the last tile."""
    return max(d.rng.choice([index.high + 1, index.high, index.high - 2, some_value(d, index) + 1]), 1)


def _new_place(d, shape):
    layout, lines, coordinates, extents, conditions = Layout(d), [], [], [], []
    for axis, extent in enumerate(shape):
        lanes = Index.lanes(
            extent, d.rng.choice([1, 5, 16]) if d.sometimes("arange from above 0", 0.05) else 0
        )
        index = layout.origin(extent) + (lanes.to("int64") if d.sometimes("int64 lanes", 0.12) else lanes)
        index = d.named("i", index)
        coordinate = _coordinate(d, index, extent)
        coordinate = coordinate if coordinate is index else d.named("i", coordinate)
        line = Line(coordinate, axis, len(shape))
        lines += [line, replace(line, index=index), replace(line, index=d.rng.choice([index, lanes]))]
        coordinates.append(line.spread())
        extents.append(coordinate.high - coordinate.low + 1)
        if d.allows("mask") and d.sometimes("edge of the tensor", 0.3):
            extents[-1] = edge(d, coordinate)
            conditions.append(line.spread(coordinate < d.number(extents[-1], "limit")))
            conditions += [line.spread() >= 0] * (coordinate.low < 0)
    strides, start = layout.strides(extents)
    terms = [start, *(coordinate * stride for coordinate, stride in zip(coordinates, strides))]
    if len(shape) > 1 and d.sometimes("whole tile split by // and %", 0.06):
        terms = [start, _split(d, d.named("i", sum(terms[2:], terms[1])))]
    if not shape:
        terms.append(layout.origin(1) * d.unit)
    if d.rng.random() < 0.6:
        terms = [d.named("at", sum(terms[1:], terms[0]))]
    if d.sometimes("mask", 0.4):
        conditions.append(masks.mask(d, lines))
    mask = d.named("m", functools.reduce(Index.__and__, conditions)) if conditions else None
    return Place(shape, tuple(terms), mask, tuple(lines))


def _moved(d, earlier):
    distance = d.number(shift(d, math.prod(earlier.shape)) * d.unit, "offset")
    if d.loops and d.rng.random() < 0.7:
        distance = d.rng.choice(d.loops).position * distance
    return replace(earlier, terms=(*earlier.terms, distance))


def place(d, shape, distinct):
    """With `distinct`, no two active lanes have the same offset."""

    def is_good(made):
        return made.offsets.high - made.offsets.low < _LARGEST_REACH and (not distinct or made.is_distinct)

    earlier = d.pick(lambda other: other.shape == shape and is_good(other), Place)
    choices = {
        "new place": (4, lambda: _new_place(d, shape)),
        "earlier place": (5 * bool(earlier), lambda: earlier),
        "earlier place, shifted": ((3 if d.loops else 1.5) * bool(earlier), lambda: _moved(d, earlier)),
        "earlier place, masked": (
            bool(earlier) * d.allows("mask"),
            lambda: earlier.masked(d.named("m", masks.mask(d, earlier.lines))),
        ),
    }
    made = d.until(lambda: d.do(choices), is_good)
    d.scope.known += [made] * (made is not earlier)
    return made
