"""Gives each tile a place in the threads' registers, and each group of consumers its share of the rows.

Places are asked for by the ops that have effects, and passed back to where tiles come from. A tile that is wanted
in two places is computed twice, so that no data moves between threads. The result has no transposes and no axes of
extent 1 but those of broadcasts, and its sources of tiles carry a `layout`, from which Gluon infers the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.flow import closure, slot_owners
from tilewright.analysis.lanes import axis_mapping, long_axes, regroups
from tilewright.backends.gpu.hopper.ops import Face, NotSpecialized
from tilewright.ir import Block, Function, Op, OpBuilder, Rewriter, TileType, Value, types


class Layout(NamedTuple):
    """How a matrix is dealt out to one role's threads."""

    text: str  # in Gluon
    shares: int = 1  # the groups among which its rows are divided
    abreast: int = 1  # and those among which its columns are


def of_products(groups: int, abreast: int = 1) -> Layout:
    return Layout("MMA", groups, abreast)


def blocked(warps: int, extent: int, vector: int = 1, fast: int = 1, shares: int = 1) -> Layout:
    """Threads lie along the dimension `fast`, of this extent, and take `vector` lanes each."""
    along = min(32, max(extent // vector, 1))
    lists = ([1, vector], [32 // along, along], [warps, 1], [1, 0])
    return Layout(f"tl.BlockedLayout({', '.join(str(x[:: 1 if fast else -1]) for x in lists)})", shares)


class Place(NamedTuple):
    layout: Layout | None = None
    dims: tuple[int, ...] = ()  # the layout's dimension for each long axis of the tile

    def keeping(self, dims: Sequence[int]) -> Place:
        layout = self.layout if 1 in dims or not self.layout else self.layout._replace(abreast=1)
        return Place(layout, tuple(dims)) if dims else SCALAR

    @property
    def text(self) -> str:
        assert self.layout
        return (
            self.layout.text
            if len(self.dims) == 2
            else f"tl.SliceLayout({1 - self.dims[0]}, {self.layout.text})"
        )


SCALAR = Place()
_LANEWISE = ("mma.left", "libdevice", "ptx")
Wanted = tuple[Value, Place]


def place_tiles(function: Function, warps: int, groups: int) -> Function:
    """Takes ops with effects that have a `place`, or only scalars."""
    return _Placer(function, warps, groups).run()


class _Placer:
    def __init__(self, function: Function, warps: int, groups: int) -> None:
        self.function, self.warps, self.groups = function, warps, groups
        self.owners = slot_owners(function.body)
        roots = [(x, SCALAR) for op in function.walk() if op.traits.control for x in op.steering]
        for op in (op for op in function.walk() if not op.regions and op.has_effects):
            roots += self._inputs(op, op.attrs.get("place", SCALAR))
        self.places: dict[Value, list[Place]] = defaultdict(list)
        for value, place in closure(roots, self._sources):
            self.places[value].append(place)
        for places in self.places.values():
            places.sort(key=repr)
        self.b = OpBuilder(Block())
        self.new: dict[Wanted, Value] = {}

    def _sources(self, wanted: Wanted) -> list[Wanted]:
        value, place = wanted
        if value in self.owners:
            op, k = self.owners[value]
            return [(x, place) for part in op.slots[k] for x in part]
        return self._inputs(value.op, place) if value.op else []

    def _inputs(self, op: Op, place: Place) -> list[Wanted]:
        """Where its operands must be, for its result to be in this place."""
        if any(len(long_axes(x.shape)) > 2 for x in (*op.operands, *op.results)) or regroups(op):
            raise NotSpecialized("this tile is reshaped, or has more than two axes", op.loc)
        if op.traits.layout:
            moves, axes = axis_mapping(op) or {}, long_axes(op.result.shape)
            place = place.keeping([place.dims[axes.index(moves[axis])] for axis in sorted(moves)])
        elif op.traits.reduces or op.traits.scans:
            place = self._before_combining(op, place)
        elif op.name == "relayout":
            place = Place(of_products(self.groups), place.dims)
        elif op.name == "mma":
            if place != Place(of_products(self.groups, op.attrs["right"].abreast), (0, 1)):
                raise NotSpecialized("this product is transposed, or its rows are combined", op.loc)
            left = Place(of_products(self.groups), (0, 1)) if op.operands[1].shape else SCALAR
            return list(zip(op.operands, (place, left, SCALAR)))
        elif not (op.traits.elementwise or op.traits.accesses or op.traits.ordered or op.name in _LANEWISE):
            if any(x.shape for x in op.operands):
                raise NotSpecialized(f"{op.name} is not taken beside a product", op.loc)
        return [(x, place if long_axes(x.shape) else SCALAR) for x in op.operands]

    def _before_combining(self, op: Op, place: Place) -> Place:
        shape, axis = op.operands[0].shape, op.attrs["axis"]
        if shape[axis] == 1:
            return place
        if op.traits.reduces and place == SCALAR:
            return Place(blocked(self.warps, shape[axis]), (1,))
        assert place.layout
        at, dims = long_axes(shape).index(axis), list(place.dims)
        if op.traits.reduces:
            dims.insert(at, 1 - dims[0])
        if (dims[at] == 0 and place.layout.shares > 1) or (op.traits.scans and place.layout.text == "MMA"):
            raise NotSpecialized("this combines the rows of a product, or scans one", op.loc)
        return place.keeping(dims)

    def run(self) -> Function:
        body = self.function.body
        return replace(self.function, body=self._region(body, [(p, SCALAR) for p in body.params], []))

    def _shape(self, value: Value, place: Place) -> tuple[int, ...]:
        extents = dict(zip(place.dims, (value.shape[axis] for axis in long_axes(value.shape))))
        shares = (place.layout.shares, place.layout.abreast) if place.layout else ()
        return tuple(extents[dim] // shares[dim] for dim in sorted(extents))

    def _region(self, block: Block, params: Sequence[Wanted], yields: Sequence[Wanted]) -> Block:
        def build(*values: Value) -> list[Value]:
            self._bind(params, values)
            for op in block.ops:
                self._control(op) if op.traits.control else self._plain(op)
            return [self.new[wanted] for wanted in yields]

        return self.b.region([TileType(v.dtype, self._shape(v, place)) for v, place in params], build)

    def _bind(self, wanted: Sequence[Wanted], values: Sequence[Value]) -> None:
        for (old, place), value in zip(wanted, values, strict=True):
            self.new[old, place] = value
            value.name = value.name or old.name

    def _control(self, op: Op) -> None:
        def spread(values: Sequence[Value]) -> list[Wanted]:
            """With each carried value once for each of its places, after those that lead."""
            lead = len(values) - len(op.results)
            carried = ((v, place) for v, r in zip(values[lead:], op.results) for place in self.places[r])
            return [*((v, SCALAR) for v in values[:lead]), *carried]

        def scalars(values: Sequence[Value]) -> list[Wanted]:
            return [(v, SCALAR) for v in values]

        regions = [
            self._region(
                region,
                spread(region.params) if op.traits.loop else [],
                (spread if region is op.body or not op.traits.loop else scalars)(region.yields),
            )
            for region in op.regions
        ]
        operands = [self.new[wanted] for wanted in (spread if op.traits.loop else scalars)(op.operands)]
        self.b.loc = op.loc
        self._bind(spread(op.results), self.b.append(op.name, operands, regions).results)

    def _own_places(self, op: Op) -> Iterator[Place]:
        if op.has_effects:
            yield op.attrs.get("place", SCALAR)
        else:
            yield from dict.fromkeys(place for result in op.results for place in self.places[result])

    def _plain(self, op: Op) -> None:
        for place in self._own_places(op):
            self.b.loc, inputs = op.loc, self._inputs(op, place)
            results = self._emit(op, place, inputs[0][1] if inputs else SCALAR, [self.new[x] for x in inputs])
            self._bind([(result, place) for result in op.results], results)

    def _emit(self, op: Op, place: Place, source: Place, operands: list[Value]) -> Sequence[Value]:
        b, attrs = self.b, {name: value for name, value in op.attrs.items() if name != "place"}
        if op.traits.layout or op.name == "arange":
            return [self._spread(op, place, source, operands)]
        if op.traits.reduces or op.traits.scans:
            shape, axis = op.operands[0].shape, op.attrs["axis"]
            if shape[axis] == 1:
                return operands
            attrs["axis"] = sorted(source.dims).index(source.dims[long_axes(shape).index(axis)])
        elif op.name in ("shared.read", "relayout"):
            attrs["layout"] = place.text
        if op.name == "shared.read":
            assert place.layout
            shares = place.layout.shares if 0 in place.dims else 1
            attrs["face"] = Face(attrs["face"].tile, place.dims == (1, 0), shares, place.layout.abreast)
        regions = [_copied(region, op) for region in op.regions]
        return b.append(op.name, operands, regions, **attrs).results

    def _spread(self, op: Op, place: Place, source: Place, operands: list[Value]) -> Value:
        b, shape = self.b, self._shape(op.result, place)
        if op.name == "arange":
            start = b.const(op.attrs["start"], types.i32)
            if not shape:
                return start
            if shape != op.result.shape:
                start = b.value("add", start, b.binary("mul", b.value("group"), shape[0]))
            lanes = b.value("arange", start=0, end=shape[0], layout=place.text)
            return b.value("add", lanes, b.value("broadcast", start, shape=shape, layout=place.text))
        (x,) = operands
        if x.shape == shape:
            return x
        if x.shape:
            x = b.reshape(x, (*x.shape, 1) if source.dims == (0,) else (1, *x.shape))
        return b.value("broadcast", x, shape=shape, layout=place.text)


def _copied(region: Block, op: Op) -> Block:
    """A combining function, which has only scalars of its own."""
    return Rewriter().copy_region(region, [p.type for p in region.params])
