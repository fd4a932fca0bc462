"""The kernels of `get_ps_metadata_v1`: prefix sums over the tiles, then one program for each compute unit.

A piece is what a tile and a share have in common. A tile of several pieces is split, and its pieces are
partials. Nothing passes from one compute unit to the next: each finds its pieces from the prefix sums.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.planner.tiles import (
    CONTEXT,
    END_PAGE,
    FIRST_PAGE,
    FIRST_ROW,
    FIRST_TILE,
    FIRST_TOKEN,
    QUERIES,
    REQUEST,
    START,
    TILE_FIELDS,
    last_at_most,
    list_tiles,
    share_owner,
    share_start,
)

# Totals, in the table's first row.
TILES, UNITS, PIECES, GROUPS, PARTIALS = map(tl.constexpr, range(5))
# How many come before each tile: in schedule order, then in query order.
PIECES_BEFORE, PARTIALS_BEFORE, GROUP, GROUP_START = map(tl.constexpr, range(TILE_FIELDS, TILE_FIELDS + 4))
TABLE_ROWS, TOTALS = TILE_FIELDS + 4, 5


@jit
def _count_pieces(starts: Any, real: Any, units: Any, shares: Any) -> Any:
    start, end = tl.load(starts, real), tl.load(starts + 1, real)
    pieces = share_owner(end - 1, units, shares) - share_owner(start, units, shares) + 1
    return tl.where(end > start, pieces, 0).to(tl.int32)


@jit
def _number(places: Any, counts: Any, before: Any, real: Any) -> Any:
    """Continues an exclusive prefix sum, and returns its new total."""
    tl.store(places, before + tl.cumsum(counts, 0) - counts, real)
    return before + tl.sum(counts, 0)


@jit(
    do_not_specialize=[
        *("qo_indptr", "kv_indptr", "context_lens", "width", "capacity", "requests", "shares"),
        *("tile_tokens", "unit_keys", "page_size", "causal", "most_whole"),
    ]
)
def number_pieces(
    table: Any, qo_indptr: Any, kv_indptr: Any, context_lens: Any, width: Any, capacity: Any, requests: Any,
    shares: Any, tile_tokens: Any, unit_keys: Any, page_size: Any, causal: Any, most_whole: Any, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of more than `most_whole` pieces is reduced."""
    no_limit = 2**31 - 1
    batch = (qo_indptr, kv_indptr, context_lens, requests, no_limit)
    tiles, units, _ = list_tiles(
        table, width, capacity, batch, page_size, (1, tile_tokens), (1, no_limit), unit_keys, 0, causal,
        no_limit, BLOCK,
    )  # fmt: skip

    pieces, partials, groups, grouped = 0, 0, 0, 0
    for first in range(0, tiles, BLOCK):
        t = first + tl.arange(0, BLOCK)
        real = t < tiles
        # `twin` is the tile that would stand here, were each request's tiles in query order.
        first_tile = tl.load(table + FIRST_TILE * width + tl.load(table + REQUEST * width + t, real), real)
        siblings = tl.cdiv(tl.load(table + QUERIES * width + t, real), tile_tokens)
        j = t - first_tile
        twin = first_tile + tl.where(2 * j < siblings, 2 * j, 2 * (siblings - 1 - j) + 1)
        own = _count_pieces(table + START * width + t, real, units, shares)
        twins = _count_pieces(table + START * width + twin, real, units, shares)

        pieces = _number(table + PIECES_BEFORE * width + t, own, pieces, real)
        partials = _number(
            table + PARTIALS_BEFORE * width + t, tl.where(own > most_whole, own, 0), partials, real
        )
        groups = _number(table + GROUP * width + twin, tl.where(twins > most_whole, 1, 0), groups, real)
        grouped = _number(
            table + GROUP_START * width + twin, tl.where(twins > most_whole, twins, 0), grouped, real
        )

    tl.store(table + TILES, tiles)
    tl.store(table + UNITS, units)
    tl.store(table + PIECES, pieces)
    tl.store(table + GROUPS, groups)
    tl.store(table + PARTIALS, partials)


@jit
def _fill(buffer: Any, start: Any, stop: Any, value: Any) -> None:
    """This program's part of buffer[start:stop] = value."""
    for first in range(start + tl.program_id(0) * 512, stop, tl.num_programs(0) * 512):
        i = first + tl.arange(0, 512)
        tl.store(buffer + i, value, i < stop)


@jit(
    do_not_specialize=[
        *("work_indptr", "work_info", "reduce_indptr", "final_map", "partial_map", "width", "info_size"),
        *(
            "indptr_size",
            "final_size",
            "partial_size",
            "shares",
            "cluster_heads",
            "head_width",
            "tile_tokens",
        ),
        *("unit_keys", "unit_pages", "need_lse"),
    ]
)
def write_metadata(
    table: Any, work_indptr: Any, work_info: Any, reduce_indptr: Any, final_map: Any, partial_map: Any,
    width: Any, info_size: Any, indptr_size: Any, final_size: Any, partial_size: Any, shares: Any,
    cluster_heads: Any, head_width: Any, tile_tokens: Any, unit_keys: Any, unit_pages: Any, need_lse: Any,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    unit = tl.program_id(0)
    cluster, share = unit // shares, unit % shares
    tiles, units, pieces = (
        tl.load(table + TILES).to(tl.int32),
        tl.load(table + UNITS),
        tl.load(table + PIECES),
    )
    groups, partials = tl.load(table + GROUPS), tl.load(table + PARTIALS)

    # The share's two ends: where each lies, in which tile, and how many pieces come before it.
    ends = share + tl.arange(0, 2)
    positions = share_start(ends, units, shares)
    end_tiles = last_at_most(table + START * width, tiles, positions)
    inside = positions < units
    begun_by = share_owner(tl.load(table + START * width + end_tiles, inside), units, shares)
    before = tl.where(
        inside, tl.load(table + PIECES_BEFORE * width + end_tiles, inside) + ends - begun_by, pieces
    )
    low, high = tl.min(positions, 0), tl.max(positions, 0)
    first_piece, own_pieces = tl.min(before, 0), tl.max(before, 0) - tl.min(before, 0)
    first_item = cluster_heads * (cluster * pieces + first_piece)
    tl.store(work_indptr + unit + tl.arange(0, 2), cluster_heads * (cluster * pieces + before))

    end_tile = tl.minimum(tl.max(end_tiles, 0) + 1, tiles)
    for first in range(tl.min(end_tiles, 0), end_tile, BLOCK):
        t = tl.minimum(first + tl.arange(0, BLOCK), end_tile - 1)
        tile = table + t
        start, end = tl.load(tile + START * width), tl.load(tile + START * width + 1)
        x0, x1 = tl.maximum(low, start) - start, tl.minimum(high, end) - start
        real = (first + tl.arange(0, BLOCK) < end_tile) & (x0 < x1)
        is_last = end <= high
        is_split = (x0 > 0) | ~is_last | (need_lse != 0)
        nth = share - share_owner(start, units, shares)
        partial = tile_tokens * (tl.load(tile + PARTIALS_BEFORE * width) + nth)
        first_token, first_page = tl.load(tile + FIRST_TOKEN * width), tl.load(tile + FIRST_PAGE * width)
        qo_start = first_token + tl.load(tile + FIRST_ROW * width)
        qo_end = tl.minimum(qo_start + tile_tokens, first_token + tl.load(tile + QUERIES * width))
        fields = (
            tl.load(tile + REQUEST * width),
            tl.where(is_split, partial, -1),
            qo_start,
            qo_end,
            first_page + x0 * unit_pages,
            tl.minimum(first_page + x1 * unit_pages, tl.load(tile + END_PAGE * width)),
            tl.where(is_last, 0, tl.load(tile + CONTEXT * width) - x1 * unit_keys),
        )
        item = first_item + tl.load(tile + PIECES_BEFORE * width) + nth - first_piece
        group, group_start = tl.load(tile + GROUP * width), tl.load(tile + GROUP_START * width)

        column = tl.arange(0, 8)[None, :]
        items = tl.zeros([BLOCK, 8], tl.int32)
        for k in tl.static_range(7):
            items = tl.where(column == k, fields[k].to(tl.int32)[:, None], items)
        for turn in range(cluster_heads):
            first_head = (cluster * cluster_heads + turn) * head_width
            heads = first_head | (first_head + head_width) << 16
            places = work_info + (item + turn * own_pieces)[:, None] * 8 + column
            tl.store(places, tl.where(column == 7, heads, items), real[:, None])

        reduced = real & is_split & (cluster == 0)  # every cluster has the same groups
        leads = reduced & (nth == 0)
        tl.store(partial_map + group_start + nth, partial, reduced)
        tl.store(reduce_indptr + group, group_start, leads)
        tl.store(final_map + 2 * group[:, None] + tl.arange(0, 2), tl.join(qo_start, qo_end), leads[:, None])

    _fill(work_info, 8 * pieces * cluster_heads * (tl.num_programs(0) // shares), info_size, 0)
    _fill(reduce_indptr, groups, indptr_size, partials)
    _fill(final_map, 2 * groups, final_size, 0)
    _fill(partial_map, partials, partial_size, 0)
