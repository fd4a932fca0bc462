"""Temperature and top-p sampling, with torch, on the device that holds the logits."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.serving.requests import Request

_COLDEST = 1e-30  # a lower temperature would be 0 in float32


def sample(logits: torch.Tensor, requests: Sequence[Request]) -> list[int]:
    """One token for each row, by inverting its distribution at the request's own uniform number."""
    settings = [(max(r.sampling.temperature, _COLDEST), r.sampling.top_p, r.draw()) for r in requests]
    temperature, top_p, draw = torch.tensor(settings, dtype=torch.float32, device=logits.device).T[..., None]
    logits = logits.float()
    chances = torch.softmax((logits - logits.amax(1, keepdim=True)) / temperature, 1)
    if any(request.sampling.top_p < 1 for request in requests):
        chances *= chances >= _least_in_nucleus(chances, top_p)
    totals = chances.cumsum(1, dtype=torch.float64)
    picks = torch.searchsorted(totals, (1 - draw.double()).clamp(min=1e-12) * totals[:, -1:])
    return picks.clamp(max=logits.shape[1] - 1).flatten().tolist()


def _least_in_nucleus(chances: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The chance of the last of the fewest tokens that add up to `top_p`, or 0 where that is 1."""
    # Tokens below this floor add up to less than 1 - top_p, so they need no sorting.
    floor = torch.where(top_p < 1, (1 - top_p) / chances.shape[1], 1)
    best = chances.topk(max(int((chances >= floor).sum(1).max()), 1)).values
    last = (best.cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
    return torch.where(top_p < 1, best.gather(1, last), 0)
