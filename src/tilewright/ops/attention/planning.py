"""The attention plan: one table for decode rows and one for prefill rows, made by one launch.

An item is a tile with one KV head. All items lie end to end, head after head, and each program takes an
equal share of their cost. A share begins at a cut: an item, and a block of keys within it. A program leaves
at most two partial results: in slot 2c if share c begins inside an item, and in 2c + 1 if it begins an
item that it doesn't finish. The partials of one item are a group.

Where prefill has many small items, the plan is uncut: each item gets a program of its own, and the device
balances them as it starts them. A warp-specialised kernel's programs draw them from a counter instead. Those that
run together then read the same keys, and find them in the cache.

For results that do not depend on the batch, the unit is a segment: a fixed range of key positions. Each starts a
softmax of its own, and they are folded together in order, whether one program takes them all or each is a share.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.planner.tiles import (
    FIRST_ROW,
    FIRST_TOKEN,
    QUERIES,
    START,
    TILE_FIELDS,
    last_at_most,
    list_tiles,
)

# In the table's first row.
TOTALS = 10
TILES, UNITS, UNCUT, GROUPS, MOST_GROUP_ROWS, CAUSAL, WINDOW, BATCH_START, BATCH_END, TICKETS = map(
    tl.constexpr, range(TOTALS)
)
CUT_ITEM, CUT_BLOCK = map(tl.constexpr, range(TILE_FIELDS, TILE_FIELDS + 2))
GROUP_CUT, GROUP_SIZE, GROUP_HEAD, GROUP_TOKEN, GROUP_ROW, GROUP_ROWS = map(
    tl.constexpr, range(TILE_FIELDS + 2, TILE_FIELDS + 8)
)
TABLE_ROWS = tl.constexpr(TILE_FIELDS + 8)


@jit
def _share_start(share: Any, total: Any, shares: Any) -> Any:
    """In proportion, so that the shares of heads that read the same keys stay in step."""
    return share * total // shares


@jit
def _cut_shares(
    table: Any, width: Any, tiles: Any, units: Any, heads: Any, programs: Any, uncut: Any, group: Any,
    tile_rows: Any, overhead: Any, margin: Any, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A cut within `margin` blocks of an item's end moves there, so that no partial is too small to pay."""
    total = heads * units
    shares = tl.minimum(tl.maximum(total // margin, 1), programs)
    groups, most_rows = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, programs + 1, BLOCK):
        cut = first + tl.arange(0, BLOCK)
        real = cut <= programs
        position = _share_start(tl.minimum(cut, shares), total, shares)
        head = position // tl.maximum(units, 1)
        t = last_at_most(table + START * width, tiles, position - head * units)
        tile = table + t
        first_block = head * units + tl.load(tile + START * width) + overhead
        end = head * units + tl.load(tile + START * width + 1)
        begun = position >= first_block + margin
        inside = begun & (position <= end - margin) & ~uncut
        tl.store(table + CUT_ITEM * width + cut, head * tiles + t + tl.where(begun & ~inside, 1, 0), real)
        tl.store(table + CUT_BLOCK * width + cut, tl.where(inside, position - first_block, 0), real)

        leads = inside & (_share_start(cut - 1, total, shares) < first_block + margin)
        size = tl.cdiv((end - margin + 1) * shares, tl.maximum(total, 1)) - cut + 1
        first_row = tl.load(tile + FIRST_ROW * width)
        rows = tl.minimum(tl.load(tile + QUERIES * width) * group - first_row, tile_rows).to(tl.int32)
        first_token = tl.load(tile + FIRST_TOKEN * width)
        record = table + groups + tl.cumsum(leads.to(tl.int32), 0) - 1
        tl.store(record + GROUP_CUT * width, cut, leads)
        tl.store(record + GROUP_SIZE * width, size, leads)
        tl.store(record + GROUP_HEAD * width, head, leads)
        tl.store(record + GROUP_TOKEN * width, first_token, leads)
        tl.store(record + GROUP_ROW * width, first_row, leads)
        tl.store(record + GROUP_ROWS * width, rows, leads)
        groups += tl.sum(leads.to(tl.int32), 0)
        most_rows = tl.maximum(most_rows, tl.max(tl.where(leads, rows, 0), 0))
    tl.store(table + GROUPS, groups)
    tl.store(table + MOST_GROUP_ROWS, most_rows)


@jit(
    do_not_specialize=[
        *("qo_indptr", "kv_indptr", "context_lens", "requests", "listed_pages", "causal", "window", "width"),
        *("capacity", "most_decode_rows", "decode_programs", "prefill_programs", "heads", "page_size"),
    ]
)
def plan_attention(
    tables: Any, qo_indptr: Any, kv_indptr: Any, context_lens: Any, requests: Any, listed_pages: Any,
    causal: Any, window: Any, width: Any, capacity: Any, most_decode_rows: Any, decode_programs: Any,
    prefill_programs: Any, heads: Any, page_size: Any, GROUP: tl.constexpr, DECODE: tl.constexpr,
    PREFILL: tl.constexpr, SMALL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Program 0 plans the decode rows, and program 1 the rest.

    Each kind has (rows, keys, overhead, margin). Items are small if SMALL of the dearest fit in a share.
    With SMALL of 0, decode is cut after every unit of keys if there are shares enough, and nothing else is.
    """
    decodes = tl.program_id(0) == 0
    table = tables + tl.program_id(0) * TABLE_ROWS * width
    tile_rows = tl.where(decodes, DECODE[0], PREFILL[0])
    unit_keys = tl.where(decodes, DECODE[1], PREFILL[1])
    overhead = tl.where(decodes, DECODE[2], PREFILL[2])
    margin = tl.where(decodes, DECODE[3], PREFILL[3])
    rows_taken = (tl.where(decodes, 1, most_decode_rows + 1), tl.where(decodes, most_decode_rows, 2**31 - 1))

    batch = (qo_indptr, kv_indptr, context_lens, requests, listed_pages)
    tiles, units, dearest = list_tiles(
        table, width, capacity, batch, page_size, (GROUP, tile_rows), rows_taken, unit_keys, overhead, causal,
        window, BLOCK, LEAST=1,
    )  # fmt: skip
    programs = tl.where(decodes, decode_programs, prefill_programs)
    batch_start, batch_end = tl.load(qo_indptr).to(tl.int64), tl.load(qo_indptr + requests).to(tl.int64)
    # `run` sizes its grid by the full tiles that q could hold, so there must be many of those too.
    many = heads * (batch_end - batch_start) * GROUP >= SMALL // 2 * programs * tile_rows
    uncut = ~decodes & many & (dearest * SMALL * programs <= heads * units)
    if SMALL == 0:
        uncut = ~decodes | (heads * units > programs)
    _cut_shares(table, width, tiles, units, heads, programs, uncut, GROUP, tile_rows, overhead, margin, BLOCK)
    tl.store(table + TILES, tiles)
    tl.store(table + UNITS, heads * units)
    tl.store(table + UNCUT, uncut)
    tl.store(table + TICKETS, 0)
    tl.store(table + CAUSAL, causal)
    tl.store(table + WINDOW, window)
    tl.store(table + BATCH_START, batch_start)
    tl.store(table + BATCH_END, batch_end)
