"""Writes new keys and values to their slots."""

from __future__ import annotations

import functools
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.arrays import (
    FP8_CACHES,
    Layout,
    address_of,
    check_apart,
    check_indices,
    holds_host_data,
    layout_of,
    one_device,
    positive,
    to_host,
)
from tilewright.runtime.sizes import cdiv

_HEADS = 8  # for one program
_LARGEST_E4M3, _LARGEST_E5M2 = 448.0, 57344.0


@jit
def _lanes(strides: Any, heads: Any, D: tl.constexpr) -> Any:
    """The offsets of this program's heads within a token, and which of them there are."""
    head = (tl.program_id(1) * _HEADS + tl.arange(0, _HEADS))[:, None]
    return head * strides[-2] + tl.arange(0, D)[None, :] * strides[-1], head < heads


@jit
def _read(source: Any, strides: Any, heads: Any, D: tl.constexpr) -> Any:
    offsets, present = _lanes(strides, heads, D)
    return tl.load(source + tl.program_id(0) * strides[0] + offsets, present)


@jit
def _write(tile: Any, cache: Any, strides: Any, page: Any, place: Any, heads: Any, scale: Any) -> None:
    if scale is not None:
        tile = tl.div_rn(tile.to(tl.float32), scale)
        if cache.dtype.element_ty.is_fp8():
            most = _LARGEST_E4M3 if cache.dtype.element_ty == tl.float8e4nv else _LARGEST_E5M2
            tile = tl.clamp(tile, -most, most, propagate_nan=tl.PropagateNan.ALL)
    offsets, present = _lanes(strides, heads, tile.shape[1])
    tl.store(cache + page * strides[0] + place * strides[1] + offsets, tile, present)


@jit(do_not_specialize=["slots", "slot_count"])
def write_slots(
    k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, scales: Any, slot_step: Any, slot_count: Any,
    heads: Any, strides: Any, PAGE: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0) * slot_step)
    # All three loads are in flight at once.
    keys, values = _read(k, strides[0], heads, K_SIZE), _read(v, strides[1], heads, V_SIZE)
    if slot >= 0 and slot < slot_count:
        _write(keys, k_cache, strides[2], slot // PAGE, slot % PAGE, heads, scales[0])
        _write(values, v_cache, strides[3], slot // PAGE, slot % PAGE, heads, scales[1])


@functools.lru_cache(maxsize=1024)
def _plan(k: Layout, v: Layout, k_cache: Layout, v_cache: Layout, slots: Layout) -> tuple[Any, ...]:
    one_device(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if (
            len(new.shape) != 3
            or len(cache.shape) != 4
            or new.shape[1:] != cache.shape[2:]
            or 0 in cache.shape[1:]
        ):
            raise ValueError(
                f"{name} must be [tokens, heads, d] and {name}_cache [pages, page_size, heads, d], "
                f"not {new.shape} and {cache.shape}"
            )
        if new.dtype is not cache.dtype and not (cache.dtype in FP8_CACHES and new.dtype.is_floating()):
            raise TypeError(f"{name} is {new.dtype.long_name}, but {name}_cache is {cache.dtype.long_name}")
    if k.shape[:2] != v.shape[:2] or k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            f"keys and values may differ only in their head size, but k and v are {k.shape} and {v.shape}, "
            f"and their caches {k_cache.shape} and {v_cache.shape}"
        )
    (tokens, heads, k_size), (pages, page_size) = k.shape, k_cache.shape[:2]
    step, strides = check_indices("slots", slots, tokens), tuple(x.strides for x in (k, v, k_cache, v_cache))
    return (
        (tokens, cdiv(heads, _HEADS)),
        step,
        pages * page_size,
        heads,
        strides,
        page_size,
        k_size,
        v.shape[2],
    )


def _begins(part: Any, whole: Any) -> bool:
    """Whether it is `whole[..., :n]`."""
    if address_of(part) != address_of(whole):
        return False
    own, theirs = layout_of("v", part), layout_of("k", whole)
    return (own.strides, own.dtype) == (theirs.strides, theirs.dtype) and own.shape <= theirs.shape


def write_kv(
    k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: float = 1.0, v_scale: float = 1.0
) -> None:
    """Token t goes to page `slots[t] // page_size`, place `slots[t] % page_size`. A negative slot is skipped.

    The caches get the values divided by the scales. In FP8 those saturate. For MLA, `v` and `v_cache` may be
    the first features of `k` and `k_cache`.
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    layouts = [layout_of(name, x) for name, x in arrays.items()]
    grid, step, slot_count, *arguments = _plan(*layouts)
    inputs = {"k": k, "v": v, "slots": slots}
    is_latent = k_scale == v_scale and _begins(v_cache, k_cache) and _begins(v, k)
    check_apart("k_cache", k_cache, inputs if is_latent else inputs | {"v_cache": v_cache})
    check_apart("v_cache", v_cache, inputs)
    if holds_host_data(layouts[4]) and (highest := to_host(slots).max(initial=-1)) >= slot_count:
        raise ValueError(f"slots holds {highest}, but the cache has only {slot_count} slots")
    scales = tuple(
        None if new.dtype is cache.dtype and scale == 1 else scale
        for new, cache, scale in zip(
            layouts, layouts[2:], (positive("k_scale", k_scale), positive("v_scale", v_scale))
        )
    )
    write_slots[grid](*arrays.values(), scales, step, slot_count, *arguments)
