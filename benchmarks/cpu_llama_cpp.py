"""SmolLM2 beside llama.cpp. It needs llama-cpp-python, built for this CPU, and the models as GGUF files.

`TILEWRIGHT_GGUF` names a folder that holds `135M` and `360M`, each with `F16.gguf`, `Q8_0.gguf` and `Q4_0.gguf`.
Each contender has a process of its own, so that no two share OpenMP's threads.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Row

PROMPT, DEPTH, STEPS, ROUNDS, PASSAGES = 512, 32, 64, 5, 4
PAIRS = ((None, "F16", 1.3), ("int8", "Q8_0", 1.2), ("int4", "Q4_0", 1.2))
_side: Any = None  # in a contender's process


class Ours:
    def __init__(self, model: str, quantize: str | None) -> None:
        from tilewright.serving import Engine

        dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() and not quantize else "float32"
        self.engine = Engine.from_pretrained(
            model, dtype=dtype, quantize=quantize, num_pages=256, prefix_cache=False
        )
        self.step, self.live = self.engine.step, []

    def begin(self, tokens: list[int]) -> None:
        self.engine.cancel(*self.live)
        self.live = [self.engine.submit(tokens, STEPS + 2, stop_tokens=())]
        self.step()

    def logits(self, tokens: list[int]) -> np.ndarray:
        """At every position, from the hidden states that the prompt's one step leaves."""
        self.begin(tokens)
        rows = torch.arange(len(tokens), dtype=torch.int32).split(64)
        return np.concatenate([self.engine._model.run_head(len(r), r).float().numpy().copy() for r in rows])


class Theirs:
    def __init__(self, file: Path) -> None:
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        self.open = lambda **options: llama_cpp.Llama(
            str(file), n_ctx=1024, verbose=False, **threads, **options
        )
        self.read = lambda: np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(self.llama.ctx, -1), (self.llama.n_vocab(),)
        )
        self.llama = self.open(flash_attn=True)

    def begin(self, tokens: list[int]) -> None:
        self.llama.reset()
        self.llama.eval(tokens)

    def step(self) -> None:
        self.llama.eval([int(self.read().argmax())])

    def logits(self, tokens: list[int]) -> np.ndarray:
        (whole := self.open(flash_attn=True, logits_all=True)).eval(tokens)
        return whole.scores[: len(tokens)].copy()


def _start(kind: type, *arguments: Any) -> None:
    global _side
    _side = kind(*arguments)


def _logits(tokens: list[int]) -> np.ndarray:
    return _side.logits(tokens)


def _round(tokens: list[int]) -> tuple[float, float]:
    """The seconds of a prompt, and of a decode step."""
    time.sleep(0.2)  # until the last contender's threads have stopped spinning
    began = time.perf_counter()
    _side.begin(tokens)
    prompt = time.perf_counter() - began
    _side.begin(tokens[:DEPTH])
    began = time.perf_counter()
    for _ in range(STEPS):
        _side.step()
    return prompt, (time.perf_counter() - began) / STEPS


def _divergence(side: ProcessPoolExecutor, passages: list[list[int]], exact: list[torch.Tensor]) -> float:
    found = (torch.from_numpy(side.submit(_logits, tokens).result()).log_softmax(1) for tokens in passages)
    return statistics.mean(float((p.exp() * (p - q)).sum(1).mean()) for p, q in zip(exact, found))


def compare(size: str, folder: Path) -> Iterator[Row]:
    import transformers

    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    text = " ".join(
        " ".join(topics[topic] for topic in ("execmodel", "objects")).split()
    )  # from Python's manual
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    passages = [tokens[k * PROMPT : (k + 1) * PROMPT] for k in range(PASSAGES)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    exact = [model(torch.tensor([passage])).logits[0].log_softmax(1) for passage in passages]
    spawn = multiprocessing.get_context("spawn")
    for quantize, kind, goal in PAIRS:
        with (
            ProcessPoolExecutor(1, spawn, _start, (Ours, name, quantize)) as ours,
            ProcessPoolExecutor(1, spawn, _start, (Theirs, folder / f"{kind}.gguf")) as theirs,
        ):
            work, errors = (
                f"{size}, {quantize or '16 bits'}",
                [_divergence(s, passages, exact) for s in (ours, theirs)],
            )
            yield Row(
                f"{work}: KL divergence",
                f"nats/1000; {kind} {errors[1] * 1e3:.2f}",
                errors[0] * 1e3,
                at_most=errors[1] * 1e3 if quantize else None,
            )
            rounds = [
                [side.submit(_round, passages[0]).result() for side in (ours, theirs)] for _ in range(ROUNDS)
            ]
        for part, (own, peer), least in zip(("prompt of 512", "decode"), np.median(rounds, 0).T, (1.3, goal)):
            yield Row(
                f"{work}: {part}", f"x {kind}", peer / own, least, seconds={"tilewright": own, kind: peer}
            )


def run() -> Iterator[Row]:
    if "TILEWRIGHT_GGUF" not in os.environ:
        print("skipped: TILEWRIGHT_GGUF is not set")
        return
    for folder in sorted(Path(os.environ["TILEWRIGHT_GGUF"]).iterdir()):
        yield from compare(folder.name, folder)
