"""The two kernels of a run: `attend` works through one share of a plan, and `merge_partials` ends split items.

A tile's rows are a request's queries times the query heads of one KV head. Scores are in base 2. A running
softmax is (acc, peak, mass): the sums of weighted values and of weights, both relative to the peak score.
"""

from __future__ import annotations

import tilewright.language as tl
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
from tilewright.runtime.decorator import jit

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@jit
def _read(place):
    return tl.load(place).to(tl.int32)


@jit
def _finite(peak):
    """What to subtract from scores: a row that has seen no key must give 0, not NaN."""
    return tl.where(peak == NEVER, 0.0, peak)


@jit
def _locate(first_token, row, kv_head, tokens, GROUP: tl.constexpr):
    """Each row's token and query head, and whether q has that token."""
    token = first_token + row // GROUP
    return token, kv_head * GROUP + row % GROUP, (token >= 0) & (token < tokens)


@jit
def _finish(state, token, head, live, results, sinks):
    acc, peak, mass = state
    out, token_stride, head_stride, dim_stride, lse, heads = results
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        top = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - _finite(top))
        mass = mass * shrink + tl.exp2(sink - _finite(top))
        peak = top
    else:
        shrink = 1.0
    rows = out + token * token_stride + head * head_stride
    places = rows[:, None] + tl.arange(0, acc.shape[1])[None, :] * dim_stride
    tl.store(places, acc * tl.where(mass == 0, 0.0, shrink / mass)[:, None], live[:, None])
    if lse is not None:
        tl.store(lse + token * heads + head, (peak + tl.log2(mass)) * (1 / LOG2_E), live)


@jit
def _page_numbers(page_list, listed, block, KEYS: tl.constexpr, PAGE: tl.constexpr):
    if KEYS % PAGE == 0:
        index = block * (KEYS // PAGE) + tl.arange(0, KEYS) // PAGE
    else:
        index = (block * KEYS + tl.arange(0, KEYS)) // PAGE
    return tl.load(page_list + index, index < listed)


@jit
def _load_rows(cache, page, slot, wanted, SIZE: tl.constexpr):
    head, page_stride, slot_stride, dim_stride = cache
    places = (
        head + (page * page_stride + slot * slot_stride)[:, None] + tl.arange(0, SIZE)[None, :] * dim_stride
    )
    if wanted is None:
        rows = tl.load(places)
    else:
        rows = tl.load(places, wanted[:, None])
    return rows


@jit
def _attend_blocks(
    state,
    inputs,
    blocks,
    masks,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    RISING: tl.constexpr,
    SETTLE: tl.constexpr,
):
    """Takes in the blocks from `start` to `stop`, but for those from `gap_start` to `gap_end`."""
    acc, peak, mass = state
    q, keys, values, pages, scale, softcap = inputs
    page_list, listed, last_page = pages
    start, gap_start, gap_end, stop = blocks
    gap = gap_end - gap_start
    if masks is not None:
        tl.assume(
            start < stop - gap
        )  # or ptxas, wary of the zeros in acc, serialises every matrix instruction
    # Page numbers load one step ahead, so that the loads of keys and values don't wait for them.
    coming = _page_numbers(page_list, listed, tl.where(start < gap_start, start, start + gap), KEYS, PAGE)
    for step in range(start, stop - gap):
        page = tl.minimum(tl.maximum(coming, 0), last_page).to(tl.int32)
        coming = _page_numbers(
            page_list, listed, step + 1 + tl.where(step + 1 < gap_start, 0, gap), KEYS, PAGE
        )
        key = (step + tl.where(step < gap_start, 0, gap)) * KEYS + tl.arange(0, KEYS)
        slot = tl.arange(0, KEYS) % PAGE if KEYS % PAGE == 0 else key % PAGE
        if masks is None:
            k = _load_rows(keys, page, slot, None, q.shape[1])
            v = _load_rows(values, page, slot, None, acc.shape[1])
        else:
            low, high, row_low, row_high = masks
            wanted = (key >= low) & (
                key < high
            )  # the other slots may hold NaN, which a zero weight won't hide
            k = _load_rows(keys, page, slot, wanted, q.shape[1])
            v = _load_rows(values, page, slot, wanted, acc.shape[1])

        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")
        factor = 1.0
        if softcap is not None:
            scores = tl.tanh(scores * (scale / softcap))
            factor = softcap * LOG2_E
        elif RISING:
            factor = scale * LOG2_E  # applied below, where it fuses with the subtraction
        else:
            scores *= scale * LOG2_E
        if masks is not None:
            seen = (key[None, :] >= row_low[:, None]) & (key[None, :] < row_high[:, None])
            scores = tl.where(seen, scores, NEVER)

        top = tl.maximum(peak, tl.max(scores, 1) * factor)
        shift = _finite(top)
        weights = tl.exp2(scores * factor - shift[:, None])
        shrink = tl.exp2(peak - shift)
        mass = mass * shrink + tl.sum(weights, 1)
        if SETTLE:  # always true, but it ends the sum before the product begins
            shrink = tl.where(mass >= 0, shrink, 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision="tf32x3")
        if SETTLE:  # always true, but it ends the product before the next block begins
            acc = tl.where(tl.program_id(0) >= 0, acc, 0.0)
        peak = top
    return acc, peak, mass


@jit
def _partial_places(partials, slot, row, ROWS: tl.constexpr, V_SIZE: tl.constexpr):
    """Where a row's acc starts, and where its peak and its mass lie."""
    own = partials + slot * (ROWS * (V_SIZE + 2))
    return own + row * V_SIZE, own + ROWS * V_SIZE + row, own + ROWS * (V_SIZE + 1) + row


@jit(do_not_specialize=["kv_indices", "sinks", "width", "tokens", "last_page"])
def attend(
    table, partials, kv_indices, q, k_cache, v_cache, out, lse, sinks, scale, softcap, width, tokens, last_page,
    q_token_stride, q_head_stride, q_dim_stride,
    k_page_stride, k_slot_stride, k_head_stride, k_dim_stride,
    v_page_stride, v_slot_stride, v_head_stride, v_dim_stride,
    out_token_stride, out_head_stride, out_dim_stride,
    RISING: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PEEL: tl.constexpr, SETTLE: tl.constexpr,
):  # fmt: skip
    """RISING says that `scale` is positive. With PEEL, blocks that every row sees whole skip the masks.

    SETTLE shortens the life of the weights' registers, so that 16 warps run without spills.
    """
    share = tl.program_id(0)
    first_item, end_item = (
        _read(table + CUT_ITEM * width + share),
        _read(table + CUT_ITEM * width + share + 1),
    )
    first_cut, end_cut = (
        _read(table + CUT_BLOCK * width + share),
        _read(table + CUT_BLOCK * width + share + 1),
    )
    tiles, causal, window = _read(table + TILES), _read(table + CAUSAL), _read(table + WINDOW)

    for item in tl.range(first_item, end_item + tl.where(end_cut > 0, 1, 0), disable_licm=True):
        kv_head, tile = item // tiles, table + item % tiles
        first_token, first_row = _read(tile + FIRST_TOKEN * width), _read(tile + FIRST_ROW * width)
        queries, context = _read(tile + QUERIES * width), _read(tile + CONTEXT * width)
        first_page = _read(tile + FIRST_PAGE * width)
        pages = (kv_indices + first_page, _read(tile + END_PAGE * width) - first_page, last_page)
        keys = (k_cache + kv_head * k_head_stride, k_page_stride, k_slot_stride, k_dim_stride)
        values = (v_cache + kv_head * v_head_stride, v_page_stride, v_slot_stride, v_dim_stride)

        row = first_row + tl.arange(0, ROWS)
        token, head, live = _locate(first_token, row, kv_head, tokens, GROUP)
        live &= row < queries * GROUP
        q_rows = q + token * q_token_stride + head * q_head_stride
        q_tile = tl.load(q_rows[:, None] + tl.arange(0, K_SIZE)[None, :] * q_dim_stride, live[:, None])

        last_query = tl.minimum((first_row + ROWS - 1) // GROUP, queries - 1)
        low, common_high = visible_keys(first_row // GROUP, queries, context, causal, window)
        common_low, high = visible_keys(last_query, queries, context, causal, window)
        skipped = tl.where(item == first_item, first_cut, 0)
        start = low // KEYS + skipped
        stop = tl.where(item == end_item, low // KEYS + end_cut, tl.cdiv(high, KEYS))

        state = (
            tl.zeros([ROWS, V_SIZE], tl.float32),
            tl.full([ROWS], NEVER, tl.float32),
            tl.zeros([ROWS], tl.float32),
        )
        stop = tl.maximum(stop, start + 1)  # the masked loop comes first, and takes at least the last block
        whole_start, whole_stop = 0, 0
        if PEEL:
            whole_start = tl.minimum(tl.maximum(tl.cdiv(common_low, KEYS), start), stop - 1)
            whole_stop = tl.minimum(tl.maximum(common_high // KEYS, whole_start), stop - 1)
        row_low, row_high = visible_keys(
            tl.minimum(row // GROUP, last_query), queries, context, causal, window
        )
        edges, masks = (start, whole_start, whole_stop, stop), (low, high, row_low, row_high)
        inputs = (q_tile, keys, values, pages, scale, softcap)
        state = _attend_blocks(state, inputs, edges, masks, KEYS, PAGE, RISING, SETTLE)
        if PEEL:
            state = _attend_blocks(
                state, inputs, (whole_start, 0, 0, whole_stop), None, KEYS, PAGE, RISING, SETTLE
            )

        if (skipped > 0) | (item == end_item):
            acc, peak, mass = state
            slot = 2 * share + tl.where(skipped > 0, 0, 1)
            accs, peaks, masses = _partial_places(partials, slot, tl.arange(0, ROWS), ROWS, V_SIZE)
            tl.store(accs[:, None] + tl.arange(0, V_SIZE)[None, :], acc, live[:, None])
            tl.store(peaks, peak, live)
            tl.store(masses, mass, live)
        else:
            results = (out, out_token_stride, out_head_stride, out_dim_stride, lse, HEADS)
            _finish(state, token, head, live, results, sinks)


@jit
def _merge_groups(
    table,
    partials,
    width,
    tokens,
    results,
    sinks,
    GROUP: tl.constexpr,
    V_SIZE: tl.constexpr,
    SIZES: tl.constexpr,
):
    """SIZES is a tile's rows, then how many rows and how many partials to merge at once."""
    ROWS: tl.constexpr = SIZES[0]
    SLICE: tl.constexpr = SIZES[1]
    AT_ONCE: tl.constexpr = SIZES[2]
    groups = _read(table + GROUPS)
    tasks = groups * tl.cdiv(_read(table + MOST_GROUP_ROWS), SLICE)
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
        for first in range(0, size, AT_ONCE):
            nth = first + tl.arange(0, AT_ONCE)[:, None]
            slot = 2 * (cut + nth - 1) + tl.where(nth == 0, 1, 0)
            real = (nth < size) & live[None, :]
            accs, peaks, masses = _partial_places(partials, slot, row[None, :], ROWS, V_SIZE)
            their_accs = tl.load(accs[:, :, None] + tl.arange(0, V_SIZE)[None, None, :], real[:, :, None])
            their_peaks, their_masses = tl.load(peaks, real, NEVER), tl.load(masses, real)
            top = tl.maximum(peak, tl.max(their_peaks, 0))
            shrink, weights = tl.exp2(peak - _finite(top)), tl.exp2(their_peaks - _finite(top)[None, :])
            acc = acc * shrink[:, None] + tl.sum(their_accs * weights[:, :, None], 0)
            mass = mass * shrink + tl.sum(their_masses * weights, 0)
            peak = top
        _finish((acc, peak, mass), token, head, live, results, sinks)


@jit(do_not_specialize=["sinks", "width", "tokens", "owns_out"])
def merge_partials(
    decode_table, decode_partials, prefill_table, prefill_partials, out, lse, sinks, width, tokens, owns_out,
    out_token_stride, out_head_stride, out_dim_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, V_SIZE: tl.constexpr, DECODE: tl.constexpr, PREFILL: tl.constexpr,
):  # fmt: skip
    """Also marks the tokens of no request as empty, but leaves them alone in an `out` of the caller's."""
    results = (out, out_token_stride, out_head_stride, out_dim_stride, lse, HEADS)
    before = tl.minimum(tl.maximum(_read(decode_table + BATCH_START), 0), tokens)
    end = tl.minimum(tl.maximum(_read(decode_table + BATCH_END), before), tokens)
    _merge_groups(decode_table, decode_partials, width, tokens, results, sinks, GROUP, V_SIZE, DECODE)
    if prefill_table is not None:
        _merge_groups(prefill_table, prefill_partials, width, tokens, results, sinks, GROUP, V_SIZE, PREFILL)

    for row in range(tl.program_id(0), (before + tokens - end) * HEADS, tl.num_programs(0)):
        token, head = row // HEADS + tl.where(row // HEADS < before, 0, end - before), row % HEADS
        places = (
            out + token * out_token_stride + head * out_head_stride + tl.arange(0, V_SIZE) * out_dim_stride
        )
        tl.store(places, 0.0, owns_out != 0)
        if lse is not None:
            tl.store(lse + token * HEADS + head, NEVER)
