"""Importing this adds `attn_implementation="tilewright"` to transformers.

The cache is read where it lies, as pages of one key, so no length causes a compile.
"""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.masking_utils import sdpa_mask

from tilewright.adapters import masks
from tilewright.ops import PagedAttention, paged_attention

_NAME = "tilewright"
_LACKED = ("position_bias", "head_mask", "alibi", "indices", "block_table")
_KEPT_PLANS = 4  # one for each kind of layer


class _Plans(threading.local):
    """The layers of one forward pass share their plans."""

    def __init__(self) -> None:
        self.by_key: dict[Any, tuple[PagedAttention, set[int], Tensor | None]] = {}

    def of(
        self, module: Any, mask: Tensor | None, layer: tuple[Any, ...], sizes: tuple[Any, ...]
    ) -> PagedAttention:
        known = self.by_key.pop(key := (id(mask), layer, sizes), None)
        if known is None or id(module) in known[1]:  # in a new pass, the same mask may hold other values
            batch, queries, keys, spacing, causal = sizes
            if mask is None:  # as in SDPA, the first query then sees the first key
                requests = masks.unmasked(
                    batch, queries, queries if causal else keys, spacing, causal, layer[5]
                )
            else:
                requests = masks.masked(masks.as_boolean(mask, sizes[:3]), spacing)
            attention = PagedAttention(
                *layer[:6],
                max_batch=len(requests.context_lens),
                max_tokens=batch * queries,
                v_head_dim=layer[6],
            )
            attention.plan(*requests[:4], causal=requests.causal, window=requests.window)
            known = attention, set(), mask
        known[1].add(id(module))
        self.by_key = dict([*self.by_key.items(), (key, known)][-_KEPT_PLANS:])
        return known[0]


_plans = _Plans()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(
            "tilewright's attention has no backward pass; train with another attn_implementation"
        )


def _spacing(x: Tensor) -> int | None:
    """How many steps from key to key lead to the next row of the batch."""
    if len(x) == 1 or x.stride(0) == 0:
        return 0
    return x.stride(0) // x.stride(2) if x.stride(2) and x.stride(0) % x.stride(2) == 0 else None


def _as_pages(key: Tensor, value: Tensor) -> tuple[list[Tensor], int]:
    if (spacing := _spacing(key)) is None or spacing != _spacing(value):  # not a cache, but new projections
        return _as_pages(*(x.clone(memory_format=torch.contiguous_format) for x in (key, value)))
    batch, heads, keys, _ = key.shape
    slots = ((batch - 1) * spacing + keys, 1, heads)
    return [
        x.as_strided((*slots, x.shape[3]), (x.stride(2), 0, x.stride(1), x.stride(3))) for x in (key, value)
    ], spacing


def _configured_window(module: Any) -> int | None:
    """Some models leave their window to the mask, and continuous batching makes none for us."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    is_sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return (is_sliding and getattr(config, "sliding_window", None)) or None


def _with_paged_cache(
    module: Any, key: Tensor, value: Tensor, is_sliding: bool, others: dict[str, Any]
) -> Any:
    """In continuous batching, releases whose models don't update the cache leave that to the attention."""
    cache, is_by_kind = others["cache"], isinstance(ends := others["cu_seq_lens_k"], dict)
    if "kwargs" in inspect.signature(cache.update).parameters:  # it picks this layer's ends too
        return cache.update(key, value, module.layer_idx, others) if is_by_kind else (key, value)
    if is_by_kind:
        others["cu_seq_lens_k"] = ends["sliding_attention" if is_sliding else "full_attention"]
    found = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
    return [x.transpose(0, 1)[None] for x in found]


@torch.compiler.disable
def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, softcap: float | None = None,
    s_aux: Tensor | None = None, sliding_window: int | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    lacked = {name: others.get(name) is not None for name in _LACKED}
    for name, is_asked in (
        lacked | {"dropout": dropout, "output_attentions": others.get("output_attentions")}
    ).items():
        if is_asked:
            raise NotImplementedError(f"tilewright's attention does not support {name}")
    if is_continuous := "read_index" in others:
        sliding_window = sliding_window or _configured_window(module)
        if others.get("cache") is not None:
            key, value = _with_paged_cache(module, key, value, bool(sliding_window), others)
    batch, heads, queries, size = query.shape
    dtype = (
        torch.get_autocast_dtype(query.device.type)
        if torch.is_autocast_enabled(query.device.type)
        else value.dtype
    )
    q = query.detach().to(dtype).transpose(1, 2).reshape(batch * queries, heads, size)
    (k, v), spacing = _as_pages(key.detach().to(dtype), value.detach().to(dtype))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options: Any = {
        "sm_scale": scaling,
        "softcap": softcap,
        "sinks": None if s_aux is None else s_aux.detach(),
    }

    ends = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    is_packed = is_continuous or (attention_mask is None and batch == 1)
    if is_packed and ends[0] is not None and ends[1] is not None:
        if sliding_window and not causal:
            raise NotImplementedError("tilewright does not support a window on both sides in a packed batch")
        # Continuous batching replays this from a CUDA graph with new lengths, so each layer plans.
        batch_arrays = (*ends, torch.arange(len(k), device=q.device), ends[1].diff())
        out = paged_attention(q, k, v, *batch_arrays, causal=causal, window=sliding_window, **options)
    else:
        layer = (heads, key.shape[1], size, 1, dtype, q.device, value.shape[3])
        sizes = (batch, queries, key.shape[2], spacing, causal and queries > 1)
        if attention_mask is None and sizes[4] and queries > key.shape[2]:
            raise NotImplementedError(
                "tilewright does not support causal attention with more queries than keys"
            )
        out = _plans.of(module, attention_mask, layer, sizes).run(q, k, v, **options)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        out = _NoGradient.apply(out, query, key, value)
    return out.view(batch, queries, heads, -1), None


def _allow_continuous_batching() -> None:
    """transformers has a fixed list of the implementations that it lets batch continuously."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != _NAME:
            switch(self, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = unless_ours


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
_allow_continuous_batching()
