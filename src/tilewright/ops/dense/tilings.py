"""Chooses the kernel and the tiles of `linear`. The rows fall into a few classes, each compiled once."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.dense import kernels, quantized_gpu
from tilewright.runtime.sizes import cdiv, next_power_of_2

CPU_FEW_ROWS = 32
_CPU_LONGEST = 1 << 15  # a row of weights that is read as one tile
_WEIGHTS_A_THREAD = 64


class Tiling(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]  # through the outputs, the rows and perhaps parts of the inputs
    sizes: tuple[int, ...]  # the kernel's last arguments
    options: dict[str, int]

    def launch(
        self, x: Any, weight: Any, bias: Any, out: Any, shape: tuple[int, int, int], device: str
    ) -> None:
        """`shape` counts the rows, the outputs and the inputs."""
        (m, n, _), parts = shape, math.prod(self.grid[2:])
        if parts == 1 or not m:
            self.kernel[self.grid if m else (0,)](x, weight, bias, out, *shape, *self.sizes, **self.options)
            return
        sums = arrays.temporary((parts, m, n), types.fp32, device)
        self.kernel[self.grid](x, weight, None, (sums, n, 1), *shape, *self.sizes, **self.options)
        kernels.add_parts[cdiv(n, 1024), m]((sums, m * n), bias, out, n, parts, 1024)


def on_cpu(m: int, n: int, k: int) -> Tiling:
    if m <= CPU_FEW_ROWS and k <= _CPU_LONGEST:
        columns = 48 if k < 1024 and n % 96 == 0 else 32
        return Tiling(kernels.linear_streamed, (cdiv(n, columns), 1), (columns,), {})
    return Tiling(kernels.linear_tiles, (cdiv(n, 64), cdiv(m, 64)), (64, 64, cdiv(k, cdiv(k, 2048))), {})


def on_gpu(m: int, n: int, k: int, itemsize: int, multiprocessors: int) -> Tiling:
    if m == 1:
        warps = max(min(4 if k <= 8192 else 8, next_power_of_2(k) // 256), 1)
        columns = min(max(next_power_of_2(_WEIGHTS_A_THREAD * 32 * warps // k + 1) // 2, 2), 16)
        sizes = (columns, 256 * warps, min(cdiv(k, 256 * warps), 8))
        return Tiling(kernels.linear_row, (cdiv(n, columns), 1), sizes, {"num_warps": warps})
    if itemsize == 2 and m <= 128 and n % 64 == 0 and k % 128 == 0:
        rows = max(next_power_of_2(m), 8)
        columns, block = 64, 128 if rows < 64 else 64
        parts = next(
            p for p in (4, 2, 1) if p == 1 or (k % (p * 512) == 0 and n // columns * p <= multiprocessors)
        )
        stages = min((108 << 10) // ((rows + columns) * block * 2), 6)
        return Tiling(
            kernels.linear_tiles, (n // columns, 1, parts), (columns, rows, block, parts, stages), {}
        )
    rows = min(max(next_power_of_2(m), 16), 128)
    columns = 128 if rows == 128 and n >= 128 * multiprocessors else 64 if n >= 48 * multiprocessors else 32
    block = min(max(next_power_of_2(k), 16), (512 if max(rows, columns) <= 32 else 256) // max(itemsize, 2))
    stages = max(min((96 << 10) // ((rows + columns) * block * itemsize), 6), 2)
    options = {"num_warps": 8 if rows * columns > 8192 else 4, "num_stages": stages}
    return Tiling(kernels.linear_tiles, (cdiv(n, columns), cdiv(m, rows)), (columns, rows, block), options)


@functools.lru_cache(maxsize=1024)
def quantized_on_gpu(
    m: int, n: int, k: int, bits: int, group: int, itemsize: int, multiprocessors: int
) -> Tiling:
    span, rows = 512 // bits, min(max(next_power_of_2(m), 8), 128 if itemsize == 2 else 16)
    if rows <= 16 and itemsize == 2:
        columns, slices = 32, min(next_power_of_2(cdiv(k, span)), 8)
        block, options = slices * span, {"num_warps": slices, "num_stages": 3}
    else:
        columns, slices, block, options = 64, 1, span, {"num_warps": 4, "num_stages": 3}
    sizes = (cdiv(k, block), bits, group, columns, rows, block, slices, k % block == 0)
    return Tiling(
        quantized_gpu.multiply, (cdiv(n, columns), cdiv(m, rows)), sizes, options | {"specialize": False}
    )
