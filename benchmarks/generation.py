"""What the serving benchmarks share: transformers as the peer, and the timing of whole generations."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.serving import Engine


def random_prompts(lengths: Sequence[int], vocab_size: int) -> list[list[int]]:
    chance = random.Random(0)
    return [[chance.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def peer_generate(model: Any, prompts: list[list[int]], new_tokens: int, **options: Any) -> Any:
    """Greedy, padded on the left, and with no stop token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        result = model.generate(
            ids, attention_mask=ids.ne(0).long(), max_new_tokens=new_tokens, do_sample=False, pad_token_id=0, **options
        )  # fmt: skip
    return result if options.get("return_dict_in_generate") else result[:, width:].tolist()


def check_close(logits: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, whose: str) -> None:
    # Unrelated logits differ by about 1.4; a deep bfloat16 model with random weights, by up to a tenth of that.
    error = float((logits - wanted).norm() / wanted.norm())
    if not error < (1e-3 if dtype == torch.float32 else 0.25):
        raise AssertionError(f"the logits of {whose} differ by {error:.2g}")


def check_agreement(engine: Engine, model: Any, prompts: list[list[int]]) -> None:
    """Compares the logits after each prompt, and after one decode step where both chose the same token."""
    theirs = peer_generate(model, prompts, 2, return_dict_in_generate=True, output_logits=True)
    requests = [engine.submit(prompt, 2, keep_logits=True, stop_tokens=()) for prompt in prompts]
    while not all(request.finish_reason for request in requests):
        engine.step()
    for row, request in enumerate(requests):
        for step in range(1 + int(request.output[0] == theirs.sequences[row, -2])):
            wanted = theirs.logits[step][row].float()
            check_close(request.logits[step], wanted, engine.dtype, f"request {row}, step {step}")


def generation_times(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds, taking turns. A call is long and ends on the host, so each is timed singly."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def decode_step_seconds(engine: Engine, prompt: list[int], steps: int) -> float:
    """The median wall time of `step` for one decoding request."""
    request = engine.submit(prompt, steps + 1, stop_tokens=())
    while not request.output:
        engine.step()
    return generation_times({"step": engine.step}, steps)["step"]


def decode_bytes(engine: Engine) -> int:
    """The weights that a step reads: of a separate embedding table, next to nothing."""
    config = engine.config
    table = engine._model.weights.embeddings.nbytes
    return engine.weight_bytes - (0 if config.tied_embeddings else table)
