"""From a kernel to its schedule: the functions of its producers and of its consumers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tilewright.analysis.facts import Facts
from tilewright.backends.gpu.assembler import refresh_left_operands
from tilewright.backends.gpu.guards import guard_edge_cases
from tilewright.backends.gpu.hopper.consumer import as_consumer, drain_at_end
from tilewright.backends.gpu.hopper.cursors import carry_cursors
from tilewright.backends.gpu.hopper.full_masks import skip_full_masks
from tilewright.backends.gpu.hopper.layouts import place_tiles
from tilewright.backends.gpu.hopper.ops import GROUP_WARPS
from tilewright.backends.gpu.hopper.overlap import (
    delay_last_products,
    hold_briefly,
    take_turns,
    wait_for_products,
)
from tilewright.backends.gpu.hopper.persistence import is_uneven, is_worth_persisting, persist
from tilewright.backends.gpu.hopper.plan import Plan, plan_for
from tilewright.backends.gpu.hopper.producer import as_producer
from tilewright.backends.gpu.legalize import fit_dots, legalize
from tilewright.backends.gpu.roundings import spell_roundings_in_ptx
from tilewright.backends.gpu.short_integers import widen_short_integers
from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.passes import run_passes
from tilewright.passes.barriers import insert_barriers
from tilewright.passes.broadcasts import delay_broadcasts
from tilewright.passes.carried import carry_offsets
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.fuse_dots import fuse_dots
from tilewright.passes.invariants import hoist_scalars
from tilewright.passes.padding import pad_tiles
from tilewright.passes.simplify import simplify
from tilewright.passes.views import expand_views


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    producers: list[Function]
    consumers: list[Function]  # one that every group runs, or one for each group abreast
    is_persistent: bool  # then all take the grid's extents as three more parameters

    @property
    def roles(self) -> list[Function]:
        return [*self.producers, *self.consumers]


@as_pass
def _without_placement(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
    """Every staged load is asynchronous, and is awaited where it is first used: at its `wait` or later."""
    attrs = {name: value for name, value in op.attrs.items() if name not in ("tag", "space")}
    return [] if op.name == "wait" else b.copy(replace(op, attrs=attrs), operands)


def prepare(function: Function, fuse: bool) -> Facts:
    prepared = run_passes(
        function,
        _without_placement,
        expand_views,
        pad_tiles,
        fit_dots,
        delay_broadcasts,
        simplify,
        carry_offsets,
        simplify,
        *[fuse_dots, remove_dead_code] * fuse,
        skip_full_masks,
        simplify,
        partial(refresh_left_operands, also_outer=False),  # those wait in shared memory
        partial(insert_barriers, threads=None),
        guard_edge_cases,
        widen_short_integers,
        spell_roundings_in_ptx,
        legalize,
        remove_dead_code,
    )
    return Facts(prepared)


def schedule_of(facts: Facts, shared_bytes: int, stages: int | None) -> Schedule:
    """Raises NotSpecialized for a kernel of another form."""
    function, plan = facts.function, plan_for(facts, shared_bytes, stages)
    loops = plan.stager.hot_loops
    is_persistent = is_worth_persisting(function, loops)
    persisting = [partial(persist, uneven=is_uneven(function, loops))] * is_persistent
    producers = [
        run_passes(
            function,
            partial(as_producer, plan=plan, crew=crew),
            simplify,
            hoist_scalars,
            *persisting,
            simplify,
            partial(place_tiles, warps=crew.warps, groups=1),
            hold_briefly,
            carry_cursors,
        )
        for crew in plan.crews
    ]
    consumers = [
        run_passes(
            function,
            partial(as_consumer, plan=plan, leads=not follows),
            *persisting,
            drain_at_end,
            simplify,
            partial(place_tiles, warps=GROUP_WARPS, groups=plan.groups),
            hold_briefly,
            *[take_turns] * (plan.groups == 2),
            *[delay_last_products] * plan.fits(plan.team, with_operands=True),
            wait_for_products,
            carry_cursors,
        )
        for follows in range(plan.team.abreast)
    ]
    return Schedule(plan, producers, consumers, is_persistent)
