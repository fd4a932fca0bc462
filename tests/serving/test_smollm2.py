"""A real checkpoint, from the hub. Without one these skip, unless TILEWRIGHT_REQUIRE_MODEL is set."""

import os
import sys

import pytest
import torch
import transformers

from tests.serving.models import assert_follows, reference_logits, serve, torchrun
from tilewright.cli import main
from tilewright.serving import Engine, ModelError, RequestError
from tilewright.serving.checkpoint import Checkpoint
from tilewright.serving.tokenizer import Tokenizer

TEXT = (
    "The keeper of the lighthouse wrote down the weather every morning, and in forty years he missed only one day. "
    "Ships passed with grain, coal and timber. In 1912 a storm took the roof, so he moved the books to the cellar, "
    "where his daughter found them and began to count the days of fog. She learned that "
)


@pytest.fixture(scope="module")
def folder():
    try:
        return str(Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder)
    except ModelError as error:
        if os.environ.get("TILEWRIGHT_REQUIRE_MODEL"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def engine(folder):
    return Engine.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def prompts_of(engine, count):
    tokens = engine.tokenizer.encode(TEXT * 12)
    return [tokens[3 * k : 3 * k + round(1.4**k)] for k in range(count)]


@pytest.mark.parametrize(("count", "new"), [(10, 6), pytest.param(20, 32, marks=pytest.mark.sweep)])
def test_greedy_tokens_are_the_references(engine, model, count, new):
    prompts = prompts_of(engine, count)
    assert_follows(model, serve(engine, prompts, new))
    assert_follows(model, [serve(engine, [prompt], new)[0] for prompt in prompts[:: 1 if count == 20 else 4]])


@pytest.mark.sweep
def test_bfloat16_is_as_close_as_the_references(folder, engine, model):
    narrow = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    requests = serve(Engine.from_pretrained(folder, dtype="bfloat16"), prompts_of(engine, 11)[4::3], 8)
    exact, theirs = (torch.cat([reference_logits(m, r) for r in requests]) for m in (model, narrow))
    ours = torch.stack([row for request in requests for row in request.logits])
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_the_chat_template(folder):
    ours, theirs = Tokenizer(Checkpoint(folder).folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": role, "content": f"{role} é"} for role in ("system", "user", "assistant", "user")]
    for given in (messages, messages[1:2]):
        assert ours.chat(given) == theirs.apply_chat_template(given, add_generation_prompt=True)["input_ids"]
    for bad, message in (("", "empty"), (["hello"], "role, and content"), ("\ud800", "not valid Unicode")):
        with pytest.raises(RequestError, match=message):
            ours.chat(bad)


def test_streamed_text_has_whole_characters(engine):
    text = "naïve 🦀🦀 日本語 , done"
    pieces = list(engine.tokenizer.decode_stream(engine.tokenizer.encode(text)))
    assert "".join(pieces) == text and len(pieces) > 5
    assert ["".join(engine.stream("One, two, three,", 4))] == engine.generate(["One, two, three,"], 4)


def test_the_command(folder, capsys):
    assert main(["generate", folder, "What is the capital of France?", "", "-n", "20"]) == 2
    output = capsys.readouterr()
    assert "Paris" in output.out and "prompt 2: the prompt is empty" in output.err and "Matmuls" in output.err
    assert main(["generate", folder, "1, 2, 3, 4,", "--raw", "-n", "3"]) == 0
    assert capsys.readouterr().out == " 5,\n"


@pytest.mark.sweep
def test_the_command_under_torchrun(folder, capsys):
    command = [
        "generate",
        folder,
        "Why is the sky blue?",
        "-n",
        "24",
        "--dtype",
        "float32",
        "--device",
        "cpu",
    ]
    assert main(command) == 0
    assert torchrun(3, "tilewright", *command) == capsys.readouterr().out
    assert torchrun(3, "tests.serving.ranks", folder).count("agrees") == 3


def test_the_demo_ends_with_text(folder, capsys):
    assert main(["demo", "--model", folder]) == 0 and "scatter" in capsys.readouterr().out


def test_the_demo_says_why_there_is_no_text(tmp_path, capsys, monkeypatch):
    assert main(["demo", "--model", str(tmp_path / "absent")]) == 0
    output = capsys.readouterr().out
    assert "agrees" in output and "Skipped" in output and "is not a folder" in output
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert main(["generate", str(tmp_path), "hello"]) == 2
    assert "pip install '.[serve]'" in capsys.readouterr().err
