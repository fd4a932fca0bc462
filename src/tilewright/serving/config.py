"""The shape of a Llama-family model, read from its config.json."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.serving.errors import ModelError

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM"}
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int
    norm_eps: float
    rope: Mapping[str, Any]
    window: int | None
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Any) -> ModelConfig:
        """Takes the contents of config.json, or a transformers config."""
        if isinstance(config, cls):
            return config
        given = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(given, Mapping):
            raise ModelError(
                f"a config must be a dict or a transformers config, not a {type(config).__name__}"
            )
        for name, kind in (("architectures", list), ("rope_scaling", dict), ("rope_parameters", dict)):
            if not isinstance(given.get(name) or kind(), kind):
                raise ModelError(f"the config's {name} must be a {kind.__name__}, not {given[name]!r}")
        family = _family(given)
        hidden, heads = _number(given, "hidden_size"), _number(given, "num_attention_heads")
        kv_heads = _number(given, "num_key_value_heads", heads)
        head_dim = _number(given, "head_dim", hidden // heads)
        if heads % kv_heads:
            raise ModelError(f"the config's {heads} heads are no multiple of its {kv_heads} KV heads")
        if head_dim % 2 or head_dim > 256:
            raise ModelError(f"the head size must be even and at most 256, not {head_dim}")
        return cls(
            vocab_size=_number(given, "vocab_size"),
            hidden_size=hidden,
            mlp_size=_number(given, "intermediate_size"),
            layers=_number(given, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_length=_number(given, "max_position_embeddings", 2048),
            norm_eps=_number(given, "rms_norm_eps", 1e-6, float),
            rope=_rope(given),
            window=_window(given, family),
            tied_embeddings=bool(given.get("tie_word_embeddings")),
            qkv_bias=family == "qwen2" or (family == "llama" and bool(given.get("attention_bias"))),
            output_bias=family == "llama" and bool(given.get("attention_bias")),
            mlp_bias=family == "llama" and bool(given.get("mlp_bias")),
        )

    def shard(self, ranks: int) -> ModelConfig:
        """What each of these many ranks holds. A KV head is repeated when there are more ranks than those."""
        if self.heads % ranks or self.mlp_size % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise ModelError(
                f"{self.heads} heads, {self.kv_heads} KV heads and an MLP of {self.mlp_size} "
                f"do not divide among {ranks} ranks"
            )
        kv_heads = max(self.kv_heads // ranks, 1)
        return replace(self, heads=self.heads // ranks, kv_heads=kv_heads, mlp_size=self.mlp_size // ranks)

    def rotary_tables(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, [length, head_dim / 2]. The angles are rounded to float32, as they were in training."""
        rope = self.rope
        speeds = 1 / rope["rope_theta"] ** (torch.arange(0, self.head_dim, 2).float() / self.head_dim)
        if rope["rope_type"] == "linear":
            speeds /= rope["factor"]
        elif rope["rope_type"] == "llama3":  # only the features that turn slowly are slowed further
            turns = speeds * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            speeds *= kept + (1 - kept) / rope["factor"]
        angles = torch.outer(torch.arange(length).float(), speeds)
        return angles.cos(), angles.sin()


def _number(config: Mapping[str, Any], name: str, default: Any = None, kind: Any = int) -> Any:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise ModelError(f"the config has no {name}")
    if isinstance(value, bool) or not isinstance(value, int | kind) or not value > 0:
        raise ModelError(f"the config's {name} must be a positive {kind.__name__}, not {value!r}")
    return value


def _family(config: Mapping[str, Any]) -> str:
    family, names = str(config.get("model_type", "llama")), config.get("architectures") or ()
    if family not in _ARCHITECTURES or (names and _ARCHITECTURES[family] not in names):
        raise ModelError(
            f"unsupported architecture {', '.join(map(str, names)) or family} (model_type '{family}'); "
            f"the engine runs {', '.join(_ARCHITECTURES.values())}"
        )
    if config.get("quantization_config"):
        raise ModelError("quantised checkpoints are not supported")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"unsupported activation '{activation}'; the engine runs SwiGLU models")
    return family


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; earlier versions write `rope_theta` and `rope_scaling`."""
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in _ROPE_FIELDS:
        raise ModelError(f"unsupported RoPE scaling '{kind}'; the engine has {', '.join(_ROPE_FIELDS)}")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ModelError("a partial_rotary_factor is not supported")
    fields = {name: _number(rope, name, kind=float) for name in _ROPE_FIELDS[kind]}
    return {"rope_type": kind, "rope_theta": _number(rope, "rope_theta", 10000.0, float), **fields}


def _window(config: Mapping[str, Any], family: str) -> int | None:
    if family == "mistral" and config.get("sliding_window", 4096) is not None:
        return int(_number(config, "sliding_window", 4096))
    if family == "qwen2" and config.get("use_sliding_window"):
        raise ModelError("Qwen2's use_sliding_window is not supported")
    return None
