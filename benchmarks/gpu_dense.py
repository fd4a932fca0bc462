"""`linear` on int4 and int8 weights of Llama-3-8B's shapes, beside the faster of ours and cuBLAS on bfloat16.

Each call goes through so many different weights that L2 holds none of them when its turn comes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from benchmarks.harness import Row, kernel_times
from tilewright import ops
from tilewright.tolerances import assert_close

SHAPES = {"qkv": (6144, 4096), "output": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
ROWS, GOALS, ROTATED_BYTES = (1, 8, 16), {"int4": 2.2, "int8": None}, 800 << 20


def times_of(n: int, k: int) -> Iterator[tuple[int, dict[str, float]]]:
    count = ROTATED_BYTES // (2 * n * k) + 1
    plain = [torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * k**-0.5 for _ in range(count)]
    weights = {"bf16": plain} | {kind: [ops.quantize(w, kind) for w in plain] for kind in GOALS}
    for m in ROWS:
        x, out = (torch.randn(m, width, dtype=torch.bfloat16, device="cuda") for width in (k, n))
        for kind, (first, *_) in weights.items():
            values = first if kind == "bf16" else first.dequantize()
            assert_close(ops.linear(x, first), (x.float() @ values.float().T).to(x.dtype))
        contenders = {
            kind: lambda own=own, x=x, out=out: [ops.linear(x, w, out=out) for w in own]
            for kind, own in weights.items()
        }
        seconds = kernel_times(
            contenders | {"cuBLAS": lambda x=x, out=out: [torch.mm(x, w.T, out=out) for w in plain]}, calls=2
        )
        yield m, {name: time / count for name, time in seconds.items()}


def rows_of(work: str, seconds: dict[str, float]) -> Iterator[Row]:
    for kind, goal in GOALS.items():
        shown = {name: seconds[name] for name in (kind, "bf16", "cuBLAS")}
        yield Row(f"{work}, {kind}", "x the best bf16", seconds["best"] / seconds[kind], goal, seconds=shown)


def run() -> Iterator[Row]:
    layers = {m: Counter[str]() for m in ROWS}
    for name, (n, k) in SHAPES.items():
        for m, seconds in times_of(n, k):
            seconds["best"] = min(seconds["bf16"], seconds["cuBLAS"])
            layers[m].update(seconds)
            yield from rows_of(f"{name} {n} x {k}, {m} rows", seconds)
    for m, total in layers.items():
        yield from rows_of(f"all four, {m} rows", dict(total))
