"""One rank's weights, with the projections that share an input joined into one matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from tilewright import ops
from tilewright.serving.checkpoint import EMBEDDINGS, HEAD
from tilewright.serving.config import LayerKind, ModelConfig
from tilewright.serving.linear import Linear

_BLOCK_BYTES, _ALIGNMENT = 64 << 20, 64


class Source(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], into: torch.Tensor) -> None:
        """Fills a tensor, given a weight's name in the checkpoint, its whole shape and the part that is wanted."""

    def has(self, name: str) -> bool: ...

    def check_all_read(self) -> None: ...


class RandomSource:
    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], into: torch.Tensor) -> None:
        into.normal_(float(name.endswith("norm.weight")), 0.02, generator=self._generator)

    def has(self, name: str) -> bool:
        return True

    def check_all_read(self) -> None:
        """It holds nothing that it is not asked for."""


@dataclass(frozen=True)
class Mlp:
    gate_up: Any  # each a Linear; or with a router, the experts' tensor
    down: Any
    router: Linear | None = None


@dataclass(frozen=True)
class Layer:
    kind: LayerKind
    attention_norms: tuple[torch.Tensor, ...]  # before the block, and perhaps after it
    qkv: Linear
    head_norms: tuple[torch.Tensor, ...]
    output: Linear
    mlp_norms: tuple[torch.Tensor, ...]
    mlp: Mlp


class Weights:
    """A rank has its own heads and its part of each MLP. The embeddings and the norms are whole."""

    def __init__(
        self, config: ModelConfig, source: Source, dtypes: tuple[torch.dtype, torch.dtype], quantize: str | None,
        device: torch.device, rank: int, ranks: int, track: Callable[[range], Iterable[int]],
    ) -> None:  # fmt: skip
        """`dtypes` are those of the vectors and of the matrices."""
        self._config, self._source, self._dtypes, self._device = config, source, dtypes, device
        self._rank, self._ranks, self._quantize = rank, ranks, quantize
        self.dtype, self.nbytes, self._spare = dtypes[0], 0, np.empty(0, np.uint8)
        self.layers = [self._layer(f"model.layers.{k}", config.kinds[k]) for k in track(range(config.layers))]
        table = (config.vocab_size, config.hidden_size)
        self.embeddings, self.norm = (
            self._whole(EMBEDDINGS, *table),
            self._norm("model.norm", config.hidden_size),
        )
        head = self.embeddings if config.tied_embeddings else self._whole(HEAD, *table, is_kept=not quantize)
        self.head = self._linear(
            head, None, quantize and "int8"
        )  # an error here goes straight into the logits
        source.check_all_read()

    def _layer(self, name: str, kind: LayerKind) -> Layer:
        whole, own = self._config, self._config.shard(self._ranks)
        queries = self._share(whole.heads, own.heads, whole.head_dim)
        keys = self._share(whole.kv_heads, own.kv_heads, whole.head_dim)
        attention = f"{name}.self_attn"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        places = ("input", "post_attention", *("pre_feedforward", "post_feedforward") * whole.family.is_gemma)
        norms = tuple(self._norm(f"{name}.{place}_layernorm", whole.hidden_size) for place in places)
        return Layer(
            kind,
            norms[: len(norms) // 2],
            self._by_outputs(qkv, whole.qkv_bias),
            tuple(
                self._norm(f"{attention}.{x}_norm", whole.head_dim) for x in "qk" * whole.family.head_norms
            ),
            self._by_inputs(f"{attention}.o_proj", *queries, whole.output_bias),
            norms[len(norms) // 2 :],
            self._experts(f"{name}.mlp") if kind.has_experts else self._mlp(f"{name}.mlp"),
        )

    def _mlp(self, name: str) -> Mlp:
        size, has_bias = self._config.mlp_size, self._config.mlp_bias
        inner = self._share(size, size // self._ranks, 1)
        return Mlp(
            self._by_outputs({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, has_bias),
            self._by_inputs(f"{name}.down_proj", *inner, has_bias),
        )

    def _experts(self, name: str) -> Mlp:
        """They are stored one by one, or all in two tensors."""
        experts, hidden, read = self._config.experts, self._config.hidden_size, self._source.read
        assert experts
        count, share = experts.count, experts.width // self._ranks
        width, own = self._share(experts.width, share, 1)
        gate_up, down = self._empty(count, 2 * share, hidden), self._empty(count, hidden, share)
        if self._source.has(joined := f"{name}.experts.gate_up_proj"):
            for first, into in zip((0, width), gate_up.chunk(2, 1)):
                rows = slice(first + own.start, first + own.stop)
                read(joined, (count, 2 * width, hidden), (slice(0, count), rows), into)
            read(
                f"{name}.experts.down_proj",
                (count, hidden, width),
                (slice(0, count), slice(0, hidden), own),
                down,
            )
        else:
            for k in range(count):
                for part, into in zip(("gate", "up"), gate_up[k].chunk(2)):
                    read(f"{name}.experts.{k}.{part}_proj.weight", (width, hidden), (own,), into)
                read(
                    f"{name}.experts.{k}.down_proj.weight", (hidden, width), (slice(0, hidden), own), down[k]
                )
        return Mlp(gate_up, down, Linear(self._whole(f"{name}.gate.weight", count, hidden)))

    def _share(self, units: int, own: int, unit_size: int) -> tuple[int, slice]:
        """The number of features, and this rank's range of them."""
        first = self._rank * units // self._ranks
        return units * unit_size, slice(first * unit_size, (first + own) * unit_size)

    def _empty(self, *shape: int, is_kept: bool = True) -> torch.Tensor:
        dtype = self._dtypes[len(shape) > 1]
        self.nbytes += math.prod(shape) * dtype.itemsize * is_kept
        if self._device.type != "cpu" or not is_kept:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return self._in_block(shape, dtype)

    def _in_block(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """NumPy asks for huge pages for a large block, and decode reads those faster."""
        size = math.prod(shape) * dtype.itemsize
        if len(self._spare) < size + _ALIGNMENT:
            self._spare = np.empty(max(size + _ALIGNMENT, _BLOCK_BYTES), np.uint8)
        start = -self._spare.ctypes.data % _ALIGNMENT
        own, self._spare = self._spare[start : start + size], self._spare[start + size :]
        return torch.from_numpy(own).view(dtype).view(shape)

    def _whole(self, name: str, *shape: int, is_kept: bool = True) -> torch.Tensor:
        tensor = self._empty(*shape, is_kept=is_kept)
        self._source.read(name, shape, (slice(0, shape[0]),), tensor)
        return tensor

    def _norm(self, name: str, size: int) -> torch.Tensor:
        weight = self._whole(f"{name}.weight", size)
        return weight.float() + 1 if self._config.family.is_gemma else weight

    def _linear(self, weight: torch.Tensor, bias: torch.Tensor | None, kind: str | None) -> Linear:
        if not kind:
            return Linear(weight, bias)
        packed = ops.quantize(weight, kind)
        if weight.is_cpu:
            packed = packed._copied(lambda x: self._in_block(x.shape, x.dtype).copy_(x))
        self.nbytes += packed.nbytes
        return Linear(packed, bias)

    def _by_outputs(self, shares: dict[str, tuple[int, slice]], has_bias: bool) -> Linear:
        hidden, sizes = self._config.hidden_size, [own.stop - own.start for _, own in shares.values()]
        weight = self._empty(sum(sizes), hidden, is_kept=not self._quantize)
        bias = self._empty(sum(sizes)) if has_bias else None
        for k, (name, (features, own)) in enumerate(shares.items()):
            self._source.read(f"{name}.weight", (features, hidden), (own,), weight.split(sizes)[k])
            if bias is not None:
                self._source.read(f"{name}.bias", (features,), (own,), bias.split(sizes)[k])
        return self._linear(weight, bias, self._quantize)

    def _by_inputs(self, name: str, features: int, own: slice, has_bias: bool) -> Linear:
        """The ranks' results are summed, so only the first adds the bias."""
        hidden = self._config.hidden_size
        weight = self._empty(hidden, own.stop - own.start, is_kept=not self._quantize)
        self._source.read(f"{name}.weight", (hidden, features), (slice(0, hidden), own), weight)
        bias = self._whole(f"{name}.bias", hidden) if has_bias else None
        return self._linear(weight, bias if self._rank == 0 else None, self._quantize)
