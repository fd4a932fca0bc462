"""The small kernels that a step needs beside the ops."""

from __future__ import annotations

from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl

PADDING = tl.constexpr(-2)  # the place of a token that belongs to no request


@tw.jit
def added(a: Any, b: Any) -> Any:
    return a + b


@tw.jit
def geglu(up: Any, gate: Any) -> Any:
    x = gate.to(tl.float32)
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)) * up


@tw.jit
def capped(x: Any, cap: Any) -> Any:
    return tl.tanh(x / cap) * cap


@tw.jit
def _gather_rows(table: Any, indices: Any, out: Any, scale: Any, WIDTH: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    x = tl.load(table + tl.load(indices + row) * WIDTH + columns)
    tl.store(out + row * WIDTH + columns, x if scale is None else x.to(tl.float32) * scale)


def gather_rows(
    table: torch.Tensor, indices: torch.Tensor, out: torch.Tensor, scale: float | None = None
) -> None:
    _gather_rows[(len(out),)](table, indices, out, scale, out.shape[1])


@tw.jit
def _choose_experts(
    scores: Any, ids: Any, shares: Any, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, NORMALISED: tl.constexpr
) -> None:
    token, experts, choices = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, CHOSEN)
    x = tl.load(scores + token * EXPERTS + experts).to(tl.float32)
    left = tl.exp(x - tl.max(x))
    total, picks, weights = tl.sum(left), tl.zeros([CHOSEN], tl.int32), tl.zeros([CHOSEN], tl.float32)
    for choice in range(CHOSEN):
        weight, pick = tl.max(left, 0, return_indices=True)
        picks, weights = (
            tl.where(choices == choice, pick, picks),
            tl.where(choices == choice, weight, weights),
        )
        left = tl.where(experts == pick, -1.0, left)
    tl.store(ids + token * CHOSEN + choices, picks)
    tl.store(shares + token * CHOSEN + choices, weights / (tl.sum(weights) if NORMALISED else total))


def choose_experts(scores: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, normalised: bool) -> None:
    _choose_experts[(len(scores),)](
        scores, ids, shares, scores.shape[1], ids.shape[1], normalised, num_warps=1
    )


@tw.jit(do_not_specialize=["count"])
def _list_pages(
    slots: Any, places: Any, pages: Any, last_loc: Any, count: Any, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, place = tl.load(slots + token, token < count), tl.load(places + token, token < count)
    page = tl.where(place == PADDING, 0, slot // PAGE)
    if last_loc is not None:
        tl.store(last_loc + token, slot, token < count)
    tl.store(pages + place, page, (token < count) & (place >= 0) & (page > 0))
    tl.store(slots + token, -1, (token < count) & (page == 0))


def list_pages(
    slots: torch.Tensor, places: torch.Tensor, pages: torch.Tensor, page_size: int, last_loc: Any = None
) -> None:
    """Enters each token's page at its place in `pages`, unless that is negative. Padding loses its slot."""
    _list_pages[(tw.cdiv(len(slots), 128),)](slots, places, pages, last_loc, len(slots), page_size, 128)
