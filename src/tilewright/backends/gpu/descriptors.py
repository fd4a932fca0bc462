"""Hands accesses to Triton as tensor descriptors, for kernels that are not warp-specialised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import origin
from tilewright.backends.gpu.block_pointers import whole_view
from tilewright.backends.gpu.boxes import box_of
from tilewright.backends.gpu.coordinates import BoxAddress
from tilewright.backends.gpu.tensor_maps import (
    GRANULE,
    Number,
    Requirement,
    TensorMap,
    divisibility,
    is_fixed,
)
from tilewright.ir import Function, Op, Rewriter, Value, constant_of, types
from tilewright.ir.ops import view_parts
from tilewright.passes import run_passes
from tilewright.passes.carried import carry_offsets
from tilewright.passes.lanes import LaneReader
from tilewright.passes.simplify import simplify
from tilewright.passes.views import expand_views

_OUTSIDE = 1 << 30  # no tensor is longer, so a block from here on lies outside it


def is_through_descriptor(op: Op) -> bool:
    view = op.pointer.made_by("view") if op.traits.accesses else None
    return bool(view and view.attrs.get("descriptor"))


def keep_descriptors(function: Function) -> Function:
    """The author's descriptors become tensor maps, if a launch's arguments decide them."""
    if not any(map(is_through_descriptor, function.walk())):
        return function
    facts = Facts(function)
    found = {op: _own_map(op, facts) for op in function.walk() if is_through_descriptor(op)}
    # TMA is ordered with nothing else, so it takes an array only if it does all the writing and no reading.
    footprint = facts.footprint
    others = (op for op in footprint.accesses if not (found.get(op) and op.traits.writes))
    shared = footprint.written & frozenset().union(*map(footprint.through, others))
    maps = {op: own for op, own in found.items() if own and not footprint.through(op) & shared}
    return simplify(_Keeper(facts, {} if None in shared else maps).run(function))


def _own_map(access: Op, facts: Facts) -> tuple[TensorMap, list[Requirement]] | None:
    view, dtype = whole_view(access), access.pointer.dtype.element_ty
    if view is None or dtype.is_ptr() or dtype.is_bool() or not 2 <= len(view.result.shape) <= 5:
        return None
    shape, strides, offsets = ([facts.forms[x] for x in part] for part in view_parts(view))
    base, block, size = facts.forms[view.operands[0]], view.result.shape, dtype.itemsize
    if strides[-1].constant != 1 or block[-1] * size < GRANULE:
        return None
    aligned = divisibility(offsets[-1], GRANULE, facts, size)
    if aligned.unproved.terms or not all(is_fixed(form, facts) for form in (base, *shape, *strides)):
        return None
    extents = tuple(map(Number.of, shape))
    pads_with_nan = bool(access.other) and repr(constant_of(access.other or access.pointer)) == "nan"
    own = TensorMap(
        dtype, block, Number.of(base, size), extents, tuple(Number.of(s, size) for s in strides[:-1])
    )
    requires = [*aligned.requires, *(Requirement(extent, 1, _OUTSIDE) for extent in extents)]
    if access.traits.writes:
        requires += divisibility(shape[-1], GRANULE, facts, size).requires
        if shape[-1].constant and shape[-1].constant * size % GRANULE:
            return None
    return replace(own, pads_with_nan=pads_with_nan), requires


class _Keeper(Rewriter):
    def __init__(self, facts: Facts, maps: dict[Op, tuple[TensorMap, list[Requirement]]]) -> None:
        super().__init__()
        self.ranges, self.maps = facts.ranges, maps

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.maps:
            marked = replace(op, attrs=op.attrs | {"described": True}) if is_through_descriptor(op) else op
            return self.copy(marked, operands)
        (own, requires), view = self.maps[op], op.pointer.op
        assert view
        offsets = view_parts(view)[2]
        if op.traits.reads:
            at = [self._coordinate(x, types.i32.lowest) for x in offsets]
            return [self.value("tma.load", *at, map=own, requires=requires)]

        def send() -> list[Value]:
            at = [self._coordinate(x, 0) for x in offsets]
            return self.append("tma.store", [operands[1], *at], map=own, requires=requires).results

        # A store may not start before its tensor. If it is a whole number of blocks before, it is all outside.
        is_inside = self.const(True, types.i1)
        for x, extent in zip(offsets, own.box):
            if self.ranges[x].low < 0 and self.ranges.multiple(x) < extent:
                is_inside = self.value("and", is_inside, self.binary("ge", self.new[x], 0))
        return self.branch(is_inside, send, lambda: self.copy(op, operands))

    def _coordinate(self, offset: Value, lowest: int) -> Value:
        x, (low, high) = self.new[offset], self.ranges[offset]
        if low < lowest:
            x = self.value("select", self.binary("lt", x, lowest), self.const(_OUTSIDE, x.dtype), x)
        return self.cast(self.binary("min", x, _OUTSIDE) if high > types.i32.highest else x, types.i32)


def raise_boxes(function: Function, also_pointers: bool) -> Function:
    """Loads that are surely boxes go by TMA: those through a descriptor, and if asked those of a loop's products."""
    if not any("described" in op.attrs or (also_pointers and op.name == "dot") for op in function.walk()):
        return function
    facts = Facts(run_passes(function, expand_views, simplify, carry_offsets, simplify))
    dots = [op for op in facts.function.walk() if op.name == "dot" and also_pointers and _uses_wgmma(op)]
    operands = {origin(x)[0].op for op in dots for x in op.operands[:2]}

    def is_wanted(op: Op) -> bool:
        return "described" in op.attrs or (op in operands and bool(facts.order.loops(op)))

    addresses = dict(_sure_boxes(facts, is_wanted))
    return simplify(_Raiser(addresses).run(facts.function)) if addresses else function


def _uses_wgmma(dot: Op) -> bool:
    """Smaller products were no faster for it."""
    return dot.result.shape[-2] >= 64 and dot.operands[0].dtype.bits <= 16


def _sure_boxes(facts: Facts, is_wanted: Callable[[Op], bool]) -> list[tuple[Op, BoxAddress]]:
    found, written = [], facts.footprint.written
    for op in facts.footprint.accesses:
        names = facts.footprint.through(op)
        if op.name != "load" or not is_wanted(op) or names & written or None in names | written:
            continue
        shape, box = op.result.shape, box_of(op, facts)
        if (
            box is None
            or any(n & (n - 1) for n in shape)
            or op.attrs.get("volatile")
            or op.result.dtype.is_bool()
        ):
            continue
        spans = shape[box.rows.axis], shape[box.columns.axis]
        address = BoxAddress(box, facts, spans, spans)
        if address.is_sure:
            found.append((op, address))
    return found


class _Raiser(Rewriter):
    def __init__(self, addresses: dict[Op, BoxAddress]) -> None:
        super().__init__()
        self.addresses, self.lanes = addresses, LaneReader(self)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if (address := self.addresses.get(op)) is None:
            return self.copy(op, operands)
        at = address.place(self.lanes).coordinates
        tile = self.reshape(
            self.value("tma.load", *at, map=address.map, requires=address.requires), address.spans
        )
        if address.box.rows.axis > address.box.columns.axis:
            tile = self.value("permute", tile, order=(1, 0))
        return [self.reshape(tile, op.result.shape)]
