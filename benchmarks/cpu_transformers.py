"""A decode step of SmolLM2-135M in transformers, at batch 8 and 2,048 tokens: our attention beside SDPA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

import tilewright as tw
from benchmarks import generation
from benchmarks.cpu_serving import MODEL
from benchmarks.harness import Row, speedup

BATCH, CONTEXT, STEPS = 8, 2048, 9


def decoder(model: Any, attention: str, is_static: bool) -> Callable[[], torch.Tensor]:
    """Its cache starts full of random keys. Half of the rows are padded a little, as in a real batch."""
    import transformers

    config, values = model.config, torch.Generator().manual_seed(0)
    longest = CONTEXT + 4 * STEPS
    cache = (
        transformers.StaticCache(config, longest) if is_static else transformers.DynamicCache(config=config)
    )
    for layer in range(config.num_hidden_layers):
        shape = (2, BATCH, config.num_key_value_heads, CONTEXT, config.head_dim)
        cache.update(*torch.randn(shape, generator=values).to(model.dtype), layer)
    mask = torch.arange(longest) >= torch.arange(BATCH)[:, None] % 2 * 16

    def step() -> torch.Tensor:
        config._attn_implementation, seen = attention, int(cache.get_seq_length())
        return model(torch.arange(BATCH)[:, None] + 99, mask[:, : seen + 1], past_key_values=cache).logits

    return step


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
            yield speedup(work, generation.generation_times(steps, STEPS), "sdpa", 1.3)
            yield Row(work, "compiles after a step", tw.cache_info().compiles - compiles, at_most=0)
