"""How each family of models differs from Llama."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    settings: tuple[str, ...] = ()  # those that it follows, beyond every family's
    qkv_bias: bool = False
    head_norms: bool = False  # on queries and keys
    is_gemma: bool = (
        False  # GELU, scaled embeddings, norms that weigh by 1 + w, and a norm after each block too
    )


_WINDOWS = ("sliding_window", "layer_types")
_QWEN_WINDOWS = (*_WINDOWS, "use_sliding_window", "max_window_layers")
_EXPERTS = (
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("decoder_sparse_step", "mlp_only_layers"),
)

FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), ("attention_bias", "mlp_bias")),
    "mistral": Family(("MistralForCausalLM",), _WINDOWS),
    "ministral": Family(("MinistralForCausalLM", "MistralForCausalLM"), _WINDOWS),
    "qwen2": Family(("Qwen2ForCausalLM",), _QWEN_WINDOWS, qkv_bias=True),
    "qwen3": Family(("Qwen3ForCausalLM",), ("attention_bias", *_QWEN_WINDOWS), head_norms=True),
    "qwen3_moe": Family(
        ("Qwen3MoeForCausalLM",),
        ("attention_bias", "sliding_window", "use_sliding_window", *_EXPERTS),
        head_norms=True,
    ),
    "gemma3_text": Family(
        ("Gemma3ForCausalLM",),
        ("attention_bias", "query_pre_attn_scalar", "final_logit_softcapping", *_WINDOWS),
        head_norms=True,
        is_gemma=True,
    ),
}

EVERY_FAMILY = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters"),
    *("tie_word_embeddings", "hidden_act", "hidden_activation"),
)
WITHOUT_EFFECT = (
    *("initializer_range", "use_cache", "attention_dropout", "pretraining_tp", "output_router_logits"),
    *("router_aux_loss_coef", "pad_token_id", "bos_token_id", "eos_token_id", "model_type"),
)
