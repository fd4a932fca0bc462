"""Paged attention on a GPU, beside each of FlashInfer's back ends. Both sides start from device lengths."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from benchmarks.harness import Row, geometric_mean, kernel_times, speedup, wall_times
from benchmarks.paged_batch import PagedBatch
from tilewright.tolerances import assert_close

CASES = {
    "decode-uniform": [(1, 4096)] * 64,
    "decode-skewed": [(1, 131072)] + [(1, 1024)] * 63,
    "decode-single": [(1, 32768)],
    "prefill-ragged": [(n, n) for n in (8192, 4096, 2048, 1024, 512, 256, 128, 128)],
    "mixed": [(512, 16384)] * 2 + [(1, 2048)] * 96,
}
# These keep the head size and the dtype, for which FlashInfer has built its modules already.
UNTUNED = {
    "speculative 48x(4/3000), 28/4 heads": ([(4, 3000)] * 48, (28, 4), 16),
    "chunk (300/20000)+20x(1/777), 16/16 heads": ([(300, 20000)] + [(1, 777)] * 20, (16, 16), 32),
    "decode 200x(1/50..2040), 64/8 heads, page 1": ([(1, 50 + 10 * b) for b in range(200)], (64, 8), 1),
}
BACK_ENDS = ("fa2", "fa3", "BatchAttention", "decode", "decode on tensor cores")
LAYERS = 32


class Contender(NamedTuple):
    plan: Callable[[], object]
    run: Callable[[], Any]


def flashinfer_contender(name: str, batch: PagedBatch) -> Contender:
    import flashinfer

    out, pages = torch.empty_like(batch.q), (batch.kv_indptr, batch.kv_indices)
    last_lens = (batch.context_lens - 1) % batch.page + 1
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    options: dict[str, Any] = {"q_data_type": batch.q.dtype, "kv_data_type": batch.k.dtype}
    if name.startswith("decode"):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=name != "decode")
        arguments = (*pages, last_lens, *batch.heads, batch.size, batch.page)
    elif name == "BatchAttention":
        wrapper, options["causal"] = flashinfer.BatchAttention(), True
        arguments = (
            batch.qo_indptr,
            *pages,
            batch.context_lens,
            *batch.heads,
            batch.size,
            batch.size,
            batch.page,
        )
    else:
        wrapper, options["causal"] = (
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=name),
            True,
        )
        arguments = (batch.qo_indptr, *pages, last_lens, *batch.heads, batch.size, batch.page)

    def run() -> torch.Tensor:
        wrapper.run(batch.q, (batch.k, batch.v), out=out)
        return out

    return Contender(lambda: wrapper.plan(*arguments, **options), run)


def contenders_for(batch: PagedBatch) -> dict[str, Contender]:
    found = {"tilewright": Contender(batch.plan, batch.run)}
    for name in BACK_ENDS:
        if name.startswith("decode") and len(batch.q) != len(batch.requests):
            continue
        contender = flashinfer_contender(name, batch)
        try:
            contender.plan()
        except RuntimeError as error:
            print(f"FlashInfer's {name} cannot plan this batch: {error}", file=sys.stderr)
            continue
        assert_close(batch.run()[::7], contender.run()[::7], slack=2)
        found[name] = contender
    return found


def against_best(work: str, seconds: dict[str, float], at_least: float | None = None) -> Row:
    best = min(time for name, time in seconds.items() if name in BACK_ENDS)
    return Row(work, "x FlashInfer's best", best / seconds["tilewright"], at_least, seconds=seconds)


def step_times(contenders: dict[str, Contender], layers: int, rounds: int) -> dict[str, float]:
    def step(contender: Contender) -> None:
        contender.plan()
        for _ in range(layers):
            contender.run()
        torch.cuda.synchronize()

    return wall_times({name: lambda c=c: step(c) for name, c in contenders.items()}, rounds)


def bandwidth_row(batch: PagedBatch) -> Row:
    """Copying K reads and writes as many bytes as attention reads."""
    copy = torch.empty_like(batch.k)
    copies = {"memcpy": lambda: copy.copy_(batch.k), "kernel": lambda: torch.neg(batch.k, out=copy)}
    seconds = kernel_times({"tilewright": batch.run, **copies})
    seconds["copy"] = min(seconds[name] for name in copies)
    rate = 2 * batch.k.nbytes / seconds["tilewright"] / 1e9
    return speedup(f"decode-uniform: bandwidth, {rate:,.0f} GB/s", seconds, "copy", 0.95)


def run() -> Iterator[Row]:
    rows: dict[str, list[Row]] = {"kernels": [], "plan + run": [], f"plan + {LAYERS} runs": []}
    for case, requests in CASES.items():
        batch = PagedBatch(requests, (32, 8), 128, torch.bfloat16, "cuda")
        contenders = contenders_for(batch)
        timings = (
            kernel_times({name: c.run for name, c in contenders.items()}, rounds=9),
            step_times(contenders, 1, rounds=21),
            step_times(contenders, LAYERS, rounds=3),
        )
        for (what, found), seconds in zip(rows.items(), timings):
            found.append(against_best(f"{case}: {what}", seconds, 0.97 if what == "kernels" else None))
            yield found[-1]
        if case == "prefill-ragged":
            yield speedup(f"{case}: kernels", timings[0], "fa3", 1.1)
        if case == "decode-uniform":
            yield bandwidth_row(batch)
    for (what, found), at_least in zip(rows.items(), (1.15, 2.0, None)):
        yield geometric_mean(f"{what}, geometric mean", found, at_least)
    for case, (requests, heads, page) in UNTUNED.items():
        contenders = contenders_for(PagedBatch(requests, heads, 128, torch.bfloat16, "cuda", page))
        yield against_best(case, kernel_times({name: c.run for name, c in contenders.items()}, rounds=9))
