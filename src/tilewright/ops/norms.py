"""The ops that normalise the last axis: RMSNorm and softmax."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.arrays import ArrayT, Layout, check_apart, check_floats, empty, layout_of, one_device
from tilewright.ops.rows import by_array, merge_axes, row_starts, widened
from tilewright.runtime.sizes import cdiv, next_power_of_2

_WIDEST = 16384  # a longer row is read again for each pass, a block at a time
_LOOP_BLOCK = 4096
_SMALLEST_TILE = 512


@jit
def _summed(starts: Any, steps: Any, columns: Any, inside: Any) -> Any:
    """The input, plus the residual if there is one. The sum is rounded as it will be stored."""
    x = tl.load(starts[1] + columns * steps[1], mask=inside)
    if len(starts) > 2:
        x = (widened(x) + widened(tl.load(starts[2] + columns * steps[2], mask=inside))).to(x.dtype)
    return x


@jit
def _store_scaled(
    starts: Any, steps: Any, columns: Any, inside: Any, x: Any, scale: Any, weights: Any
) -> None:
    tl.store(starts[0] + columns * steps[0], widened(x) * scale[:, None] * widened(weights), mask=inside)
    if len(starts) > 2:
        tl.store(starts[3] + columns * steps[3], x, mask=inside)


@jit(do_not_specialize=["row_count"])
def rms_norm_rows(
    arrays: Any, weight: Any, weight_step: Any, eps: tl.float64,  # type: ignore[valid-type]
    row_count: Any, width: Any, extents: Any,
    strides: Any, steps: Any, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """`arrays` is (out, x), or (out, x, residual, new residual)."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    starts = [row_starts(arrays[k], rows, extents, strides[k]) for k in tl.static_range(len(arrays))]
    present = rows[:, None] < row_count
    x = _summed(starts, steps, columns, present & (columns < width))
    squares = tl.sum(widened(x) * widened(x), axis=1)
    if not WHOLE:
        for start in range(BLOCK, width, BLOCK):
            part = widened(_summed(starts, steps, start + columns, present & (start + columns < width)))
            squares += tl.sum(part * part, axis=1)
    scale = 1 / tl.sqrt(squares / width + tl.cast(eps, squares.dtype))
    for start in range(0, 1 if WHOLE else width, BLOCK):
        at = start + columns
        inside = present & (at < width)
        weights = tl.load(weight + at * weight_step, mask=at < width)
        _store_scaled(
            starts, steps, at, inside, x if WHOLE else _summed(starts, steps, at, inside), scale, weights
        )


@jit
def _logits(starts: Any, step: Any, columns: Any, present: Any, width: Any) -> Any:
    return widened(tl.load(starts + columns * step, mask=present & (columns < width), other=-math.inf))


@jit(do_not_specialize=["row_count"])
def softmax_rows(
    arrays: Any, row_count: Any, width: Any, extents: Any, strides: Any, steps: Any,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    out, x = [row_starts(arrays[k], rows, extents, strides[k]) for k in tl.static_range(2)]
    present = rows[:, None] < row_count
    first = _logits(x, steps[1], columns, present, width)
    peak = tl.max(first, axis=1)
    if not WHOLE:
        for start in range(BLOCK, width, BLOCK):
            peak = tl.maximum(peak, tl.max(_logits(x, steps[1], start + columns, present, width), axis=1))
    powers = tl.exp(first - peak[:, None])
    total = tl.sum(powers, axis=1)
    if not WHOLE:
        for start in range(BLOCK, width, BLOCK):
            total += tl.sum(
                tl.exp(_logits(x, steps[1], start + columns, present, width) - peak[:, None]), axis=1
            )
    for start in range(0, 1 if WHOLE else width, BLOCK):
        at = start + columns
        part = powers if WHOLE else tl.exp(_logits(x, steps[1], at, present, width) - peak[:, None])
        tl.store(out + at * steps[0], part * (1 / total)[:, None], mask=present & (at < width))


@dataclass(frozen=True)
class _Cover:
    grid: tuple[int]
    arguments: tuple[Any, ...]
    warps: int


@functools.lru_cache(maxsize=1024)
def _cover(*layouts: Layout) -> _Cover:
    """The launch over the rows of arrays of one shape."""
    *outer, (width, steps) = zip(layouts[0].shape, zip(*(layout.strides for layout in layouts)))
    row_count = math.prod(extent for extent, _ in outer) if width else 0
    extents, strides = by_array(merge_axes(outer) or [(1, (0,) * len(layouts))])
    block = next_power_of_2(max(width, 1)) if width <= _WIDEST else _LOOP_BLOCK
    rows = max(_SMALLEST_TILE // block, 1)
    arguments = (row_count, width, extents, strides, steps, rows, block, width <= block)
    return _Cover((cdiv(row_count, rows),), arguments, min(max(block // 512, 4), 16))


def _check_like(x: Layout, **others: Layout) -> None:
    check_floats(x=x, **others)
    one_device(x=x, **others)
    if not x.shape:
        raise ValueError("x must have at least one axis")
    for name, other in others.items():
        if other.shape != x.shape:
            raise ValueError(f"{name} has the shape {other.shape}, but x has {x.shape}")


def _output(x: Any, out: Any) -> Any:
    layout = layout_of("x", x)
    if out is None:
        _check_like(layout)
        return empty(layout.shape, layout.dtype, layout.device, layout.is_torch)
    _check_like(layout, out=layout_of("out", out))
    check_apart("out", out, {"x": x}, in_place=True)
    return out


def _normalise(arrays: tuple[Any, ...], weight: Any, eps: float) -> None:
    layouts, weights = [layout_of("x", x) for x in arrays], layout_of("weight", weight)
    check_floats(weight=weights)
    one_device(x=layouts[1], weight=weights)
    if weights.shape != layouts[1].shape[-1:]:
        raise ValueError(f"weight must have the shape {layouts[1].shape[-1:]}, not {weights.shape}")
    if eps is None or not float(eps) >= 0:
        raise ValueError(f"eps must be a number that is not negative, but it is {eps}")
    cover = _cover(*layouts)
    rms_norm_rows[cover.grid](
        arrays, weight, weights.strides[0], float(eps), *cover.arguments, num_warps=cover.warps
    )


def rms_norm(x: ArrayT, weight: Any, eps: float = 1e-6, out: Any = None) -> ArrayT:
    """x / sqrt(mean(x**2) + eps) * weight along the last axis, rounded once. `out` may be `x`."""
    result = _output(x, out)
    if out is not None:
        check_apart("out", out, {"weight": weight})
    _normalise((result, x), weight, eps)
    return result


def add_rms_norm(x: ArrayT, residual: Any, weight: Any, eps: float = 1e-6) -> tuple[ArrayT, ArrayT]:
    """(rms_norm(x + residual), x + residual), as two new arrays."""
    _check_like(layout_of("x", x), residual=layout_of("residual", residual))
    out, total = _output(x, None), _output(x, None)
    _normalise((out, x, residual, total), weight, eps)
    return out, total


def softmax(x: ArrayT, out: Any = None) -> ArrayT:
    """Along the last axis. `out` may be `x`."""
    out = _output(x, out)
    cover = _cover(layout_of("out", out), layout_of("x", x))
    softmax_rows[cover.grid]((out, x), *cover.arguments, num_warps=cover.warps)
    return out
