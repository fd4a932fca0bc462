"""How far quantised SmolLM2 is from float32, beside llama.cpp's formats. It needs what `cpu_llama_cpp` does."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import torch

from benchmarks.cpu_llama_cpp import PAIRS, PROMPT, Ours, Theirs, models
from benchmarks.harness import Row

PASSAGES = 4


def divergence(side: Ours | Theirs, passages: list[list[int]], exact: list[torch.Tensor]) -> float:
    """Kullback and Leibler's, averaged over every position, in thousandths of a nat."""
    found = (torch.from_numpy(side.logits(tokens)).log_softmax(1) for tokens in passages)
    return 1000 * statistics.mean(float((p.exp() * (p - q)).sum(1).mean()) for p, q in zip(exact, found))


def run() -> Iterator[Row]:
    import transformers

    for name, folder, tokens in models():
        passages = [tokens[k * PROMPT : (k + 1) * PROMPT] for k in range(PASSAGES)]
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(
            False
        )
        exact = [model(torch.tensor([passage])).logits[0].log_softmax(1) for passage in passages]
        for quantize, kind, _ in PAIRS[1:]:
            sides = Ours(name, quantize), Theirs(folder / f"{kind}.gguf")
            own, peer = (divergence(side, passages, exact) for side in sides)
            yield Row(
                f"{folder.name}, {quantize}: KL divergence, beside {kind}", "nats/1000", own, at_most=peer
            )
