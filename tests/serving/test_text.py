"""Text, stop strings, and the options that read a step's logits."""

import random

import pytest
import torch
import transformers

from tests.serving.models import finish
from tilewright.serving import RequestError


def test_characters_spelt_in_bytes(talker):
    tokenizer, chance = talker[0].tokenizer, random.Random(0)
    texts = ["".join(chance.choices("ab c日本가é🦀", k=chance.randrange(8))) for _ in range(200)]
    for prompt, answer in [("ab日本", "가c"), *zip(texts[::2], texts[1::2])]:
        assert "".join(tokenizer.decode_stream(tokenizer.encode(answer), tokenizer.encode(prompt))) == answer


def test_stop_strings(talker):
    engine, tokenizer = talker[0], talker[0].tokenizer
    for stop, wanted in [(["c日"], "ab"), (["bc", "abc日x"], "a"), (["d!"], "abc日d"), (["b"], "a")]:
        assert "".join(tokenizer.decode_stream(tokenizer.encode("abc日d"), stop=stop)) == wanted
    (text,) = engine.generate(["hello"], 60, stop_tokens=())
    stop = [c for c in text if c.isascii()][2]
    assert (
        engine.generate(["hello"], 60, stop=[stop])
        == ["".join(engine.stream("hello", 60, stop=stop))]
        == [text.partition(stop)[0]]
    )
    (request,) = finish(engine, [engine.submit("hello", 60, stop=[stop])])
    assert request.finish_reason == "stop" and len(request.output) < 60


def test_templates_and_the_tokenizer_s_end_token(talker):
    engine, tools = talker[0], [{"name": "add"}]
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [{"name": "add"}]}]
    text = engine.tokenizer.decode(engine.tokenizer.chat(messages, tools, mood="calm"))
    assert text == f"user: hiassistant: {tools}{tools}calmassistant:" and engine.stop_tokens == {354}
    with pytest.raises(RequestError, match="chat_template is no argument"):
        engine.tokenizer.chat("hi", chat_template="x")


def test_penalties_and_logprobs(talker):
    options = {"presence_penalty": 0.4, "frequency_penalty": -0.7, "repetition_penalty": 1.3, "logprobs": 3}
    (request,) = finish(
        talker[0], [talker[0].submit([5, 9, 5], 24, keep_logits=True, stop_tokens=(), **options)]
    )
    repeat = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for k, (token, logits, found) in enumerate(
        zip(request.output, request.logits, request.logprobs, strict=True)
    ):
        counts = torch.bincount(torch.tensor(request.output[:k], dtype=torch.long), minlength=355)
        scores = repeat(torch.tensor([request.tokens[: 3 + k]]), logits[None].clone())[0]
        assert token == (scores - 0.4 * (counts > 0) + 0.7 * counts).argmax()
        wanted = {t: float(logits.log_softmax(0)[t]) for t in (token, *logits.topk(3).indices.tolist())}
        assert found == pytest.approx(wanted, abs=1e-5)
    assert len(set(request.output)) < 24


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(4, 1.0, 0.0), (None, 1.0, 0.3), (9, 0.6, 0.05), (1, 0.5, 1.0)]
)
def test_which_tokens_can_be_drawn(talker, top_k, top_p, min_p):
    engine, model = talker
    scores = model(torch.tensor([[7]])).logits[0] / 0.8
    warpers = (
        transformers.TopKLogitsWarper(top_k or 999),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    )
    for warper in warpers:
        scores = warper(None, scores)
    options = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    requests = finish(engine, [engine.submit([7], 1, seed=seed, **options) for seed in range(600)])
    shares = torch.bincount(torch.tensor([request.output[0] for request in requests]), minlength=355) / 600
    assert (
        torch.equal(shares > 0, scores[0].isfinite()) and (shares - scores[0].softmax(0)).abs().max() < 0.07
    )
