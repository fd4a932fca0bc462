"""Finds the accesses that go in runs: stretches of a row over which an address keeps one step, and a mask one value.

`//`, `%`, `min`, `where` and comparisons of indices end a run and begin the next. Within one, a quotient is a
scalar, and so is whatever is computed or loaded from it alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import regroups
from tilewright.analysis.runs import Line, divisor_of
from tilewright.backends.cpu.shuffles import SHORT_STEPS
from tilewright.backends.cpu.storage import adjacent_axis, lane_axis
from tilewright.ir import Block, Op, Value, constant_of, types

ROWS_WORTH_A_CHECK = 4  # with fewer, testing an index vector for contiguity costs as much as it saves
_SHORTEST_ROW, _SHORTEST_RUN = 32, 12  # lanes; below these, vectors of addresses are faster
_LARGEST = 48  # ops, past which working out a run costs more than it saves
_SMALL_STEP = 1 << 20

Slope = int | None  # what a value gains from lane to lane within a run; None if only the run can tell


def divides(op: Op) -> bool:
    return op.name in ("quot", "rem") or divisor_of(op) is not None


def orders(op: Op) -> bool:
    """Whether it tests which of two numbers is the greater."""
    return op.traits.compares or op.name in ("min", "max", "abs")


def parts_of(facts: Facts, value: Value, axis: int) -> list[Line]:
    load = value.made_by("load")
    return [(x, axis) for x in load.operands] if load else facts.runs.sources(value, axis)


class _Uneven(Exception):
    pass


class Cone:
    """The values that vary along a row and from which some tiles are computed, each with its slope."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.slopes: dict[Line, Slope] = {}  # operands come first
        self._visits = 0

    @staticmethod
    def of(facts: Facts, roots: Iterable[Value | None], axis: int) -> Cone | None:
        cone = Cone(facts)
        try:
            for root in filter(None, roots):
                cone.slope(root, axis)
        except _Uneven:
            return None
        return cone

    @property
    def ops(self) -> list[Op]:
        return [value.op for value, _ in self.slopes if value.op]

    def slope(self, value: Value, axis: int) -> Slope:
        if not self.facts.runs.varies(value, axis):
            return 0
        if (value, axis) not in self.slopes:
            op, self._visits = value.op, self._visits + 1
            if op is None or self._visits > _LARGEST or not _is_lane_for_lane(op):
                raise _Uneven
            slope = _combined(op, [self.slope(*part) for part in parts_of(self.facts, value, axis)])
            self.slopes[value, axis] = slope if slope is None or abs(slope) < _SMALL_STEP else None
        return self.slopes[value, axis]

    @cached_property
    def divided(self) -> set[Line]:
        """The lines that depend on a division."""
        found: set[Line] = set()
        for value, axis in self.slopes:
            if (value.op and divides(value.op)) or not found.isdisjoint(parts_of(self.facts, value, axis)):
                found.add((value, axis))
        return found

    @property
    def repeating(self) -> set[Line]:
        """The lines that start again in each period of a division, and those that depend on them."""
        found: set[Line] = set()
        for line in self.slopes:
            moving = [part for part in parts_of(self.facts, *line) if self.slope(*part) != 0]
            if moving and (line[0].made_by("rem", "and") or not found.isdisjoint(moving)):
                found.add(line)
        return found

    @cached_property
    def periods(self) -> list[tuple[Op, int]]:
        """Each division that ends runs again and again, and the least divisor for which runs pay."""
        cuts = 1 + sum(orders(value.op) for value, _ in self.repeating if value.op)
        divisions = ((value.op, axis) for value, axis in self.slopes if value.op and divides(value.op))
        slopes = ((op, self.slope(op.operands[0], axis)) for op, axis in divisions)
        return [(op, _SHORTEST_RUN * cuts * abs(slope or 1)) for op, slope in slopes if slope != 0]

    @property
    def may_pay(self) -> bool:
        known = ((divisor_of(op) or constant_of(op.operands[1]), least) for op, least in self.periods)
        return all(divisor is None or divisor >= least for divisor, least in known)


def _is_lane_for_lane(op: Op) -> bool:
    is_load = op.name == "load" and not op.attrs.get("volatile")
    return is_load or op.name == "arange" or op.traits.elementwise or (op.traits.layout and not regroups(op))


def _combined(op: Op, slopes: list[Slope]) -> Slope:
    if op.name == "arange":
        return 1
    if op.traits.layout or all(slope == 0 for slope in slopes):
        return slopes[0]
    a, b, dtype = slopes[0], slopes[-1], op.result.dtype
    if op.traits.compares and not op.operands[0].dtype.is_ptr():
        return 0
    if op.name == "load" or not (dtype in (types.i32, types.i64) or dtype.is_ptr()):
        raise _Uneven
    if divides(op) and b == 0:
        return a if op.name in ("rem", "and") else 0
    match op.name:
        case "cast":
            return a
        case "add" | "sub" | "addptr":
            factor = dtype.element_ty.itemsize if op.name == "addptr" else -1 if op.name == "sub" else 1
            return None if a is None or b is None else a + b * factor
        case "mul" if 0 in slopes:
            slope, factor = (b, constant_of(op.operands[0])) if a == 0 else (a, constant_of(op.operands[1]))
            return None if slope is None or factor is None else slope * factor
        case "shl" if (shift := constant_of(op.operands[1])) in range(dtype.bits - 1):
            return None if a is None else a << shift
        case "select" | "min" | "max":
            return b if slopes[-2] == b else None
        case "abs":
            return None
    raise _Uneven


@dataclass(frozen=True)
class Walk:
    """How an access's rows are taken run by run."""

    axis: int
    cone: Cone
    roots: list[Value]  # the parts of its mask that keep one step in each run, as its pointer does


class Walks:
    """Loads that feed one tile share a walk: they are made inside the loop that computes it."""

    def __init__(self, facts: Facts, width: int) -> None:
        self.facts = facts
        self.of: dict[Op, Walk] = {}
        self.lazy: set[Op] = set()  # evaluated where runs begin or inside them, and so not worth keeping
        sharing = set()
        for op in (op for op in facts.footprint.accesses if op.pointer.shape and self._may_walk(op)):
            view, shape = facts.view(op), op.pointer.shape
            axis = lane_axis(shape, width, adjacent_axis(view))
            has_many_rows = op.pointer.type.size >= ROWS_WORTH_A_CHECK * shape[axis]
            if has_many_rows and (cone := Cone.of(facts, [op.pointer], axis)) and not _loads_in(cone):
                self.lazy.update(cone.ops)
            if (walk := self._walk(op, axis)) is not None:
                self.of[op] = walk
                if op.name == "load" and (not has_many_rows or view.kind(axis) == "general"):
                    sharing.add(op)
        # A write finds the loads of its address already made.
        sharing.difference_update(*(_loads_in(walk.cone) for op, walk in self.of.items() if op.traits.writes))
        while True:
            owners = self._owners(sharing)
            if not (stranded := [op for op in self.of if not self._fits(op, owners)]):
                break
            for op in stranded:
                del self.of[op]
            sharing.difference_update(stranded)
        self.shared: dict[Op, list[Op]] = {}  # the loads, for the op that makes each such tile
        for op, owner in owners.items():
            if op in sharing and (owner is not op or _loads_in(self.of[op].cone)):
                self.shared.setdefault(owner, []).append(op)
        self.lazy.update(op for op, owner in owners.items() if owner is not op)
        self.lazy.update(step for walk in self.of.values() for step in walk.cone.ops if step.name != "load")

    def _may_walk(self, op: Op) -> bool:
        return not op.traits.atomic or (op.name == "atomic" and op.result not in self.facts.uses)

    def _walk(self, op: Op, axis: int) -> Walk | None:
        view = self.facts.view(op)
        stride = view.offset.constant_stride(axis)
        is_bounded = all(c.starts(axis) or c.ends(axis) for c in view.conditions if c.varies_along(axis))
        if view.kind(axis) == "affine" and (stride not in (0, *SHORT_STEPS) or (stride and is_bounded)):
            return None
        if view.shape[axis] < _SHORTEST_ROW or op.attrs.get("volatile"):
            return None
        roots = self._even_parts(op.mask, axis) if op.mask else []
        cone = Cone.of(self.facts, [op.pointer, *roots], axis)
        return Walk(axis, cone, roots) if cone and cone.may_pay else None

    def _even_parts(self, mask: Value, axis: int, depth: int = 0) -> list[Value]:
        """A condition that changes in every period, as at an image's border, is cheaper to test lane for lane."""
        if (op := mask.made_by("and")) and depth < _LARGEST // 4:
            return [part for x in op.operands for part in self._even_parts(x, axis, depth + 1)]
        cone = Cone.of(self.facts, [mask], axis)
        if cone is None or _loads_in(cone):
            return []
        is_border = mask.op and mask.op.traits.compares and (mask, axis) in cone.repeating
        return list(mask.op.operands) if mask.op and is_border else [mask]

    def _fits(self, op: Op, owners: dict[Op, Op]) -> bool:
        """Whether the loads that its address needs are made in its own walk, which runs along its axis."""
        if op.traits.writes:
            return op.pointer.type.size == op.pointer.shape[self.of[op].axis] or not _loads_in(
                self.of[op].cone
            )
        owner = owners.get(op)
        others = (load for load in self.of if owner and owners.get(load) is owner)
        return all(owner and owners.get(load) is owner for load in _loads_in(self.of[op].cone)) and (
            self.of[next(others, op)].axis == self.of[op].axis
        )

    def _owners(self, loads: set[Op]) -> dict[Op, Op]:
        """For these loads and what is computed from them: the last op that takes all of its result."""
        owners: dict[Op, Op] = {}
        for block in dict.fromkeys(self.facts.order.block_of[op] for op in self.of if op in loads):
            for ops in _between_writes(block):
                fed: dict[Op | None, None] = {}
                for op in ops:
                    if op in loads or (op.traits.elementwise and any(x.op in fed for x in op.operands)):
                        fed[op] = None
                for op in filter(None, reversed(fed)):
                    users = self.facts.uses.users(op.result)
                    theirs = {owners.get(user) if user in fed else None for user in users}
                    if len(theirs) == 1 and (owner := theirs.pop()):
                        owners[op] = owner
                    elif op.name == "load" or not op.result.dtype.is_ptr():
                        owners[op] = op
        return dict(reversed(owners.items()))


def _loads_in(cone: Cone) -> list[Op]:
    return [op for op in cone.ops if op.name == "load"]


def _between_writes(block: Block) -> list[list[Op]]:
    stretches: list[list[Op]] = [[]]
    for op in block.ops:
        if op.has_effects or op.traits.control:
            stretches.append([])
        else:
            stretches[-1].append(op)
    return stretches
