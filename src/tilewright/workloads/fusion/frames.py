"""Computes a guest's values at given coordinates, in the function that is being built.

A value made here is a scalar, or has the frame's rank and extent 1 along the axes that it does not vary along.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.analysis.affine import Affine, Lanes
from tilewright.analysis.flow import feeding
from tilewright.analysis.lanes import long_axes, regroups, source_position
from tilewright.analysis.masks import Comparison, conditions_of
from tilewright.ir import Block, ElementType, Op, Value, constant_of, types
from tilewright.workloads.fusion.guests import Guest, Position
from tilewright.workloads.fusion.launches import NotFused
from tilewright.workloads.fusion.merging import STAGE, Merger

_FREE = 1 << 20  # plus an extent: the coordinate of a reduction along an axis that the link does not have
_LARGEST_ROWS = 1 << 14  # lanes


def summed(b: Merger, terms: Iterable[Sequence[Value]], dtype: ElementType) -> Value:
    """A sum of products. Uniform ones come first, which keeps their sum a scalar."""
    total = b.const(0, dtype)
    for factors in sorted(terms, key=lambda factors: max(x.type.size for x in factors)):
        product = b.const(1, dtype)
        for factor in sorted(factors, key=lambda x: x.type.size):
            product = b.lanewise("mul", product, b.cast(factor, dtype))
        total = b.lanewise("add", total, product)
    return total


def line(b: Merger, shape: Sequence[int], axis: int) -> Value:
    return b.reshape(b.arange(shape[axis]), [n if k == axis else 1 for k, n in enumerate(shape)])


@dataclass
class Frame:
    b: Merger
    guest: Guest
    params: Mapping[Value, Value]
    stages: Mapping[Op, int]
    shape: tuple[int, ...]
    coordinates: Mapping[int, Value]
    guards: Mapping[int, Value]  # for each coordinate, where it lies in the box
    rows: Mapping[int, int]  # for the coordinates that a tile has all of, as the guest's has: the axis
    live: Value | None = None  # the lanes that matter, all of which lie in the box
    links: Mapping[Op, Value] = field(default_factory=dict)  # loads whose values the host has
    undivided: tuple[tuple[int, ...], Value] | None = None  # strides, and the offset that they give
    known: dict[tuple[Value, Position], Value] = field(default_factory=dict)

    def _refuse(self, reason: str) -> NotFused:
        return NotFused(f"{self.guest.launch.function.name} cannot be re-blocked: {reason}")

    def at(self, value: Value, position: Position) -> Value:
        position = tuple(k if extent > 1 else None for k, extent in zip(position, value.shape))
        if (value, position) not in self.known:
            made = self._compute(value, position)
            made.name = made.name or value.name
            self.known[value, position] = made
        return self.known[value, position]

    def _compute(self, value: Value, position: Position) -> Value:
        b, op = self.b, value.op
        if op is None:
            return self.params[value]
        for k, c in enumerate(self.guest.coordinates):
            if c.scalar is value and c.axis is None:
                return b.cast(self.coordinates[k], value.dtype)
        if op.name == "const":
            return b.value("const", **op.attrs)
        is_offset = value.dtype.is_ptr() or value.dtype.kind == "int"
        if is_offset and (form := self.guest.forms[value]) != Affine.opaque(value):
            return self._from_form(form, position, value.dtype)
        if op.traits.asks_grid or any(c.scalar is value for c in self.guest.coordinates):
            extent = self.guest.launch.grid[op.attrs["axis"]] if op.traits.asks_grid else 0
            if op.name == "num_programs":
                return b.number(f"programs_{op.attrs['axis']}", extent, types.i32, by_alignment=False)
            if extent > 1 or any(c.scalar is value for c in self.guest.coordinates):
                raise self._refuse("a value depends on how its programs share the work")
            return b.const(0, types.i32)
        if op.traits.layout and not regroups(op):
            return self.at(op.operands[0], tuple(source_position(op, position, None)))
        if op.name == "load":
            return self._load(op, position)
        if op.traits.reduces or op.traits.scans:
            return self._along_row(value, op, position)
        if not op.traits.elementwise and op.name != "libdevice":
            raise self._refuse(f"it has a `{op.name}`")
        if (sides := Comparison.of(value)) and not self._is_movable(sides.low, position):
            difference = self.guest.forms[sides.high] - self.guest.forms[sides.low]
            slack = self._from_form(difference, position, types.i64)
            return b.binary("ge" if sides.inclusive else "gt", slack, 0)
        return b.lanewise(op.name, *(self.at(x, position) for x in op.operands), **op.attrs)

    def _is_movable(self, value: Value, position: Position) -> bool:
        return self.guest.in_coordinates(self.guest.forms[value], position) is not None

    def _from_form(self, form: Affine, position: Position, dtype: ElementType) -> Value:
        if (reduced := self.guest.in_coordinates(form, position)) is None:
            raise self._refuse("a value depends on how its programs share the work")
        b, counting = self.b, dtype if not dtype.is_ptr() else self.b.index_type
        base, offset = reduced.without_base()
        terms = [
            [b.const(n, counting), *(self.at(x, ()) for x in scalars), *self._lanes(lanes, position)]
            for (scalars, lanes), n in offset.terms.items()
        ]
        if dtype.is_ptr() and (base is None or base.op):
            raise self._refuse("it chooses or loads a pointer")
        layout = self.guest.layout(form.without_base()[1], position) if base and self.undivided else None
        if layout and self.undivided and layout.strides == self.undivided[0]:
            terms = [[self.undivided[1]], *[[b.number("start", layout.start)]] * bool(layout.start)]
        total = summed(b, terms, counting)
        return b.lanewise("addptr", self.params[base], total) if base else total

    def _lanes(self, lanes: Lanes | None, position: Position) -> list[Value]:
        if lanes is None:
            return []
        own = tuple(None if axis is None else position[axis] for axis in lanes.axes)
        return [self.at(lanes.tile, own) if lanes.tile else self.coordinates[own[0] or 0]]

    def _conditions(self, access: Op, position: Position) -> list[Value]:
        """Those of its mask that the box does not imply. A row's lanes beyond the box have a part in its reductions."""
        found = []
        for c in conditions_of(access.mask, self.guest.forms) if access.mask else ():
            on_row = any(k in self.rows and c.varies_along(axis) for axis, k in enumerate(position))
            if on_row or c.slack is None or not self.guest.always_holds(c.slack, position):
                found.append(self.at(c.value, tuple(c.position(position, None))))
        return found

    def _guards(self, shape: tuple[int, ...]) -> list[Value]:
        """For an access of this shape. A coordinate that it is too narrow for has no part in its address."""
        if self.live and not self.rows and shape == self.shape:
            return [self.live]
        axes = set(long_axes(shape))
        return [
            g for k, g in self.guards.items() if k not in self.rows and axes.issuperset(long_axes(g.shape))
        ]

    def _load(self, op: Op, position: Position) -> Value:
        b, conditions = self.b, self._conditions(op, position)
        other = self.at(op.other, position) if op.other else b.const(0, op.result.dtype)
        if op in self.links:
            if position != self.guest.position:
                raise self._refuse("it rearranges what it reads")
            return b.lanewise("select", b.all_of(conditions), self.links[op], other)
        if self.rows and not feeding(Block(), op.operands[:2], lambda x: x.operands).isdisjoint(
            x.result for x in self.links
        ):
            raise self._refuse("it gathers by what it reads, beside a reduction")
        pointer, mask, _ = b.common([self.at(op.pointer, position), b.all_of(conditions), other])
        mask = b.all_of([*conditions, *self._guards(pointer.shape)])
        operands = [pointer] if constant_of(mask) is True else [pointer, mask, other]
        return b.lanewise("load", *operands, **op.attrs, **{STAGE: self.stages[op]})

    def _along_row(self, value: Value, op: Op, position: Position) -> Value:
        axis, shape = op.attrs["axis"], op.operands[0].shape
        if shape[axis] == 1 and not op.regions:
            return self.at(
                op.operands[0], position if op.traits.scans else (*position[:axis], None, *position[axis:])
            )
        k = position[axis] if op.traits.scans else self._row_for(shape[axis], position)
        whole = position if op.traits.scans else (*position[:axis], k, *position[axis:])
        if k not in self.rows:
            if op.traits.scans or self.links or k is None or self._is_blocked(k):
                raise self._refuse("it needs whole rows")
            frame, back = self._with_row(k, shape[axis], position)
            return back(frame.at(value, position))
        b, along = self.b, self.rows[k or 0]
        given = b.common([*(self.at(x, whole) for x in op.operands), line(b, self.shape, along)])[:-1]
        inner = {v for region in op.regions for v in region.params} | {
            v for o in op.walk() for v in o.results
        }
        for outer in {x for o in list(op.walk())[1:] for x in o.operands} - inner:
            b.new[outer] = self.at(outer, ())
        results = b.rewrite(replace(op, attrs=op.attrs | {"axis": along}), given)
        kept = [1 if op.traits.reduces and a == along else n for a, n in enumerate(given[0].shape)]
        for old, new in zip(op.results, results):
            self.known[old, position] = b.reshape(new, kept if max(kept) > 1 else ())
        return self.known[value, position]

    def _is_blocked(self, k: int) -> bool:
        return k < _FREE and self.guest.coordinates[k].scalar is not None

    def _row_for(self, extent: int, position: Position) -> int:
        own = (k for k, c in enumerate(self.guest.coordinates) if c.axis is not None and c.extent == extent)
        return next(
            k for k in itertools.chain(own, itertools.count(_FREE + extent, _FREE)) if k not in position
        )

    def _with_row(self, k: int, extent: int, position: Position) -> tuple[Frame, Callable[[Value], Value]]:
        """A frame with one whole row for each of this one's, and the way back for a value of each row."""
        b = self.b
        others = [j for j, c in enumerate(self.guest.coordinates) if j in position or c.axis is None]
        if any(j is not None and (j in self.rows or j not in others) for j in position):
            raise self._refuse("it reduces along several axes")
        given = b.common([b.const(0, types.i32), *(self.coordinates[j] for j in others)])[0]
        if len(long_axes(given.shape)) > 1:
            raise self._refuse("each lane would need a row of its own")
        count = given.type.size
        if count > 1 and count * extent > _LARGEST_ROWS:
            raise self._refuse(f"{count} of its rows make too large a tile")
        shape = (count, extent) if count > 1 else (extent,)

        def column(x: Value) -> Value:
            return b.reshape(x, (count, 1) if x.type.size > 1 else ())

        frame = Frame(
            b, self.guest, self.params, self.stages, shape,
            {j: column(self.coordinates[j]) for j in others} | {k: line(b, shape, len(shape) - 1)},
            {j: column(self.guards[j]) for j in others}, {k: len(shape) - 1},
        )  # fmt: skip
        return frame, lambda x: b.reshape(x, given.shape) if x.shape else x

    def prepare_store(self, store: Op) -> list[Value]:
        """Its operands. All stores are prepared before one is made, as they may overwrite what others need."""
        shape, problem = store.pointer.shape, self._refuse("a store has other lanes than the shared array")
        lanes = [k for k in self.guest.position if k is not None]
        for chosen in itertools.permutations(lanes, len(long_axes(shape))):
            position: Position = tuple(map(dict(zip(long_axes(shape), chosen)).get, range(len(shape))))
            fits = all(k is None or self.guest.coordinates[k].extent == n for k, n in zip(position, shape))
            missing = set(lanes) - set(chosen)
            if store is self.guest.link and position != self.guest.position:
                continue
            if fits and missing <= set(self.rows) and self.guest.stays_inside(store, position):
                try:
                    return self._store_operands(store, position, [self.rows[k] for k in missing])
                except NotFused as refusal:
                    problem = refusal
        raise problem

    def _store_operands(self, store: Op, position: Position, reduced: Sequence[int]) -> list[Value]:
        b = self.b
        shape = [1 if axis in reduced else n for axis, n in enumerate(self.shape)]
        live = self.live or b.const(True, types.i1)
        for axis in reduced if self.live else ():
            kept = [1 if a == axis else n for a, n in enumerate(live.shape)]
            some = b.value("reduce", b.cast(live, types.i32), kind="max", axis=axis)
            live = b.reshape(b.binary("ne", some, 0), kept if max(kept) > 1 else ())
        given = [self.at(x, position) for x in store.operands[:2]]
        mask = b.all_of([live, *self._conditions(store, position)])
        given += [] if constant_of(mask) is True else [mask]
        return [
            b.broadcast(x, shape if max(shape, default=1) > 1 or x.shape else ()) for x in b.common(given)
        ]
