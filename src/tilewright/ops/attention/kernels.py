"""The kernels of a run: `attend` works through one share of a plan, and `merge_partials` ends split items.

A tile's rows are a request's queries times the query heads of one KV head. Scores are in base 2. A running
softmax is (acc, peak, mass): the sums of weighted values and of weights, both relative to the peak score.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilewright.ops.attention.planning import (
    BATCH_END,
    BATCH_START,
    CAUSAL,
    CUT_BLOCK,
    CUT_ITEM,
    GROUP_CUT,
    GROUP_HEAD,
    GROUP_ROW,
    GROUP_ROWS,
    GROUP_SIZE,
    GROUP_TOKEN,
    GROUPS,
    MOST_GROUP_ROWS,
    TILES,
    UNCUT,
    UNITS,
    WINDOW,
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

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@jit
def _read(place: Any) -> Any:
    return tl.load(place).to(tl.int32)


@jit
def _finite(peak: Any) -> Any:
    """What to subtract from scores: a row that has seen no key must give 0, not NaN."""
    return tl.where(peak == NEVER, 0.0, peak)


@jit
def _locate(first_token: Any, row: Any, kv_head: Any, tokens: Any, GROUP: tl.constexpr) -> Any:
    """Each row's token and query head, and whether q has that token."""
    token = first_token + row // GROUP
    return token, kv_head * GROUP + row % GROUP, (token >= 0) & (token < tokens)


@jit
def _finish(state: Any, token: Any, head: Any, live: Any, results: Any, sinks: Any) -> None:
    acc, peak, mass = state
    out, token_stride, head_stride, dim_stride, lse, heads, v_scale = results
    shrink: Any = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        top = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - _finite(top))
        mass = mass * shrink + tl.exp2(sink - _finite(top))
        peak = top
    if v_scale is not None:
        shrink *= v_scale
    rows = out + token * token_stride + head * head_stride
    places = rows[:, None] + tl.arange(0, acc.shape[1])[None, :] * dim_stride
    tl.store(places, acc * tl.where(mass == 0, 0.0, shrink / mass)[:, None], live[:, None])
    if lse is not None:
        tl.store(lse + token * heads + head, (peak + tl.log2(mass)) * (1 / LOG2_E), live)


@jit
def _within(index: Any, low: Any, high: Any) -> Any:
    """low <= index < high, in one comparison."""
    return (index - low).to(tl.uint32) < tl.maximum(high - low, 0).to(tl.uint32)


@jit
def _page_numbers(
    page_list: Any, listed: Any, block: Any, lanes: Any, GRAIN: tl.constexpr, PAGE: tl.constexpr
) -> Any:
    index = block * (GRAIN // PAGE) + lanes // PAGE if GRAIN % PAGE == 0 else (block * GRAIN + lanes) // PAGE
    return tl.load(page_list + index, index < listed)


@jit
def _places(cache: Any, page: Any, slot: Any, SIZE: tl.constexpr, FIRST: tl.constexpr = 0) -> Any:
    head, page_stride, slot_stride, dim_stride = cache
    rows = page * page_stride + slot * slot_stride
    return head + rows[:, None] + tl.arange(FIRST, FIRST + SIZE)[None, :] * dim_stride


@jit
def _load_pairs(
    cache: Any, page: Any, slot: Any, wanted: Any, SIZE: tl.constexpr, DTYPE: tl.constexpr
) -> Any:
    """The even and the odd features of FP8 values. A GPU transposes 16-bit lanes as it reads, but no bytes."""
    head, page_stride, slot_stride, _ = cache
    rows = (head + page * page_stride + slot * slot_stride).to(tl.pointer_type(tl.uint16))
    pairs = tl.load(rows[:, None] + tl.arange(0, SIZE // 2)[None, :], wanted[:, None])
    even, odd = pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8)
    FP8: tl.constexpr = head.dtype.element_ty
    return even.to(FP8, bitcast=True).to(DTYPE), odd.to(FP8, bitcast=True).to(DTYPE)


@jit
def _into_half_range(largest: Any) -> Any:
    """The power of two that takes this to about 2 ** 14, and its inverse. Both stay far from float32's ends."""
    exponent = tl.clamp((largest.to(tl.int32, bitcast=True) >> 23) - 14, 127 - 48, 127 + 120)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(
        tl.float32, bitcast=True
    )


@jit
def _attend_blocks(
    start: Any, stop: Any, queries: Any, live: Any, keys: Any, values: Any, pages: Any, bounds: Any, tree: Any,
    scale: Any, softcap: Any, RISING: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr, GRAIN: tl.constexpr, PEEL: tl.constexpr, PAIRED: tl.constexpr, SPECIALIZED: tl.constexpr,
) -> Any:  # fmt: skip
    """The running softmax of one tile over the keys from `start` to `stop`, which count GRAIN of them.

    With no `values`, those are the first features of the keys. Long keys are taken in two parts, to need no padding.
    """
    ROWS: tl.constexpr = live.shape[0]
    MAIN: tl.constexpr = V_SIZE if values is None or max(V_SIZE, 256) < K_SIZE else K_SIZE
    page_list, listed, last_page = pages
    low, high, common_low, common_high, row_low, row_high = bounds  # what any, every and each row sees
    lanes = tl.arange(0, KEYS)
    if KEYS > GRAIN:  # the last block may reach into the next share
        end = stop * GRAIN
        high, common_high, row_high = (
            tl.minimum(high, end),
            tl.minimum(common_high, end),
            tl.minimum(row_high, end),
        )

    # Page numbers load one step ahead, so that the loads of keys and values don't wait for them.
    # A warp-specialised kernel runs ahead by itself, and copies a page at once if it can see the pages.
    coming = _page_numbers(page_list, listed, start, lanes, GRAIN, PAGE)
    q = tl.load(
        queries[0] + tl.arange(0, MAIN)[None, :] * queries[1], live[:, None], eviction_policy="evict_first"
    )
    if MAIN < K_SIZE:
        q_rest = tl.load(queries[0] + tl.arange(MAIN, K_SIZE)[None, :] * queries[1], live[:, None])
    # FP8 becomes float16 in one instruction, and bfloat16 in four. So short queries become float16 instead.
    if keys[0].dtype.element_ty.is_fp8() and q.dtype == tl.bfloat16 and MAIN == K_SIZE <= 256:
        lift, drop = _into_half_range(tl.max(tl.abs(q.to(tl.float32)), 1))
        q, scale = (q * lift[:, None]).to(tl.float16), scale * drop
    scale = tl.broadcast_to(scale, [ROWS])
    # This much of the scaling waits for the subtraction of the peak, with which it fuses.
    factor = LOG2_E * (
        scale
        if softcap is None and RISING
        else tl.full([ROWS], 1.0 if softcap is None else softcap, tl.float32)
    )
    IN_PAIRS: tl.constexpr = PAIRED and values is not None
    acc = odd = tl.zeros([ROWS, V_SIZE // 2 if IN_PAIRS else V_SIZE], tl.float32)
    BY_LANE: tl.constexpr = ROWS <= 16  # a short tile's row spans warps, which would meet for every sum
    peak, mass = tl.full([ROWS], NEVER, tl.float32), tl.zeros([ROWS, KEYS] if BY_LANE else [ROWS], tl.float32)
    tl.assume(start < stop)  # or ptxas, wary of the zeros in acc, serialises every matrix instruction
    for block in range(start, stop, KEYS // GRAIN):
        if SPECIALIZED:
            coming = _page_numbers(page_list, listed, block, lanes, GRAIN, PAGE)
        page = tl.minimum(coming.to(tl.uint32), last_page.to(tl.uint32)).to(tl.int32)
        coming = _page_numbers(page_list, listed, block + KEYS // GRAIN, lanes, GRAIN, PAGE)
        first = block * GRAIN
        slot = (lanes if GRAIN % PAGE == 0 else first + lanes) % PAGE
        # Unseen slots may hold NaN. Their scores are replaced, but a zero weight would not hide a value.
        if SPECIALIZED:
            wanted = (lanes >= low - first) & (lanes < high - first)
        else:
            wanted = _within(lanes, low - first, high - first)
        k = tl.load(_places(keys, page, slot, MAIN), wanted[:, None] if values is None else None).to(q.dtype)
        if IN_PAIRS:
            v, v_odd = _load_pairs(values, page, slot, wanted, V_SIZE, q.dtype)
        else:
            v = (
                k
                if values is None
                else tl.load(_places(values, page, slot, V_SIZE), wanted[:, None]).to(q.dtype)
            )

        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")
        if MAIN < K_SIZE:
            k_rest = tl.load(_places(keys, page, slot, K_SIZE - MAIN, MAIN)).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="tf32x3")
        if softcap is not None:
            scores = tl.tanh(scores * (scale / softcap)[:, None])
        elif not RISING:
            scores *= scale[:, None]
        if not PEEL or (first < common_low) | (first + KEYS > common_high):
            seen = _within(lanes[None, :], (row_low - first)[:, None], (row_high - first)[:, None])
            scores = tl.where(seen, scores, NEVER)
        if tree is not None:
            mask_rows, step, older, new_tokens = tree
            if first + KEYS > older:
                new = (first + lanes - older)[None, :]
                chosen = tl.load(mask_rows + new * step, live[:, None] & _within(new, 0, new_tokens))
                scores = tl.where((new < 0) | (chosen != 0), scores, NEVER)

        top = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor[:, None] - _finite(top)[:, None])
        shrink = tl.exp2(peak - _finite(top))
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision="tf32x3")
        if IN_PAIRS:
            odd = tl.dot(weights.to(v.dtype), v_odd, odd * shrink[:, None])
        peak, mass = top, mass * shrink[:, None] + weights if BY_LANE else mass * shrink + tl.sum(weights, 1)
    return tl.interleave(acc, odd) if IN_PAIRS else acc, peak, tl.sum(mass, 1) if BY_LANE else mass


@jit
def _partial_places(partials: Any, slot: Any, row: Any, rows: Any, V_SIZE: tl.constexpr) -> Any:
    """Where a row's acc starts, and where its peak and its mass lie, in slots of so many rows."""
    own = partials + slot * (rows * (V_SIZE + 2))
    return own + row * V_SIZE, own + rows * V_SIZE + row, own + rows * (V_SIZE + 1) + row


@jit
def _save(state: Any, places: Any, live: Any) -> None:
    tl.store(places[0][:, None] + tl.arange(0, state[0].shape[1])[None, :], state[0], live[:, None])
    tl.store(places[1], state[1], live)
    tl.store(places[2], state[2], live)


@jit
def _restore(places: Any, live: Any, V_SIZE: tl.constexpr) -> Any:
    acc = tl.load(places[0][:, None] + tl.arange(0, V_SIZE)[None, :], live[:, None])
    return acc, tl.load(places[1], live, NEVER), tl.load(places[2], live)


@jit
def _fold(earlier: Any, later: Any) -> Any:
    """Two running softmaxes as one. The roundings are spelled out, so that every kernel gets the same bits."""
    top = tl.maximum(earlier[1], later[1])
    a, b = tl.exp2(earlier[1] - _finite(top)), tl.exp2(later[1] - _finite(top))
    return tl.fma(later[0], b[:, None], earlier[0] * a[:, None]), top, tl.fma(later[2], b, earlier[2] * a)


@jit
def _read_cut(table: Any, width: Any, share: Any, shares: Any) -> Any:
    cut = table + tl.minimum(share, shares)
    return _read(cut + CUT_ITEM * width), _read(cut + CUT_BLOCK * width)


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
    first_token, first_row = _read(tile + FIRST_TOKEN * width), _read(tile + FIRST_ROW * width)
    queries, context = _read(tile + QUERIES * width), _read(tile + CONTEXT * width)
    first_page = _read(tile + FIRST_PAGE * width)
    pages = (kv_indices + first_page, _read(tile + END_PAGE * width) - first_page, last_page)
    keys = (k[0] + kv_head // SPREAD * k[3], k[1], k[2], k[4])
    values = None if v[0] is None else (v[0] + kv_head // SPREAD * v[3], v[1], v[2], v[4])

    row = first_row + tl.arange(0, ROWS)
    token, head, live = _locate(first_token, row, kv_head, tokens, GROUP)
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
    places = _partial_places(partials, slot, tl.arange(0, ROWS), slot_rows, V_SIZE)
    if FOLD:
        for first in range(start // BLOCKS * BLOCKS, stop, BLOCKS):
            state = _attend_blocks(tl.maximum(first, start), tl.minimum(first + BLOCKS, stop), *work, *SIZES)
            if first > start:
                state = _fold(_restore(places, live, V_SIZE), state)
            if is_cut | (first + BLOCKS < stop):
                _save(state, places, live)
            else:
                _finish(state, token, head, live, results, sinks)
    else:
        state = _attend_blocks(start, stop, *work, *SIZES)
        if is_cut:
            _save(state, places, live)
        else:
            _finish(state, token, head, live, results, sinks)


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
    tiles = _read(table + TILES)
    plan = (table, width, partials, slot_rows, tiles, _read(table + CAUSAL), _read(table + WINDOW))
    first_item, first_cut = _read_cut(table, width, tl.program_id(0), shares)
    end_item, end_cut = _read_cut(table, width, tl.program_id(0) + 1, shares)
    uncut, step = _read(table + UNCUT) != 0, tl.full([], 1, tl.int32)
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
        job, jobs = tl.program_id(0), tl.where(uncut, stop, _read(table + UNITS))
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


@jit
def _slot(cut: Any, nth: Any) -> Any:
    """Of the nth partial of the group that this cut leads."""
    return 2 * (cut + nth - 1) + tl.where(nth == 0, 1, 0)


@jit
def _fold_many(state: Any, places: Any, real: Any) -> Any:
    acc, peak, mass = state
    accs = tl.load(places[0][:, :, None] + tl.arange(0, acc.shape[1])[None, None, :], real[:, :, None])
    peaks, masses = tl.load(places[1], real, NEVER), tl.load(places[2], real)
    top = tl.maximum(peak, tl.max(peaks, 0))
    shrink, weights = tl.exp2(peak - _finite(top)), tl.exp2(peaks - _finite(top)[None, :])
    acc = acc * shrink[:, None] + tl.sum(accs * weights[:, :, None], 0)
    return acc, top, mass * shrink + tl.sum(masses * weights, 0)


@jit
def _merge_groups(
    table: Any, partials: Any, width: Any, tokens: Any, results: Any, sinks: Any, GROUP: tl.constexpr,
    V_SIZE: tl.constexpr, SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """SIZES is a slot's rows, a tiling's `merge`, and whether the partials must be folded in order."""
    groups, most_rows = _read(table + GROUPS), _read(table + MOST_GROUP_ROWS)
    given = (table, partials, width, tokens, results, sinks, groups, most_rows)
    if len(SIZES[1]) == 1 or groups * tl.cdiv(most_rows, SIZES[1][0][0]) <= tl.num_programs(0):
        _merge_slices(*given, GROUP, V_SIZE, SIZES[0], SIZES[2], *SIZES[1][0])
    else:
        _merge_slices(*given, GROUP, V_SIZE, SIZES[0], SIZES[2], *SIZES[1][-1])


@jit
def _merge_slices(
    table: Any, partials: Any, width: Any, tokens: Any, results: Any, sinks: Any, groups: Any, most_rows: Any,
    GROUP: tl.constexpr, V_SIZE: tl.constexpr, ROWS: tl.constexpr, IN_ORDER: tl.constexpr, MOST: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    SLICE: tl.constexpr = min(MOST, ROWS)
    tasks = groups * tl.cdiv(most_rows, SLICE)
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        group, row = table + task % groups, task // groups * SLICE + tl.arange(0, SLICE)
        cut, size = _read(group + GROUP_CUT * width), _read(group + GROUP_SIZE * width)
        first_token, kv_head = _read(group + GROUP_TOKEN * width), _read(group + GROUP_HEAD * width)
        token, head, live = _locate(
            first_token, _read(group + GROUP_ROW * width) + row, kv_head, tokens, GROUP
        )
        live &= row < _read(group + GROUP_ROWS * width)

        acc = tl.zeros([SLICE, V_SIZE], tl.float32)
        peak, mass = tl.full([SLICE], NEVER, tl.float32), tl.zeros([SLICE], tl.float32)
        state = (acc, peak, mass)
        gdc_wait()  # the plan was complete before `attend` let this kernel start
        for first in range(0, size, AT_ONCE):
            if IN_ORDER:
                for k in tl.static_range(AT_ONCE):
                    places = _partial_places(partials, _slot(cut, first + k), row, ROWS, V_SIZE)
                    state = _fold(state, _restore(places, live & (first + k < size), V_SIZE))
            else:
                nth = first + tl.arange(0, AT_ONCE)[:, None]
                places = _partial_places(partials, _slot(cut, nth), row[None, :], ROWS, V_SIZE)
                state = _fold_many(state, places, (nth < size) & live[None, :])
        _finish(state, token, head, live, results, sinks)


@jit(do_not_specialize=["sinks", "width", "tokens", "owns_out"])
def merge_partials(
    decode_table: Any, decode_partials: Any, prefill_table: Any, prefill_partials: Any, out: Any, lse: Any,
    sinks: Any, v_scale: Any, width: Any, tokens: Any, owns_out: Any, out_token_stride: Any, out_head_stride: Any,
    out_dim_stride: Any, HEADS: tl.constexpr, GROUP: tl.constexpr, V_SIZE: tl.constexpr, DECODE: tl.constexpr,
    PREFILL: tl.constexpr,
) -> None:  # fmt: skip
    """Also marks the tokens of no request as empty, but leaves them alone in an `out` of the caller's."""
    results = (out, out_token_stride, out_head_stride, out_dim_stride, lse, HEADS, v_scale)
    before = tl.minimum(tl.maximum(_read(decode_table + BATCH_START), 0), tokens)
    end = tl.minimum(tl.maximum(_read(decode_table + BATCH_END), before), tokens)
    _merge_groups(decode_table, decode_partials, width, tokens, results, sinks, GROUP, V_SIZE, DECODE)
    if prefill_table is not None:
        _merge_groups(prefill_table, prefill_partials, width, tokens, results, sinks, GROUP, V_SIZE, PREFILL)

    gdc_wait()
    for row in range(tl.program_id(0), (before + tokens - end) * HEADS, tl.num_programs(0)):
        token, head = row // HEADS + tl.where(row // HEADS < before, 0, end - before), row % HEADS
        places = (
            out + token * out_token_stride + head * out_head_stride + tl.arange(0, V_SIZE) * out_dim_stride
        )
        tl.store(places, 0.0, owns_out != 0)
        if lse is not None:
            tl.store(lse + token * HEADS + head, NEVER)
