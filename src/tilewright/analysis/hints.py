"""The hints that a kernel's author gave, and which of them a target makes nothing of."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tilewright.ir import Function, Op
from tilewright.notes import Note

LOOP_HINTS = (
    "num_stages",
    "loop_unroll_factor",
    "disallow_acc_multi_buffer",
    "flatten",
    "disable_licm",
    "warp_specialize",
)
CACHE_HINTS = ("cache_modifier", "eviction_policy")
VALUE_HINTS = ("multiple_of", "max_contiguous", "max_constancy", "assume")
_SPELLED = {"depth": "double_buffer", "tag": "async_"}  # as the builder has them


def _hints_of(op: Op) -> Iterator[str]:
    if op.name in ("hint", "assume"):
        yield op.attrs.get("kind", op.name)
    if not op.traits.ordered:
        yield from (name for name in (*LOOP_HINTS, *CACHE_HINTS, "overlap", "tag") if op.attrs.get(name))
    if op.attrs.get("depth", 1) > 1:
        yield "depth"


def idle_hints(function: Function, target: str, honoured: Collection[str]) -> list[Note]:
    notes = (
        Note(f"{_SPELLED.get(hint, hint)} has no effect on {target}", op.loc)
        for op in function.walk()
        for hint in _hints_of(op)
        if hint not in honoured
    )
    return list(dict.fromkeys(notes))
