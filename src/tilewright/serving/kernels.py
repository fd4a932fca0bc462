"""The small kernels that keep a step's bookkeeping on the device."""

from __future__ import annotations

from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def added(a: Any, b: Any) -> Any:
    return a + b


@tw.jit
def _gather_rows(table: Any, indices: Any, out: Any, WIDTH: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(out + row * WIDTH + columns, tl.load(table + tl.load(indices + row) * WIDTH + columns))


def gather_rows(table: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> None:
    _gather_rows[(len(out),)](table, indices, out, out.shape[1])


@tw.jit(do_not_specialize=["count"])
def _list_pages(
    slots: Any, places: Any, pages: Any, count: Any, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page, place = tl.load(slots + token, token < count) // PAGE, tl.load(places + token, token < count)
    tl.store(pages + place, page, (token < count) & (place >= 0) & (page > 0))
    tl.store(slots + token, -1, (token < count) & (page == 0))


def list_pages(slots: torch.Tensor, places: torch.Tensor, pages: torch.Tensor, page_size: int) -> None:
    """Enters each token's page at its place in `pages`, unless that is negative. Padding loses its slot."""
    _list_pages[(tw.cdiv(len(slots), 128),)](slots, places, pages, len(slots), page_size, 128)


@tw.jit
def _pick_best(logits: Any, picks: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    lanes = tl.arange(0, BLOCK)
    best, starts = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=3):
        places = logits + tl.program_id(0) * WIDTH + start + lanes
        block = tl.load(places, start + lanes < WIDTH, float("-inf")).to(tl.float32)
        starts = tl.where(block > best, start, starts)
        best = tl.where(block > best, block, best)
    tl.store(picks + tl.program_id(0), tl.min(tl.where(best == tl.max(best), starts + lanes, WIDTH - 1)))


def pick_best(logits: torch.Tensor, picks: torch.Tensor) -> None:
    """The first of each row's largest logits."""
    _pick_best[(len(logits),)](logits, picks, logits.shape[1], 512 if logits.is_cpu else 8192, num_warps=16)
