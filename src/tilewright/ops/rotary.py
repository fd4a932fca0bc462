"""Rotary position embeddings."""

from __future__ import annotations

import functools
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.arrays import (
    ArrayT,
    Layout,
    check_apart,
    check_floats,
    check_indices,
    holds_host_data,
    layout_of,
    one_device,
    to_host,
)
from tilewright.ops.rows import widened
from tilewright.runtime.sizes import cdiv

_HEADS = 8  # for one program


@jit
def _rotate(
    x: Any, strides: Any, block: Any, heads: Any, cos: Any, sin: Any, INTERLEAVED: tl.constexpr
) -> None:
    pairs: tl.constexpr = cos.shape[1]
    own, pair = (block * _HEADS + tl.arange(0, _HEADS))[:, None], tl.arange(0, pairs)[None, :]
    first = (
        x + tl.program_id(0) * strides[0] + own * strides[1] + pair * (2 if INTERLEAVED else 1) * strides[2]
    )
    second = first + (1 if INTERLEAVED else pairs) * strides[2]
    a, b = widened(tl.load(first, mask=own < heads)), widened(tl.load(second, mask=own < heads))
    tl.store(first, a * cos - b * sin, mask=own < heads)
    tl.store(second, b * cos + a * sin, mask=own < heads)


@jit(do_not_specialize=["positions", "position_count"])
def rope_heads(
    q: Any, k: Any, positions: Any, cos: Any, sin: Any, position_step: Any, position_count: Any, q_heads: Any,
    k_heads: Any, strides: Any, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    position = tl.load(positions + tl.program_id(0) * position_step)
    # With no branch around these loads, a dependent launch makes them before it waits.
    known, pair = (position >= 0) & (position < position_count), tl.arange(0, PAIRS)[None, :]
    cosines = widened(tl.load(cos + position * strides[2][0] + pair * strides[2][1], known))
    sines = widened(tl.load(sin + position * strides[3][0] + pair * strides[3][1], known))
    if known:
        q_blocks = tl.cdiv(q_heads, _HEADS)
        if tl.program_id(1) < q_blocks:
            _rotate(q, strides[0], tl.program_id(1), q_heads, cosines, sines, INTERLEAVED)
        else:
            _rotate(k, strides[1], tl.program_id(1) - q_blocks, k_heads, cosines, sines, INTERLEAVED)


@functools.lru_cache(maxsize=1024)
def _plan(
    q: Layout, k: Layout, positions: Layout, cos: Layout, sin: Layout, interleaved: bool
) -> tuple[Any, ...]:
    check_floats(q=q, k=k)
    check_floats(cos=cos, sin=sin)
    one_device(q=q, k=k, positions=positions, cos=cos, sin=sin)
    if len(q.shape) != 3 or len(k.shape) != 3 or q.shape[::2] != k.shape[::2]:
        raise ValueError(
            f"q and k must be [tokens, heads, d] with the same tokens and d, not {q.shape} and {k.shape}"
        )
    (tokens, q_heads, d), k_heads = q.shape, k.shape[1]
    step = check_indices("positions", positions, tokens)
    if len(cos.shape) != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= d:
        raise ValueError(
            f"cos and sin must be [positions, at most {d // 2}], not {cos.shape} and {sin.shape}"
        )
    strides = (q.strides, k.strides, cos.strides, sin.strides)
    grid = (tokens, cdiv(q_heads, _HEADS) + cdiv(k_heads, _HEADS))
    return grid, step, cos.shape[0], q_heads, k_heads, strides, cos.shape[1], interleaved


def rope(
    q: ArrayT, k: ArrayT, positions: Any, cos: Any, sin: Any, interleaved: bool = False
) -> tuple[ArrayT, ArrayT]:
    """Rotates q and k, [tokens, heads, d], in place, and returns them.

    `cos` and `sin` are [positions, r / 2], for the first r <= d features. Feature i pairs with
    i + r / 2, or 2i with 2i + 1 if `interleaved`.
    """
    tables = {"positions": positions, "cos": cos, "sin": sin}
    layouts = [layout_of(name, x) for name, x in {"q": q, "k": k, **tables}.items()]
    grid, *arguments = _plan(*layouts, bool(interleaved))
    check_apart("q", q, {"k": k, **tables})
    check_apart("k", k, tables)
    if holds_host_data(layouts[2]) and len(values := to_host(positions)):
        if not 0 <= values.min() <= values.max() < len(cos):
            raise ValueError(
                f"positions run from {values.min()} to {values.max()}, but cos has {len(cos)} rows"
            )
    rope_heads[grid](q, k, positions, cos, sin, *arguments)
    return q, k
