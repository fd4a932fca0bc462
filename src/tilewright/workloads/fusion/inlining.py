"""Runs an elementwise or row kernel at the lanes of another: after its stores, or in place of its loads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.analysis.spans import Spans, Unknown
from tilewright.ir import Op, Value, constant_of, types
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.invariants import hoist
from tilewright.workloads.fusion.frames import Frame, line, summed
from tilewright.workloads.fusion.guests import Guest, as_guest, readings
from tilewright.workloads.fusion.hazards import checked
from tilewright.workloads.fusion.launches import Fused, Launch, NotFused
from tilewright.workloads.fusion.merging import STAGE, Merger
from tilewright.workloads.fusion.sites import Index, Site, by_stride, lane_axes, site_of


def as_epilogue(producer: Launch, consumer: Launch) -> Fused:
    """The consumer runs where the producer has just stored what it needs."""
    host, guest = producer.simplified(), as_guest(consumer)
    links = [op for op in guest.accesses if op.traits.reads and stores_into(host, guest, op)]
    if not links:
        raise NotFused("it reads nothing that the other writes")
    for link in links:
        if any(
            op.traits.writes for op in _sharing(guest, guest, link) if guest.facts.order.may_follow(link, op)
        ):
            raise NotFused("it reads back what it has written")
    return _first_reading(guest, links[0], functools.partial(_epilogue, host, links))


def stores_into(host: Launch, guest: Launch, link: Op) -> list[Op]:
    return [op for op in _sharing(host, guest, link) if op.traits.writes]


def _sharing(host: Launch, guest: Launch, link: Op) -> list[Op]:
    """The host's accesses that have bytes in common with the link."""
    return [op for op in host.meeting(guest.place(link)) if host.bytes(op).shared_size(guest.bytes(link))]


def _first_reading(launch: Launch, link: Op, attempt: Callable[[Guest], Fused]) -> Fused:
    refusals = []
    for axes in readings(launch, link):
        try:
            return attempt(Guest(launch, link, axes))
        except NotFused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _takes_each_once(sites: Sequence[Site]) -> bool:
    taken, link = Spans.joined([site.inside for site in sites]), sites[0].guest.launch.bytes(sites[0].link)
    is_plain = all(site.access.name in ("load", "store") for site in sites)
    return is_plain and taken.exact and taken.is_disjoint and taken.covers(link)


def _epilogue(host: Launch, links: Sequence[Op], guest: Guest) -> Fused:
    by_link = [
        [site_of(host, op, guest, link) for op in stores_into(host, guest.launch, link)] for link in links
    ]
    if not all(map(_takes_each_once, by_link)):
        raise NotFused("the producer does not write each element that it reads, and just once")
    inliner = _Inliner(host, guest, host_first=True)
    for site in by_link[0]:
        partners = [next((other for other in sites if _are_alike(site, other)), None) for sites in by_link]
        stores = {link: other.access for link, other in zip(links, partners) if other}
        if len(stores) < len(links):
            raise NotFused("what one element needs comes from several programs")
        inliner.after[max(stores.values(), key=host.facts.order.start.__getitem__)] = site, stores
    return inliner.fused("as its epilogue")


def _are_alike(a: Site, b: Site) -> bool:
    """Whether two accesses have the same coordinates at the same lanes."""
    block_of = a.host.facts.order.block_of
    if block_of[a.access] is not block_of[b.access] or a.access.pointer.shape != b.access.pointer.shape:
        return False
    forms = [
        [index.form for index in site.indices] if site.indices else [site.offset.form, site.strides]
        for site in (a, b)
    ]
    ours, theirs = (site.values_of(a.offset.form) for site in (a, b))
    same = (np.array_equal(getattr(ours, part), getattr(theirs, part)) for part in ("start", "stop", "visit"))
    return forms[0] == forms[1] and all(same)


def as_prologue(producer: Launch, consumer: Launch, stores: bool) -> Fused:
    """The consumer computes what it would have loaded. With `stores`, it makes the producer's stores too."""
    guest, host = as_guest(producer), consumer.simplified()
    links: dict[Op, Op] = {}  # the guest's store for each of the host's loads
    for link in (op for op in guest.accesses if op.traits.writes):
        if any(
            op.traits.reads and guest.facts.order.may_follow(op, link) for op in _sharing(guest, guest, link)
        ):
            raise NotFused("the producer reads back what it has written")
        shared = _sharing(host, guest, link)
        for load in (op for op in shared if op.traits.reads):
            if load.name != "load" or links.setdefault(load, link) is not link:
                raise NotFused("an atomic, or a load of what several stores write, needs the array itself")
            if any(op.traits.writes and host.facts.order.may_follow(load, op) for op in shared):
                raise NotFused("it writes the shared array before it has read it")
    if not links:
        raise NotFused("it reads nothing that the other writes")
    return _first_reading(
        guest, next(iter(links.values())), functools.partial(_prologue, host, links, stores)
    )


def _prologue(host: Launch, links: Mapping[Op, Op], stores: bool, guest: Guest) -> Fused:
    inliner = _Inliner(host, guest, host_first=False)
    inliner.instead = {op: site_of(host, op, guest, link) for op, link in links.items()}
    if any(site.is_partial for site in inliner.instead.values()):
        raise NotFused("it also reads elements that the producer does not write")
    shared = {op for link in links.values() for op in host.meeting(guest.launch.place(link))}
    inliner.idle = {op for op in shared if op.name == "load" and not host.bytes(op).size}
    if stores:
        inliner.storing = next((op for op, site in inliner.instead.items() if _takes_each_once([site])), None)
        if inliner.storing is None:
            raise NotFused("the shared array must be written, and it does not read each element just once")
    return inliner.fused("with it as a prologue")


class _Inliner(Merger):
    def __init__(self, host: Launch, guest: Guest, host_first: bool) -> None:
        super().__init__(*(host, guest.launch)[:: 1 if host_first else -1])
        self.host, self.guest, self.leader = host, guest, int(not host_first)
        self.after: dict[Op, tuple[Site, Mapping[Op, Op]]] = {}  # with the host's store for each link
        self.instead: dict[Op, Site] = {}
        self.idle: set[Op] = set()  # loads that this launch never makes, which would keep a scratch in use
        self.storing: Op | None = None  # the load at which a prologue makes its stores
        self.stages = {op: k for k, op in enumerate(guest.launch.accesses, 1)}
        self.host_stage = 0 if host_first else len(self.stages) + 1
        self.borrowed: set[Op] = set()  # the ops that a prologue adds

    def fused(self, how: str) -> Fused:
        self.inline(self.host.function.body, self.params[self.leader])
        if self.borrowed:
            hoist(self.body, lambda op: op in self.borrowed and not op.has_effects)
        function = remove_dead_code(self.function(self.leader))
        sites = [*self.instead.values(), *(site for site, _ in self.after.values())]
        divides = any(site.indices is None for site in sites)
        fused = Fused(function, tuple(self.sources), self.host.grid, how, self.leader, divides)
        return replace(fused, function=checked(fused.launch(*self.parts)))

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if site := self.instead.get(op):
            before = len(self.block.ops)
            frame = self._frame(site, {})
            value = _as_stored(self, frame.at(site.link.operands[1], self.guest.position))
            if op is self.storing:
                self._store(frame)
            self.borrowed.update(self.block.ops[before:])
            self.loc, value = op.loc, self.broadcast(value, op.result.shape)
            return [self.value("select", operands[1], value, operands[2]) if op.mask else value]
        if op in self.idle:
            return operands[2:] or [self.const(0, op.result.dtype, op.result.shape)]
        staged = replace(op, attrs=op.attrs | {STAGE: self.host_stage}) if op.traits.accesses else op
        results = super().rewrite(staged, operands)
        if op in self.after:
            site, stores = self.after[op]
            values = {link: _as_stored(self, self.new[store.operands[1]]) for link, store in stores.items()}
            self._store(self._frame(site, values))
        return results

    def _store(self, frame: Frame) -> None:
        stores = [op for op in self.guest.launch.accesses if op.traits.writes]
        for store, operands in zip(stores, [frame.prepare_store(store) for store in stores]):
            self.loc = store.loc
            self.append("store", operands, (), **store.attrs | {STAGE: self.stages[store]})

    def _frame(self, site: Site, links: Mapping[Op, Value]) -> Frame:
        self.loc, function = self.guest.link.loc, self.guest.launch.function
        coordinates, guards = self._coordinates(site)
        shape, mask = site.access.pointer.shape, site.access.mask
        live = self.all_of(
            [*([self.new[mask]] if mask else []), *(guards.values() if site.is_partial else ())]
        )
        has_rows = any(op.traits.reduces or op.traits.scans for op in function.walk())
        rows = {k: axis for k in coordinates if has_rows and (axis := self._row(site, k)) is not None}
        return Frame(
            self, self.guest, dict(zip(function.params, self.params[1 - self.leader])), self.stages, shape,
            coordinates, guards, rows, None if constant_of(live) is True else self.broadcast(live, shape), links,
            None if site.indices else (site.strides, self._index(site.offset, site)),
        )  # fmt: skip

    def _row(self, site: Site, k: int) -> int | None:
        try:
            return site.whole_row(k)
        except Unknown:
            return None

    def _coordinates(self, site: Site) -> tuple[dict[int, Value], dict[int, Value]]:
        """Each coordinate, and where it lies in the box."""
        if site.indices is None:
            rest, values = self._index(site.offset, site), {}
            floor = [self.binary("ge", rest, 0)] * site.can_be_negative(site.offset)
            for k in by_stride(site.strides)[:-1]:
                stride = self.number(f"stride_{k}", site.strides[k])
                values[k], rest = self.binary("quot", rest, stride), self.binary("rem", rest, stride)
            values[by_stride(site.strides)[-1]] = rest
            floors = dict.fromkeys(values, floor)
        else:
            values = {k: self._index(index, site) for k, index in enumerate(site.indices)}
            floors = {
                k: [self.binary("ge", values[k], 0)] * site.can_be_negative(i)
                for k, i in enumerate(site.indices)
            }
        guards = {}
        for k, c in enumerate(self.guest.coordinates):
            value = values.setdefault(k, self.const(0, self.index_type))
            count = self.number(f"count_{k}", c.count, by_alignment=abs(site.strides[k]) == 1)
            below = [] if constant_of(value) == 0 else [self.binary("lt", value, count)]
            guards[k] = self.all_of([*floors.get(k, ()), *below])
        return values, guards

    def _index(self, index: Index, site: Site) -> Value:
        shape, terms = site.access.pointer.shape, []
        for term, n in index.form.terms.items():
            scalars, lanes = term
            factor = self.const(n, self.index_type) if term in index.literal else self.number("step", n)
            factors = [factor, *(self.new[scalar] for scalar in scalars)]
            if lanes and lanes.tile:
                factors.append(self._placed(self.new[lanes.tile], lane_axes(lanes), len(shape)))
            elif lanes:
                factors.append(line(self, shape, lanes.axes[0] or 0))
            terms.append(factors)
        return summed(self, terms, self.index_type)

    def _placed(self, tile: Value, axes: Mapping[int, int], rank: int) -> Value:
        order = [*sorted(axes, key=axes.__getitem__), *(k for k in range(len(tile.shape)) if k not in axes)]
        extents = {axis: tile.shape[k] for k, axis in axes.items()}
        shape = [extents.get(axis, 1) for axis in range(rank)] if axes else []
        return self.reshape(self.value("permute", tile, order=tuple(order)), shape)


def _as_stored(b: Merger, value: Value) -> Value:
    """A product that was stored is rounded, so it must not become part of an fma."""
    op = value.op
    if op and (op.traits.layout or op.name == "select") and value.dtype.is_floating():
        operands = [x if x.dtype is types.i1 else _as_stored(b, x) for x in op.operands]
        return b.value(op.name, *operands, **op.attrs)
    if op and op.name == "mul" and value.dtype.is_floating():
        return b.value("mul", *op.operands, **op.attrs | {"rounded": True})
    return value
