"""What each rank checks: torchrun -m tests.serving.ranks FOLDER ..."""

import sys

import torch
import torch.distributed as dist

import tilewright as tw
from tests.ops.attention_cases import make_case, reference
from tests.serving.models import random_prompts, serve
from tilewright.serving import Engine

# Each request's queries, and its keys on each of three ranks. Some queries' own keys span several ranks.
SPLITS = [(1, (9, 4, 7)), (6, (8, 4, 2)), (5, (0, 8, 0)), (9, (4, 0, 3)), (2, (0, 0, 0)), (0, (4, 4, 1))]


def check_engine(folder):
    alone, shared = (
        Engine.from_pretrained(folder, num_pages=6, max_step_tokens=24, tensor_parallel=parallel)
        for parallel in (False, True)
    )
    assert shared.weight_bytes < alone.weight_bytes
    prompts = random_prompts(3, 40, 17, 30)
    for one, many in zip(serve(alone, prompts, 6), serve(shared, prompts, 6)):
        assert one.output == many.output
        torch.testing.assert_close(one.logits, many.logits, atol=1e-3, rtol=0)
    unseeded = shared.generate(prompts, 3, temperature=2, stop_tokens=())
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, unseeded)
    assert all(tokens == unseeded for tokens in everyones)


def check_attention():
    rank, whole = dist.get_rank(), make_case([(queries, sum(parts)) for queries, parts in SPLITS])
    own = make_case([(queries, parts[rank]) for queries, parts in SPLITS])
    for b, (_, parts) in enumerate(SPLITS):
        slots = tuple(index[sum(parts[:rank]) : sum(parts[: rank + 1])] for index in whole.slots(b))
        own.k_cache[own.slots(b)], own.v_cache[own.slots(b)] = whole.k_cache[slots], whole.v_cache[slots]
    for options in ({}, {"causal": False}, {"sinks": torch.arange(4.0), "softcap": 3.0, "sm_scale": 0.5}):
        found = tw.ops.sharded_attention(whole.q, *own.layer[1:], *own.batch, return_lse=True, **options)
        torch.testing.assert_close(found, tuple(x.float() for x in reference(whole, **options)))
        torch.testing.assert_close(found[0], tw.ops.paged_attention(*whole.layer, *whole.batch, **options))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        check_engine(folder)
    check_attention()
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
