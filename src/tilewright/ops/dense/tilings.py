"""Chooses the kernel and the tiles of `linear`. The rows fall into a few classes, each compiled once."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from tilewright.backends import get_target
from tilewright.backends.gpu.devices import RESERVED_SHARED_BYTES
from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.dense import kernels, quantized_gpu
from tilewright.runtime import context
from tilewright.runtime.sizes import cdiv, next_power_of_2
from tilewright.targets import GpuTarget

CPU_FEW_ROWS, GPU_FEW_ROWS = 32, 128
_CPU_LONGEST = 1 << 15  # a row of weights that is read as one tile
_CPU_CACHED = 96 << 10  # weights
_WEIGHTS_A_THREAD = 64
_SHARED_BYTES = 228 << 10  # of one of Hopper's multiprocessors
_STAGED_BYTES = 200 << 10  # so that no multiprocessor takes two programs while another has none


class Tiling(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]  # through the outputs, the rows and perhaps parts of the inputs
    sizes: tuple[Any, ...]  # the kernel's last arguments
    options: dict[str, int]
    overlaps: bool = False  # whether the kernel takes OVERLAPS

    def launch(
        self, x: Any, weight: Any, bias: Any, out: Any, shape: tuple[int, int, int], device: str
    ) -> None:
        """`shape` counts the rows, the outputs and the inputs."""
        (m, n, _), parts = shape, math.prod(self.grid[2:])
        own = {"OVERLAPS": True, "launch_pdl": True} if self.overlaps and not arrays.is_recording() else {}
        if parts == 1 or not m:
            self.kernel[self.grid if m else (0,)](
                x, weight, bias, out, *shape, *self.sizes, **self.options, **own
            )
            return
        sums = arrays.temporary((parts, m, n), types.fp32, device)
        self.kernel[self.grid](x, weight, None, (sums, n, 1), *shape, *self.sizes, **self.options, **own)
        kernels.add_parts[cdiv(n, 1024), m]((sums, m * n), bias, out, n, parts, 1024, **own)


def card_of(device: str) -> tuple[int, bool]:
    """Its multiprocessors, and whether products are warp-specialised there."""
    from tilewright.backends.gpu.choice import why_never_specialized
    from tilewright.backends.gpu.devices import find_gpu

    target = get_target(context.choose_target(device))
    gpu = find_gpu(target, device) if isinstance(target, GpuTarget) else None
    return (gpu.compute_units, not why_never_specialized(gpu.arch)) if gpu else (1, False)


def _parts(blocks: int, n: int, tiles: int, programs: int, least: int) -> int:
    """How many share a tile's blocks of inputs, each taking at least so many, to have up to that many programs."""
    fits = (
        p for p in (4, 2) if n % 16 == 0 and blocks % p == 0 and blocks >= p * least and tiles * p <= programs
    )
    return next(fits, 1)


def on_cpu(m: int, n: int, k: int) -> Tiling:
    if m <= CPU_FEW_ROWS and k <= _CPU_LONGEST:
        # Wide programs start less often, but must share out evenly, and their weights must stay in the cache.
        threads = arrays.compute_units("cpu")
        even = (c for c in (96, 64, 48) if n % (c * threads) == 0 or n > 16 * c * threads)
        columns = next((c for c in even if c * k <= _CPU_CACHED), 32)
        # A gated activation fuses only if no program lies across the middle.
        if n % (2 * columns) and n % 128 == 0:
            columns = 64
        return Tiling(kernels.linear_streamed, (cdiv(n, columns), 1), (columns,), {})
    return Tiling(kernels.linear_tiles, (cdiv(n, 64), cdiv(m, 128)), (64, 128, cdiv(k, cdiv(k, 2048))), {})


def on_gpu(m: int, n: int, k: int, itemsize: int, multiprocessors: int, specializes: bool = False) -> Tiling:
    if m == 1:
        warps = 1 if k < 1024 else 4 if k <= 8192 else 8
        weights = _WEIGHTS_A_THREAD * 32 * warps * (4 if warps == 1 and n >= 128 * multiprocessors else 1)
        columns = min(max(next_power_of_2(weights // k + 1) // 2, 2), 16)
        sizes = (columns, 256 * warps, min(cdiv(k, 256 * warps), 8))
        return Tiling(kernels.linear_row, (cdiv(n, columns), 1), sizes, {"num_warps": warps})
    if specializes and itemsize == 2 and m <= GPU_FEW_ROWS and k % 64 == 0:
        return _specialized(m, n, k, multiprocessors)
    rows = min(max(next_power_of_2(m), 16), 128)
    columns = 128 if rows == 128 and n >= 128 * multiprocessors else 64 if n >= 48 * multiprocessors else 32
    block = min(max(next_power_of_2(k), 16), (512 if max(rows, columns) <= 32 else 256) // max(itemsize, 2))
    stages = max(min((96 << 10) // ((rows + columns) * block * itemsize), 6), 2)
    options = {"num_warps": 8 if rows * columns > 8192 else 4, "num_stages": stages}
    return Tiling(kernels.linear_tiles, (cdiv(n, columns), cdiv(m, rows)), (columns, rows, block), options)


def _specialized(m: int, n: int, k: int, multiprocessors: int) -> Tiling:
    rows, longest = (16, 256) if m <= 16 else (64, 128) if m <= 64 else (128, 64)
    columns, block = 128 if rows == 128 and n >= 128 * multiprocessors else 64, math.gcd(k, longest)
    parts = _parts(k // block, n, cdiv(n, columns), multiprocessors, (512 if rows == 16 else 1024) // block)
    stages = min(_STAGED_BYTES // (2 * (rows + columns) * block), 8)
    # Each weight is read once, and would push the step's code, tables and activations out of the cache.
    sizes = (columns, rows, block, parts, stages, "evict_first")
    return Tiling(kernels.linear_tiles, (cdiv(n, columns), 1, parts), sizes, {}, overlaps=True)


def _at_once(m: int, n: int, spans: int, form: tuple[int, int], multiprocessors: int) -> Tiling | None:
    """Each program reads its inputs for itself. So with several rows, all must fit on the card together."""
    shapes = [(warps, spans // warps) for warps in (4, 2, 1) if spans % warps == 0 and spans <= 4 * warps]
    shapes += [(warps, 4) for warps in (4, 2) if spans % (4 * warps) == 0 and spans <= 32 * warps]
    if not shapes:
        return None
    warps, each = shapes[0]
    grid = (n // 16, 1, spans // (warps * each))
    fits = math.prod(grid) * warps <= 12 * multiprocessors
    if m > 1 and not fits:
        return None
    # A multiprocessor holds 12 warps of 168 registers, or 16 of 128. Room to spare would let programs crowd.
    options = {"num_warps": warps, "maxnreg": 168 if fits else 128, "specialize": False}
    return Tiling(quantized_gpu.multiply_at_once, grid, (*form, 16, 8, warps, each), options, overlaps=True)


@functools.lru_cache(maxsize=1024)
def quantized_on_gpu(
    m: int, n: int, k: int, bits: int, group: int, itemsize: int, multiprocessors: int, specializes: bool = False
) -> Tiling:  # fmt: skip
    spans, is_even = cdiv(k, 256) * bits // 4, k % 256 == 0
    if m <= 8 and itemsize == 2 and is_even and n % 16 == 0:
        if tiling := _at_once(m, n, spans, (bits, group), multiprocessors):
            return tiling
    is_few = m <= 16 or itemsize > 2
    rows = 16 if is_few else 128 if m > 64 and specializes else 64
    columns, residents = (64, 3) if is_few else (128, 1)
    parts = _parts(spans, n, cdiv(n, columns), residents * multiprocessors, 2) if m <= GPU_FEW_ROWS else 1
    stages = 4 if rows == 64 and specializes else 2
    if is_few and itemsize == 2 and specializes:
        # Stages fill a program's share of shared memory, so that no multiprocessor takes more than its share of them.
        sharers = min(max(cdiv(cdiv(n, columns) * parts, multiprocessors), 2), 4)
        share = _SHARED_BYTES // sharers - RESERVED_SHARED_BYTES
        stage = columns * (128 + 2048 // bits // group) + rows * 2048 // bits
        stages = max(share // stage, 2)
    specializes &= not is_few
    sizes = (spans // parts, bits, group, columns, rows, is_even, stages, specializes)
    options = {"num_warps": columns // 16, "specialize": specializes}
    return Tiling(
        quantized_gpu.multiply_tiles, (cdiv(n, columns), cdiv(m, rows), parts), sizes, options, overlaps=True
    )
