"""The transformer. It is plain ops on fixed buffers, which a workload records and may fuse."""

from __future__ import annotations

from typing import Any

import torch

import tilewright as tw
from tilewright import ops
from tilewright.serving.config import ModelConfig
from tilewright.serving.kernels import added, gather_rows
from tilewright.serving.limits import Limits
from tilewright.serving.linear import Linear
from tilewright.serving.ranks import Ranks
from tilewright.serving.weights import Weights


class Model:
    def __init__(self, config: ModelConfig, weights: Weights, limits: Limits, ranks: Ranks) -> None:
        self.config, self.weights, self._ranks = config.shard(ranks.count), weights, ranks
        self.dtype, self.device = weights.norm.dtype, weights.norm.device
        own, rows = self.config, limits.max_step_tokens

        def buffer(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=self.dtype, device=self.device)

        self.kv_pool = buffer(
            own.layers, 2, limits.num_pages + 1, limits.page_size, own.kv_heads, own.head_dim
        )
        self._rotary = [table.to(self.device) for table in own.rotary_tables(limits.longest(own) + 1)]

        def scratch(*shape: int) -> torch.Tensor:
            return tw.scratch((rows, *shape), self.dtype, self.device).data

        self._hidden, self._qkv = (
            buffer(rows, own.hidden_size),
            scratch(own.heads + 2 * own.kv_heads, own.head_dim),
        )
        self._normed, self._change = scratch(own.hidden_size), scratch(own.hidden_size)
        self._attended = buffer(rows, own.heads, own.head_dim).zero_()  # attention leaves padding rows alone
        self._gate_up, self._gated = scratch(2 * own.mlp_size), scratch(own.mlp_size)
        self.logits = buffer(limits.max_batch, own.vocab_size)

    def run_layers(
        self, tokens: Any, positions: Any, slots: Any, attention: Any, layers: int | None = None
    ) -> None:
        """`attention` holds this step's plan. With `layers`, only the first so many run."""
        own, eps = self.config, self.config.norm_eps
        buffers = (self._hidden, self._normed, self._qkv, self._attended, self._gate_up, self._gated)
        hidden, normed, qkv, attended, gate_up, gated = (buffer[: len(tokens)] for buffer in buffers)
        q, k, v = qkv.split([own.heads, own.kv_heads, own.kv_heads], 1)
        gate, up = gate_up.chunk(2, 1)

        gather_rows(self.weights.embeddings, tokens, hidden)
        for layer, (k_cache, v_cache) in zip(self.weights.layers[:layers], self.kv_pool):
            ops.rms_norm(hidden, layer.attention_norm, eps, out=normed)
            layer.qkv(normed, qkv.flatten(1))
            ops.rope(q, k, positions, *self._rotary)
            ops.write_kv(k, v, k_cache, v_cache, slots)
            attention.run(q, k_cache, v_cache, out=attended)
            self._add(layer.output, attended.flatten(1), hidden)

            ops.rms_norm(hidden, layer.mlp_norm, eps, out=normed)
            layer.gate_up(normed, gate_up)
            ops.swiglu(up, gate, out=gated)
            self._add(layer.down, gated, hidden)

    def _add(self, projection: Linear, x: torch.Tensor, hidden: torch.Tensor) -> None:
        projection(x, change := self._change[: len(x)])
        self._ranks.add_up(change)
        ops.elementwise(added, [hidden, change], out=hidden)

    def run_head(self, count: int, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The logits that follow these rows of the step; by default, its first ones."""
        last, normed, logits = self._hidden[:count], self._normed[:count], self.logits[:count]
        if rows is not None:
            gather_rows(self._hidden, rows, normed)
            last = normed
        ops.rms_norm(last, self.weights.norm, self.config.norm_eps, out=normed)
        self.weights.head(normed, logits)
        return logits
