"""Paged attention's other forms on a GPU: FP8 caches, latent attention, tree masks and batch invariance."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping

import torch

from benchmarks.gpu_attention import CASES, flashinfer_contender
from benchmarks.harness import Row, geometric_mean, kernel_times, speedup
from benchmarks.paged_batch import PagedBatch
from tilewright.tolerances import assert_close

Calls = Mapping[str, Callable[[], torch.Tensor]]
FP8_CASES = {name: requests for name, requests in CASES.items() if name.startswith("decode")}
LATENT_CASES = {
    "128x(1/4096)": [(1, 4096)] * 128,
    "64x(1/500..16,250)": [(1, 500 + 250 * b) for b in range(64)],
}
DRAFTS, LATENT, ROTARY = 32, 512, 64


def checked_times(calls: Calls) -> dict[str, float]:
    ours = calls["tilewright"]().clone()
    for call in calls.values():
        assert_close(call().view_as(ours)[::3], ours[::3], slack=2)
    return kernel_times(calls, rounds=9)


def over_best(work: str, seconds: dict[str, float], peer: str, at_least: float | None) -> Row:
    theirs = {name: time for name, time in seconds.items() if name.startswith(peer)}
    return speedup(work, seconds, min(theirs, key=theirs.__getitem__), at_least)


def fp8_rows() -> Iterator[Row]:
    over_bf16 = []
    for case, requests in FP8_CASES.items():
        narrow, wide = (PagedBatch(requests, (32, 8), 128, torch.bfloat16, "cuda") for _ in range(2))
        narrow.k, narrow.v = (x.to(torch.float8_e4m3fn) for x in (wide.k, wide.v))
        wide.k, wide.v = narrow.k.bfloat16(), narrow.v.bfloat16()
        calls = {"tilewright": narrow.run, "our bf16": wide.run}
        for name in ("decode", "decode on tensor cores"):
            plan, calls[f"FlashInfer's {name}"] = flashinfer_contender(name, narrow)
            plan()
        seconds = checked_times(calls)
        over_bf16.append(speedup(f"FP8 {case}", seconds, "our bf16", 1.7))
        yield over_bf16[-1]
        yield over_best(f"FP8 {case}", seconds, "FlashInfer", 1.0)
    yield geometric_mean("FP8, geometric mean", over_bf16, 1.7)


def latent_peers(batch: PagedBatch) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    import flashinfer

    scale, dtype = (LATENT + ROTARY) ** -0.5, batch.q.dtype
    parts = [part for x in (batch.q, batch.k[:, :, 0]) for part in x.split([LATENT, ROTARY], -1)]
    for back_end in ("fa2", "fa3"):
        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=back_end)
        wrapper.plan(
            *(batch.qo_indptr, batch.kv_indptr, batch.kv_indices, batch.context_lens),
            *(batch.heads[0], LATENT, ROTARY, batch.page, False, scale, dtype, dtype),
        )
        yield f"FlashInfer's {back_end}", lambda wrapper=wrapper: wrapper.run(*parts)
    if importlib.util.find_spec("flash_mla"):
        import flash_mla

        lists = batch.kv_indices.split(batch.kv_indptr.diff().tolist())
        table, (plan, _) = torch.nn.utils.rnn.pad_sequence(lists, True), flash_mla.get_mla_metadata()
        given = (batch.q[:, None], batch.k, table, batch.context_lens, LATENT, plan)
        yield "FlashMLA", lambda: flash_mla.flash_mla_with_kvcache(*given, use_legacy=True)[0]


def latent_batch(requests: list[tuple[int, int]], heads: int) -> PagedBatch:
    return PagedBatch(requests, (heads, 1), LATENT + ROTARY, torch.bfloat16, "cuda", 64, v_head_dim=LATENT)


def latent_rows() -> Iterator[Row]:
    for heads in (16, 128):
        for case, requests in LATENT_CASES.items():
            batch = latent_batch(requests, heads)
            seconds = checked_times({"tilewright": batch.run, **dict(latent_peers(batch))})
            yield over_best(f"MLA, {heads} heads, {case}", seconds, "FlashInfer", 1.0)
            if "FlashMLA" in seconds:
                yield speedup(f"MLA, {heads} heads, {case}", seconds, "FlashMLA", 0.85)


def random_trees(count: int) -> torch.Tensor:
    """Each draft sees itself and its ancestors."""
    sees = torch.eye(DRAFTS, dtype=torch.bool).repeat(count, 1, 1)
    for draft in range(1, DRAFTS):
        sees[:, draft] |= sees[torch.arange(count), torch.randint(draft, (count,))]
    return sees.flatten(0, 1).cuda()


def tree_calls(count: int, keys: int = 4096) -> Calls:
    import flashinfer

    batch, trees = (
        PagedBatch([(DRAFTS, keys)] * count, (32, 8), 128, torch.bfloat16, "cuda"),
        random_trees(count),
    )
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    )
    wrapper.plan(
        *(batch.qo_indptr, batch.kv_indptr, batch.kv_indices, (batch.context_lens - 1) % batch.page + 1),
        *(*batch.heads, batch.size, batch.page),
        custom_mask=torch.nn.functional.pad(trees, (keys - DRAFTS, 0), value=True).flatten(),
        q_data_type=batch.q.dtype,
    )
    return {
        "tilewright": lambda: batch.run(tree_mask=trees),
        "FlashInfer": lambda: wrapper.run(batch.q, (batch.k, batch.v)),
    }


def tree_rows() -> Iterator[Row]:
    for count in (1, 8, 64):
        yield speedup(f"tree of {DRAFTS}, {count}x4096", checked_times(tree_calls(count)), "FlashInfer", 1.0)


def invariant_rows() -> Iterator[Row]:
    rows = []
    for case, requests in CASES.items():
        calls = {
            name: PagedBatch(requests, (32, 8), 128, torch.bfloat16, "cuda", batch_invariant=fixed).run
            for name, fixed in (("tilewright", True), ("the default", False))
        }
        rows.append(speedup(f"batch-invariant {case}", checked_times(calls), "the default"))
        yield rows[-1]
    yield geometric_mean("batch-invariant, geometric mean", rows, 0.8)


def run() -> Iterator[Row]:
    for rows in (fp8_rows, latent_rows, tree_rows, invariant_rows):
        yield from rows()
