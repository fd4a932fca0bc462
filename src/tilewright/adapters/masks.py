"""Turns a dense mask into the requests of paged attention, with one key to a page."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_HIDDEN = -1e4  # a bias from here down leaves no weight in float32


class Requests(NamedTuple):
    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    context_lens: Tensor
    causal: bool
    window: int | None


def _requests(starts: Tensor, slots: Tensor, lengths: Tensor, causal: bool, window: int | None) -> Requests:
    kv_indptr = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return Requests(starts, kv_indptr, slots, lengths, causal, window)


def unmasked(
    batch: int, queries: int, keys: int, spacing: int, causal: bool, device: torch.device
) -> Requests:
    """Key s of row b is the page `b * spacing + s`."""
    rows = torch.arange(batch + 1, device=device)
    slots = (rows[:-1, None] * spacing + torch.arange(keys, device=device)).flatten()
    return _requests(rows * queries, slots, torch.full_like(rows[1:], keys), causal, None)


def as_boolean(mask: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """From [batch, heads, queries, keys], boolean or additive, to `shape`, which has no heads."""
    if mask.dim() != 4:
        raise NotImplementedError(
            f"tilewright needs a mask of four axes, not of the shape {tuple(mask.shape)}"
        )
    mask = mask[..., : shape[2]]
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= _HIDDEN)).all():
            raise NotImplementedError("tilewright does not support a mask that adds a bias to the scores")
        mask = mask == 0
    if mask.shape[1] > 1 and not (mask == mask[:, :1]).all():
        raise NotImplementedError("tilewright does not support a mask that differs between heads")
    return mask[:, 0].expand(shape)


def masked(mask: Tensor, spacing: int) -> Requests:
    """Keys that no query sees are left out. Of the others, each query must see one unbroken range.

    Queries join one request while their ranges move as under a causal window.
    """
    (batch, queries, keys), device = mask.shape, mask.device
    live, counts = mask.any(1), mask.sum(2)
    if queries == 1 or bool((counts == live.sum(1, keepdim=True)).all()):
        row, key = live.nonzero().unbind(1)
        starts = torch.arange(batch + 1, device=device) * queries
        return _requests(starts, row * spacing + key, live.sum(1), False, None)

    ranks, seen = live.cumsum(1), mask.view(torch.uint8)
    low = ranks.gather(1, seen.argmax(2)) - 1
    high = torch.where(counts > 0, ranks.gather(1, keys - 1 - seen.flip(2).argmax(2)), low)
    if not (high - low == counts).all():
        raise NotImplementedError("tilewright does not support a mask with holes that differ between queries")
    window, moved = int(counts.max()), low.diff()
    follows = (high.diff() == 1) & ((moved == 0) | ((moved == 1) & (counts[:, 1:] == window)))
    begins = torch.nn.functional.pad(~follows, (1, 0), value=True).flatten().nonzero()[:, 0]
    starts = torch.nn.functional.pad(begins, (0, 1), value=batch * queries)
    rows, low, high = begins // queries, low.flatten()[begins], high.flatten()[starts[1:] - 1]
    request, key = (
        (live[rows] & (ranks[rows] > low[:, None]) & (ranks[rows] <= high[:, None])).nonzero().unbind(1)
    )
    return _requests(starts, rows[request] * spacing + key, high - low, True, window)
