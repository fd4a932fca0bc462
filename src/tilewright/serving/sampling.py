"""Picks each row's token where the logits lie, as the last task of a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.serving.requests import Request

SETTINGS = ("temperature", "top_p", "top_k", "min_p", "draw")
_COLDEST = 1e-30  # a lower temperature would be 0 in float32
_NEVER = tl.constexpr(float("-inf"))


def settings_of(request: Request, position: int) -> tuple[float, ...]:
    """For the token at this position."""
    own = request.sampling
    if not own.temperature:
        return (0.0,) * len(SETTINGS)
    return (
        max(own.temperature, _COLDEST),
        own.top_p,
        min(own.top_k or 0, 1 << 24),
        own.min_p,
        max(1 - request.draw(position), 1e-12),
    )


@tw.jit
def logit_block(row: Any, start: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row + at, at < WIDTH, _NEVER).to(tl.float32)


@tw.jit
def best_logit(row: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """The largest logit, and the first place that has it."""
    best, starts = tl.full([BLOCK], _NEVER, tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=3):
        logits = logit_block(row, start, WIDTH, BLOCK)
        starts = tl.where(logits > best, start, starts)
        best = tl.where(logits > best, logits, best)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, starts + tl.arange(0, BLOCK), WIDTH - 1))


@tw.jit
def _weights(row: Any, start: Any, heat: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Chances, scaled so that the largest is 1. `heat` is the largest logit and the temperature."""
    return tl.exp((logit_block(row, start, WIDTH, BLOCK) - heat[0]) / heat[1])


@tw.jit
def _mass_from(row: Any, heat: Any, least: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Of the weights from `least` up: the sum, the count and the smallest. Then the largest of the others."""
    mass = count = below = tl.zeros([BLOCK], tl.float32)
    smallest = tl.full([BLOCK], 1, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        weights = _weights(row, start, heat, WIDTH, BLOCK)
        mass += tl.where(weights >= least, weights, 0)
        count += tl.where(weights >= least, 1.0, 0.0)
        smallest = tl.minimum(smallest, tl.where(weights >= least, weights, 1))
        below = tl.maximum(below, tl.where(weights >= least, 0, weights))
    return tl.sum(mass), tl.sum(count), tl.min(smallest), tl.max(below)


@tw.jit
def _middle(low: Any, high: Any) -> Any:
    return ((low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) // 2).to(
        tl.float32, bitcast=True
    )


@tw.jit
def _kth_weight(row: Any, heat: Any, top_k: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """It bisects, with no sort. With no `top_k` it is 0."""
    low: Any = 0.0
    high: Any = tl.where(top_k > 0, 1.0, 0.0)
    while low < high:
        _, count, smallest, below = _mass_from(row, heat, _middle(low, high), WIDTH, BLOCK)
        if count >= top_k:
            low = smallest
        high = low if count == top_k else high if count > top_k else below
    return low


@tw.jit
def _nucleus(row: Any, heat: Any, floor: Any, top_p: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Of the weights from `floor` up: the smallest of the fewest that add up to `top_p`, and their sum."""
    total = _mass_from(row, heat, floor, WIDTH, BLOCK)[0]
    low = floor
    high: Any = tl.where(top_p < 1, 1.0, 0.0)
    mass = total
    while low < high:
        # Tokens below this floor add up to less than the rest, so the search starts there.
        least = _middle(low, high) if low > 0 else tl.minimum((1 - top_p) / WIDTH, high)
        kept, _, smallest, below = _mass_from(row, heat, least, WIDTH, BLOCK)
        if kept >= top_p * total:
            low, mass = smallest, kept
        else:
            high = below if low > 0 else 0.0
    return low, mass


@tw.jit
def _pick(logits: Any, settings: Any, picks: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * WIDTH
    temperature, top_p, top_k, min_p, draw = [tl.load(column + tl.program_id(0)) for column in settings]
    peak, pick = best_logit(row, WIDTH, BLOCK)
    if temperature > 0:
        heat = (peak, temperature)
        least, mass = _nucleus(row, heat, _kth_weight(row, heat, top_k, WIDTH, BLOCK), top_p, WIDTH, BLOCK)
        if min_p > least:
            least, mass = min_p, _mass_from(row, heat, min_p, WIDTH, BLOCK)[0]
        left, start = draw * mass, 0
        # This inverts the distribution. If rounding leaves some, the last token takes it.
        while left > 0 and start < WIDTH:
            weights = _weights(row, start, heat, WIDTH, BLOCK)
            weights = tl.where(weights >= least, weights, 0)
            sums, places = tl.cumsum(weights), start + tl.arange(0, BLOCK)
            reached = tl.min(tl.where((weights > 0) & (sums >= left), places, WIDTH))
            last = tl.max(tl.where(weights > 0, places, -1))
            pick = reached if reached < WIDTH else last if last >= 0 else pick
            left, start = 0.0 if reached < WIDTH else left - tl.max(sums), start + BLOCK
    tl.store(picks + tl.program_id(0), pick)


def pick_tokens(logits: torch.Tensor, table: Mapping[str, torch.Tensor], picks: torch.Tensor) -> None:
    """With a temperature of 0, the first of a row's largest logits."""
    settings = tuple(table[name][: len(logits)] for name in SETTINGS)
    _pick[(len(logits),)](
        logits, settings, picks, logits.shape[1], 512 if logits.is_cpu else 8192, num_warps=16
    )
