"""Batches over a paged KV cache, for the attention benchmarks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

import tilewright as tw


class PagedBatch:
    """`requests` are (queries, keys). Pages are shuffled, and tilewright's plan is made.

    `options` are PagedAttention's. With a `v_head_dim`, the values are the first features of the keys.
    """

    def __init__(
        self,
        requests: Sequence[tuple[int, int]],
        heads: tuple[int, int],
        size: int,
        dtype: torch.dtype,
        device: str,
        page: int = 16,
        **options: Any,
    ) -> None:
        self.requests, self.heads, self.size, self.page = requests, heads, size, page
        self.qo_starts = list(accumulate((queries for queries, _ in requests), initial=0))
        self.kv_starts = list(accumulate((tw.cdiv(keys, page) for _, keys in requests), initial=0))
        torch.manual_seed(0)
        self.q = torch.randn(self.qo_starts[-1], heads[0], size, dtype=dtype, device=device)
        self.k, self.v = torch.randn(2, self.kv_starts[-1], page, heads[1], size, dtype=dtype, device=device)
        self.v = self.k[..., : options["v_head_dim"]] if "v_head_dim" in options else self.v
        self.out = self.q.new_empty(*self.q.shape[:2], self.v.shape[3])
        self.qo_indptr, self.kv_indptr, self.kv_indices, self.context_lens = (
            torch.as_tensor(x).to(device, torch.int32)
            for x in (self.qo_starts, self.kv_starts, torch.randperm(len(self.k)), [n for _, n in requests])
        )
        # Sized as a server's would be, whatever the batch: so every run has all its launches.
        limits: dict[str, Any] = {"max_batch": 256, "max_tokens": max(len(self.q), 16384)}
        self.attention = tw.ops.PagedAttention(*heads, size, page, dtype, device, **limits, **options)
        self.plan()

    def plan(self) -> None:
        self.attention.plan(self.qo_indptr, self.kv_indptr, self.kv_indices, self.context_lens)

    def run(self, **options: Any) -> torch.Tensor:
        return self.attention.run(self.q, self.k, self.v, out=self.out, **options)
