"""SmolLM2-135M-Instruct on the CPU, beside `transformers.generate`. It downloads the model."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks import generation
from benchmarks.harness import Row, speedup, wall_times
from tilewright.serving import Engine

MODEL, NEW, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 49152
SINGLE = generation.random_prompts([32], VOCAB_SIZE)
MIXED = generation.random_prompts(np.linspace(16, 512, 16).astype(int).tolist(), VOCAB_SIZE)
PEER = "transformers"


@tw.jit
def sum_streams(x, out, STREAMS: tl.constexpr, LENGTH: tl.constexpr):
    places = x + (tl.program_id(0) * STREAMS + tl.arange(0, STREAMS))[:, None] * LENGTH + tl.arange(0, 32)
    total = tl.zeros([STREAMS, 32], tl.float32)
    for start in range(0, LENGTH, 32):
        total += tl.load(places + start)
    tl.store(out + tl.program_id(0), tl.sum(total))


def read_bandwidth() -> float:
    """Bytes a second over 1 GiB: the best of torch's sum, its matrix-vector product and a kernel that only adds."""
    x, ones, out = torch.from_numpy(np.ones((1 << 16, 4096), np.float32)), torch.ones(4096), torch.empty(256)
    readers = {"sum": x.sum, "mv": lambda: x @ ones, "add": lambda: sum_streams[(256,)](x, out, 4, 1 << 18)}
    return x.nbytes / min(wall_times(readers, 5).values())


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(dtype: torch.dtype) -> float:
    """In a fresh process, as a multiple of the weights and a pool that the requests fill."""
    imports, prompts = _memory("VmRSS"), MIXED[:8]
    engine = Engine.from_pretrained(
        MODEL, dtype=dtype, num_pages=sum(tw.cdiv(len(p) + NEW, 16) for p in prompts)
    )
    engine.generate(prompts, NEW, stop_tokens=())
    return (_memory("VmHWM") - imports) / (engine.weight_bytes + engine.kv_pool_bytes)


def compare(
    work: str, engine: Engine, model: Any, prompts: list[list[int]], rounds: int, goal: float
) -> Iterator[Row]:
    contenders = {
        "tilewright": lambda: engine.generate(prompts, NEW, stop_tokens=()),
        PEER: lambda: generation.peer_generate(model, prompts, NEW),
    }
    seconds = generation.generation_times(contenders, rounds)
    yield speedup(work, seconds, PEER, goal)
    yield Row(work, "tokens/s", len(prompts) * NEW / seconds["tilewright"])


def run() -> Iterator[Row]:
    import transformers

    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        engine = Engine.from_pretrained(MODEL, dtype=dtype, prefix_cache=False)
        compiles = tw.cache_info().compiles
        engine.warm_up()
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        generation.check_agreement(engine, model, MIXED[:2])
        yield from compare(f"{name}, batch 1", engine, model, SINGLE, 5, 4)
        # Where torch has no fast bfloat16 matmul, the peer takes minutes over these prompts.
        if dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported():
            yield from compare(f"{name}, 16 prompts of 16 to 512", engine, model, MIXED, 3, 2)
        yield Row(name, "compiles after loading", tw.cache_info().compiles - compiles, at_most=0)

        step, bandwidth = generation.decode_step_seconds(engine, SINGLE[0], 64), read_bandwidth()
        share = generation.decode_bytes(engine) / step / bandwidth
        yield Row(
            f"{name}, batch 1, decode", f"of {bandwidth / 1e9:.1f} GB/s", share, 0.6, seconds={"step": step}
        )
        if Path("/proc/self/status").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_memory, dtype).result()
            yield Row(f"{name}, peak memory", "x (weights + KV pool)", peak, at_most=1.3)
