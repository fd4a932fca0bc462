"""Merges attention results that were computed over separate sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.arrays import ArrayT
from tilewright.ops.attention.checks import FLOATS
from tilewright.runtime.sizes import cdiv

_ROWS = 8


@jit
def _load_state(state: Any, token: Any, head: Any, live: Any, SIZE: tl.constexpr) -> Any:
    """An empty row's values may be anything, so they are not read."""
    out, token_stride, head_stride, dim_stride, lse, lse_token_stride, lse_head_stride = state
    log_mass = tl.load(lse + token * lse_token_stride + head * lse_head_stride, live, float("-inf"))
    log_mass = tl.where(log_mass == float("inf"), float("-inf"), log_mass)
    rows = out + token * token_stride + head * head_stride
    values = tl.load(
        rows[:, None] + tl.arange(0, SIZE)[None, :] * dim_stride, (log_mass != float("-inf"))[:, None]
    )
    return values.to(tl.float32), log_mass


@jit(do_not_specialize=["rows", "heads"])
def merge_two(
    first: Any, second: Any, out: Any, lse: Any, rows: Any, heads: Any, SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    values, log_mass = _load_state(first, row // heads, row % heads, live, SIZE)
    if second is not None:
        other_values, other_log_mass = _load_state(second, row // heads, row % heads, live, SIZE)
        top = tl.maximum(log_mass, other_log_mass)
        shift = tl.where(top == float("-inf"), 0.0, top)
        weight, other_weight = tl.exp(log_mass - shift), tl.exp(other_log_mass - shift)
        mass = weight + other_weight
        share = tl.where(mass == 0, 0.0, 1 / mass)
        values = values * (weight * share)[:, None] + other_values * (other_weight * share)[:, None]
        log_mass = shift + tl.log(mass)
    tl.store(out + row[:, None] * SIZE + tl.arange(0, SIZE)[None, :], values, live[:, None])
    tl.store(lse + row, log_mass, live)


def _state(out: Any, lse: Any) -> tuple[Any, ...]:
    return out, *arrays.layout_of("out", out).strides, lse, *arrays.layout_of("lse", lse).strides


def merge_states(outs: Sequence[ArrayT], lses: Sequence[Any]) -> tuple[ArrayT, Any]:
    """The output and LSE over all the keys, from those over each part. An infinite LSE marks an empty row.

    Each output is [tokens, heads, d], and each LSE a float32 natural log, [tokens, heads].
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"merging needs one LSE for each of one or more outputs, not {len(lses)} for {len(outs)}"
        )
    first = arrays.layout_of("outs[0]", outs[0])
    if len(first.shape) != 3:
        raise ValueError(f"outs[0] must be [tokens, heads, d], but its shape is {first.shape}")
    if first.dtype not in FLOATS:
        raise TypeError(f"outs[0] must be float16, bfloat16 or float32, not {first.dtype.long_name}")
    for name, given, shape, dtype in (
        ("outs", outs, first.shape, first.dtype),
        ("lses", lses, first.shape[:2], types.fp32),
    ):
        for k, x in enumerate(given):
            layout = arrays.layout_of(f"{name}[{k}]", x)
            arrays.one_device(**{"outs[0]": first, f"{name}[{k}]": layout})
            if layout.shape != shape:
                raise ValueError(f"{name}[{k}] has the shape {layout.shape}, but must have {shape}")
            if layout.dtype is not dtype:
                raise TypeError(f"{name}[{k}] has the dtype {layout.dtype.long_name}, not {dtype.long_name}")

    tokens, heads, size = first.shape
    out = arrays.empty(first.shape, first.dtype, first.device, first.is_torch)
    lse = arrays.empty((tokens, heads), types.fp32, first.device, first.is_torch)
    narrow = len(outs) > 2 and first.dtype is not types.fp32
    running = arrays.empty(first.shape, types.fp32, first.device) if narrow else out  # so it rounds once
    states: list[Any] = list(map(_state, outs, lses))
    merged, *rest = states
    for k, state in enumerate(rest or [None], 1):
        into = running if k < len(rest) else out
        merge_two[(cdiv(tokens * heads, _ROWS),)](
            merged, state, into, lse, tokens * heads, heads, size, _ROWS
        )
        merged = _state(into, lse)
    return out, lse
