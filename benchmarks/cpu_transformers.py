"""A decode step of SmolLM2-135M in transformers, at batch 8 and 2,048 tokens: our attention beside SDPA."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

import tilewright as tw
from benchmarks import generation
from benchmarks.cpu_serving import MODEL
from benchmarks.harness import Row, speedup

BATCH, CONTEXT, STEPS = 8, 2048, 9


def decoder(model: Any, attention: str, is_static: bool) -> Callable[[], torch.Tensor]:
    """Its cache starts full of a short prompt's keys, repeated. Half of the rows are padded a little."""
    import transformers

    config, longest = model.config, CONTEXT + 4 * STEPS
    config._attn_implementation = "sdpa"
    real = model.model(torch.arange(32)[None] + 99).past_key_values
    cache = (
        transformers.StaticCache(config, longest) if is_static else transformers.DynamicCache(config=config)
    )
    for k, layer in enumerate(real.layers):
        cache.update(*(x.repeat(BATCH, 1, CONTEXT // 32, 1) for x in (layer.keys, layer.values)), k)
    mask = torch.arange(longest) >= torch.arange(BATCH)[:, None] % 2 * 16

    def step() -> torch.Tensor:
        config._attn_implementation, seen = attention, int(cache.get_seq_length())
        return model(torch.arange(BATCH)[:, None] + 99, mask[:, : seen + 1], past_key_values=cache).logits

    return step


@contextlib.contextmanager
def attention_times(names: Iterable[str]) -> Iterator[dict[str, list[float]]]:
    """The seconds of each call of these implementations."""
    from transformers import AttentionInterface

    originals = {name: AttentionInterface()[name] for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in originals}

    def timed(name: str, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = originals[name](*args, **kwargs)
        seconds[name].append(time.perf_counter() - began)
        return result

    try:
        for name in originals:
            AttentionInterface.register(name, functools.partial(timed, name))
        yield seconds
    finally:
        for name, original in originals.items():
            AttentionInterface.register(name, original)


def run() -> Iterator[Row]:
    import transformers

    import tilewright.adapters.transformers  # noqa: F401

    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).requires_grad_(False)
        for kind in ("dynamic", "static"):
            work = f"{str(dtype)[6:]}, {kind} cache"
            steps = {name: decoder(model, name, kind == "static") for name in ("tilewright", "sdpa")}
            ours, theirs = (step().float() for step in steps.values())
            assert (ours - theirs).norm() < (1e-4 if dtype == torch.float32 else 0.1) * theirs.norm()
            compiles = tw.cache_info().compiles
            with attention_times(steps) as calls:
                seconds = generation.generation_times(steps, STEPS)
            yield speedup(work, seconds, "sdpa", 1.3)
            yield speedup(
                f"{work}: attention alone", {name: sum(x) / STEPS for name, x in calls.items()}, "sdpa"
            )
            yield Row(work, "compiles after a step", tw.cache_info().compiles - compiles, at_most=0)
