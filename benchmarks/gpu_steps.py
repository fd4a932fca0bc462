"""A step of the engine, host work included, against the time that the GPU takes to read its bytes once.

TILEWRIGHT_BASE may name an older checkout, whose engine then takes turns with this one. Each engine has a process,
so that they compile at once.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import generation
from benchmarks.harness import Row, kernel_times
from tilewright.serving import Engine
from tilewright.serving.config import ModelConfig

CONTEXT, STEPS, PROMPT = 176, 48, 128
SHAPES = {
    "SmolLM2-135M": {
        "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    },
    "Llama-3-8B": {
        "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False,
    },
}  # fmt: skip
ONE_BILLION = SHAPES["Llama-3-8B"] | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True,
}  # fmt: skip
# For each batch, the share of bandwidth that is wanted on an H100 and on an H200; then the first token's limit.
CASES: dict[str, tuple[dict[str, int], dict[int, tuple[float | None, ...]], float | None]] = {
    "SmolLM2-135M": (SHAPES["SmolLM2-135M"], {1: (None, None), 64: (None, None)}, None),
    "Llama-3.2-1B": (ONE_BILLION, {1: (0.72, 0.65), 8: (0.6, 0.53)}, 3),
    "Llama-3-8B": (SHAPES["Llama-3-8B"], {1: (0.9, 0.84), 8: (0.84, 0.78), 64: (0.75, 0.68)}, 1.6),
}


class SeededByName:
    """Random weights that are the same in every checkout, in whatever order it reads them."""

    def read(self, name: str, shape: object, part: object, into: torch.Tensor) -> None:
        generator = torch.Generator(into.device).manual_seed(zlib.crc32(name.encode()))
        into.normal_(float(name.endswith("norm.weight")), 0.02, generator=generator)

    __call__ = read  # as older checkouts take it

    def check_all_read(self) -> None:
        """It holds nothing that it is not asked for."""


def read_bandwidth() -> float:
    """Bytes a second: the better of a copy, counting both ways, and a sum."""
    x = torch.ones(2, 1 << 28, device="cuda")
    return x.nbytes / min(kernel_times({"copy": lambda: x[1].copy_(x[0]), "sum": x.sum}, 5, 3).values())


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
    for prompt in generation.random_prompts([PROMPT] * 25, engine.config.vocab_size):
        start = time.perf_counter()
        engine.generate([prompt], 1)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def decoded(engine: Engine, batch: int) -> tuple[list[int], list[float]]:
    """Of the last request, after some decode steps of the whole batch: its tokens, and the logits that follow them."""
    prompts = generation.random_prompts([CONTEXT] * batch, engine.config.vocab_size)
    requests = [engine.submit(prompt, STEPS) for prompt in prompts[1:]]
    requests.append(last := engine.submit(prompts[0], 4, keep_logits=True))
    while not last.finish_reason:
        engine.step()
    engine.cancel(*requests)
    return prompts[0] + last.output[:-1], last.logits[-1].tolist()


def prompted(engine: Engine, tokens: list[int]) -> list[float]:
    request = engine.submit(tokens, 1, keep_logits=True)
    while not request.finish_reason:
        engine.step()
    return request.logits[0].tolist()


def recording_seconds(engine: Engine) -> float:
    """To compile a decode step afresh, and to capture its graph. The engine has met its kernels when it loaded."""
    stepper, start = engine._stepper, time.perf_counter()
    replay = stepper._compile(stepper._decode, 8)
    for _ in range(2):
        stepper._rehearse(replay)
    return time.perf_counter() - start


def answer(shape: str, version: str) -> None:
    """Reads the name of a figure and its arguments from each line, and prints the figure."""
    config = ModelConfig.read(CASES[shape][0] | {"model_type": "llama", "max_position_embeddings": 8192})
    weights: Any = SeededByName()
    options: dict[str, Any] = {} if version == "base" else {"prefix_cache": False}
    options |= {"quantize": version} if version == "int4" else {}
    engine = Engine(config, weights, "cuda", "bfloat16", num_pages=1152, max_step_tokens=512, **options)
    figures: dict[str, Any] = {
        "weights": lambda: generation.decode_bytes(engine),
        "token": lambda: 4 * config.layers * config.kv_heads * config.head_dim,
        "decoded": lambda batch: decoded(engine, batch),
        "prompted": lambda tokens: prompted(engine, tokens),
        "step": lambda batch: step_seconds(engine, batch),
        "first": lambda: first_token_seconds(engine),
        "recording": lambda: recording_seconds(engine),
    }
    torch.cuda.empty_cache()
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(figures[name](*arguments)), flush=True)


def start(shape: str, version: str) -> subprocess.Popen[str]:
    root = Path(__file__).parents[1]
    source = Path(os.environ["TILEWRIGHT_BASE"] if version == "base" else root, "src").resolve()
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu_steps", shape, version], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        text=True, cwd=root, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(source), *sys.path])},
    )  # fmt: skip


def ask(process: Any, *figure: object) -> Any:
    print(json.dumps(figure), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"the engine of {process.args[-2:]} has failed")
    return json.loads(line)


def check_logits(engines: dict[str, Any], batch: int) -> None:
    """Decode steps against a prompt of the same tokens: in the same engine, and in the base if it has these weights."""
    for name in engines.keys() - {"base"}:
        tokens, logits = ask(engines[name], "decoded", batch)
        for peer in {name, "base"} & engines.keys() if name == "bf16" else {name}:
            wanted = torch.tensor(ask(engines[peer], "prompted", tokens))
            generation.check_close(
                torch.tensor(logits), wanted, torch.bfloat16, f"{name} and {peer} at batch {batch}"
            )


def medians(engines: dict[str, Any], *figure: object) -> dict[str, float]:
    rounds = [[ask(process, *figure) for process in engines.values()] for _ in range(3)]
    return dict(zip(engines, map(statistics.median, zip(*rounds))))


def measure(shape: str, engines: dict[str, Any], bandwidth: float) -> Iterator[Row]:
    (_, goals, first_goal), unit = CASES[shape], f"of {bandwidth / 1e9:,.0f} GB/s"
    weights, token_bytes = (ask(engines["bf16"], figure) for figure in ("weights", "token"))
    if "8B" in shape:
        yield Row(
            f"{shape}, compiling and recording a step", "s", ask(engines["bf16"], "recording"), at_most=1
        )
    for batch, goal in goals.items():
        check_logits(engines, batch)
        work, step = f"{shape}, batch {batch}", medians(engines, "step", batch)
        share = (weights + batch * (CONTEXT + STEPS // 2) * token_bytes) / step["bf16"] / bandwidth
        yield Row(work, unit, share, goal["H200" in torch.cuda.get_device_name()], seconds=step)
        if batch == 1 and "base" in step:
            yield Row(work, "x base", step["base"] / step["bf16"], 2 if "135M" in shape else None)
        if batch == 1 and "int4" in step:
            yield Row(f"{work}, int4", "x bf16", step["bf16"] / step["int4"], 2)
    work, first = f"{shape}, first token of {PROMPT}", medians(engines, "first")
    yield Row(work, "x reading the weights", first["bf16"] * bandwidth / weights, None, first_goal, first)


def run() -> Iterator[Row]:
    versions = ["bf16", *["base"] * ("TILEWRIGHT_BASE" in os.environ)]
    with contextlib.ExitStack() as stack:
        engines = {
            shape: {
                name: stack.enter_context(start(shape, name))
                for name in versions + ["int4"] * ("8B" in shape)
            }
            for shape in CASES
        }
        for process in (process for own in engines.values() for process in own.values()):
            ask(process, "token")  # none may still be loading while another is timed
        bandwidth = read_bandwidth()
        for shape, own in engines.items():
            yield from measure(shape, own, bandwidth)


if __name__ == "__main__":
    answer(*sys.argv[1:])
