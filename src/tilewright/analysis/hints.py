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
CHIP_HINTS = ("tile_policy", "sram_budget_kb")  # of a whole kernel, for whoever plans its on-chip memory
_SPELLED = {  # as the builder has them
    "depth": "double_buffer",
    "tag": "async_",
    "use_cube": "use_cube=False",
    "tile_policy": "set_tile_policy",
    "sram_budget_kb": "hint_sram_budget",
}


def _hints_of(op: Op) -> Iterator[str]:
    if op.name in ("hint", "assume"):
        yield op.attrs.get("kind", op.name)
    if not op.traits.ordered:
        yield from (name for name in (*LOOP_HINTS, *CACHE_HINTS, "overlap", "tag") if op.attrs.get(name))
    if op.attrs.get("depth", 1) > 1:
        yield "depth"
    if not op.attrs.get("use_cube", True):
        yield "use_cube"
    yield from (f"the attribute {name}" for name, _ in op.attrs.get("hints", ()))


def idle_hints(function: Function, target: str, honoured: Collection[object]) -> list[Note]:
    """`honoured` holds a hint's name; or its name and a line, if it has an effect only there."""
    given = [(hint, function.loc) for hint in CHIP_HINTS if function.attrs.get(hint)]
    given += [(hint, op.loc) for op in function.walk() for hint in _hints_of(op)]
    notes = (
        Note(f"{_SPELLED.get(hint, hint)} has no effect on {target}", loc)
        for hint, loc in given
        if hint not in honoured and (hint, loc) not in honoured
    )
    return list(dict.fromkeys(notes))
