"""The shape of a model, from transformers' reading of its config. What we do not follow is refused."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tilewright.serving.errors import ModelError, reading
from tilewright.serving.families import EVERY_FAMILY, FAMILIES, WITHOUT_EFFECT, Family

_ROPES = ("default", "linear", "llama3", "yarn")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Rope:
    speeds: tuple[float, ...]
    gain: float

    def tables(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, [length, head_dim / 2]. The angles are rounded to float32, as they were in training."""
        angles = torch.outer(torch.arange(length).float(), torch.tensor(self.speeds, dtype=torch.float32))
        return angles.cos() * self.gain, angles.sin() * self.gain


@dataclass(frozen=True)
class LayerKind:
    window: int | None
    rope: Rope
    has_experts: bool


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    normalised: bool


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int
    kinds: tuple[LayerKind, ...]
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int
    norm_eps: float
    score_scale: float
    logit_cap: float | None
    experts: Experts | None
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def window(self) -> int | None:
        """The widest of any layer."""
        windows = [kind.window or 0 for kind in self.kinds]
        return max(windows) if all(windows) else None

    @classmethod
    def read(cls, config: Any) -> ModelConfig:
        """Takes the contents of config.json, or a transformers config."""
        if isinstance(config, cls):
            return config
        if isinstance(config, Mapping):
            config = _parsed({"model_type": "llama", **copy.deepcopy(dict(config))})
        if not isinstance(config, PreTrainedConfig):
            raise ModelError(
                f"a config must be a dict or a transformers config, not a {type(config).__name__}"
            )
        family = family_of(config.model_type, config.architectures)
        _refuse_unfollowed(config, family)
        own = {name: getattr(config, name, None) for name in (*EVERY_FAMILY, *family.settings)}
        vocab_size, hidden, mlp_size, layers, heads = (_number(own, name) for name in _SIZES)
        kv_heads, head_dim = (
            _number(own, "num_key_value_heads", heads),
            _number(own, "head_dim", hidden // heads),
        )
        if heads % kv_heads:
            raise ModelError(f"the config's {heads} heads are no multiple of its {kv_heads} KV heads")
        if head_dim % 2 or head_dim > 256:
            raise ModelError(f"the head size must be even and at most 256, not {head_dim}")
        kinds, reach = _kinds(config, own, layers, head_dim)
        cap = "final_logit_softcapping"
        return cls(
            family, vocab_size, hidden, mlp_size, kinds, heads, kv_heads, head_dim, reach,
            norm_eps=_number(own, "rms_norm_eps", kind=float),
            score_scale=_number(own, "query_pre_attn_scalar", head_dim, float) ** -0.5,
            logit_cap=None if own.get(cap) is None else _number(own, cap, kind=float),
            experts=_experts(own) if any(kind.has_experts for kind in kinds) else None,
            tied_embeddings=bool(own["tie_word_embeddings"]),
            qkv_bias=family.qkv_bias or bool(own.get("attention_bias")),
            output_bias=bool(own.get("attention_bias")),
            mlp_bias=bool(own.get("mlp_bias")),
        )  # fmt: skip

    def shard(self, ranks: int) -> ModelConfig:
        """What each of these many ranks holds. A KV head is repeated when there are more ranks than those."""
        widths = [self.mlp_size, *([self.experts.width] if self.experts else [])]
        if any(n % ranks for n in (self.heads, *widths)) or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise ModelError(
                f"{self.heads} heads, {self.kv_heads} KV heads and an MLP of {' or '.join(map(str, widths))} "
                f"do not divide among {ranks} ranks"
            )
        return replace(
            self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1), mlp_size=self.mlp_size // ranks,
            experts=self.experts and replace(self.experts, width=self.experts.width // ranks),
        )  # fmt: skip


def _number(config: Mapping[str, Any], name: str, default: Any = None, kind: Any = int) -> Any:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise ModelError(f"the config has no {name}")
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < float("inf"):
        raise ModelError(f"the config's {name} must be a positive {kind.__name__}, not {value!r}")
    return value


def family_of(model_type: Any, architectures: Any) -> Family:
    if not isinstance(names := architectures or [], list):
        raise ModelError(f"the config's architectures must be a list, not {names!r}")
    family = FAMILIES.get(str(model_type))
    if family is None or (names and not any(name in family.architectures for name in names)):
        raise ModelError(
            f"unsupported architecture {', '.join(map(str, names)) or model_type} (model_type '{model_type}'). The "
            f"engine runs {', '.join(known.architectures[0] for known in FAMILIES.values())}. For any other, import "
            "tilewright.adapters.transformers and load it in transformers with attn_implementation='tilewright'"
        )
    return family


def _parsed(given: dict[str, Any]) -> PreTrainedConfig:
    family_of(given["model_type"], given.get("architectures"))
    for name in _SIZES:  # transformers would take those of a 7B model
        _number(given, name)
    with reading("the config"):
        return AutoConfig.for_model(**given)


def _refuse_unfollowed(config: PreTrainedConfig, family: Family) -> None:
    if getattr(config, "quantization_config", None):
        raise ModelError(
            "quantised checkpoints (quantization_config) are not supported; use quantize= on the original"
        )
    name, activations = (
        ("hidden_activation", ["gelu_pytorch_tanh", "gelu_new"])
        if family.is_gemma
        else ("hidden_act", ["silu", "swish"])
    )
    if (activation := getattr(config, name)) not in activations:
        raise ModelError(f"unsupported activation '{activation}' in {name}; this family has {activations[0]}")
    known = {*EVERY_FAMILY, *family.settings, *WITHOUT_EFFECT, *PreTrainedConfig().to_dict()}
    usual = {"is_causal": True, "attention_chunk_size": None, "is_heterogeneous": False} | type(
        config
    )().to_dict()
    for name, value in usual.items():
        if (
            name not in known
            and name[0] != "_"
            and (given := getattr(config, name, None)) not in (None, value)
        ):
            raise ModelError(f"the config's {name}={given!r} is not supported")


def _kinds(
    config: PreTrainedConfig, own: Mapping[str, Any], layers: int, head_dim: int
) -> tuple[tuple[LayerKind, ...], int]:
    """Of each layer, and the longest context."""
    names = own.get("layer_types") or [_FULL if own.get("sliding_window") is None else _SLIDING] * layers
    if len(names) != layers or set(names) - {_FULL, _SLIDING}:
        raise ModelError(f"the config's layer_types must be {layers} of {_FULL} and {_SLIDING}, not {names}")
    ropes = {name: _rope(config, name, head_dim) for name in set(names)}
    step = _number(own, "decoder_sparse_step", 1)
    kinds = tuple(
        LayerKind(
            _number(own, "sliding_window") if name == _SLIDING else None,
            ropes[name][0],
            bool(own.get("num_experts")) and (k + 1) % step == 0 and k not in own["mlp_only_layers"],
        )
        for k, name in enumerate(names)
    )
    return kinds, max(reach for _, reach in ropes.values())


def _rope(config: Any, layer_type: str, head_dim: int) -> tuple[Rope, int]:
    """And the context that it is stretched to."""
    is_by_layer = layer_type in config.rope_parameters
    own = config.rope_parameters[layer_type] if is_by_layer else config.rope_parameters
    kind, reach = own.get("rope_type", "default"), _number(vars(config), "max_position_embeddings")
    if kind not in _ROPES:
        raise ModelError(f"unsupported RoPE scaling '{kind}'; the engine has {', '.join(_ROPES)}")
    if own.get("partial_rotary_factor") not in (None, 1):
        raise ModelError("a partial_rotary_factor is not supported")
    speeds, gain = (
        1 / _number(own, "rope_theta", kind=float) ** (torch.arange(0, head_dim, 2).float() / head_dim),
        1.0,
    )
    if kind != "default":
        sized = copy.deepcopy(config)
        sized.head_dim = head_dim
        with reading("the config's RoPE scaling"):
            speeds, gain = ROPE_INIT_FUNCTIONS[kind](sized, layer_type=layer_type if is_by_layer else None)
    if kind in ("linear", "yarn"):
        trained = _number(own, "original_max_position_embeddings", reach)
        reach = max(reach, int(trained * _number(own, "factor", 1, float)))
    if not speeds.isfinite().all():
        raise ModelError(f"the config's RoPE scaling {own} gives speeds that are not finite")
    return Rope(tuple(speeds.tolist()), float(gain)), reach


def _experts(own: Mapping[str, Any]) -> Experts:
    count, chosen = _number(own, "num_experts"), _number(own, "num_experts_per_tok")
    if chosen > count:
        raise ModelError(f"the config's num_experts_per_tok is {chosen}, but it has {count} experts")
    return Experts(count, chosen, _number(own, "moe_intermediate_size"), bool(own["norm_topk_prob"]))
