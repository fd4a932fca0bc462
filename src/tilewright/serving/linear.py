"""Dense layers: `ops.linear`, or the vendor's matmul where a step is faster with that."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

import tilewright as tw
from tilewright import ops
from tilewright.ops.dense import tilings


def _most_rows(device: torch.device, dtype: torch.dtype) -> int | None:
    """For our kernels. They need warp specialisation to beat a GPU's own from two rows on, and have no use for AMX."""
    if device.type != "cpu":
        return tilings.GPU_FEW_ROWS if dtype.itemsize == 2 and tilings.card_of(str(device))[1] else 1
    return 32 if dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported() else None


def describe_matmuls(device: torch.device, dtype: torch.dtype, quantized: str | None) -> str:
    if quantized:
        return f"tilewright's, on {quantized} weights"
    most = _most_rows(device, dtype)
    rows = "one row" if most == 1 else f"up to {most} rows"
    return f"tilewright's for {rows}, torch's for more" if most else "tilewright's"


@dataclass(frozen=True)
class Linear:
    weight: Any  # [outputs, inputs]; it may be narrower than the activations, or quantised
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        if isinstance(self.weight, ops.QuantizedWeight) or len(x) <= (
            _most_rows(x.device, x.dtype) or len(x)
        ):
            ops.linear(x, self.weight, self.bias, out)
            return
        matmul = functools.partial(torch.addmm, self.bias) if self.bias is not None else torch.mm
        call = functools.partial(matmul, x, self.weight.T, out=out)
        tw.host_task(call, [x], [out], args=(), name="matmul", exclusive=True, capturable=True)
