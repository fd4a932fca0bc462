"""One rank's weights, with the projections that share an input joined into one matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from tilewright.serving.config import ModelConfig
from tilewright.serving.linear import Linear

# Fills a tensor, given a weight's name in the checkpoint, its whole shape and the part that is wanted.
Reader = Callable[[str, tuple[int, ...], tuple[slice, ...], torch.Tensor], None]

_BLOCK_BYTES, _ALIGNMENT = 64 << 20, 64


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


def random_reader(device: torch.device) -> Reader:
    generator = torch.Generator(device).manual_seed(0)

    def read(name: str, shape: tuple[int, ...], part: tuple[slice, ...], into: torch.Tensor) -> None:
        into.normal_(float(name.endswith("norm.weight")), 0.02, generator=generator)

    return read


class Weights:
    """A rank has its own heads and its part of each MLP. The embeddings and the norms are whole."""

    def __init__(
        self, config: ModelConfig, read: Reader, dtypes: tuple[torch.dtype, torch.dtype], device: torch.device,
        rank: int, ranks: int, track: Callable[[range], Iterable[int]],
    ) -> None:  # fmt: skip
        """`dtypes` are those of the vectors and of the matrices."""
        self._config, self._read, self._dtypes, self._device = config, read, dtypes, device
        self._rank, self._ranks = rank, ranks
        self.nbytes, self._spare = 0, np.empty(0, np.uint8)
        self.layers = [self._layer(f"model.layers.{k}") for k in track(range(config.layers))]
        table = (config.vocab_size, config.hidden_size)
        self.embeddings = self._whole("model.embed_tokens.weight", *table)
        self.norm = self._whole("model.norm.weight", config.hidden_size)
        self.head = Linear(
            self.embeddings if config.tied_embeddings else self._whole("lm_head.weight", *table)
        )

    def _layer(self, name: str) -> Layer:
        whole, own = self._config, self._config.shard(self._ranks)
        queries = self._share(whole.heads, own.heads, whole.head_dim)
        keys = self._share(whole.kv_heads, own.kv_heads, whole.head_dim)
        inner = self._share(whole.mlp_size, own.mlp_size, 1)
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        return Layer(
            self._whole(f"{name}.input_layernorm.weight", whole.hidden_size),
            self._by_outputs(qkv, whole.qkv_bias),
            self._by_inputs(f"{attention}.o_proj", *queries, whole.output_bias),
            self._whole(f"{name}.post_attention_layernorm.weight", whole.hidden_size),
            self._by_outputs({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, whole.mlp_bias),
            self._by_inputs(f"{mlp}.down_proj", *inner, whole.mlp_bias),
        )

    def _share(self, units: int, own: int, unit_size: int) -> tuple[int, slice]:
        """The number of features, and this rank's range of them."""
        first = self._rank * units // self._ranks
        return units * unit_size, slice(first * unit_size, (first + own) * unit_size)

    def _empty(self, *shape: int) -> torch.Tensor:
        dtype = self._dtypes[len(shape) - 1]
        size = math.prod(shape) * dtype.itemsize
        self.nbytes += size
        if self._device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self._device)
        # NumPy asks for huge pages for a large block, and decode reads those faster.
        if len(self._spare) < size + _ALIGNMENT:
            self._spare = np.empty(max(size + _ALIGNMENT, _BLOCK_BYTES), np.uint8)
        start = -self._spare.ctypes.data % _ALIGNMENT
        own, self._spare = self._spare[start : start + size], self._spare[start + size :]
        return torch.from_numpy(own).view(dtype).view(shape)

    def _whole(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._empty(*shape)
        self._read(name, shape, (slice(0, shape[0]),), tensor)
        return tensor

    def _by_outputs(self, shares: dict[str, tuple[int, slice]], has_bias: bool) -> Linear:
        hidden, sizes = self._config.hidden_size, [own.stop - own.start for _, own in shares.values()]
        weight, bias = self._empty(sum(sizes), hidden), self._empty(sum(sizes)) if has_bias else None
        for k, (name, (features, own)) in enumerate(shares.items()):
            self._read(f"{name}.weight", (features, hidden), (own,), weight.split(sizes)[k])
            if bias is not None:
                self._read(f"{name}.bias", (features,), (own,), bias.split(sizes)[k])
        return Linear(weight, bias)

    def _by_inputs(self, name: str, features: int, own: slice, has_bias: bool) -> Linear:
        """The ranks' results are summed, so only the first adds the bias."""
        hidden = self._config.hidden_size
        weight = self._empty(hidden, own.stop - own.start)
        self._read(f"{name}.weight", (hidden, features), (slice(0, hidden), own), weight)
        return Linear(weight, self._whole(f"{name}.bias", hidden) if has_bias and self._rank == 0 else None)
