"""Dense layers: our matrix-vector kernels where reading the weights is the cost, and else torch's matmul."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.ops.arrays import is_recording

_STREAMS = 4  # the weight rows that a CPU's `dot` reads at once
_FEW_ROWS = 64


@tw.jit
def _finish(y: Any, places: Any, bias: Any, columns: Any, inside: Any, accumulate: Any) -> None:
    if bias is not None:
        y += tl.load(bias + columns, mask=inside).to(tl.float32)
    if accumulate:
        y += tl.load(places, mask=inside).to(tl.float32)
    tl.store(places, y, mask=inside)


@tw.jit
def _rows_product(
    arrays: Any,
    first: Any,
    n: Any,
    accumulate: Any,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    x, weight, bias, out = arrays
    rows, k = first + tl.arange(0, ROWS)[:, None], tl.arange(0, K)[None, :]
    start, lanes = tl.program_id(0) * COLUMNS, tl.arange(0, COLUMNS)
    # Rows that are read at once lie far apart, and each continues an earlier one. The prefetcher then sees
    # a few long streams, which doubles the speed on short rows.
    dealt = start + lanes % _STREAMS * (COLUMNS // _STREAMS) + lanes // _STREAMS
    weights = tl.load(weight + tl.minimum(dealt, n - 1)[:, None] * K + k).to(x.dtype.element_ty)
    y = tl.dot(tl.load(x + rows * K + k), weights.T)
    y = y.reshape(ROWS, COLUMNS // _STREAMS, _STREAMS).trans(0, 2, 1).reshape(ROWS, COLUMNS)
    columns = start + lanes[None, :]
    _finish(y, out + rows * n + columns, bias, columns, columns < n, accumulate)


@tw.jit(do_not_specialize=["rows", "n", "accumulate"])
def cpu_matvec(
    x: Any, weight: Any, bias: Any, out: Any, rows: Any, n: Any, accumulate: Any, K: tl.constexpr, COLUMNS: tl.constexpr
) -> None:  # fmt: skip
    """A program reads its weights from memory once, whatever the number of rows."""
    for first in range(0, rows - 3, 4):
        _rows_product((x, weight, bias, out), first, n, accumulate, K, 4, COLUMNS)
    if rows & 2:
        _rows_product((x, weight, bias, out), rows & ~3, n, accumulate, K, 2, COLUMNS)
    if rows & 1:
        _rows_product((x, weight, bias, out), rows - 1, n, accumulate, K, 1, COLUMNS)


@tw.jit(do_not_specialize=["n", "accumulate"])
def gpu_matvec(
    x: Any, weight: Any, bias: Any, out: Any, n: Any, accumulate: Any, K: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One row. Each lane keeps its own sum, so that the threads meet only once."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    starts = weight + tl.minimum(columns, n - 1)[:, None] * K
    sums = tl.zeros([COLUMNS, BLOCK], tl.float32)
    for start in tl.range(0, K, BLOCK, num_stages=STAGES):
        k = start + tl.arange(0, BLOCK)[None, :]
        inside = None if K % BLOCK == 0 else k < K
        weights = tl.load(starts + k, mask=inside, eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(x + k, mask=inside).to(tl.float32)
    _finish(tl.sum(sums, 1), out + columns, bias, columns, columns < n, accumulate)


def _gpu_tiling(k: int) -> tuple[int, ...]:
    """Warps, and the last arguments of `gpu_matvec`."""
    if k > 2048:
        return 4, 4, 1024, 3
    return 4, 4, tw.next_power_of_2(k), 1


@functools.cache
def _cpu_prefers_torch(dtype: torch.dtype) -> bool:
    """For many rows. Without instructions for a narrow float, torch's matmul is several times slower than ours."""
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16())


def describe_matmuls(device: torch.device, dtype: torch.dtype) -> str:
    if device.type != "cpu":
        return "tilewright's for one row, torch's for more"
    return "tilewright's in decode, torch's for long prompts" if _cpu_prefers_torch(dtype) else "tilewright's"


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs]; it may be narrower than the activations
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, out: torch.Tensor, accumulate: bool = False) -> None:
        """Writes or adds x @ weight.T + bias to `out`. Both are contiguous."""
        (n, k), rows, arrays = self.weight.shape, len(x), (x, self.weight, self.bias, out)
        if x.is_cpu and (is_recording() or rows <= _FEW_ROWS or not _cpu_prefers_torch(x.dtype)):
            columns = 48 if k < 1024 else 32
            cpu_matvec[(tw.cdiv(n, columns),)](*arrays, rows, n, int(accumulate), k, columns)
        elif rows == 1:
            warps, *sizes = _gpu_tiling(k)
            gpu_matvec[(tw.cdiv(n, sizes[0]),)](*arrays, n, int(accumulate), k, *sizes, num_warps=warps)
        else:
            matmul = functools.partial(self._torch_matmul, x, out, accumulate)
            tw.host_task(matmul, [x], [out], args=(), name="matmul", exclusive=True, capturable=True)

    def _torch_matmul(self, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        weight = self.weight.to(x.dtype)
        if self.bias is None or accumulate:
            out.addmm_(x, weight.T, beta=int(accumulate))
            if self.bias is not None:
                out += self.bias
        else:
            torch.addmm(self.bias, x, weight.T, out=out)
