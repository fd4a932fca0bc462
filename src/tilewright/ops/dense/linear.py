"""A dense layer."""

from __future__ import annotations

import functools
import math
from typing import Any

from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.arrays import ArrayT, Layout, check_floats, layout_of
from tilewright.ops.dense import tilings
from tilewright.ops.dense.quantized import QuantizedWeight
from tilewright.ops.rows import merge_axes


def matrix_strides(name: str, layout: Layout) -> tuple[int, int]:
    """Of an array as rows: its last axis is the columns, and the others run together."""
    axes = [(n, (stride,)) for n, stride in zip(layout.shape[:-1], layout.strides) if n != 1]
    if len(merged := merge_axes(axes)) > 1 and 0 not in layout.shape:
        raise ValueError(f"the rows of {name} must be evenly spaced, but its strides are {layout.strides}")
    return merged[0][1][0] if merged else layout.shape[-1], layout.strides[-1] if layout.shape[-1] > 1 else 1


def check_product(x: Layout, n: int, k: int, bias: Layout | None, out: Layout | None) -> None:
    check_floats(x=x, out=out or x)
    if x.shape[-1:] != (k,) or not k:
        raise ValueError(f"x must end in the weight's {k} inputs, at least one, but its shape is {x.shape}")
    check_floats(bias=bias or x)
    if bias and bias.shape != (n,):
        raise ValueError(f"bias must have the shape {(n,)}, not {bias.shape}")
    if out and out.shape != (*x.shape[:-1], n):
        raise ValueError(f"out must have the shape {(*x.shape[:-1], n)}, not {out.shape}")


@functools.lru_cache(maxsize=1024)
def _plan(
    x: Layout, weight: Layout, quantized: arrays.Shape | None, bias: Layout | None, out: Layout | None
) -> tuple[Any, ...]:
    device = arrays.one_device(x=x, weight=weight, bias=bias, out=out)
    if not quantized and len(weight.shape) != 2:
        raise ValueError(f"weight must be [outputs, inputs], not {weight.shape}")
    (n, k), m = quantized or weight.shape, math.prod(x.shape[:-1])
    check_product(x, n, k, bias, out)
    inputs, outputs = matrix_strides("x", x), matrix_strides("out", out) if out else (n, 1)
    if quantized:
        return None, (inputs, None, outputs), (m, n, k)
    if x.dtype not in (types.fp32, types.fp64) or check_floats(weight=weight).bits > x.dtype.bits:
        check_floats(x=x, weight=weight)
    if device == "cpu":
        tiling = tilings.on_cpu(m, n, k)
    else:
        tiling = tilings.on_gpu(m, n, k, x.dtype.itemsize, *tilings.card_of(device))
    return tiling, (inputs, matrix_strides("weight", weight), outputs), (m, n, k)


def linear(x: ArrayT, weight: Any, bias: Any = None, out: Any = None) -> ArrayT:
    """x @ weight.T + bias, summed in float32 and rounded once.

    `x` is [..., inputs] and `weight` [outputs, inputs]. With float32 inputs the weight may be a 16-bit float.
    With any, it may be a `QuantizedWeight`; a CPU then rounds each group of inputs to int8.
    """
    is_quantized = isinstance(weight, QuantizedWeight)
    stored = weight._words if is_quantized else weight
    own, offsets = layout_of("x", x), None if bias is None else layout_of("bias", bias)
    tiling, strides, sizes = _plan(
        own, layout_of("weight", stored), weight.shape if is_quantized else None, offsets,
        None if out is None else layout_of("out", out),
    )  # fmt: skip
    if out is None:
        out = arrays.empty((*own.shape[:-1], sizes[1]), own.dtype, own.device, own.is_torch)
    else:
        arrays.check_apart("out", out, {"x": x, "weight": stored} | ({"bias": bias} if offsets else {}))
    inputs, outputs = (x, *strides[0]), (offsets and (bias, offsets.strides[0]), (out, *strides[2]))
    if is_quantized:
        weight._multiply(inputs, *outputs, sizes[0])
    else:
        tiling.launch(inputs, (weight, *strides[1]), *outputs, sizes, own.device)
    return out
