"""Chooses the kernel and the tiles of `linear`. The rows fall into a few classes, each compiled once."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.ops.dense import kernels
from tilewright.runtime.sizes import cdiv, next_power_of_2

CPU_FEW_ROWS = 32
_CPU_LONGEST = 1 << 15  # a row of weights that is read as one tile
_WEIGHTS_A_THREAD = 64


class Tiling(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    sizes: tuple[int, ...]  # the kernel's last arguments
    options: dict[str, int]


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
    rows = min(max(next_power_of_2(m), 16), 128)
    columns = 128 if rows == 128 and n >= 128 * multiprocessors else 64 if n >= 48 * multiprocessors else 32
    block = min(max(next_power_of_2(k), 16), (512 if max(rows, columns) <= 32 else 256) // max(itemsize, 2))
    stages = max(min((96 << 10) // ((rows + columns) * block * itemsize), 6), 2)
    options = {"num_warps": 8 if rows * columns > 8192 else 4, "num_stages": stages}
    return Tiling(kernels.linear_tiles, (cdiv(n, columns), cdiv(m, rows)), (columns, rows, block), options)
