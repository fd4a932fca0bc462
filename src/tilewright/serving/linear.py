"""Dense layers: `ops.linear`, or the vendor's matmul where a step is faster with that."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

import tilewright as tw
from tilewright import ops

_GPU_MOST_ROWS = 16


def describe_matmuls(device: torch.device) -> str:
    return (
        "tilewright's"
        if device.type == "cpu"
        else f"tilewright's for up to {_GPU_MOST_ROWS} rows, torch's for more"
    )


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs]; it may be narrower than the activations
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        if x.is_cpu or len(x) <= _GPU_MOST_ROWS:
            ops.linear(x, self.weight, self.bias, out)
            return
        matmul = functools.partial(torch.addmm, self.bias) if self.bias is not None else torch.mm
        call = functools.partial(matmul, x, self.weight.T, out=out)
        tw.host_task(call, [x], [out], args=(), name="matmul", capturable=True)
