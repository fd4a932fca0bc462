"""A running softmax, and where it is kept and ended.

Scores are in base 2. The state is (acc, peak, mass): the sums of weighted values and of weights, both relative to the
peak score.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@jit
def read_int(place: Any) -> Any:
    return tl.load(place).to(tl.int32)


@jit
def finite(peak: Any) -> Any:
    """What to subtract from scores: a row that has seen no key must give 0, not NaN."""
    return tl.where(peak == NEVER, 0.0, peak)


@jit
def locate(first_token: Any, row: Any, kv_head: Any, tokens: Any, GROUP: tl.constexpr) -> Any:
    """Each row's token and query head, and whether q has that token."""
    token = first_token + row // GROUP
    return token, kv_head * GROUP + row % GROUP, (token >= 0) & (token < tokens)


@jit
def finish(state: Any, token: Any, head: Any, live: Any, results: Any, sinks: Any) -> None:
    acc, peak, mass = state
    out, token_stride, head_stride, dim_stride, lse, heads, v_scale = results
    shrink: Any = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        top = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - finite(top))
        mass = mass * shrink + tl.exp2(sink - finite(top))
        peak = top
    if v_scale is not None:
        shrink *= v_scale
    rows = out + token * token_stride + head * head_stride
    places = rows[:, None] + tl.arange(0, acc.shape[1])[None, :] * dim_stride
    tl.store(places, acc * tl.where(mass == 0, 0.0, shrink / mass)[:, None], live[:, None])
    if lse is not None:
        tl.store(lse + token * heads + head, (peak + tl.log2(mass)) * (1 / LOG2_E), live)


@jit
def partial_places(partials: Any, slot: Any, row: Any, rows: Any, V_SIZE: tl.constexpr) -> Any:
    """Where a row's acc starts, and where its peak and its mass lie, in slots of so many rows."""
    own = partials + slot * (rows * (V_SIZE + 2))
    return own + row * V_SIZE, own + rows * V_SIZE + row, own + rows * (V_SIZE + 1) + row


@jit
def save(state: Any, places: Any, live: Any) -> None:
    tl.store(places[0][:, None] + tl.arange(0, state[0].shape[1])[None, :], state[0], live[:, None])
    tl.store(places[1], state[1], live)
    tl.store(places[2], state[2], live)


@jit
def restore(places: Any, live: Any, V_SIZE: tl.constexpr) -> Any:
    acc = tl.load(places[0][:, None] + tl.arange(0, V_SIZE)[None, :], live[:, None])
    return acc, tl.load(places[1], live, NEVER), tl.load(places[2], live)


@jit
def fold(earlier: Any, later: Any) -> Any:
    """Two running softmaxes as one. The roundings are spelled out, so that every kernel gets the same bits."""
    top = tl.maximum(earlier[1], later[1])
    a, b = tl.exp2(earlier[1] - finite(top)), tl.exp2(later[1] - finite(top))
    return tl.fma(later[0], b[:, None], earlier[0] * a[:, None]), top, tl.fma(later[2], b, earlier[2] * a)
