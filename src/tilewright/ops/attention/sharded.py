"""Attention over contexts whose keys are spread across the ranks of a torch.distributed group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from tilewright.ops.attention.paged import paged_attention
from tilewright.ops.attention.states import merge_states


def _gathered(x: torch.Tensor, group: Any) -> list[torch.Tensor]:
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group)
    return parts


def _halved(indptr: torch.Tensor, middles: torch.Tensor) -> torch.Tensor:
    """Makes two requests of each."""
    return torch.cat([torch.stack([indptr[:-1], middles], 1).flatten(), indptr[-1:]])


def sharded_attention(
    q: Any, k_cache: Any, v_cache: Any, qo_indptr: Any, kv_indptr: Any, kv_indices: Any, context_lens: Any, *,
    group: Any = None, causal: bool = True, sm_scale: float | None = None, softcap: float | None = None,
    sinks: Any = None, return_lse: bool = False,
) -> Any:  # fmt: skip
    """Every rank passes the same queries and its own keys, and gets the attention over all the keys.

    A request's context is its ranks' parts, in the order of the ranks. A part may be empty.
    """
    if not all(isinstance(x, torch.Tensor) for x in (q, qo_indptr, kv_indptr, context_lens)):
        raise TypeError("sharded_attention takes torch tensors")
    rank = dist.get_rank(group)
    batches = [(qo_indptr, kv_indptr, context_lens, False)]
    if causal:
        # With n keys on later ranks, the last n queries see all of this part, and the others line up with its end.
        later = torch.stack(_gathered(context_lens.long(), group))[rank + 1 :].sum(0)
        queries = _halved(qo_indptr, torch.maximum(qo_indptr[1:] - later, qo_indptr[:-1]))
        none = torch.zeros_like(context_lens)
        batches = [
            (
                queries,
                _halved(kv_indptr, kv_indptr[1:]),
                torch.stack([context_lens, none], 1).flatten(),
                True,
            ),
            (
                queries,
                _halved(kv_indptr, kv_indptr[:-1]),
                torch.stack([none, context_lens], 1).flatten(),
                False,
            ),
        ]
    states = [
        paged_attention(
            q, k_cache, v_cache, queries, pages, kv_indices, lengths, causal=masked, sm_scale=sm_scale,
            softcap=softcap, sinks=sinks if rank == k == 0 else None, return_lse=True,
        )
        for k, (queries, pages, lengths, masked) in enumerate(batches)
    ]  # fmt: skip
    out, lse = merge_states(*zip(*states)) if causal else states[0]
    out, lse = merge_states(_gathered(out, group), _gathered(lse, group))
    return (out, lse) if return_lse else out
