"""The device code that every plan starts from: list the query tiles, lay their costs end to end, cut shares.

A plan is an int64 table. Its first row holds totals, and each further row one field of every tile.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit

NO_LIMIT = 2**31 - 1

# Rows of the table. A planner's own rows start at TILE_FIELDS.
FIRST_TILE = tl.constexpr(1)  # by request, unlike the rest
START = tl.constexpr(2)  # the cost of all earlier tiles; one more entry holds the total
REQUEST = tl.constexpr(3)
FIRST_TOKEN = tl.constexpr(4)  # of the request
QUERIES = tl.constexpr(5)  # of the request
FIRST_ROW = tl.constexpr(6)  # within the request, which has `group` rows for each query
CONTEXT = tl.constexpr(7)
FIRST_PAGE = tl.constexpr(8)
END_PAGE = tl.constexpr(9)
TILE_FIELDS = 10


@jit
def last_at_most(values: Any, count: Any, x: Any) -> Any:
    """For each lane of x, the last of `count` ascending values that is at most x. The first must be."""
    found = tl.zeros(x.shape, tl.int32)
    span = count
    while span > 1:
        half = span // 2
        found += tl.where(tl.load(values + found + half) <= x, half, 0)
        span -= half
    return found


@jit
def share_start(share: Any, total: Any, shares: Any) -> Any:
    """Where a share begins, when `total` units are dealt out evenly, the longer shares first."""
    return share * (total // shares) + tl.minimum(share, total % shares)


@jit
def share_owner(position: Any, total: Any, shares: Any) -> Any:
    short = total // shares
    longer = total % shares
    past_longer = position - longer * (short + 1)
    return tl.where(past_longer < 0, position // (short + 1), longer + past_longer // tl.maximum(short, 1))


@jit
def visible_keys(query: Any, queries: Any, context: Any, causal: Any, window: Any) -> Any:
    """The half-open range of keys that a query sees. The last query lines up with the last key."""
    up_to_itself = context - queries + query + 1
    return tl.maximum(up_to_itself, window) - window, tl.where(causal != 0, up_to_itself, context)


@jit
def list_tiles(
    table: Any, width: Any, capacity: Any, batch: Any, page_size: Any, tiling: Any, rows_taken: Any,
    unit_keys: Any, overhead: Any, causal: Any, window: Any, BLOCK: tl.constexpr, LEAST: tl.constexpr = 0,
) -> Any:  # fmt: skip
    """Fills the table's tile rows, and returns the number of tiles, their total cost and the highest cost.

    Only requests whose number of rows lies in `rows_taken` get tiles. A tile costs `overhead` plus one
    for each block of `unit_keys` keys that it sees, and at least LEAST. Whatever the batch holds, the table is sound:
    a context is cut to its pages, and more tiles than `capacity` give an empty plan.
    """
    qo_indptr, kv_indptr, context_lens, requests, listed_pages = batch
    group, tile_rows = tiling
    fewest_rows, most_rows = rows_taken
    lanes = tl.arange(0, BLOCK)

    needed = tl.zeros([], tl.int64)
    for first in range(0, requests, BLOCK):
        b = first + lanes
        real = b < requests
        rows = (tl.load(qo_indptr + b + 1, real).to(tl.int64) - tl.load(qo_indptr + b, real)) * group
        tiles = tl.where((rows >= fewest_rows) & (rows <= most_rows), tl.cdiv(rows, tile_rows), 0)
        tl.store(table + FIRST_TILE * width + b, needed + tl.cumsum(tiles, 0) - tiles, real)
        needed += tl.sum(tiles, 0)
    count = tl.where(needed <= capacity, needed, 0).to(tl.int32)

    total, dearest = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, count, BLOCK):
        t = first + lanes
        real = t < count
        b = last_at_most(table + FIRST_TILE * width, requests, t)
        first_token = tl.load(qo_indptr + b).to(tl.int64)
        queries = tl.load(qo_indptr + b + 1) - first_token
        if isinstance(kv_indptr, tuple):  # a block table's stride and width
            first_page = b.to(tl.int64) * kv_indptr[0]
            end_page = first_page + kv_indptr[1]
        else:
            first_page = tl.minimum(tl.maximum(tl.load(kv_indptr + b).to(tl.int64), 0), listed_pages)
            end_page = tl.minimum(
                tl.maximum(tl.load(kv_indptr + b + 1).to(tl.int64), first_page), listed_pages
            )
        room = tl.minimum((end_page - first_page) * page_size, 2**31 - 1)
        context = tl.minimum(tl.maximum(tl.load(context_lens + b).to(tl.int64), 0), room)

        # A request's tiles go alternately from its front and its back, so cheap and dear ones mix.
        turn = t - tl.load(table + FIRST_TILE * width + b)
        rows = queries * group
        first_row = tl.where(turn % 2 == 0, turn // 2, tl.cdiv(rows, tile_rows) - 1 - turn // 2) * tile_rows
        last_row = tl.minimum(first_row + tile_rows, rows) - 1
        low, _ = visible_keys(first_row // group, queries, context, causal, window)
        _, high = visible_keys(last_row // group, queries, context, causal, window)
        blocks = tl.where(high > low, tl.cdiv(high, unit_keys) - low // unit_keys, 0)
        cost = tl.where(real, tl.maximum(blocks + overhead, LEAST), 0)

        tl.store(table + START * width + t, total + tl.cumsum(cost, 0) - cost, real)
        tl.store(table + REQUEST * width + t, b, real)
        tl.store(table + FIRST_TOKEN * width + t, first_token, real)
        tl.store(table + QUERIES * width + t, queries, real)
        tl.store(table + FIRST_ROW * width + t, first_row, real)
        tl.store(table + CONTEXT * width + t, context, real)
        tl.store(table + FIRST_PAGE * width + t, first_page, real)
        tl.store(table + END_PAGE * width + t, end_page, real)
        total += tl.sum(cost, 0)
        dearest = tl.maximum(dearest, tl.max(cost, 0))
    tl.store(table + START * width + count, total)
    return count, total, dearest
