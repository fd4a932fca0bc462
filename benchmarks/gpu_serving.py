"""Generation with random weights, beside transformers with a static cache and torch.compile.

The peer takes a minute or more to compile, so each case has a process. They compile at once, and are then
timed one at a time.
"""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import torch

import tilewright as tw
from benchmarks import generation
from benchmarks.gpu_steps import SHAPES, read_bandwidth
from benchmarks.harness import Row, speedup
from tilewright.serving import Engine
from tilewright.serving.config import ModelConfig
from tilewright.serving.weights import RandomSource

PROMPT, NEW, COMPILE_SECONDS = 128, 128, 600
PEER = "transformers, compiled"


def measure(shape: str, batch: int, pipe: Any) -> None:
    import transformers

    config = transformers.LlamaConfig(**SHAPES[shape], max_position_embeddings=8192)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights, prompts = model.state_dict(), generation.random_prompts([PROMPT] * batch, config.vocab_size)
    source = RandomSource(torch.device("cuda"))
    source.read = lambda name, shape, part, into: into.copy_(weights[name][part])
    pages = batch * (PROMPT + NEW) // 16
    engine = Engine(ModelConfig.read(config), source, "cuda", "bfloat16", num_pages=pages, prefix_cache=False)
    compiles = tw.cache_info().compiles
    generation.check_agreement(engine, model, prompts[:4])
    contenders = {
        "tilewright": lambda: engine.generate(prompts, NEW),
        PEER: lambda: generation.peer_generate(model, prompts, NEW, cache_implementation="static"),
    }
    generation.generation_times(contenders, 2)
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise AssertionError("transformers did not compile its model")
    pipe.send(None)
    pipe.recv()

    work, seconds = f"{shape}, batch {batch}", generation.generation_times(contenders, 3)
    rows = [speedup(work, seconds, PEER, 1.2), Row(work, "tokens/s", batch * NEW / seconds["tilewright"])]
    if batch == 1:
        step, bandwidth = generation.decode_step_seconds(engine, prompts[0], NEW - 1), read_bandwidth()
        share, goal = generation.decode_bytes(engine) / step / bandwidth, 0.7 if "8B" in shape else None
        rows.append(
            Row(f"{work}, decode", f"of {bandwidth / 1e9:,.0f} GB/s", share, goal, seconds={"step": step})
        )
    pipe.send([*rows, Row(work, "compiles after loading", tw.cache_info().compiles - compiles, at_most=0)])


def run() -> Iterator[Row]:
    context, cases = multiprocessing.get_context("spawn"), {}
    try:
        for case in ((shape, batch) for shape in reversed(SHAPES) for batch in (1, 64)):
            ours, theirs = context.Pipe()
            cases[case] = context.Process(target=measure, args=(*case, theirs)), ours
            cases[case][0].start()
            theirs.close()
        deadline = time.monotonic() + COMPILE_SECONDS
        failed = [case for case, (process, pipe) in cases.items() if not _is_ready(process, pipe, deadline)]
        for case, (_, pipe) in cases.items():
            if case not in failed:
                pipe.send(None)
                yield from pipe.recv()
        if failed:
            raise RuntimeError(f"these cases failed or took too long to compile: {failed}")
    finally:
        for process, _ in cases.values():
            process.kill()


def _is_ready(process: Any, pipe: Any, deadline: float) -> bool:
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv() is None
    except EOFError:
        pass
    process.kill()
    return False
