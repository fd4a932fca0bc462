"""Random ways to reach an array: pointer tiles, block pointers and tensor descriptors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tests.fuzz import masks, places
from tests.fuzz.draft import Storage
from tests.fuzz.indices import Index, lanes_are_distinct
from tests.fuzz.program import FLOATS


@dataclass(frozen=True, eq=False)
class Access:
    storage: Storage
    shape: tuple
    offsets: np.ndarray  # from the storage's first argument
    active: np.ndarray  # the lanes that may be on
    pointer: str
    mask: str = ""  # of a pointer tile
    lines: tuple = ()  # what another mask on it can be about
    checked: tuple | None = None  # the axes of a block pointer or a descriptor that have bounds
    corner: str = ""  # of a descriptor's block
    padding: str = "zero"

    @property
    def is_distinct(self):
        return lanes_are_distinct(self.offsets, self.active)

    @property
    def is_tile(self):
        return self.checked is None

    def masked(self, mask, active=True):
        return replace(self, mask=f"{self.mask} & {mask}" if self.mask else mask, active=self.active & active)

    def call(self, operation, *operands, **keywords):
        self.storage.touches.append((self.offsets, self.active))
        if self.corner:
            return f"{self.pointer}.{operation}({', '.join([self.corner, *operands])})"
        if self.checked:
            keywords["boundary_check"] = self.checked
            keywords |= {"padding_option": repr(self.padding)} if operation == "load" else {}
        keywords = ({"mask": self.mask} if self.mask else {}) | keywords
        arguments = [self.pointer, *operands, *(f"{name}={value}" for name, value in keywords.items())]
        return f"tl.{operation}({', '.join(arguments)})"


def _listed(indices):
    return f"[{', '.join(map(str, indices))}]"


def _view(d, storage):
    name = d.rng.choice(list(storage.shifts))
    return Index(name, Index.of(storage.shifts[name]).values)


def pointer_tile(d, storage, shape, distinct):
    place = places.place(d, shape, distinct)
    pointer = sum(place.terms, _view(d, storage))
    mask = place.mask.text if place.mask else ""
    return Access(storage, shape, pointer.values, place.active, pointer.text, mask, place.lines)


def packed(d, storage, shape):
    """A tile for each program and iteration, so that no value is hidden."""
    tile, count = d.pid if math.prod(d.grid) > 1 else Index.of(0), math.prod(d.grid)
    for loop in d.loops:
        tile, count = (
            tile + (loop.position - loop.position.low) * count,
            count * (loop.position.high - loop.position.low + 1),
        )
    pointer = _view(d, storage) + tile * math.prod(shape)
    for axis, extent in enumerate(shape):
        pointer += Index.lanes(extent).spread(axis, len(shape)) * math.prod(shape[axis + 1 :])
    return Access(storage, shape, pointer.values, True, pointer.text)


def _moving_pointer_tile(d, storage, shape, distinct):
    """The line that moves it, and a function from how often that has run to the access."""
    first, name = pointer_tile(d, storage, shape, distinct), d.fresh("p")
    step = d.number(places.step(d, math.prod(shape)) * d.unit, "step")
    d.emit(f"{name} = {first.pointer}")
    return f"{name} += {step}", lambda n: replace(
        first, pointer=name, offsets=first.offsets + n * step.values
    )


class _Window:
    """A block of a strided tensor."""

    def __init__(self, d, storage, shape, distinct, checked):
        layout, rank = places.Layout(d), len(shape)
        self.corner = [layout.origin(extent) for extent in shape]
        self.lanes = [Index.lanes(extent).spread(axis, rank) for axis, extent in enumerate(shape)]
        lines = [start + lanes for start, lanes in zip(self.corner, self.lanes)]
        self.extents = [places.edge(d, line) + d.rng.choice([0, 0, n]) for line, n in zip(lines, shape)]
        spans = [self.extents[k] if k in checked else x.high - x.low + 1 for k, x in enumerate(lines)]
        most = math.prod(lanes.values < span for lanes, span in zip(self.lanes, spans))

        def is_good(made):
            offsets = sum(lanes.values * stride.values for lanes, stride in zip(self.lanes, made[0]))
            return not distinct or lanes_are_distinct(offsets, most)

        self.strides, start = d.until(lambda: layout.strides(spans), is_good)
        self.base = _view(d, storage) + start
        padding = "nan" if storage.dtype in FLOATS and d.sometimes("NaN padding", 0.3) else "zero"
        self.access = Access(storage, shape, None, True, d.fresh("p"), checked=checked, padding=padding)
        sizes = _listed(d.number(extent, "limit") for extent in self.extents)
        self.tensor = f"{self.base}, {sizes}, {_listed(self.strides)}"

    def moved(self, distances):
        offsets, active = self.base.values, True
        for axis, (start, distance) in enumerate(zip(self.corner, distances)):
            line = start.values + distance + self.lanes[axis].values
            offsets = offsets + line * self.strides[axis].values
            if axis in self.access.checked:
                active = active & (line >= 0) & (line < self.extents[axis])
        return replace(self.access, offsets=offsets, active=active)


def _moving_block_pointer(d, storage, shape, distinct):
    axes = range(len(shape))
    checked = tuple(axis for axis in axes if d.allows("mask") and d.rng.random() < 0.65)
    d.forms.append(f"boundary_check={checked}")
    window, along = _Window(d, storage, shape, distinct, checked), d.rng.choice(axes)
    name, order = window.access.pointer, tuple(d.rng.sample(axes, len(axes)))
    d.emit(f"{name} = tl.make_block_ptr({window.tensor}, {_listed(window.corner)}, {shape}, {order})")
    steps = [
        d.number(places.step(d, n), "step") if axis == along or d.rng.random() < 0.2 else Index.of(0)
        for axis, n in enumerate(shape)
    ]
    line = f"{name} = tl.advance({name}, {_listed(steps)})"
    return line, lambda n: window.moved([n * step.values for step in steps])


def _descriptor(d, storage, shape, distinct):
    window = _Window(d, storage, shape, distinct, tuple(range(len(shape))))
    access = replace(window.moved([0] * len(shape)), corner=_listed(window.corner))
    d.emit(
        f"{access.pointer} = tl.make_tensor_descriptor({window.tensor}, {list(shape)}, {access.padding!r})"
    )
    return access


def _advanced(d, start):
    def in_loop(is_conditional):
        loop = d.loops[0]
        with d.before_loop():
            line, after = start()
        if not is_conditional:
            loop.ending.append(line)
            loop.results.append(after(loop.trips))
            return after(loop.iteration)
        taken = masks.scalar_condition(d)
        loop.ending.append(f"if {taken}:\n    {line}")
        steps = np.broadcast_arrays(taken.values, loop.iteration)[0].astype(int)
        return after(np.cumsum(steps, len(d.loops)) - steps)

    def here(is_conditional):
        (line, after), taken = start(), masks.scalar_condition(d)
        d.emit(f"if {taken}:\n    {line}" if is_conditional else line)
        return after(taken.values if is_conditional else 1)

    return d.do({
        "advanced in a loop": (12 * bool(d.loops), lambda: in_loop(False)),
        "advanced in some iterations": (2 * bool(d.loops), lambda: in_loop(True)),
        "advanced in a branch": (1, lambda: here(True)),
        "advanced once": (0.5, lambda: here(False)),
    })  # fmt: skip


def access(d, storage, shape, distinct, blocks=True):
    """With `distinct`, no two active lanes have the same address."""
    given = d, storage, shape, distinct
    earlier = d.pick(lambda x: x.storage is storage and x.shape == shape and (blocks or x.is_tile), Access)
    reusable = earlier is not None and (not distinct or earlier.is_distinct)
    blocks, moving = blocks and bool(shape), 4 if d.loops else 0.6
    made = d.do({
        "pointer tile": (12, lambda: pointer_tile(*given)),
        "earlier access": (10 * reusable, lambda: earlier),
        "moving pointer tile": (moving, lambda: _advanced(d, lambda: _moving_pointer_tile(*given))),
        "block pointer": (1.5 * blocks, lambda: _moving_block_pointer(*given)[1](0)),
        "moving block pointer": (moving * blocks / 2, lambda: _advanced(d, lambda: _moving_block_pointer(*given))),
        "tensor descriptor": (1.2 * blocks * d.allows("mask"), lambda: _descriptor(*given)),
    })  # fmt: skip
    d.scope.known.append(made)
    if made.is_tile and d.allows("mask") and d.loops and d.sometimes("mask made in the loop", 0.2):
        mask = masks.mask(d, made.lines)
        return made.masked(mask.text, mask.values)
    return made
