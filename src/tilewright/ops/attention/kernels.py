"""`attend` works through the shares of a plan.

A tile's rows are a request's queries times the query heads of one KV head.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilewright.ops.attention.blocks import attend_blocks
from tilewright.ops.attention.planning import (
    CAUSAL,
    CUT_BLOCK,
    CUT_ITEM,
    TILES,
    UNCUT,
    UNITS,
    WINDOW,
)
from tilewright.ops.attention.softmax import (
    finish,
    fold,
    locate,
    partial_places,
    read_int,
    restore,
    save,
)
from tilewright.ops.planner.tiles import (
    CONTEXT,
    END_PAGE,
    FIRST_PAGE,
    FIRST_ROW,
    FIRST_TOKEN,
    QUERIES,
    visible_keys,
)


@jit
def _read_cut(table: Any, width: Any, share: Any, shares: Any) -> Any:
    cut = table + tl.minimum(share, shares)
    return read_int(cut + CUT_ITEM * width), read_int(cut + CUT_BLOCK * width)


@jit
def _draw(tickets: Any, jobs: Any) -> Any:
    """A run draws one ticket for each job, so the next run starts afresh."""
    return (tl.atomic_add(tickets, 1, sem="relaxed") % jobs).to(tl.int32)


@jit
def _attend_item(
    item: Any, plan: Any, share: Any, inputs: Any, results: Any, sinks: Any, scale: Any, softcap: Any,
    GROUP: tl.constexpr, SPREAD: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, UNIT: tl.constexpr, FOLD: tl.constexpr, RISING: tl.constexpr,
    PEEL: tl.constexpr, PAIRED: tl.constexpr, SPECIALIZED: tl.constexpr,
) -> None:  # fmt: skip
    GRAIN: tl.constexpr = min(UNIT, KEYS)
    BLOCKS: tl.constexpr = UNIT // GRAIN
    table, width, partials, slot_rows, tiles, causal, window = plan
    number, first_item, first_cut, end_item, end_cut = share
    kv_indices, last_page, tokens, q, k, v, own_window, tree_mask = inputs
    kv_head, tile = item // tiles, table + item % tiles
    first_token, first_row = read_int(tile + FIRST_TOKEN * width), read_int(tile + FIRST_ROW * width)
    queries, context = read_int(tile + QUERIES * width), read_int(tile + CONTEXT * width)
    first_page = read_int(tile + FIRST_PAGE * width)
    pages = (kv_indices + first_page, read_int(tile + END_PAGE * width) - first_page, last_page)
    keys = (k[0] + kv_head // SPREAD * k[3], k[1], k[2], k[4])
    values = None if v[0] is None else (v[0] + kv_head // SPREAD * v[3], v[1], v[2], v[4])

    row = first_row + tl.arange(0, ROWS)
    token, head, live = locate(first_token, row, kv_head, tokens, GROUP)
    live &= row < queries * GROUP
    q_rows = ((q[0] + token * q[1] + head * q[2])[:, None], q[3])
    tree = None
    if tree_mask is not None:  # it takes the place of the causal rule
        mask, row_stride, step, new_tokens = tree_mask
        tree, causal = ((mask + token * row_stride)[:, None], step, context - queries, new_tokens), 0

    last_query = tl.minimum((first_row + ROWS - 1) // GROUP, queries - 1)
    low, common_high = visible_keys(first_row // GROUP, queries, context, causal, window)
    common_low, high = visible_keys(last_query, queries, context, causal, window)
    skipped = tl.where(item == first_item, first_cut, 0)
    start = tl.maximum((low // UNIT + skipped) * BLOCKS, low // GRAIN)
    stop = tl.where(item == end_item, (low // UNIT + end_cut) * BLOCKS, tl.cdiv(high, GRAIN))
    if own_window is not None:  # cuts count from the plan's window, and no share may take another's block
        window = own_window
        low = visible_keys(first_row // GROUP, queries, context, causal, window)[0]
        common_low = visible_keys(last_query, queries, context, causal, window)[0]
        start = tl.maximum(start, tl.minimum(low // GRAIN, stop - 1))

    own_query = tl.minimum(row // GROUP, last_query)
    row_low, row_high = visible_keys(own_query, queries, context, causal, window)
    bounds = (low, high, common_low, common_high, row_low, row_high)
    work = (q_rows, live, keys, values, pages, bounds, tree, scale, softcap)
    SIZES: tl.constexpr = (RISING, K_SIZE, V_SIZE, PAGE, KEYS, GRAIN, PEEL, PAIRED, SPECIALIZED)
    stop, is_cut = tl.maximum(stop, start + 1), (skipped > 0) | (item == end_item)
    slot = 2 * number + tl.where(skipped > 0, 0, 1)
    places = partial_places(partials, slot, tl.arange(0, ROWS), slot_rows, V_SIZE)
    if FOLD:
        for first in range(start // BLOCKS * BLOCKS, stop, BLOCKS):
            state = attend_blocks(tl.maximum(first, start), tl.minimum(first + BLOCKS, stop), *work, *SIZES)
            if first > start:
                state = fold(restore(places, live, V_SIZE), state)
            if is_cut | (first + BLOCKS < stop):
                save(state, places, live)
            else:
                finish(state, token, head, live, results, sinks)
    else:
        state = attend_blocks(start, stop, *work, *SIZES)
        if is_cut:
            save(state, places, live)
        else:
            finish(state, token, head, live, results, sinks)


@jit(
    do_not_specialize=[
        *("shares", "kv_indices", "sinks", "width", "tokens"),
        *("last_page", "tickets", "window", "tree_mask"),
    ]
)
def attend(
    table: Any, partials: Any, slot_rows: Any, tickets: Any, shares: Any, kv_indices: Any, q: Any, k_cache: Any,
    v_cache: Any, out: Any, lse: Any, sinks: Any, scale: Any, softcap: Any, v_scale: Any, window: Any, tree_mask: Any,
    width: Any, tokens: Any, last_page: Any,
    q_token_stride: Any, q_head_stride: Any, q_dim_stride: Any, k_page_stride: Any, k_slot_stride: Any,
    k_head_stride: Any, k_dim_stride: Any, v_page_stride: Any, v_slot_stride: Any, v_head_stride: Any,
    v_dim_stride: Any, out_token_stride: Any, out_head_stride: Any, out_dim_stride: Any, RISING: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SPREAD: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, UNIT: tl.constexpr, FOLD: tl.constexpr,
    PEEL: tl.constexpr, PAIRED: tl.constexpr, SPECIALIZED: tl.constexpr,
) -> None:  # fmt: skip
    """RISING says that `scale` is positive. With PEEL, blocks that every row sees whole skip the mask.

    Each KV head counts as SPREAD of them, with GROUP query heads each. Cuts are in units of UNIT keys, which with
    FOLD are segments. With `tickets`, programs draw their segments, or the items of an uncut plan.
    """
    SIZES: tl.constexpr = (
        GROUP, SPREAD, K_SIZE, V_SIZE, PAGE, ROWS, KEYS, UNIT, FOLD, RISING, PEEL, PAIRED, SPECIALIZED,
    )  # fmt: skip
    gdc_launch_dependents()
    tiles = read_int(table + TILES)
    plan = (table, width, partials, slot_rows, tiles, read_int(table + CAUSAL), read_int(table + WINDOW))
    first_item, first_cut = _read_cut(table, width, tl.program_id(0), shares)
    end_item, end_cut = _read_cut(table, width, tl.program_id(0) + 1, shares)
    uncut, step = read_int(table + UNCUT) != 0, tl.full([], 1, tl.int32)
    if uncut:
        first_item, end_item, step = tl.program_id(0), tiles * (HEADS // GROUP), tl.num_programs(0)
    share = (tl.program_id(0), first_item, first_cut, end_item, end_cut)
    stop = end_item + tl.where(end_cut > 0, 1, 0)

    inputs = (
        kv_indices, last_page, tokens, (q, q_token_stride, q_head_stride, q_dim_stride),
        (k_cache, k_page_stride, k_slot_stride, k_head_stride, k_dim_stride),
        (v_cache, v_page_stride, v_slot_stride, v_head_stride, v_dim_stride), window, tree_mask,
    )  # fmt: skip
    results = (out, out_token_stride, out_head_stride, out_dim_stride, lse, HEADS, v_scale)
    if FOLD:
        job, jobs = tl.program_id(0), tl.where(uncut, stop, read_int(table + UNITS))
        while job < jobs:
            share = (tl.program_id(0), job, 0, job + 1, 0)
            if not uncut:
                begin, end = _read_cut(table, width, job, shares), _read_cut(table, width, job + 1, shares)
                share = (job, begin[0], begin[1], end[0], end[1])
            _attend_item(share[1], plan, share, inputs, results, sinks, scale, softcap, *SIZES)
            job = _draw(tickets, jobs) + tl.num_programs(0)
    elif tickets is None:
        for item in tl.range(first_item, stop, step, disable_licm=True):
            _attend_item(item, plan, share, inputs, results, sinks, scale, softcap, *SIZES)
    else:
        item = first_item
        while item < stop:
            _attend_item(item, plan, share, inputs, results, sinks, scale, softcap, *SIZES)
            if uncut:
                item = _draw(tickets, stop)
            item += step
    gdc_wait()  # prefill may have started beside decode, and the merge waits only for prefill
