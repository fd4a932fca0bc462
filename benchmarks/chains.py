"""Chains of small, plain kernels on arrays larger than the cache: fused, unfused and under torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
import tilewright.language as tl
from benchmarks.harness import Contenders, Row, speedup
from tilewright.tolerances import assert_close

BLOCK, WIDTH = 1024, 2048


@tw.jit
def pointwise(x: Any, y: Any, out: Any, n: Any, OP: tl.constexpr, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + i, i < n).to(tl.float32)
    if OP == "silu":
        a *= tl.sigmoid(a)
    elif OP == "scale":
        a *= 0.125
    elif OP == "clamp":
        a = tl.clamp(a, -2, 2)
    else:
        b = tl.load(y + i, i < n).to(tl.float32)
        a = a + b if OP == "add" else a * b
    tl.store(out + i, a, i < n)


@tw.jit
def by_row(x: Any, vector: Any, out: Any, width: Any, OP: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start, j = tl.program_id(0) * width, tl.arange(0, BLOCK)
    a = tl.load(x + start + j, j < width, float("-inf") if OP == "softmax" else 0).to(tl.float32)
    if OP == "softmax":
        a = tl.exp(a - tl.max(a))
        a *= 1 / tl.sum(a)
    elif OP == "bias":
        a += tl.load(vector + j, j < width)
    else:
        if OP == "layer_norm":
            a = tl.where(j < width, a - tl.sum(a) / width, 0)
        a *= tl.rsqrt(tl.sum(a * a) / width + 1e-6) * tl.load(vector + j, j < width)
    tl.store(out + start + j, a, j < width)


IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "silu": lambda x, y, vector: functional.silu(x),
    "scale": lambda x, y, vector: x * 0.125,
    "clamp": lambda x, y, vector: x.clamp(-2, 2),
    "add": lambda x, y, vector: x + y,
    "multiply": lambda x, y, vector: x * y,
    "softmax": lambda x, y, vector: x.softmax(-1),
    "bias": lambda x, y, vector: x + vector,
    "rms_norm": lambda x, y, vector: functional.rms_norm(x, [WIDTH], vector, 1e-6),
    "layer_norm": lambda x, y, vector: functional.layer_norm(x, [WIDTH], vector, None, 1e-6),
}
CHAINS = [
    ("bias", "silu", "multiply", "scale"),
    ("add", "rms_norm", "clamp"),
    ("scale", "bias", "softmax", "multiply"),
    ("layer_norm", "bias", "silu", "add", "rms_norm", "clamp"),
]


def contenders(chain: tuple[str, ...], rows: int, device: str) -> Contenders:
    x, y, out, theirs = (torch.randn(rows, WIDTH, device=device) for _ in range(4))
    vector = torch.randn(WIDTH, device=device)

    @tw.workload
    def tasks() -> None:
        arrays = [x, *(tw.scratch(x.shape, x.dtype, device) for _ in chain[1:]), out]
        for op, source, result in zip(chain, arrays, arrays[1:]):
            if op in ("softmax", "bias", "rms_norm", "layer_norm"):
                by_row[(rows,)](source, vector, result, WIDTH, op, WIDTH)
            else:
                pointwise[(tw.cdiv(x.numel(), BLOCK),)](source, y, result, x.numel(), op, BLOCK)

    def in_torch(value: torch.Tensor, y: torch.Tensor, vector: torch.Tensor, out: torch.Tensor) -> None:
        for op in chain:
            value = IN_TORCH[op](value, y, vector)
        out.copy_(value)

    torch._dynamo.reset()
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
    found = {"tilewright": tasks().compile().execute, "fuse=False": tasks().compile(fuse=False).execute}
    compiled(x, y, vector, theirs)
    for execute in found.values():
        out.zero_()
        execute()
        assert_close(out[::61], theirs[::61], slack=8)
    return {**found, "torch.compile": lambda: compiled(x, y, vector, theirs)}


def rows_of(rows: int, device: str, times: Callable[[Contenders], dict[str, float]]) -> Iterator[Row]:
    for chain in CHAINS:
        seconds = times(contenders(chain, rows, device))
        yield speedup(", ".join(chain), seconds, "fuse=False", 1.8)
        yield speedup(", ".join(chain), seconds, "torch.compile", 1.0)
