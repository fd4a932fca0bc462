"""The transformer. It is plain ops on fixed buffers, which a workload records and may fuse."""

from __future__ import annotations

import itertools
from typing import Any

import torch

import tilewright as tw
from tilewright import ops
from tilewright.serving.config import ModelConfig
from tilewright.serving.kernels import added, capped, choose_experts, gather_rows, geglu
from tilewright.serving.limits import Limits
from tilewright.serving.ranks import Ranks
from tilewright.serving.weights import Layer, Mlp, Weights


class Model:
    def __init__(
        self, config: ModelConfig, weights: Weights, limits: Limits, ranks: Ranks, kv_dtype: torch.dtype
    ) -> None:
        self.config, self.weights, self._ranks = config.shard(ranks.count), weights, ranks
        self.dtype, self.device = weights.dtype, weights.norm.device
        own, rows = self.config, limits.max_step_tokens

        def buffer(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device)

        self.kv_pool = buffer(
            own.layers, 2, limits.num_pages + 1, limits.page_size, own.kv_heads, own.head_dim, dtype=kv_dtype
        )
        ropes = {kind.rope for kind in own.kinds}
        self._rotary = {
            rope: [x.to(self.device) for x in rope.tables(limits.longest(own) + 1)] for rope in ropes
        }

        def scratch(*shape: int) -> torch.Tensor:
            return tw.scratch((rows, *shape), self.dtype, self.device).data

        self._hidden, self._qkv = (
            buffer(rows, own.hidden_size),
            scratch(own.heads + 2 * own.kv_heads, own.head_dim),
        )
        self._normed, self._change = scratch(own.hidden_size), scratch(own.hidden_size)
        self._attended = buffer(rows, own.heads, own.head_dim).zero_()  # attention leaves padding rows alone
        self._gate_up, self._gated = scratch(2 * own.mlp_size), scratch(own.mlp_size)
        if experts := own.experts:
            choices = (buffer(rows, experts.chosen, dtype=dtype) for dtype in (torch.int32, torch.float32))
            self._routes = (buffer(rows, experts.count), *choices)
        self._scale = (
            float(torch.tensor(own.hidden_size**0.5).to(self.dtype)) if own.family.is_gemma else None
        )
        self._cap = own.logit_cap and torch.full((1,), own.logit_cap, dtype=torch.float32, device=self.device)
        self.logits = buffer(limits.max_batch, own.vocab_size)

    def sample_of_layers(self, in_a_row: int) -> list[Layer]:
        """So many of each kind, which between them launch every kernel."""
        by_kind = {(layer.kind.window, layer.kind.has_experts): layer for layer in self.weights.layers}
        return [layer for layer in by_kind.values() for _ in range(min(in_a_row, self.config.layers))]

    def run_layers(
        self, tokens: Any, positions: Any, slots: Any, attention: Any, layers: list[Layer] | None = None
    ) -> None:
        """`attention` holds this step's plan. `layers` replace the model's."""
        own, eps = self.config, self.config.norm_eps
        buffers = (self._hidden, self._normed, self._qkv, self._attended, self._change)
        hidden, normed, qkv, attended, change = (buffer[: len(tokens)] for buffer in buffers)
        q, k, v = qkv.split([own.heads, own.kv_heads, own.kv_heads], 1)

        gather_rows(self.weights.embeddings, tokens, hidden, self._scale)
        for layer, (k_cache, v_cache) in zip(layers or self.weights.layers, itertools.cycle(self.kv_pool)):
            ops.rms_norm(hidden, layer.attention_norms[0], eps, out=normed)
            layer.qkv(normed, qkv.flatten(1))
            for heads, weight in zip((q, k), layer.head_norms):
                ops.rms_norm(heads, weight, eps, out=heads)
            ops.rope(q, k, positions, *self._rotary[layer.kind.rope])
            ops.write_kv(k, v, k_cache, v_cache, slots)
            window = None if layer.kind.window == own.window else layer.kind.window
            attention.run(q, k_cache, v_cache, sm_scale=own.score_scale, window=window, out=attended)
            layer.output(attended.flatten(1), change)
            self._add(change, layer.attention_norms[1:], hidden)

            ops.rms_norm(hidden, layer.mlp_norms[0], eps, out=normed)
            self._run_mlp(layer.mlp, normed, change)
            self._add(change, layer.mlp_norms[1:], hidden)

    def _run_mlp(self, mlp: Mlp, x: torch.Tensor, out: torch.Tensor) -> None:
        if mlp.router and self.config.experts:
            scores, ids, shares = (buffer[: len(x)] for buffer in self._routes)
            mlp.router(x, scores)
            choose_experts(scores, ids, shares, self.config.experts.normalised)
            ops.moe(x, mlp.gate_up, mlp.down, ids, shares, out)
            return
        gate_up, gated = self._gate_up[: len(x)], self._gated[: len(x)]
        mlp.gate_up(x, gate_up)
        gate, up = gate_up.chunk(2, 1)
        if self.config.family.is_gemma:
            ops.elementwise(geglu, [up, gate], out=gated)
        else:
            ops.swiglu(up, gate, out=gated)
        mlp.down(gated, out)

    def _add(self, change: torch.Tensor, norms: tuple[torch.Tensor, ...], hidden: torch.Tensor) -> None:
        self._ranks.add_up(change)
        for weight in norms:
            ops.rms_norm(change, weight, self.config.norm_eps, out=change)
        ops.elementwise(added, [hidden, change], out=hidden)

    def run_head(self, count: int, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The logits that follow these rows of the step; by default, its first ones."""
        last, normed, logits = self._hidden[:count], self._normed[:count], self.logits[:count]
        if rows is not None:
            gather_rows(self._hidden, rows, normed)
            last = normed
        ops.rms_norm(last, self.weights.norm, self.config.norm_eps, out=normed)
        self.weights.head(normed, logits)
        if self._cap is not None:
            ops.elementwise(capped, [logits, self._cap], out=logits)
        return logits
