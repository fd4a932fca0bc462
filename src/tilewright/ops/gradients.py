"""The backward passes of SwiGLU and RMSNorm, for the PyTorch custom ops."""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ir import types
from tilewright.ops.activations import swiglu
from tilewright.ops.arrays import compute_units, empty, layout_of
from tilewright.ops.pointwise import elementwise
from tilewright.ops.rows import widened
from tilewright.runtime.sizes import cdiv, next_power_of_2

_WIDEST = 8192
_SUMMED_COLUMNS = 64


@jit
def _gate_gradient(grad: Any, up: Any, gate: Any) -> Any:
    wide = widened(gate)
    opening = 1 / (1 + tl.exp(-wide))
    return widened(grad) * widened(up) * opening * (1 + wide * (1 - opening))


def swiglu_backward(grad: Any, up: Any, gate: Any) -> tuple[Any, Any]:
    """The gradients of up and gate, in the shape of `grad`."""
    return swiglu(grad, gate), elementwise(_gate_gradient, [grad, up, gate])


@jit
def _read(start: Any, at: Any, width: Any) -> Any:
    return widened(tl.load(start + at, mask=at < width))


@jit(do_not_specialize=["rows"])
def _rms_norm_gradients(
    grad: Any, x: Any, weight: Any, x_grad: Any, partials: Any, eps: tl.float64,  # type: ignore[valid-type]
    rows: Any, width: Any, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums the weight's gradient over its own rows, into its row of `partials`."""
    lanes, own = tl.arange(0, BLOCK), partials + tl.program_id(0) * width
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        squares = tl.zeros([], own.dtype.element_ty)
        alignment = squares
        for start in range(0, width, BLOCK):
            inputs = _read(x + row * width, start + lanes, width)
            weighted = _read(grad + row * width, start + lanes, width) * _read(weight, start + lanes, width)
            squares += tl.sum(inputs * inputs)
            alignment += tl.sum(inputs * weighted.to(inputs.dtype))
        scale = 1 / tl.sqrt(squares / width + tl.cast(eps, squares.dtype))
        for start in range(0, width, BLOCK):
            at = start + lanes
            normed, upstream = _read(x + row * width, at, width) * scale, _read(grad + row * width, at, width)
            result = scale * (upstream * _read(weight, at, width) - normed * (alignment * scale / width))
            tl.store(x_grad + row * width + at, result, mask=at < width)
            so_far = tl.load(own + at, mask=(at < width) & (row > tl.program_id(0)))
            tl.store(own + at, so_far + upstream * normed, mask=at < width)


@jit(do_not_specialize=["rows"])
def _sum_rows(partials: Any, out: Any, rows: Any, width: Any, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], partials.dtype.element_ty)
    for start in range(0, rows, 32):
        row = start + tl.arange(0, 32)[:, None]
        total += tl.sum(tl.load(partials + row * width + at, mask=(row < rows) & (at < width)), 0)
    tl.store(out + at, total, mask=at < width)


def rms_norm_backward(grad: Any, x: Any, weight: Any, eps: float) -> tuple[Any, Any]:
    """The gradients of x and weight. Takes contiguous tensors."""
    layout, width = layout_of("x", x), len(weight)
    rows = x.numel() // max(width, 1)
    programs, block = (
        min(rows, 4 * compute_units(layout.device)),
        min(next_power_of_2(max(width, 1)), _WIDEST),
    )
    partials = empty(
        (programs, width), types.fp64 if layout.dtype is types.fp64 else types.fp32, layout.device
    )
    x_grad, weight_grad = x.new_empty(x.shape), weight.new_empty(width)
    _rms_norm_gradients[(programs,)](grad, x, weight, x_grad, partials, eps, rows, width, block, num_warps=8)
    _sum_rows[(cdiv(width, _SUMMED_COLUMNS),)](partials, weight_grad, programs, width, _SUMMED_COLUMNS)
    return x_grad, weight_grad
