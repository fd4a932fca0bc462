"""Divides a kernel among groups of warps, and shared memory among its tiles."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import feeding
from tilewright.analysis.lanes import long_axes
from tilewright.analysis.reach import reach_of
from tilewright.backends.gpu.boxes import Box, box_of
from tilewright.backends.gpu.devices import RESERVED_SHARED_BYTES
from tilewright.backends.gpu.hopper.abreast import Halving, halving_of
from tilewright.backends.gpu.hopper.ops import (
    GROUP_ROWS,
    GROUP_WARPS,
    Barrier,
    Face,
    NotSpecialized,
    Ring,
    Tile,
)
from tilewright.backends.gpu.hopper.staging import Copy, Staged, Stager
from tilewright.backends.gpu.hopper.teams import Team, bytes_of, live_tiles, teams_for
from tilewright.backends.gpu.hopper.uniform import grouped_loads
from tilewright.ir import Block, Names, Op, Value, types
from tilewright.passes.lanes import can_recompute

_MOST_STAGES, _MOST_PARTS = 8, 4
_SMALL_STAGE_BYTES = 24 << 10
_BARRIER_BYTES = 768  # of shared memory, for each program
_OPERAND_TYPES = (types.fp16, types.bf16, types.fp8e4nv, types.fp8e5, types.i8)


class Sent(NamedTuple):
    """A store by TMA, of `parts` runs of columns in turn."""

    box: Box
    face: Face
    parts: int


class Crew(NamedTuple):
    """One producer. A warp takes long to work out an address, so each tile gets its own if it can."""

    ops: list[Op]
    warps: int = 1


@dataclass
class Plan:
    facts: Facts
    stager: Stager
    flipped: bool  # whether each product is computed as its transpose
    staged: dict[Op, Staged]
    row_axis: dict[Op, int]  # of each write of the products' rows
    halving: Halving
    team: Team = field(init=False)
    crews: list[Crew] = field(default_factory=list)
    tiles: dict[Op, Tile] = field(default_factory=dict)
    rings: dict[Op, Ring] = field(default_factory=dict)
    kept: dict[Value, Tile] = field(
        default_factory=dict
    )  # left operands that were computed before their loop
    sent: dict[Op, Sent] = field(default_factory=dict)
    handed: dict[Value, tuple[Tile, Ring]] = field(default_factory=dict)  # by the lead to the group abreast

    @property
    def groups(self) -> int:
        return self.team.groups

    def fits(self, team: Team, with_operands: bool) -> bool:
        """Whether its registers hold the tiles; with the left operands, if those are to outlive their iteration."""

        def needed(loop: Op) -> int:
            lefts = [self.sides(op)[0] for op in loop.walk() if op.name == "dot" and with_operands]
            own = [x for x in lefts if loop in self.facts.order.loops(x) and not self.stager.operand(x)]
            tiles = [*live_tiles(loop), *own]
            return sum(bytes_of([x]) // (team.abreast if x in self.halving.tiles else 1) for x in tiles)

        return team.holds(max(map(needed, self.stager.hot_loops)))

    def is_copied_in_pieces(self, staged: Staged) -> bool:
        """That takes longer, but few registers and one warp."""
        load = staged.load
        return len(staged.axes) > 1 and not self.stager.is_hot(load) and can_recompute(load.operands)

    def needs_group(self, load: Op) -> bool:
        """Whether copying it takes a whole group of warps."""
        staged = self.staged[load]
        return isinstance(staged.way, Copy) and len(staged.axes) > 1 and not self.is_copied_in_pieces(staged)

    def is_relaid(self, write: Op) -> bool:
        """Whether a store is worth a change of layout, to get wide writes."""
        value, offset = write.operands[1], self.facts.view(write).offset
        axes = long_axes(value.shape)
        is_narrow = len(axes) == 2 and value.dtype.itemsize < 4 and not write.traits.atomic
        return (
            self.team.abreast == 1 and is_narrow and any(offset.constant_stride(axis) == 1 for axis in axes)
        )

    def grouped_loads(self, op: Op) -> dict[Op, Value]:
        if op not in self.stager.hot_loops:
            return {}
        columns = reach_of([(dot.result, int(not self.flipped)) for dot in self.stager.dots], self.facts)
        return grouped_loads(op, self.staged, columns.lines, self.facts)

    def sides(self, dot: Op) -> list[Value]:
        """Its left and right operands as the matrix units get them, but for being transposed if `flipped`."""
        return dot.operands[1::-1] if self.flipped else dot.operands[:2]


def plan_for(facts: Facts, shared_bytes: int, stages: int | None) -> Plan:
    stager = Stager(facts)
    for dot in stager.dots:
        a, _, acc = dot.operands
        if a.dtype not in _OPERAND_TYPES or acc.dtype.bits != 32 or len(a.shape) != 2:
            raise NotSpecialized(
                "only 2-D products of 16-bit floats, FP8 or int8 into 32 bits are taken", dot.loc
            )
        if 0 < (dot.attrs.get("max_num_imprecise_acc") or 0) <= a.shape[1] and a.dtype.is_fp8():
            raise NotSpecialized(
                "max_num_imprecise_acc asks for sums between the matrix instructions", dot.loc
            )
    staged = {s.load: s for s in stager.chosen()}
    if not any(stager.is_hot(load) and len(s.axes) == 2 for load, s in staged.items()):
        raise NotSpecialized("no loop feeds this product from loads", stager.dots[0].loc)
    try:
        return _divided(stager, staged, False, shared_bytes, stages)
    except NotSpecialized as refusal:
        try:
            return _divided(stager, staged, True, shared_bytes, stages)
        except NotSpecialized:
            raise refusal from None


def _divided(
    stager: Stager, staged: dict[Op, Staged], flipped: bool, shared_bytes: int, stages: int | None
) -> Plan:
    facts, dots, loop = stager.facts, stager.dots, stager.hot_loops[0]
    fewest = min(dots, key=lambda dot: dot.result.shape[flipped])
    if fewest.result.shape[flipped] < GROUP_ROWS:
        raise NotSpecialized(f"this product has fewer than {GROUP_ROWS} rows", fewest.loc)
    writes = reach_of([(dot.result, int(flipped)) for dot in dots], facts).writes
    plan = Plan(facts, stager, flipped, staged, dict(writes), halving_of(facts, dots, flipped))
    for dot in dots:
        right = stager.operand(plan.sides(dot)[1])
        if right is None or dot.result.shape[not flipped] < 8:
            raise NotSpecialized(
                "this product's right operand must be a loaded tile of 8 columns or more", dot.loc
            )
        if dot.operands[0].dtype.bits == 8 and right[1] == flipped:
            raise NotSpecialized("an 8-bit right operand must be contiguous along the summed axis", dot.loc)
    gathers = sum(map(plan.needs_group, staged))
    columns = max(dot.result.shape[not flipped] for dot in dots)
    helpers = (2, 1) if 0 < gathers < len(staged) else (1,)
    teams = list(teams_for(fewest.result.shape[flipped], columns, helpers, bool(plan.halving.dots)))
    roomy = [team for team in teams if plan.fits(team, with_operands=True)]
    if not roomy and not plan.fits(teams[-1], with_operands=False):
        raise NotSpecialized("this loop's tiles need too many registers", loop.loc)
    for plan.team in roomy or teams[-1:]:
        if _Allotter(plan, stages).allot(shared_bytes):
            return plan
    raise NotSpecialized("shared memory cannot hold two stages of this loop's tiles", loop.loc)


class _Allotter:
    def __init__(self, plan: Plan, stages: int | None) -> None:
        self.plan, self.stager, self.facts, self.stages = plan, plan.stager, plan.facts, stages
        self.names = Names(p.name for p in self.facts.function.params)

    def allot(self, shared_bytes: int) -> bool:
        """Returns False if the plan's team leaves too little room."""
        plan, team = self.plan, self.plan.team
        plan.kept = self._kept_operands()
        sets = self._ring_sets()
        hot = [s for s in sets if self.stager.is_hot(s[0][0])]
        boxes = {op: box for op in plan.row_axis if team.abreast == 1 and (box := self._stored_box(op))}
        handed = plan.halving.handed if team.abreast > 1 else []
        kept = sum(tile.bytes for tile in plan.kept.values())
        fixed = team.consumers * (kept + self._relayout_bytes(boxes)) + bytes_of(handed)
        stage = sum(self._bytes(s[0]) for s in hot)
        wanted = self._wanted_stages(hot, stage)
        rest = sum(self._bytes(s[0]) for s in sets if s not in hot)

        def room(parts: int) -> int:
            sent = sum(tile.bytes for tile in {self._sent(op, boxes[op], parts).face.tile for op in boxes})
            own = (
                (shared_bytes + RESERVED_SHARED_BYTES) // team.programs
                - RESERVED_SHARED_BYTES
                - _BARRIER_BYTES
            )
            return own - fixed - rest - team.groups * sent

        stages = min(room(_MOST_PARTS) // stage, wanted or _MOST_STAGES)
        enough = wanted or (2 if len(hot) > 1 else 3)
        if stages < (enough if team.programs > 1 else min(enough, 2)):
            return False
        parts = next(n for n in (1, 2, _MOST_PARTS) if room(n) >= stages * stage)
        plan.sent = {op: self._sent(op, box, parts) for op, box in boxes.items()}
        has_spare = room(parts) >= stages * stage + rest
        for alike in sets:
            self._add_ring(alike, stages if alike in hot else 1 + has_spare, team.consumers)
        plan.crews = self._crews()
        for draw in self.stager.draws:
            self._add_ring([[draw]], 1, team.consumers + len(plan.crews) - 1)
        plan.handed = {x: self._handed(x) for x in handed}
        return True

    def _crews(self) -> list[Crew]:
        """The first has what is needed once for many iterations, and draws the work."""
        plan = self.plan
        by_tile: dict[Tile, list[Op]] = {}
        for load in plan.staged:
            by_tile.setdefault(plan.tiles[load], []).append(load)
        wide = [op for ops in by_tile.values() if any(map(plan.needs_group, ops)) for op in ops]
        if wide and plan.team.helpers == 1:
            return [Crew([*plan.staged, *self.stager.draws], GROUP_WARPS)]
        narrow = [ops for ops in by_tile.values() if ops[0] not in wide]
        cold = [op for ops in narrow if not self.stager.is_hot(ops[0]) for op in ops] + self.stager.draws
        units = [*filter(None, [cold]), *(ops for ops in narrow if ops[0] not in cold)]
        # Those that need not wait for the launch before this one keep apart from those that must.
        early = [ops for ops in units if self.stager.need_no_wait(ops)]
        sides = [side for side in ([ops for ops in units if ops not in early], early) if side]
        warps = GROUP_WARPS // (len(sides) if len(units) > GROUP_WARPS else 1)
        shares = [[op for ops in side[k::warps] for op in ops] for side in sides for k in range(warps)]
        return [*map(Crew, filter(None, shares)), *[Crew(wide, GROUP_WARPS)] * bool(wide)]

    def _wanted_stages(self, hot: list[list[list[Op]]], stage_bytes: int) -> int | None:
        """A loop's own hint comes first, then a tile's, then the launch's.

        The launch's was chosen for Triton, which hides the wait for small tiles by running more programs.
        """
        loops = [loop.attrs.get("num_stages") or 0 for loop in self.stager.hot_loops]
        depths = [op.attrs.get("depth", 1) for alike in hot for loads in alike for op in loads]
        launch = self.stages and self.stages * (2 if stage_bytes < _SMALL_STAGE_BYTES else 1)
        return max(loops) or (max(depths) if max(depths) > 1 else launch)

    def _bytes(self, loads: list[Op]) -> int:
        return bytes_of([op.result for op in loads])

    def _ring_sets(self) -> list[list[list[Op]]]:
        """For each ring, the loads of each block that uses it. Those that meet in one product share a stage."""
        order, staged, dots = self.facts.order, self.plan.staged, self.stager.dots
        together: dict[tuple[Block, Op], list[Op]] = {}
        inputs = {
            d: feeding(Block(), d.operands[:2], lambda op: () if op in dots else op.operands) for d in dots
        }
        for load in staged:
            later = [d for d in dots if order.start[d] > order.start[load]] or dots
            user = next((d for d in dots if load.result in inputs[d]), later[0])
            together.setdefault((order.block_of[load], user), []).append(load)
        sets: dict[object, list[list[Op]]] = {}
        for block, items in itertools.groupby(
            sorted(together.items(), key=lambda item: order.end[item[0][0]]), lambda item: item[0][0]
        ):
            for nth, (_, loads) in enumerate(items):
                is_body = any(block is loop.body for loop in self.stager.hot_loops)
                kinds = tuple((op.result.dtype, staged[op].shape) for op in loads)
                sets.setdefault((nth, kinds) if is_body else (nth, block), []).append(loads)
        return list(sets.values())

    def _add_ring(self, alike: list[list[Op]], stages: int, readers: int) -> None:
        plan, first = self.plan, alike[0]
        shapes = [plan.staged[op].shape if op in plan.staged else (1,) for op in first]
        tiles = [self._tile(op.result, shape, stages) for op, shape in zip(first, shapes)]
        ring = self._ring(tiles, readers)
        for loads in alike:
            plan.tiles.update(zip(loads, tiles))
            plan.rings.update(dict.fromkeys(loads, ring))

    def _tile(self, x: Value, shape: tuple[int, ...], stages: int) -> Tile:
        return Tile(self.names.fresh(f"{x.name or 'tile'}_stages"), x.dtype, shape, stages)

    def _ring(self, tiles: list[Tile], readers: int) -> Ring:
        name, stages = tiles[0].name.removesuffix("_stages"), tiles[0].copies
        full, empty = (self.names.fresh(f"{name}_{state}") for state in ("full", "empty"))
        return Ring(Barrier(full, stages, len(tiles)), Barrier(empty, stages, readers))

    def _handed(self, x: Value) -> tuple[Tile, Ring]:
        shape = tuple(x.shape[axis] for axis in long_axes(x.shape))
        tile = self._tile(x, shape[:: -1 if self.plan.flipped else 1], 1)
        return tile, self._ring([tile], 1)

    def _kept_operands(self) -> dict[Value, Tile]:
        plan, order, kept = self.plan, self.facts.order, {}
        for dot in self.stager.dots:
            left = plan.sides(dot)[0]
            is_invariant = len(order.loops(left)) < len(order.loops(dot)) and left.op is not None
            if is_invariant and not self.stager.operand(left):
                rows, depth = left.shape[:: -1 if plan.flipped else 1]
                name = self.names.fresh(f"{left.name}_kept")
                kept[left] = Tile(name, left.dtype, (rows // plan.groups, depth), plan.team.consumers)
        return kept

    def _stored_box(self, store: Op) -> Box | None:
        box = box_of(store, self.facts)
        if (
            box is None
            or box.rows.span < store.pointer.shape[box.rows.axis]
            or store.operands[1].dtype.is_bool()
        ):
            return None
        return box if not store.operands[1].dtype.is_ptr() and box.rows.span <= 256 else None

    def _sent(self, store: Op, box: Box, parts: int) -> Sent:
        groups, value = self.plan.groups, store.operands[1]
        transposed = self.plan.row_axis[store] == box.columns.axis
        rows, columns = (box.columns.span, box.rows.span) if transposed else (box.rows.span, box.columns.span)
        parts = max(min(parts, columns * value.dtype.itemsize // 128), 1)
        shape = (rows // groups, columns // parts)[:: -1 if transposed else 1]
        tile = Tile("", value.dtype, shape, groups)
        return Sent(
            box, Face(replace(tile, name=f"out_{value.dtype.name}_{shape[0]}x{shape[1]}"), transposed), parts
        )

    def _relayout_bytes(self, boxes: dict[Op, Box]) -> int:
        """Triton finds the room through which the other stores change their layout. This is what it takes."""
        values = (op.operands[1] for op in self.plan.row_axis if op not in boxes and self.plan.is_relaid(op))
        return max(
            (min(v.type.size * v.dtype.itemsize // self.plan.groups, 16 << 10) for v in values), default=0
        )
