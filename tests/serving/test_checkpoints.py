import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.serving.models import SIZES, assert_follows, random_prompts, reference_logits, save_model, serve
from tilewright.serving import Engine, ModelError
from tilewright.serving.checkpoint import Checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
WINDOWS = ["full_attention", "sliding_attention"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "model")


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True},
        {"shard_size": "30KB"},
        {"family": "Qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {"family": "Mistral", "sliding_window": 9},
        {"family": "Qwen3", "rope_parameters": YARN},
        {"family": "Qwen3Moe", "mlp_only_layers": [0], "norm_topk_prob": True, **EXPERTS},
        {"family": "Gemma3Text", "sliding_window": 4, "layer_types": WINDOWS, "final_logit_softcapping": 3.0},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ],
    ids=lambda variant: "-".join(variant),
)
def test_variants(tmp_path, device, variant):
    model = save_model(tmp_path, **variant)
    engine = Engine.from_pretrained(tmp_path, device, num_pages=16)
    assert_follows(model, serve(engine, random_prompts(3, 70), 6) + serve(engine, random_prompts(5), 3))


def test_windows_by_layer_and_a_stretched_context(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model = save_model(tmp_path, "Ministral", sliding_window=4, layer_types=WINDOWS, rope_parameters=rope)
    edit_config(
        tmp_path, model_type="mistral", architectures=["MistralForCausalLM"], max_position_embeddings=32
    )
    assert_follows(model, serve(Engine.from_pretrained(tmp_path), random_prompts(47), 3))


def test_experts_in_two_tensors(tmp_path):
    model = save_model(tmp_path, "Qwen3Moe", **EXPERTS)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_follows(model, serve(Engine.from_pretrained(tmp_path), random_prompts(20), 3))


def test_a_stored_head_wins_over_tying(tiny, folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_follows(tiny[1], serve(Engine.from_pretrained(folder), random_prompts(5), 3))


def test_a_nan_is_refused(tiny, folder):
    tensors = {name: x.clone() for name, x in tiny[1].state_dict().items()}
    tensors["model.layers.1.mlp.up_proj.weight"][7, 3] = torch.nan
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"up_proj\.weight holds a NaN"):
        Engine.from_pretrained(folder)


def test_an_overflow_is_not_silent(tiny, folder):
    tensors = {name: x * 1e30 if "mlp" in name else x.clone() for name, x in tiny[1].state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.warns(UserWarning, match="the logits are NaN"):
        Engine.from_pretrained(folder).generate([[1, 2]], 2)


@pytest.mark.parametrize(
    ("options", "error"), [({"quantize": "int8"}, 0.05), ({"quantize": "int4", "kv_dtype": "float8"}, 0.5)]
)
def test_narrow_weights_and_caches_stay_close(tiny, device, options, error):
    engine = Engine.from_pretrained(tiny[0], device, num_pages=16, **options)
    for request in serve(engine, random_prompts(3, 70), 6):
        wanted = reference_logits(tiny[1], request)
        assert 1e-3 < (torch.stack(request.logits).cpu() - wanted).norm() / wanted.norm() < error


def test_the_older_spelling_of_rope_scaling(tmp_path):
    model, scaling = save_model(tmp_path, rope_parameters=LLAMA3), dict(LLAMA3)
    edit_config(tmp_path, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert_follows(model, serve(Engine.from_pretrained(tmp_path), random_prompts(70), 4))


def test_tensors_are_read_in_pieces(tiny, monkeypatch, capsys):
    monkeypatch.setattr("tilewright.serving.checkpoint._PIECE", 1000)
    engine = Engine.from_pretrained(tiny[0], dtype="auto", progress=True)
    assert_follows(tiny[1], serve(engine, random_prompts(9), 4))
    assert "Loading weights" in capsys.readouterr().err


def test_the_checkpoints_stop_tokens_end_a_request(folder):
    (tokens,) = Engine.from_pretrained(folder).generate([[1, 2]], 8)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    assert Engine.from_pretrained(folder).generate([[1, 2]], 8) == [tokens[: tokens.index(tokens[2]) + 1]]


def test_random_weights(tiny):
    with torch.inference_mode():
        engine = Engine.from_config(tiny[1].config)
    assert engine.generate([[1, 2]], 5) == Engine.from_config(SIZES).generate([[1, 2]], 5)
    with pytest.raises(ModelError, match="no tokenizer"):
        engine.generate(["text"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "unsupported architecture GPT2LMHeadModel",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"hidden_act": "gelu"}, "unsupported activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "unsupported RoPE scaling 'dynamic'"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"is_causal": False}, "is_causal"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"num_hidden_layers": 1}, "hold model.layers.1.input_layernorm.weight"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": "x"}, "cannot read"),
        ({"architectures": 5}, "architectures must be a list"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "no multiple"),
        ({"intermediate_size": 64}, r"gate_proj.weight has the shape \(72, 48\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_unsupported_configs(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        Engine.from_pretrained(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_off_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut off or damaged"):
        Engine.from_pretrained(folder)


def test_missing_things(folder):
    for options, message in (({"dtype": "int8"}, "dtype must be"), ({"device": "tpu"}, "device must be")):
        with pytest.raises(ModelError, match=message):
            Engine.from_pretrained(folder, **options)
    with pytest.raises(ModelError, match="is not a folder"):
        Engine.from_pretrained(folder / "absent")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="merge the adapter"):
        Engine.from_pretrained(folder)
    (folder / "adapter_config.json").unlink()
    for name, message in (("model.safetensors", "is missing"), ("config.json", "has no config")):
        (folder / name).unlink()
        with pytest.raises(ModelError, match=message):
            Engine.from_pretrained(folder)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_narrow_matrices_differ_from_widened_ones_only_in_the_order_of_sums(tmp_path, stored):
    model = save_model(tmp_path / "unrounded", attention_bias=True)
    model.to(stored).save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    narrow, wide = (Engine.from_pretrained(tmp_path / name) for name in ("narrow", "wide"))
    edit_config(tmp_path / "narrow", dtype=None)
    assert Checkpoint(tmp_path / "narrow").dtype == stored
    assert narrow.weight_bytes < 0.6 * wide.weight_bytes
    for ours, theirs in zip(*(serve(engine, random_prompts(3, 70), 4) for engine in (narrow, wide))):
        torch.testing.assert_close(ours.logits, theirs.logits, atol=5e-6, rtol=0)


def test_tied_embeddings_under_the_heads_name(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    tensors = {name: x for name, x in model.state_dict().items() if "embed_tokens" not in name}
    safetensors.torch.save_file(tensors, tmp_path / "model" / "model.safetensors")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_follows(model, serve(Engine.from_pretrained("~/model"), random_prompts(5), 3))
