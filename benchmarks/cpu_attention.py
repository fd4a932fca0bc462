"""Paged attention on the CPU, beside gathering each request's pages and calling torch's SDPA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from benchmarks.harness import Row, speedup, wall_times
from benchmarks.paged_batch import PagedBatch
from tilewright.tolerances import assert_close

PEER = "gather + SDPA"
CASES = {
    "decode": ([(1, 2048)] * 16, 2.0),
    "skewed": ([(1, 16384)] + [(1, 256)] * 15, 2.0),
    "prefill": ([(1024, 1024)] * 2, 0.8),
}
UNTUNED = {
    "speculative 8x(4/1500), 28/4 x 128": ([(4, 1500)] * 8, (28, 4), 128, torch.bfloat16, 32),
    "mixed (200/1200)+12x(1/700), 16/16 x 80": (
        [(200, 1200)] + [(1, 700)] * 12,
        (16, 16),
        80,
        torch.float32,
        16,
    ),
    "decode 4x(1/3000), 8/1 x 256, page 1": ([(1, 3000)] * 4, (8, 1), 256, torch.float16, 1),
}


def gather_and_attend(batch: PagedBatch, out: torch.Tensor, fold_heads: bool) -> torch.Tensor:
    """With `fold_heads`, a single query's heads become the rows of their KV head, which is often faster."""
    for b, (queries, keys) in enumerate(batch.requests):
        pages = batch.kv_indices[batch.kv_starts[b] : batch.kv_starts[b + 1]]
        k, v = (
            x.index_select(0, pages).flatten(0, 1)[None, :keys].transpose(1, 2) for x in (batch.k, batch.v)
        )
        rows = slice(batch.qo_starts[b], batch.qo_starts[b + 1])
        if queries == 1 and fold_heads:
            q = batch.q[rows].view(1, batch.heads[1], -1, batch.size)
            out[rows] = F.scaled_dot_product_attention(q, k, v).flatten(1, 2)
        else:
            mask = None if queries == 1 else causal_lower_right(queries, keys)
            q = batch.q[None, rows].transpose(1, 2)
            out[rows] = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)
    return out


def compare(
    work: str,
    requests: Sequence[tuple[int, int]],
    heads: tuple[int, int],
    size: int,
    dtype: torch.dtype,
    page: int = 16,
    at_least: float | None = None,
) -> Row:
    """Neither side allocates its output. Ours includes `plan`."""
    batch = PagedBatch(requests, heads, size, dtype, "cpu", page)
    out = torch.empty_like(batch.q)
    contenders = {"tilewright": lambda: (batch.plan(), batch.run())}
    for fold in {False, any(queries == 1 for queries, _ in requests)}:
        assert_close(batch.run(), gather_and_attend(batch, out, fold), slack=2)
        contenders[f"fold={fold}"] = lambda fold=fold: gather_and_attend(batch, out, fold)
    seconds = wall_times(contenders, rounds=7)
    seconds[PEER] = min(time for name, time in seconds.items() if name != "tilewright")
    return speedup(f"{work} {str(dtype)[6:]}", seconds, PEER, at_least)


def run() -> Iterator[Row]:
    for name, (requests, at_least) in CASES.items():
        for heads, size in (((9, 3), 64), ((32, 8), 128)):
            for dtype in (torch.float32, torch.bfloat16):
                work = f"{name}, {heads[0]}/{heads[1]} x {size}"
                yield compare(work, requests, heads, size, dtype, at_least=at_least)
    for work, shape in UNTUNED.items():
        yield compare(work, *shape)
