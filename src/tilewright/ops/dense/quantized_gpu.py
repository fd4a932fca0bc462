"""Products with quantised weights on a GPU."""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.dense.kernels import places, store_outputs
from tilewright.ops.dense.quantized_kernels import _values


@jit(do_not_specialize=["m"])
def multiply_widened(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    PANEL: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """For a GPU, whose matrix units take the weights in the inputs' dtype."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    y = tl.zeros([ROWS, PANEL], tl.float32)
    for first in range(0, weight[2], GROUPS):
        at = first * GROUP + tl.arange(0, GROUPS * GROUP)[None, :]
        inputs = tl.load(places(x, rows, at), (rows < m) & (at < k))
        inputs = inputs.to(tl.float32) if inputs.dtype == tl.float64 else inputs
        values = _values(weight, first, BITS, GROUP, PANEL, GROUPS)
        y = tl.dot(inputs, values.to(inputs.dtype), y, input_precision="tf32x3")
    store_outputs(y, bias, out, rows, tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :], n, rows < m)
