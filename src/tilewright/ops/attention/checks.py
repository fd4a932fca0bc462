"""Checks the arguments of paged attention."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir import ScalarType, types
from tilewright.ops import arrays
from tilewright.ops.arrays import Layout, integer
from tilewright.ops.planner.batches import check_index_array, count_requests, read_batch

BATCH = ("qo_indptr", "kv_indptr", "context_lens")
FLOATS = (types.fp16, types.bf16, types.fp32)
_LARGEST_KEY, _LARGEST_VALUE = 576, 512


class Heads(NamedTuple):
    """What stays the same for every step and layer."""

    qo_heads: int
    kv_heads: int
    k_size: int
    v_size: int
    page_size: int
    dtype: ScalarType
    device: str

    @property
    def group(self) -> int:
        return self.qo_heads // self.kv_heads


def check_heads(
    qo_heads: int, kv_heads: int, k_size: int, v_size: int, page_size: int, dtype: Any, device: Any
) -> Heads:
    scalar = arrays.scalar_type(dtype)
    if scalar is None or scalar not in FLOATS:
        raise TypeError(f"the dtype must be float16, bfloat16 or float32, not {dtype}")
    heads = Heads(
        integer("num_qo_heads", qo_heads),
        integer("num_kv_heads", kv_heads),
        integer("head_dim", k_size, most=_LARGEST_KEY),
        integer("v_head_dim", v_size, most=_LARGEST_VALUE),
        integer("page_size", page_size),
        scalar,
        _device_name(str(device)),
    )
    if qo_heads % kv_heads:
        raise ValueError(f"the query heads ({qo_heads}) must be a multiple of the KV heads ({kv_heads})")
    return heads


def _device_name(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return kind
    if kind != "cuda":
        raise ValueError(f"the device must be 'cpu' or 'cuda', not {device!r}")
    import torch

    if not torch.cuda.is_available():
        raise ValueError(f"the device is {device!r}, but torch finds no GPU")
    return f"cuda:{index or torch.cuda.current_device()}"


def check_ranks(q: Layout, k_cache: Layout, v_cache: Layout) -> None:
    if len(q.shape) != 3:
        raise ValueError(f"q must be [tokens, qo_heads, head_dim], but its shape is {q.shape}")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if len(cache.shape) != 4:
            raise ValueError(
                f"{name} must be [pages, page_size, kv_heads, d], but its shape is {cache.shape}"
            )


def _check_device(heads: Heads, name: str, layout: Layout) -> None:
    if layout.device != heads.device:
        raise ValueError(f"{name} is on {layout.device}, but the attention runs on the device {heads.device}")


@functools.lru_cache(maxsize=256)
def check_batch(
    heads: Heads,
    max_batch: int,
    kv_indices: Layout,
    qo_indptr: Layout,
    kv_indptr: Layout | None,
    lengths: Layout,
) -> int:
    """Returns the number of requests."""
    batch = (qo_indptr, kv_indptr or qo_indptr, lengths)
    requests, shape, strides = count_requests(BATCH, batch), kv_indices.shape, kv_indices.strides
    if kv_indptr:
        check_index_array("kv_indices", kv_indices)
    elif len(shape) != 2 or shape[0] < requests or strides[0] < 0:
        raise ValueError(f"with no kv_indptr, kv_indices must be [{requests} requests, pages], not {shape}")
    else:
        check_index_array("each row of kv_indices", replace(kv_indices, shape=shape[1:], strides=strides[1:]))
    for name, layout in zip(("kv_indices", *BATCH), (kv_indices, *batch)):
        _check_device(heads, name, layout)
    if requests > max_batch:
        raise ValueError(f"the batch has {requests} requests, but max_batch is {max_batch}")
    return requests


class Needs(NamedTuple):
    """What a batch whose data was read asks of `run`'s arrays."""

    tokens: int
    pages: int
    most_queries: int


def check_batch_data(heads: Heads, max_tokens: int, kv_indices: Any, batch: tuple[Any, ...]) -> Needs:
    if batch[1] is None:
        batch = (batch[0], np.arange(len(batch[0])) * kv_indices.shape[1], batch[2])
        kv_indices = arrays.to_host(kv_indices).ravel()
    qo_indptr, kv_indptr, context_lens = read_batch(BATCH, batch, heads.page_size)
    if (tokens := qo_indptr[-1] - qo_indptr[0]) > max_tokens:
        raise ValueError(f"the batch has {tokens} query tokens, but max_tokens is {max_tokens}")
    if kv_indptr[-1] > len(kv_indices):
        raise ValueError(f"kv_indptr ends at {kv_indptr[-1]}, but kv_indices has {len(kv_indices)} entries")
    # Spare entries after a context are never used, so they may hold anything.
    used = np.where(qo_indptr[1:] > qo_indptr[:-1], -(-context_lens // heads.page_size), 0)
    places = np.repeat(kv_indptr[:-1] - (np.cumsum(used) - used), used) + np.arange(used.sum())
    pages = arrays.to_host(kv_indices)[places]
    if pages.min(initial=0) < 0:
        raise ValueError(f"kv_indices[{places[pages.argmin()]}] is the page {pages.min()}, outside the cache")
    return Needs(int(qo_indptr[-1]), int(pages.max(initial=-1)) + 1, int(np.diff(qo_indptr).max(initial=0)))


def check_needs(needs: Needs, q: Layout, k_cache: Layout, tree_mask: Layout | None) -> None:
    if tree_mask and needs.most_queries > tree_mask.shape[1]:
        raise ValueError(
            f"a request has {needs.most_queries} new tokens, but tree_mask has {tree_mask.shape[1]} columns"
        )
    if needs.tokens > q.shape[0]:
        raise ValueError(f"qo_indptr ends at {needs.tokens}, but q has {q.shape[0]} tokens")
    if needs.pages > k_cache.shape[0]:
        raise ValueError(
            f"kv_indices names the page {needs.pages - 1}, outside the cache of {k_cache.shape[0]}"
        )


@functools.lru_cache(maxsize=1024)
def check_layer(
    heads: Heads,
    q: Layout,
    k_cache: Layout,
    v_cache: Layout,
    out: Layout | None,
    sinks: Layout | None,
    tree_mask: Layout | None,
) -> None:
    check_ranks(q, k_cache, v_cache)
    tokens, slots = q.shape[0], (k_cache.shape[0], heads.page_size, heads.kv_heads)
    for name, layout, shape, meaning in (
        ("q", q, (tokens, heads.qo_heads, heads.k_size), "tokens, qo_heads, head_dim"),
        ("k_cache", k_cache, (*slots, heads.k_size), "pages, page_size, kv_heads, head_dim"),
        ("v_cache", v_cache, (*slots, heads.v_size), "pages, page_size, kv_heads, v_head_dim"),
        ("out", out, (tokens, heads.qo_heads, heads.v_size), "tokens, qo_heads, v_head_dim"),
        ("sinks", sinks, (heads.qo_heads,), "qo_heads"),
    ):
        if layout is None:
            continue
        _check_device(heads, name, layout)
        if layout.shape != shape:
            raise ValueError(f"{name} has the shape {layout.shape}, but must have {shape}: [{meaning}]")
        is_fp8_cache = name.endswith("cache") and layout.dtype in arrays.FP8_CACHES
        if not (
            layout.dtype.is_floating() if name == "sinks" else layout.dtype is heads.dtype or is_fp8_cache
        ):
            raise TypeError(f"{name} has the dtype {layout.dtype.long_name}, not {heads.dtype.long_name}")
    if k_cache.dtype is not v_cache.dtype:
        raise TypeError(f"k_cache is {k_cache.dtype.long_name}, but v_cache is {v_cache.dtype.long_name}")
    if tree_mask:
        _check_device(heads, "tree_mask", tree_mask)
        if tree_mask.dtype is not types.i1:
            raise TypeError(f"tree_mask must be bool, not {tree_mask.dtype.long_name}")
        if len(tree_mask.shape) != 2 or tree_mask.shape[0] != tokens:
            raise ValueError(
                f"tree_mask must be [{tokens} tokens, new tokens of a request], not {tree_mask.shape}"
            )
    if sinks and not sinks.is_contiguous:
        raise ValueError(f"sinks must be contiguous, but its stride is {sinks.strides[0]}")


@functools.lru_cache(maxsize=1024)
def check_out_apart(layouts: tuple[Layout, ...], *addresses: int) -> None:
    """Takes out, q and the caches. `out` may be q itself, since each row is read before it is written."""
    (out, address), *inputs = zip(layouts, addresses)
    for name, (layout, start) in zip(("q", "k_cache", "v_cache"), inputs):
        in_place = name == "q" and (start, layout.shape, layout.strides) == (address, out.shape, out.strides)
        if not in_place and arrays.overlap(out, address, layout, start):
            raise ValueError(f"out overlaps {name}")


def number(name: str, value: Any, positive: bool = False) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if positive and not value > 0:
        raise ValueError(f"{name} must be positive, not {value}; None turns it off")
    # The kernels multiply and divide these two in float32.
    if value != 0 and not (1e-18 <= value <= 1e18 or -1e18 <= value <= -1e-18):
        raise ValueError(f"{name} must be finite, and from 1e-18 to 1e18 in size, not {value}")
    return float(value)
