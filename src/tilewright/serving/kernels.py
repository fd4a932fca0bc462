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
    slots: Any, places: Any, pages: Any, last_loc: Any, count: Any, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, place = tl.load(slots + token, token < count), tl.load(places + token, token < count)
    page = slot // PAGE
    if last_loc is not None:
        tl.store(last_loc + token, slot, token < count)
    tl.store(pages + place, page, (token < count) & (place >= 0) & (page > 0))
    tl.store(slots + token, -1, (token < count) & (page == 0))


def list_pages(
    slots: torch.Tensor, places: torch.Tensor, pages: torch.Tensor, page_size: int, last_loc: Any = None
) -> None:
    """Enters each token's page at its place in `pages`, unless that is negative. Padding loses its slot."""
    _list_pages[(tw.cdiv(len(slots), 128),)](slots, places, pages, last_loc, len(slots), page_size, 128)
