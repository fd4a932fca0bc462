"""Draws an attention plan as SVG: one bar for each share, and one colour for each request."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.ops.attention import planning
from tilewright.ops.attention.tilings import Tiling
from tilewright.ops.planner import tiles

Table = np.ndarray[Any, Any]
Piece = tuple[int, int, int]  # a request, a KV head and a cost

_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8844", "#999999")
_WIDTH, _BARS, _PANEL, _EDGE = 760, 150, 200, 16


def _pieces(tiling: Tiling, table: Table, first: Sequence[int], end: Sequence[int]) -> Iterator[Piece]:
    """What lies between two cuts."""
    (first_item, first_cut), (end_item, end_cut), starts = first, end, table[tiles.START.value]
    for item in range(first_item, end_item + (end_cut > 0)):
        head, t = divmod(item, table[0, planning.TILES.value])
        stop = end_cut + tiling.overhead if item == end_item else starts[t + 1] - starts[t]
        yield table[tiles.REQUEST.value, t], head, stop - (first_cut if item == first_item else 0)


def _shares(tiling: Tiling, programs: int, table: Table) -> list[list[Piece]]:
    """The items of an uncut plan are dealt out as a device would: each to the first unit to fall idle."""
    cuts = table[[planning.CUT_ITEM.value, planning.CUT_BLOCK.value], : programs + 1].T.tolist()
    if not table[0, planning.UNCUT.value]:
        return [list(_pieces(tiling, table, *ends)) for ends in itertools.pairwise(cuts)]
    shares: list[list[Piece]] = [[] for _ in range(programs)]
    loads = np.zeros(programs, np.int64)
    for piece in _pieces(tiling, table, cuts[0], cuts[-1]):
        idlest = loads.argmin()
        shares[idlest].append(piece)
        loads[idlest] += piece[2]
    return shares


def _panel(name: str, tiling: Tiling, programs: int, table: Table, units: int, top: int) -> Iterator[str]:
    shares = _shares(tiling, programs, table)
    loads = [sum(cost for *_, cost in share) for share in shares]
    yield (
        f'<text x="{_EDGE}" y="{top + 24}">{name}: {programs} shares on {units} compute units, '
        f"each with {min(loads)} to {max(loads)} blocks of {tiling.unit_keys} keys; "
        f"{table[0, planning.GROUPS.value]} items split</text>"
    )
    step, scale = (_WIDTH - 2 * _EDGE) / programs, _BARS / max(loads)
    for program, share in enumerate(shares):
        y = float(top + 36 + _BARS)
        for request, head, cost in share:
            y -= cost * scale
            yield (
                f'<rect x="{_EDGE + program * step:.1f}" y="{y:.1f}" width="{0.85 * step:.1f}" '
                f'height="{cost * scale:.1f}" fill="{_COLOURS[request % len(_COLOURS)]}" stroke="white" '
                f'stroke-width="0.4"><title>request {request}, head {head}</title></rect>'
            )


def draw_plan(phases: Sequence[tuple[Tiling, int, Table]], units: int) -> str:
    busy = [
        (name, *phase)
        for name, phase in zip(("Decode", "Prefill"), phases)
        if phase[2][0, planning.TILES.value]
    ]
    shapes = [shape for k, phase in enumerate(busy) for shape in _panel(*phase, units, k * _PANEL)]
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {max(len(busy), 1) * _PANEL}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([header, *shapes, "</svg>\n"])
