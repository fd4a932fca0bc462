"""The kernels of `moe`. A pair is one token with one of its experts, numbered `token * choices + choice`.

`order` lists the pairs expert by expert. A tile is (expert, first, end): up to ROWS of them, which may be none.
With no `order`, each pair is a tile, and `tiles` is (ids, number of experts).
Matrices are as in `dense.kernels`, and the experts' weights have the stride between experts last.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilewright.ops.dense.kernels import places
from tilewright.ops.rows import widened


@jit
def _first_tile(expert: Any, first: Any, rows: Any) -> Any:
    """From one expert to the next, both bounds grow by at least the tiles between. So no prefix sum is needed."""
    return tl.minimum(first, first // rows + expert)


@jit(do_not_specialize=["pairs", "tile_count", "rows"])
def route(
    ids: Any, order: Any, tiles: Any, pairs: Any, tile_count: Any, rows: Any, CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert."""
    gdc_launch_dependents()
    gdc_wait()
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = own = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + lanes
        chosen = tl.load(places(ids, pair // CHOICES, pair % CHOICES), pair < pairs, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
    first = tl.sum(earlier, 0)
    end, at = first + tl.sum(own, 0), first + tl.cumsum(own, 0) - own
    # Each lane lists its own pairs, so the threads never meet in a loop.
    for start in range(0, pairs, BLOCK):
        pair = start + lanes
        is_own = tl.load(places(ids, pair // CHOICES, pair % CHOICES), pair < pairs, -1) == expert
        tl.store(order + at, pair, is_own)
        at += is_own.to(tl.int32)

    lowest = _first_tile(expert, first, rows)
    beyond = tl.where(expert == tl.num_programs(0) - 1, tile_count, _first_tile(expert + 1, end, rows))
    for start in range(lowest, beyond, 64):
        tile = start + tl.arange(0, 64)
        tl.store(tiles + 3 * tile, expert, tile < beyond)
        tl.store(tiles + 3 * tile + 1, first + (tile - lowest).to(tl.int64) * rows, tile < beyond)
        tl.store(tiles + 3 * tile + 2, end, tile < beyond)


@jit
def _own_tile(order: Any, tiles: Any, CHOICES: tl.constexpr, n: Any, COLUMNS: tl.constexpr) -> Any:
    gdc_launch_dependents()
    gdc_wait()
    across = tl.cdiv(n, COLUMNS)
    tile, columns = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    if order is None:
        expert = tl.load(places(tiles[0], tile // CHOICES, tile % CHOICES)).to(tl.int64)
        return expert, tile, tile + ((expert >= 0) & (expert < tiles[1])).to(tl.int32), columns
    return tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2), columns


@jit
def _pairs_at(order: Any, rows: Any, end: Any) -> Any:
    return rows if order is None else tl.load(order + rows, rows < end)


@jit
def gate_and_up(
    x: Any, weights: Any, hidden: Any, order: Any, tiles: Any, CHOICES: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `hidden` [pairs, WIDTH] in the sequence of `order`."""
    expert, first, end, columns = _own_tile(order, tiles, CHOICES, WIDTH, COLUMNS)
    if first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        tokens = _pairs_at(order, rows, end) // CHOICES
        own = (weights[0] + expert * weights[3], weights[1], weights[2])
        gate = widened(tl.zeros([ROWS, COLUMNS], hidden.dtype.element_ty))
        up = gate
        for start in range(0, SIZE, BLOCK):
            k = start + tl.arange(0, BLOCK)[None, :]
            inside = True if SIZE % BLOCK == 0 else k < SIZE
            inputs, real = (
                tl.load(places(x, tokens, k), (rows < end) & inside),
                (columns[:, None] < WIDTH) & inside,
            )
            gates = tl.load(places(own, columns[:, None], k), real)
            ups = tl.load(places(own, WIDTH + columns[:, None], k), real)
            gate = tl.dot(
                inputs, gates.to(inputs.dtype).T, gate, input_precision="tf32x3", out_dtype=gate.dtype
            )
            up = tl.dot(inputs, ups.to(inputs.dtype).T, up, input_precision="tf32x3", out_dtype=up.dtype)
        wanted = (rows < end) & (columns[None, :] < WIDTH)
        tl.store(hidden + rows * WIDTH + columns[None, :], gate * tl.sigmoid(gate) * up, wanted)


@jit
def down(
    hidden: Any, weights: Any, results: Any, order: Any, tiles: Any, CHOICES: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `results` [pairs, SIZE] by the pairs' numbers."""
    expert, first, end, columns = _own_tile(order, tiles, CHOICES, SIZE, COLUMNS)
    if first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        own = (weights[0] + expert * weights[3], weights[1], weights[2])
        y = widened(tl.zeros([ROWS, COLUMNS], hidden.dtype.element_ty))
        for start in range(0, WIDTH, BLOCK):
            k = start + tl.arange(0, BLOCK)[None, :]
            inside = True if WIDTH % BLOCK == 0 else k < WIDTH
            inputs = tl.load(hidden + rows * WIDTH + k, (rows < end) & inside)
            downs = tl.load(places(own, columns[:, None], k), (columns[:, None] < SIZE) & inside)
            y = tl.dot(inputs, downs.to(inputs.dtype).T, y, input_precision="tf32x3", out_dtype=y.dtype)
        pairs = _pairs_at(order, rows, end).to(tl.int64)
        tl.store(results + pairs * SIZE + columns[None, :], y, (rows < end) & (columns[None, :] < SIZE))


@jit
def combine(
    results: Any, ids: Any, shares: Any, out: Any, experts: Any, CHOICES: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    gdc_launch_dependents()
    gdc_wait()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = widened(tl.zeros([BLOCK], results.dtype.element_ty))
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        chosen = tl.load(places(ids, token, choice))
        real = (chosen >= 0) & (chosen < experts)
        y = tl.load(results + (token * CHOICES + choice) * SIZE + columns, (columns < SIZE) & real)
        total += widened(y) * tl.load(places(shares, token, choice), real).to(total.dtype)
    tl.store(places(out, token, columns), total, columns < SIZE)
