"""A step of the engine, host work included, against the time that the GPU takes to read its bytes once."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

import torch

from benchmarks import generation
from benchmarks.gpu_serving import SHAPES, read_bandwidth
from benchmarks.harness import Row
from tilewright.serving import Engine

CONTEXT, STEPS, PROMPT = 176, 48, 128
ONE_BILLION = SHAPES["Llama-3-8B"] | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True,
}  # fmt: skip
# For each batch, the share of bandwidth that is wanted on an H100 and on an H200; then the first token's limit.
CASES: dict[str, tuple[dict[str, int], dict[int, tuple[float | None, ...]], float | None]] = {
    "SmolLM2-135M": (SHAPES["SmolLM2-135M"], {1: (None, None), 64: (None, None)}, None),
    "Llama-3.2-1B": (ONE_BILLION, {1: (0.72, 0.65), 8: (0.6, 0.53)}, 3),
    "Llama-3-8B": (SHAPES["Llama-3-8B"], {1: (0.9, 0.84), 8: (0.84, 0.78), 64: (0.75, 0.68)}, 1.6),
}


def engine_for(shape: str) -> Engine:
    config = CASES[shape][0] | {"model_type": "llama", "max_position_embeddings": 8192}
    return Engine.from_config(config, "cuda", "bfloat16", num_pages=1024, prefix_cache=False)


def step_seconds(engine: Engine, batch: int) -> float:
    prompts = generation.random_prompts([CONTEXT] * batch, engine.config.vocab_size)
    requests = [engine.submit(prompt, 2 * STEPS) for prompt in prompts]
    while len(requests[-1].output) < 4:
        engine.step()
    start = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    seconds = (time.perf_counter() - start) / STEPS
    engine.cancel(*requests)
    return seconds


def first_token_seconds(engine: Engine) -> float:
    times = []
    for prompt in generation.random_prompts([PROMPT] * 9, engine.config.vocab_size):
        start = time.perf_counter()
        engine.generate([prompt], 1)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(shape: str, engine: Engine, bandwidth: float) -> Iterator[Row]:
    config, weights, (_, goals, first_goal) = engine.config, generation.decode_bytes(engine), CASES[shape]
    token_bytes = 4 * config.layers * config.kv_heads * config.head_dim
    for batch, goal in goals.items():
        step = statistics.median(step_seconds(engine, batch) for _ in range(3))
        share = (weights + batch * (CONTEXT + STEPS // 2) * token_bytes) / step / bandwidth
        wanted = goal["H200" in torch.cuda.get_device_name()]
        yield Row(
            f"{shape}, batch {batch}",
            f"of {bandwidth / 1e9:,.0f} GB/s",
            share,
            wanted,
            seconds={"step": step},
        )
    first = first_token_seconds(engine)
    work = f"{shape}, first token of {PROMPT}"
    yield Row(work, "x reading the weights", first * bandwidth / weights, None, first_goal, {"first": first})


def run() -> Iterator[Row]:
    bandwidth = read_bandwidth()
    for shape in CASES:
        yield from measure(shape, engine_for(shape), bandwidth)
