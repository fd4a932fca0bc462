"""Finds the largest pieces with which a kernel fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.errors import CompileError, SourceLine
from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.notes import Note
from tilewright.onchip.planning import (
    Planned,
    estimate_vendor,
    plan_function,
    with_plain_offsets,
    with_vendor_estimate,
)
from tilewright.onchip.report import VendorEstimate
from tilewright.onchip.retiling.assumptions import Assumption, check_launch
from tilewright.onchip.retiling.axes import AxisClass, AxisClasses
from tilewright.onchip.retiling.ordering import Refusal
from tilewright.onchip.retiling.reversal import mark_reverse_scans
from tilewright.onchip.retiling.splitting import split_axis
from tilewright.passes import dumps
from tilewright.targets import ChipTarget

_FEWEST_BITS = 4  # the search ends at tiles of 16 lanes
_SMALLEST_PIECE = 16  # of a contiguous or multiplied axis; smaller ones are padded to this anyway


@dataclass(frozen=True)
class Fitted:
    planned: Planned
    loops: tuple[Note, ...] = ()  # what was split
    assumptions: tuple[Assumption, ...] = ()

    def check(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Refuses a launch for which the pieces would not give what the whole tiles do."""
        if self.assumptions:
            names = (p.name for p in self.planned.function.params)
            check_launch(self.assumptions, grid, dict(zip(names, arguments)))


@dataclass
class _Attempt:
    function: Function
    loops: list[Note] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    refusals: dict[Any, Refusal] = field(default_factory=dict)

    def can_split(self, axis: AxisClass) -> bool:
        return bool(axis.sinks) and _identity(axis) not in self.refusals

    def split_all(self, choose: Callable[[AxisClasses], Mapping[AxisClass, int]]) -> _Attempt:
        """Splits one axis at a time, and reduced ones last, so that their loops end up innermost."""
        for _ in range(16 + 2 * len(AxisClasses(self.function).classes)):  # a split may copy other axes
            sizes = choose(AxisClasses(self.function))
            wanted = [axis for axis, size in sizes.items() if size < axis.extent and self.can_split(axis)]
            if not wanted:
                break
            axis = min(wanted, key=lambda a: ("reduced" in a.roles, "last" in a.roles))
            try:
                self.function, assumptions = split_axis(self.function, axis, sizes[axis])
            except Refusal as refusal:
                self.refusals[_identity(axis)] = refusal
                continue
            self.assumptions += assumptions
            self.loops.append(Note(f"an axis of {axis.extent} runs in pieces of {sizes[axis]}", _line(axis)))
        return self


@as_pass
def _without_waits(b: Rewriter, op: Op, operands: list[Value]) -> Sequence[Value]:
    attrs = {key: value for key, value in op.attrs.items() if key != "tag"}
    return [] if op.name == "wait" else b.copy(replace(op, attrs=attrs), operands)


def _splittable(function: Function) -> Function:
    """Pieces are copied where they are used, so the kernel's own waits no longer mark anything."""
    return mark_reverse_scans(with_plain_offsets(_without_waits(function)))


def _line(axis: AxisClass) -> SourceLine | None:
    return list(axis.sinks)[-1].loc


def _identity(axis: AxisClass) -> Any:
    """What stays the same about a class when another one is split."""
    return axis.extent, frozenset((op.name, op.loc, axes[0]) for op, axes in axis.sinks.items())


def _dividing(sizes: Mapping[AxisClass, int], target: ChipTarget) -> Mapping[AxisClass, int]:
    """Where pieces must be whole: the next divisors below, in whole words along a row if possible."""

    def divisor(axis: AxisClass, most: int) -> int:
        found = [n for n in range(min(most, axis.extent), 0, -1) if axis.extent % n == 0]
        in_words = (n for step in (4, 2) for n in found if n % step == 0 and "last" in axis.roles)
        return found[0] if most >= axis.extent else next(in_words, found[0])

    return {axis: divisor(axis, size) for axis, size in sizes.items()} if target.whole_pieces else sizes


def _sizes_within(
    limit: int, found: AxisClasses, attempt: _Attempt, target: ChipTarget
) -> dict[AxisClass, int]:
    """Halves axes until no tile has more than `limit` lanes."""
    sizes = {axis: axis.extent for axis in found.classes}

    def floor(axis: AxisClass) -> int:
        return _SMALLEST_PIECE if axis.roles & {"last", "tm", "tn", "tk"} else 1

    def preference(axis: AxisClass) -> tuple[int, int]:
        # Rows are the cheapest to split, as nothing is loaded twice. A product is best kept square.
        multiplied = bool(axis.roles & {"tm", "tn", "tk"})
        return (1 if multiplied else -("reduced" in axis.roles) - ("last" in axis.roles) + 2), sizes[axis]

    for tile in sorted(found.tiles, key=lambda t: -math.prod(axis.extent for axis in t)):
        while math.prod(sizes[axis] for axis in tile) > limit:
            open_axes = [axis for axis in tile if sizes[axis] > floor(axis) and attempt.can_split(axis)]
            if not open_axes:
                break
            axis = max(open_axes, key=preference)
            sizes |= _dividing({axis: 1 << ((sizes[axis] - 1).bit_length() - 1)}, target)
    for axis in found.classes if target.whole_pieces else ():
        whole = sizes | {axis: axis.extent}
        if all(math.prod(whole[each] for each in tile) <= limit for tile in found.tiles if axis in tile):
            sizes = whole  # a later axis fell so far that this one need not be split
    return sizes


def _policy_sizes(policy: Mapping[str, Any], found: AxisClasses) -> dict[AxisClass, int]:
    asked = {
        a: [policy[role] for role in a.roles & {"tm", "tn", "tk"} if policy.get(role)] for a in found.classes
    }
    return {axis: min(sizes) for axis, sizes in asked.items() if sizes}


def fit(
    function: Function,
    target: ChipTarget,
    multibuffer: bool = False,
    for_vendor: bool = False,
    retile: bool = True,
) -> Fitted:
    """Re-tiles a function that overflows. With `for_vendor`, one that only the vendor's compiler refuses too.

    Pieces are chosen to fit by both verdicts. Raises MemoryOverflowError, with the reason, if none do.
    """
    policy = function.attrs.get("tile_policy") or {}
    base = _Attempt(function)
    if any(policy.get(role) for role in ("tm", "tn", "tk")):
        base = _Attempt(_splittable(function)).split_all(
            lambda found: _dividing(_policy_sizes(policy, found), target)
        )
        base.loops += [
            Note(f"the tile policy was not followed: {r.message}", r.loc) for r in base.refusals.values()
        ]

    def estimated(candidate: Function) -> VendorEstimate | None:
        is_built = "strides" in function.attrs and not for_vendor  # no Triton source stands behind it
        return None if is_built else estimate_vendor(candidate, target, multibuffer)

    first = plan_function(base.function, target, multibuffer)
    if refused := first.report.refusal:
        raise CompileError(refused.message, refused.source)
    if first.report.fits and not (for_vendor and (vendor := estimated(base.function)) and not vendor.fits):
        return _fitted(first, base)
    if not retile:
        report = with_vendor_estimate(first, target, multibuffer)
        raise report.overflow_error("Use smaller tiles, or pass fit=True to have them split.")
    plain, fallback, last, tried = _splittable(base.function), None, base, set()
    largest = max((v.type.size for op in plain.walk() for v in op.results), default=1)
    bits = min(largest - 1, max(target.memory.values())).bit_length() - 1
    while bits >= _FEWEST_BITS:
        last = attempt = _Attempt(plain, list(base.loops), list(base.assumptions))
        with dumps.dumping(None):
            attempt.split_all(lambda found: _sizes_within(1 << bits, found, attempt, target))  # noqa: B023
        dumps.write_ir(f"retile_to_{1 << bits}_lanes", attempt.function)
        excess = 0.0
        if tuple(attempt.loops) not in tried:
            tried.add(tuple(attempt.loops))
            vendor = estimated(attempt.function)
            excess = vendor.bytes / target.memory[target.vector_space] if vendor else 0
            if excess <= 1 or not for_vendor:
                planned = plan_function(attempt.function, target, multibuffer)
                if planned.report.fits and excess <= 1:
                    return _fitted(planned, attempt)
                fallback = fallback or (_fitted(planned, attempt) if planned.report.fits else None)
        # Half the lanes need at least half the room, so sizes that must still overflow are passed over.
        skips = not attempt.refusals and excess > 2 and (for_vendor or fallback)
        bits = max(bits - math.ceil(math.log2(excess)), min(bits - 1, _FEWEST_BITS)) if skips else bits - 1
    if fallback:
        return fallback
    refusal = next(iter(last.refusals.values()), None)
    reason = refusal.message if refusal else "it overflows even in the smallest pieces"
    raise with_vendor_estimate(first, target, multibuffer).overflow_error(
        f"It cannot be re-tiled: {reason}.", refusal.loc if refusal else None
    )


def _fitted(planned: Planned, attempt: _Attempt) -> Fitted:
    report = replace(planned.report, notes=(*attempt.loops, *planned.report.notes))
    return Fitted(replace(planned, report=report), tuple(attempt.loops), tuple(attempt.assumptions))
