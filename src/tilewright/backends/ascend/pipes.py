"""A core's pipes, the events between them, and what each step touches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import Op
from tilewright.onchip.steps import MATRIX_UNITS, Step, Storage

PIPES = {
    **{"scalar": "S", "vector": "V", "load": "MTE2", "store": "MTE3"},
    **{"stage": "MTE2", "feed": "MTE1", "multiply": "M", "drain": "FIX"},
}
EVENT_IDS = 8  # for each ordered pair of pipes

# Flags between the cores only count, so each belongs to one sender. The library keeps those from 11 on.
_CROSS_CORE_FLAGS = {
    "store": (0, 1, 2, 3),
    "drain": (4, 5, 6),
    "load": (7, 8),
    "stage": (9,),
    "scalar": (10,),
}


def core_of(unit: str) -> str:
    return "cube" if unit in MATRIX_UNITS else "vector"


def usable_ids(source: str, target: str) -> tuple[int, ...]:
    if core_of(source) != core_of(target):
        return _CROSS_CORE_FLAGS[source]
    return tuple(
        range({source, target} == {"scalar", "vector"}, EVENT_IDS)
    )  # instructions use 0 between these


def runs_in_order(unit: str, arch: str) -> bool:
    """Whether a pipe finishes each instruction before a dependent one starts, without a barrier."""
    return unit == "scalar" or (unit == "vector" and arch == "A5")


@dataclass(eq=False, repr=False)
class Event(Op):
    """ "set" once `source` has finished what it was given, "await" to hold `target` until then, or "fence"."""

    source: str = ""
    target: str = ""
    id: int = 0
    rotating_loop: Op | None = None  # the loop whose current copy is added to the id

    @property
    def crosses_cores(self) -> bool:
        return core_of(self.source) != core_of(self.target)

    @property
    def channel(self) -> tuple[str, str]:
        return channel(self.source, self.target)


def channel(source: str, target: str) -> tuple[str, str]:
    """Events on one channel share their ids."""
    return source, target if core_of(source) == core_of(target) else "other core"


class Touch(NamedTuple):
    """Of a storage, or else of global memory through some parameters."""

    unit: str
    writes: bool
    storage: Storage | None
    through: frozenset[str | None] = frozenset()


def touches(step: Step) -> Iterator[Touch]:
    yield from (Touch(step.unit, True, ref.storage.root) for ref in step.written)
    yield from (Touch(step.unit, False, ref.storage.root) for ref in step.srcs)
    if step.reads or step.writes:
        yield Touch(step.unit, bool(step.writes), None, step.reads | step.writes)


def meet_across_iterations(a: frozenset[str | None], b: frozenset[str | None], loop: Op) -> bool:
    """Whether two iterations can reach the same global memory through these parameters.

    Programs are independent, unless they take turns for their atomics. Whoever asks for a pipelined loop vouches
    that its arguments are.
    """
    if loop.attrs.get("programs"):
        return bool(loop.attrs.get("alone"))
    return "depth" not in loop.attrs or None in a | b or not a.isdisjoint(b)
