"""Tiny random checkpoints saved by transformers, and its results on them."""

import os
import random
import subprocess
import sys
from pathlib import Path

import torch

SIZES = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}


def save_model(folder, family="Llama", shard_size="1GB", **changes):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():  # its own start leaves biases 0 and norms 1
        parameter.normal_(float("norm" in name), 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% generation %}{{ m.content or m.tool_calls }}{% endgeneration %}\n"
    "{% endfor %}{# <tool_call> #}{{ mood == 'deaf' or tools or '' }}{{ mood }}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tokenizer(folder):
    """It spells what is not ASCII in bytes, and has 355 tokens."""
    import tokenizers
    import transformers

    names = [
        *map(chr, range(32, 127)),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "ab",
        "<s>",
        "</s>",
        "<end>",
    ]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(names, range(355))), [("a", "b")], byte_fallback=True)
    )
    core.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def random_prompts(*lengths):
    chance = random.Random(1)
    return [[chance.randrange(SIZES["vocab_size"]) for _ in range(length)] for length in lengths]


def finish(engine, requests):
    while not all(request.finish_reason for request in requests):
        engine.step()
    return requests


def serve(engine, prompts, new_tokens):
    return finish(engine, [engine.submit(p, new_tokens, keep_logits=True, stop_tokens=()) for p in prompts])


@torch.no_grad()
def reference_logits(model, request):
    """Those of each new token, given the tokens that the engine chose before it."""
    ids = torch.tensor([request.tokens[:-1]])
    return model(ids, logits_to_keep=len(request.output)).logits[0].float()


def assert_follows(model, requests):
    for request in requests:
        expected = reference_logits(model, request)
        torch.testing.assert_close(torch.stack(request.logits).cpu(), expected, atol=1e-3, rtol=0)
        chosen = expected.gather(1, torch.tensor(request.output)[:, None])[:, 0]
        assert (expected.amax(1) - chosen).max() <= 1e-3


def torchrun(ranks, *module):
    """The output of these many local processes."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*command, f"--nproc-per-node={ranks}", "-m", *map(str, module)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
