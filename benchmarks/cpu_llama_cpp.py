"""SmolLM2 beside llama.cpp. It needs llama-cpp-python, built for this CPU, and the models as GGUF files.

`TILEWRIGHT_GGUF` names a folder that holds `135M` and `360M`, each with `F16.gguf`, `Q8_0.gguf` and `Q4_0.gguf`.
Each contender has a process of its own, so that no two share OpenMP's threads.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Row

PROMPT, DEPTH, STEPS, ROUNDS = 512, 32, 64, 3
PAIRS = ((None, "F16", 1.3), ("int8", "Q8_0", 1.2), ("int4", "Q4_0", 1.2))
_side: Any = None  # in a contender's process


class Ours:
    def __init__(self, model: str, quantize: str | None) -> None:
        from tilewright.serving import Engine

        dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() and not quantize else "float32"
        self.engine = Engine.from_pretrained(
            model, dtype=dtype, quantize=quantize, num_pages=256, prefix_cache=False, progress=False
        )
        self.step, self.live = self.engine.step, []
        self.read = lambda: self.engine._model.logits[0].float().numpy()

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


def _begin(tokens: list[int]) -> np.ndarray:
    _side.begin(tokens)
    return _side.read().copy()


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


def models() -> Iterator[tuple[str, Path, list[int]]]:
    """Each one's name, its folder of GGUF files, and some of Python's manual in its tokens."""
    import transformers

    if "TILEWRIGHT_GGUF" not in os.environ:
        print("skipped: TILEWRIGHT_GGUF is not set", file=sys.stderr)
        return
    text = " ".join(f"{topics['execmodel']} {topics['objects']}".split())
    for folder in sorted(Path(os.environ["TILEWRIGHT_GGUF"]).iterdir()):
        name = f"HuggingFaceTB/SmolLM2-{folder.name}-Instruct"
        yield name, folder, transformers.AutoTokenizer.from_pretrained(name).encode(text)


def run() -> Iterator[Row]:
    spawn = multiprocessing.get_context("spawn")
    for (name, folder, tokens), (quantize, kind, goal) in itertools.product(models(), PAIRS):
        with (
            ProcessPoolExecutor(1, spawn, _start, (Ours, name, quantize)) as ours,
            ProcessPoolExecutor(1, spawn, _start, (Theirs, folder / f"{kind}.gguf")) as theirs,
        ):
            logits = [ours.submit(_begin, tokens[:PROMPT]), theirs.submit(_begin, tokens[:PROMPT])]
            assert np.corrcoef([x.result() for x in logits])[0, 1] > (0.8 if quantize == "int4" else 0.99)
            rounds = [
                [side.submit(_round, tokens[:PROMPT]).result() for side in (ours, theirs)]
                for _ in range(ROUNDS)
            ]
        for part, (own, peer), least in zip(("prompt of 512", "decode"), np.median(rounds, 0).T, (1.3, goal)):
            work = f"{folder.name}, {quantize or '16 bits'}: {part}"
            yield Row(work, f"x {kind}", peer / own, least, seconds={"tilewright": own, kind: peer})
