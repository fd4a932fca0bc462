"""`merge_partials` ends the items that a plan split."""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_wait
from tilewright.ops.attention.planning import (
    BATCH_END,
    BATCH_START,
    GROUP_CUT,
    GROUP_HEAD,
    GROUP_ROW,
    GROUP_ROWS,
    GROUP_SIZE,
    GROUP_TOKEN,
    GROUPS,
    MOST_GROUP_ROWS,
)
from tilewright.ops.attention.softmax import (
    NEVER,
    finish,
    finite,
    fold,
    locate,
    partial_places,
    read_int,
    restore,
)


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
    shrink, weights = tl.exp2(peak - finite(top)), tl.exp2(peaks - finite(top)[None, :])
    acc = acc * shrink[:, None] + tl.sum(accs * weights[:, :, None], 0)
    return acc, top, mass * shrink + tl.sum(masses * weights, 0)


@jit
def _merge_groups(
    table: Any, partials: Any, width: Any, tokens: Any, results: Any, sinks: Any, GROUP: tl.constexpr,
    V_SIZE: tl.constexpr, SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """SIZES is a slot's rows, a tiling's `merge`, and whether the partials must be folded in order."""
    groups, most_rows = read_int(table + GROUPS), read_int(table + MOST_GROUP_ROWS)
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
        cut, size = read_int(group + GROUP_CUT * width), read_int(group + GROUP_SIZE * width)
        first_token, kv_head = read_int(group + GROUP_TOKEN * width), read_int(group + GROUP_HEAD * width)
        token, head, live = locate(
            first_token, read_int(group + GROUP_ROW * width) + row, kv_head, tokens, GROUP
        )
        live &= row < read_int(group + GROUP_ROWS * width)

        acc = tl.zeros([SLICE, V_SIZE], tl.float32)
        peak, mass = tl.full([SLICE], NEVER, tl.float32), tl.zeros([SLICE], tl.float32)
        state = (acc, peak, mass)
        gdc_wait()  # the plan was complete before `attend` let this kernel start
        for first in range(0, size, AT_ONCE):
            if IN_ORDER:
                for k in tl.static_range(AT_ONCE):
                    places = partial_places(partials, _slot(cut, first + k), row, ROWS, V_SIZE)
                    state = fold(state, restore(places, live & (first + k < size), V_SIZE))
            else:
                nth = first + tl.arange(0, AT_ONCE)[:, None]
                places = partial_places(partials, _slot(cut, nth), row[None, :], ROWS, V_SIZE)
                state = _fold_many(state, places, (nth < size) & live[None, :])
        finish(state, token, head, live, results, sinks)


@jit(do_not_specialize=["sinks", "width", "tokens", "owns_out"])
def merge_partials(
    decode_table: Any, decode_partials: Any, prefill_table: Any, prefill_partials: Any, out: Any, lse: Any,
    sinks: Any, v_scale: Any, width: Any, tokens: Any, owns_out: Any, out_token_stride: Any, out_head_stride: Any,
    out_dim_stride: Any, HEADS: tl.constexpr, GROUP: tl.constexpr, V_SIZE: tl.constexpr, DECODE: tl.constexpr,
    PREFILL: tl.constexpr,
) -> None:  # fmt: skip
    """Also marks the tokens of no request as empty, but leaves them alone in an `out` of the caller's."""
    results = (out, out_token_stride, out_head_stride, out_dim_stride, lse, HEADS, v_scale)
    before = tl.minimum(tl.maximum(read_int(decode_table + BATCH_START), 0), tokens)
    end = tl.minimum(tl.maximum(read_int(decode_table + BATCH_END), before), tokens)
    _merge_groups(decode_table, decode_partials, width, tokens, results, sinks, GROUP, V_SIZE, DECODE)
    if prefill_table is not None:
        _merge_groups(prefill_table, prefill_partials, width, tokens, results, sinks, GROUP, V_SIZE, PREFILL)

    if tl.program_id(0) == 0:  # the others leave if they have no work, and make room for the next launch
        gdc_wait()
    for row in range(tl.program_id(0), (before + tokens - end) * HEADS, tl.num_programs(0)):
        gdc_wait()
        token, head = row // HEADS + tl.where(row // HEADS < before, 0, end - before), row % HEADS
        places = (
            out + token * out_token_stride + head * out_head_stride + tl.arange(0, V_SIZE) * out_dim_stride
        )
        tl.store(places, 0.0, owns_out != 0)
        if lse is not None:
            tl.store(lse + token * HEADS + head, NEVER)
