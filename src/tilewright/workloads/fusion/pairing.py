"""Makes one program of two that lie half a grid apart, for a consumer that needs an element from each.

Such a consumer is SwiGLU, on the halves of one product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.analysis.flow import depending_on
from tilewright.ir import Block, Function, Names, Op, Rewriter, TileType, Value, types
from tilewright.passes.simplify import simplify
from tilewright.workloads.fusion.guests import as_guest
from tilewright.workloads.fusion.inlining import as_epilogue, stores_into
from tilewright.workloads.fusion.launches import Fused, Given, Launch, NotFused


def as_paired_epilogue(producer: Launch, consumer: Launch) -> Fused:
    host = producer.simplified()
    axis = _axis_of_pairs(host, as_guest(consumer))
    half, count = host.grid[axis] // 2, len(host.arguments)
    grid = tuple(half if k == axis else extent for k, extent in enumerate(host.grid))
    function = _Pairer(host, axis).run(host.function)
    paired = Launch(simplify(function), (*host.arguments, half), grid)
    fused = as_epilogue(paired, consumer)
    sources = [
        x
        if not isinstance(x, Given) or x.position < count
        else half
        if x.position == count
        else Given(x.position - 1)
        for x in fused.sources
    ]
    return replace(fused, sources=tuple(sources), how="as the epilogue of pairs of its programs")


def _axis_of_pairs(host: Launch, guest: Launch) -> int:
    writers = set()
    for link in guest.accesses:
        for store in stores_into(host, guest, link) if link.traits.reads else ():
            spans, first = (
                host.execution.lifted(host.bytes(store), store, host.function.body),
                guest.bytes(link).start[0],
            )
            writers.update(spans.visit[(spans.start <= first) & (first < spans.stop)].tolist())
    places = (
        np.array(np.unravel_index(sorted(writers), host.grid, order="F")) if writers else np.zeros((3, 0))
    )
    apart = np.diff(places).ravel().tolist()
    for axis, extent in enumerate(host.grid):
        if extent % 2 == 0 and apart == [extent // 2 * (k == axis) for k in range(3)]:
            return axis
    raise NotFused("what one element needs comes from several programs")


class _Pairer(Rewriter):
    """Each op that depends on the program's place along the axis is followed by its twin."""

    def __init__(self, host: Launch, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.twin: dict[Value, Value] = {}
        body = host.function.body
        ids = [op.result for op in body.walk() if op.name == "program_id" and op.attrs["axis"] == axis]
        self.differing = depending_on(body, ids, through_control=False)
        self.half = Value(TileType(types.i32), Names(p.name for p in body.params).fresh("half"))
        written = {host.array(op) for op in host.accesses if op.traits.writes}
        for op in body.walk():
            steers = op.traits.control and not self.differing.isdisjoint(op.steering)
            shares = op.traits.reads and any(host.place(op).meets(host.places[name]) for name in written)
            if steers or shares or (op.regions and not op.traits.control) or op.name == "while":
                raise NotFused("what one element needs comes from two programs, which cannot run as one")

    def run(self, function: Function) -> Function:
        paired = super().run(function)
        paired.body.params.append(self.half)
        return paired

    def _twins(self, values: Sequence[Value]) -> list[Value]:
        return [self.twin.get(x, self.new[x]) for x in values]

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.control:
            return self._control(op, operands)
        results = self.copy(op, operands)
        if op.traits.asks_grid and op.attrs["axis"] == self.axis:
            self.twin[op.result] = self.value("add", results[0], self.half)
            return results if op.name == "program_id" else [self.twin[op.result]]
        if op.has_effects or not self.differing.isdisjoint(op.operands):
            self.twin.update(zip(op.results, self.copy(op, self._twins(op.operands))))
        return results

    def _control(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Each value that it carries is carried twice. What is not needed goes later."""
        count = len(op.results)

        def region(block: Block) -> Block:
            def build(*params: Value) -> list[Value]:
                own = len(block.params)
                self.twin.update(
                    pair for pair in zip(op.carried if own else (), params[own:]) if pair[0] in self.differing
                )
                return [*self.inline(block, params[:own]), *self._twins(block.yields)]

            return self.region([x.type for x in (*block.params, *block.params[1:])], build)

        twins = self._twins(op.initial) if op.traits.loop else []
        regions = [region(block) for block in op.regions]
        self.loc = op.loc
        results = self.append(op.name, [*operands, *twins], regions, **op.attrs).results
        self.twin.update(pair for pair in zip(op.results, results[count:]) if pair[0] in self.differing)
        return results[:count]
