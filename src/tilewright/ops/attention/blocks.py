"""Attention's inner loop: one tile of queries against blocks of paged keys."""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.attention.softmax import (
    LOG2_E,
    NEVER,
    finite,
)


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
def attend_blocks(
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
        weights = tl.exp2(scores * factor[:, None] - finite(top)[:, None])
        shrink = tl.exp2(peak - finite(top))
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision="tf32x3")
        if IN_PAIRS:
            odd = tl.dot(weights.to(v.dtype), v_odd, odd * shrink[:, None])
        peak, mass = top, mass * shrink[:, None] + weights if BY_LANE else mass * shrink + tl.sum(weights, 1)
    return tl.interleave(acc, odd) if IN_PAIRS else acc, peak, tl.sum(mass, 1) if BY_LANE else mass
