"""How much an engine takes on at once."""

from __future__ import annotations

from dataclasses import dataclass

import torch

import tilewright as tw
from tilewright.serving.config import ModelConfig

_CPU_POOL_TOKENS = 16384
_GPU_POOL_SHARE = 0.25  # of the memory that the weights leave free


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_step_tokens: int
    page_size: int
    num_pages: int  # without the one that is reserved for padding

    @property
    def pool_tokens(self) -> int:
        return self.num_pages * self.page_size

    def longest(self, config: ModelConfig) -> int:
        """The most tokens that one request can have in the pool."""
        return min(config.max_length, self.pool_tokens)


def default_pages(
    own: ModelConfig, kv_dtype: torch.dtype, device: torch.device, batch: int, page_size: int
) -> int:
    tokens = _CPU_POOL_TOKENS
    if device.type == "cuda":
        token_bytes = 2 * own.layers * own.kv_heads * own.head_dim * kv_dtype.itemsize
        tokens = int(torch.cuda.mem_get_info(device)[0] * _GPU_POOL_SHARE) // token_bytes
    return max(min(tokens // page_size, batch * tw.cdiv(own.max_length, page_size)), 1)
