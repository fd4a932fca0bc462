import pytest
import torch
import transformers

import tilewright as tw
import tilewright.adapters.transformers
from tilewright.adapters import masks

SIZES = {
    "vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "initializer_range": 0.2,
}  # fmt: skip


DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def model_of(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def both(model, call):
    wanted = call()
    model.set_attn_implementation("tilewright")
    return call(), wanted


@DEVICES
@pytest.mark.parametrize(
    ("kind", "settings", "cache"),
    [
        ("llama", {}, None),
        ("llama", {}, "static"),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 2.0}, None),
    ],
)
def test_padded_batches_generate_as_before(kind, settings, cache, device):
    model, ids = model_of(kind, **settings).to(device), torch.randint(2, 99, (3, 11), device=device)
    mask = (torch.arange(11) >= torch.tensor([[0], [4], [10]])).long().to(device)
    options = {
        "attention_mask": mask,
        "cache_implementation": cache,
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, wanted = both(model, lambda: model.generate(ids, max_new_tokens=3, **options))
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=0)
    compiles = tw.cache_info().compiles
    model.generate(ids, max_new_tokens=24, **options)
    assert tw.cache_info().compiles == compiles


@DEVICES
@pytest.mark.parametrize("kind", ["phimoe", "gemma2"])
def test_continuous_batching(device, kind):
    model, prompts = model_of(kind, sliding_window=6), [[5, 6, 7], list(range(2, 40)), [9]]
    wanted = [model.generate(torch.tensor([p]), max_new_tokens=5)[0, len(p) :].tolist() for p in prompts]
    model.to(device).set_attn_implementation("tilewright")
    results = model.generate_batch(
        prompts, transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16), progress_bar=False,
    )  # fmt: skip
    assert [result.generated_tokens for result in results.values()] == wanted


def test_backward_and_biases_are_refused():
    model, ids = model_of("llama"), torch.randint(2, 99, (1, 6))
    found, wanted = both(model, lambda: model(ids).logits)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="no backward"):
        found.sum().backward()
    with pytest.raises(NotImplementedError, match="bias"):
        model(ids, attention_mask=-torch.rand(1, 1, 6, 6))


@pytest.mark.parametrize("seed", range(40))
def test_requests_say_what_the_mask_says(seed):
    torch.manual_seed(seed)
    high = (torch.rand(2, 9, 1) < 0.8).cumsum(1) + seed % 4
    low = torch.maximum(high - 1 - seed % 7, torch.randint(2, (2, 9, 1)) * (seed % 3))
    live = torch.rand(2, 1, 14) < 0.8
    mask = live & (live.cumsum(2) > low) & (live.cumsum(2) <= high)
    starts, pages, slots, lengths, causal, window = masks.masked(mask, 14)
    seen = torch.zeros(18, 28, dtype=torch.bool)
    for start, end, first, length in zip(starts, starts[1:], pages, lengths):
        for query in range(start, end):
            stop = max(length - (end - 1 - query) * causal, 0)
            seen[query, slots[first + max(stop - (window or 99), 0) : first + stop]] = True
    assert torch.equal(seen, torch.block_diag(*mask))


def test_holes_are_refused():
    with pytest.raises(NotImplementedError, match="holes"):
        masks.masked(torch.tensor([[[1, 0, 1], [1, 1, 1]]]).bool(), 3)
