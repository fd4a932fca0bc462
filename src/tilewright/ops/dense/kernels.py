"""The kernels of `linear`. The grid's first axis goes through the outputs, so that fusion can pair programs.

`x` and `out` are each (array, row stride, step along a row), and so is `weight`, whose rows are the outputs.
With OVERLAPS a kernel is a dependent launch of its own accord; in a workload, the compiler sees to that.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilewright.ops.rows import widened

STREAMS = tl.constexpr(4)  # the weight rows that a CPU's `dot` reads at once


@jit
def places(matrix: Any, rows: Any, columns: Any) -> Any:
    return matrix[0] + rows * matrix[1] + columns * matrix[2]


@jit
def store_outputs(y: Any, bias: Any, out: Any, rows: Any, columns: Any, n: Any, present: Any = True) -> None:
    if bias is not None:
        y += widened(tl.load(bias[0] + columns * bias[1], columns < n))
    tl.store(places(out, rows, columns), y, (columns < n) & present)


@jit
def _some_rows(
    x: Any, weight: Any, bias: Any, out: Any, first: Any, n: Any, K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, k = first + tl.arange(0, ROWS)[:, None], tl.arange(0, K)[None, :]
    start, lanes = tl.program_id(0) * COLUMNS, tl.arange(0, COLUMNS)
    # Rows that are read at once lie far apart, and each continues an earlier one. The prefetcher then sees
    # a few long streams, which doubles the speed on short rows.
    dealt = start + lanes % STREAMS * (COLUMNS // STREAMS) + lanes // STREAMS
    inputs = tl.load(places(x, rows, k))
    weights = tl.load(places(weight, tl.minimum(dealt, n - 1)[:, None], k)).to(inputs.dtype)
    y = tl.dot(inputs, weights.T, input_precision="ieee", out_dtype=widened(inputs).dtype)
    y = y.reshape(ROWS, COLUMNS // STREAMS, STREAMS).trans(0, 2, 1).reshape(ROWS, COLUMNS)
    store_outputs(y, bias, out, rows, start + lanes[None, :], n)


@jit(do_not_specialize=["m"])
def linear_streamed(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, K: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """For few rows on a CPU. A program reads its weights from memory once, as they lie."""
    for first in range(0, m - 3, 4):
        _some_rows(x, weight, bias, out, first, n, K, 4, COLUMNS)
    if m & 2:
        _some_rows(x, weight, bias, out, m & ~3, n, K, 2, COLUMNS)
    if m & 1:
        _some_rows(x, weight, bias, out, m - 1, n, K, 1, COLUMNS)


@jit(do_not_specialize=["m"])
def linear_row(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, K: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """For one row on a GPU. With no loop, a dependent launch loads all of its weights before it waits.

    Each lane keeps its own sum, so that the threads meet only once.
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.minimum(columns, n - 1)[:, None]
    sums = widened(tl.zeros([COLUMNS, BLOCK], x[0].dtype.element_ty))
    for start in range(0, K, BLOCK * BLOCKS):
        for block in tl.static_range(BLOCKS):
            k = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
            inside = None if K % (BLOCK * BLOCKS) == 0 else k < K
            weights = tl.load(places(weight, own, k), inside, eviction_policy="evict_first")
            sums += widened(weights) * widened(tl.load(places(x, 0, k), inside))
    store_outputs(tl.sum(sums, 1), bias, out, 0, columns, n)


@jit
def add_parts(
    parts: Any,
    bias: Any,
    out: Any,
    n: Any,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr = False,
) -> None:
    """`parts` is (array, stride between parts): the float32 products of several runs of the inputs."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(parts[0] + row * n + columns, columns < n)
    for part in tl.static_range(1, PARTS):
        y += tl.load(parts[0] + part * parts[1] + row * n + columns, columns < n)
    store_outputs(y, bias, out, row, columns, n)


@jit(do_not_specialize=["m"])
def linear_tiles(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, K: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr = 1, STAGES: tl.constexpr = None,
    POLICY: tl.constexpr = "", OVERLAPS: tl.constexpr = False,
) -> None:  # fmt: skip
    """With PARTS, which divide the blocks evenly, it writes what `add_parts` takes."""
    if OVERLAPS:
        gdc_wait()
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.program_id(2) if PARTS > 1 else 0
    y = widened(tl.zeros([ROWS, COLUMNS], x[0].dtype.element_ty))
    for start in tl.range(0, K // PARTS, BLOCK, num_stages=STAGES):
        k = part * (K // PARTS) + start + tl.arange(0, BLOCK)[None, :]
        inside = True if K % BLOCK == 0 else k < K
        inputs = tl.load(places(x, rows, k), (rows < m) & inside)
        weights = tl.load(
            places(weight, columns[:, None], k), (columns[:, None] < n) & inside, eviction_policy=POLICY
        )
        y = tl.dot(inputs, weights.to(inputs.dtype).T, y, input_precision="tf32x3", out_dtype=y.dtype)
    if OVERLAPS:
        gdc_launch_dependents()
    store_outputs(y, bias, out, part * m + rows, columns[None, :], n, rows < m)
