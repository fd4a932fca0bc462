"""Proves that a lowered program is ordered and its events balanced, on every path and for every trip count.

A simulator runs the instructions one by one, and so passes a program with no events at all. This check
knows nothing of how the events were chosen: it follows each unfinished access until every pipe has seen it end.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.backends.ascend.pipes import (
    PIPES,
    Event,
    core_of,
    meet_across_iterations,
    runs_in_order,
    touches,
    usable_ids,
)
from tilewright.errors import CompileError
from tilewright.ir import Block, Op
from tilewright.onchip.steps import Step

Flag = tuple[tuple[str, str], int]
Seen = frozenset[Any]  # the pipes that know an access to have ended, and the set flags that will tell others


class Hazard(CompileError):
    """The lowered program could go wrong on a chip."""


class _Touch(NamedTuple):
    unit: str
    writes: bool
    space: str  # empty for global memory
    low: int
    high: int
    through: frozenset[str | None]
    earlier_in: Op | None = None  # the loop, if it comes from one of its earlier iterations


@dataclass
class _State:
    open: dict[_Touch, frozenset[Seen]] = field(default_factory=dict)  # one `Seen` for each kind of path
    flags: dict[Flag, str] = field(default_factory=dict)  # that are set, each with the pipe that it is for

    def copy(self) -> _State:
        return _State(dict(self.open), dict(self.flags))


def check_hazards(body: Block, arch: str) -> None:
    state = _State()
    _Checker(arch).run(body, state)
    for (source, _), id in state.flags:
        raise Hazard(f"event {id} of {_named(source)} is set and never awaited")


def _named(unit: str) -> str:
    return f"the {core_of(unit)} core's pipe {PIPES[unit]}"


def _least(paths: frozenset[Seen]) -> frozenset[Seen]:
    return paths if len(paths) == 1 else frozenset(s for s in paths if not any(other < s for other in paths))


def _joined(a: _State, b: _State, op: Op) -> _State:
    if a.flags != b.flags:
        raise Hazard(f"which events are set depends on the path through this {op.name}", op.loc)
    both = {access: _least(paths | a.open.get(access, paths)) for access, paths in b.open.items()}
    return _State(a.open | both, dict(a.flags))


class _Checker:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.copy_of: dict[Op | None, int] = {}  # that each running loop is at

    def run(self, block: Block, state: _State) -> None:
        for op in block.ops:
            if isinstance(op, Event):
                self._event(op, state)
            elif isinstance(op, Step):
                self._step(op, state)
            elif op.regions and any(isinstance(inner, Event | Step) for inner in op.walk()):
                after = self._loop(op, state) if op.traits.loop else self._branch(op, state)
                state.open, state.flags = after.open, after.flags

    def _branch(self, op: Op, state: _State) -> _State:
        arms = [state.copy() for _ in op.regions]
        for region, arm in zip(op.regions, arms):
            self.run(region, arm)
        return _joined(arms[0], arms[1], op)

    def _loop(self, op: Op, state: _State) -> _State:
        """Repeats the body until the states at its start, one for each copy of the buffers, stop growing."""
        starts, copy = {0: state.copy()}, 0
        while True:
            self.copy_of[op], end = copy, starts[copy].copy()
            self.run(op.regions[-1], end)
            end, copy = _relabelled(end, None, op), (copy + 1) % op.attrs.get("depth", 1)
            end = _joined(starts.get(copy, _State(flags=state.flags)), end, op)
            if end == starts.get(copy):
                break
            starts[copy] = end
        for start in starts.values():
            state = _joined(state, start, op)
        del self.copy_of[op]
        return _relabelled(state, op, None)

    def _event(self, event: Event, state: _State) -> None:
        flag = event.channel, event.id + self.copy_of.get(event.rotating_loop, 0)
        name = f"event {flag[1]} from {_named(event.source)} to {_named(event.target)}"
        if event.name != "fence" and flag[1] not in usable_ids(event.source, event.target):
            raise Hazard(f"{name} does not exist, or is reserved", event.loc)
        if event.name == "set" and flag in state.flags:
            raise Hazard(f"{name} is set twice without a wait", event.loc)
        if event.name == "await" and state.flags.pop(flag, None) != event.target:
            raise Hazard(f"{name} is awaited but not set, which would hang", event.loc)
        if event.name == "set":
            state.flags[flag] = event.target

        def after(seen: Seen, own: bool) -> Seen:
            if event.name == "await":
                return seen - {flag} | {event.target} if flag in seen else seen
            return (
                seen | {flag if event.name == "set" else event.source}
                if own or event.source in seen
                else seen
            )

        @functools.cache  # most accesses are known to the same pipes
        def updated(paths: frozenset[Seen], own: bool) -> frozenset[Seen]:
            return _least(frozenset(after(seen, own) for seen in paths))

        state.open = {a: updated(paths, a.unit == event.source) for a, paths in state.open.items()}

    def _step(self, step: Step, state: _State) -> None:
        mine = []
        for unit, writes, storage, through in touches(step):
            low = (
                storage.offset + storage.nbytes * self.copy_of.get(storage.rotating_loop, 0) if storage else 0
            )
            mine.append(
                _Touch(
                    unit,
                    writes,
                    storage.space if storage else "",
                    low,
                    low + (storage.nbytes if storage else 1),
                    through,
                )
            )
        for old, paths in state.open.items():
            if all(step.unit in seen for seen in paths) or (
                old.unit == step.unit and runs_in_order(old.unit, self.arch)
            ):
                continue
            for new in mine:
                if _conflict(old, new):
                    where = f"{new.space} at {max(old.low, new.low)}" if new.space else "global memory"
                    raise Hazard(
                        f"{step.name} on {_named(step.unit)} {'writes' if new.writes else 'reads'} {where} "
                        f"while {_named(old.unit)} may still be {'writing' if old.writes else 'reading'} it",
                        step.loc,
                    )
        state.open.update(dict.fromkeys(mine, frozenset([frozenset()])))


def _conflict(old: _Touch, new: _Touch) -> bool:
    if old.earlier_in is not None and not meet_across_iterations(old.through, new.through, old.earlier_in):
        return False
    return (old.writes or new.writes) and old.space == new.space and old.low < new.high and new.low < old.high


def _relabelled(state: _State, before: Op | None, after: Op | None) -> _State:
    """Marks accesses of global memory as those of an earlier iteration, or takes that mark off."""
    relabelled: dict[_Touch, frozenset[Seen]] = {}
    for access, paths in state.open.items():
        if not access.space and access.earlier_in is before:
            access = access._replace(earlier_in=after)
        relabelled[access] = _least(paths | relabelled.get(access, paths))
    return _State(relabelled, state.flags)
