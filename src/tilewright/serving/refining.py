"""Penalties and log-probabilities. They follow a step, for the requests that ask for them."""

from __future__ import annotations

from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.serving.requests import MOST_LOGPROBS, Request
from tilewright.serving.sampling import SETTINGS, best_logit, logit_block, pick_tokens, settings_of


@tw.jit
def _penalise(
    logits: Any, counts: Any, out: Any, presence: Any, frequency: Any, repetition: Any, WIDTH: tl.constexpr
) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, count = tl.load(logits + at, at < WIDTH).to(tl.float32), tl.load(counts + at, at < WIDTH)
    x = tl.where(count < 0, x, tl.where(x > 0, x / repetition, x * repetition))
    tl.store(out + at, tl.where(count > 0, x - presence - frequency * count, x), at < WIDTH)


@tw.jit(do_not_specialize=["pick", "count"])
def _likeliest(
    logits: Any, spare: Any, found: Any, pick: Any, count: Any, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes (token, log-probability) of the pick, and then of the `count` best."""
    peak, mass = best_logit(logits, WIDTH, BLOCK)[0], tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        x, at = logit_block(logits, start, WIDTH, BLOCK), start + tl.arange(0, BLOCK)
        mass += tl.exp(x - peak)
        tl.store(spare + at, x, at < WIDTH)
    total = tl.log(tl.sum(mass))
    for k in range(count + 1):
        token = pick
        if k > 0:
            token = best_logit(spare, WIDTH, BLOCK)[1]
            tl.store(spare + token, float("-inf"))
        tl.store(found + 2 * k, token)
        tl.store(found + 2 * k + 1, tl.load(logits + token).to(tl.float32) - peak - total)


class Refiner:
    def __init__(self, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._row = torch.empty(vocab_size, dtype=dtype, device=device)  # so that every row is aligned alike
        self._spare = torch.empty((1, vocab_size), dtype=torch.float32, device=device)
        self._found = torch.empty((MOST_LOGPROBS + 1, 2), dtype=torch.float64, device=device)
        self._pick = torch.empty(1, dtype=torch.int32, device=device)

    def penalised_pick(self, request: Request, logits: torch.Tensor) -> int:
        own, width = request.sampling, len(logits)
        if request.counts is None:  # -1 for an unseen token, and 0 for one that only the prompt has
            request.counts = torch.full((width,), -1, dtype=torch.int32)
            request.counts[request.tokens[: request.prompt_length]] = 0
            request.counted = request.prompt_length
        for token in request.tokens[request.counted :]:
            request.counts[token], request.counted = (
                max(int(request.counts[token]), 0) + 1,
                request.counted + 1,
            )
        _penalise[(tw.cdiv(width, 1024),)](
            self._row.copy_(logits), request.counts.to(logits.device), self._spare, own.presence_penalty,
            own.frequency_penalty, own.repetition_penalty, width,
        )  # fmt: skip
        settings = torch.tensor(settings_of(request, len(request.tokens)), dtype=torch.float32)
        columns = settings[:, None].repeat(1, 4).to(logits.device)
        pick_tokens(self._spare, dict(zip(SETTINGS, columns)), self._pick)
        return int(self._pick)

    def logprobs(self, logits: torch.Tensor, pick: int, count: int) -> dict[int, float]:
        """Of the model itself, before any penalty or temperature. The pick comes first."""
        count, block = min(count, len(logits)), 512 if logits.is_cpu else 8192
        _likeliest[(1,)](
            self._row.copy_(logits), self._spare, self._found, pick, count, len(logits), block, num_warps=16
        )
        return {int(token): value for token, value in self._found[: count + 1].tolist()}
