"""SwiGLU and the KV allocator on the GPU."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from liger_kernel.ops.swiglu import swiglu_forward
from liger_kernel.transformers.functional import liger_swiglu

from benchmarks.cpu_ops import check_slots, eager_swiglu, extend_arguments, growth_row
from benchmarks.harness import Row, kernel_times, speedup, wall_times
from tilewright import ops
from tilewright.tolerances import assert_close

TOKENS = 1 << 20


def large_swiglu_rows(layout: str, up: torch.Tensor, gate: torch.Tensor) -> Iterator[Row]:
    compiled, (a, b) = torch.compile(eager_swiglu, dynamic=False), (up.contiguous(), gate.contiguous())
    assert_close(ops.swiglu(up, gate)[:, ::97], eager_swiglu(up[:, ::97].float(), gate[:, ::97].float()))
    seconds = kernel_times(
        {
            "tilewright": lambda: ops.swiglu(up, gate),
            "torch.compile": lambda: compiled(up, gate),
            "Liger": lambda: swiglu_forward(b, a),  # it needs contiguous inputs, and is spared making them
            "a plain add": lambda: a + b,
        },
        calls=4,
    )
    work = f"swiglu, 32x2048x4096 float16, {layout}"
    yield speedup(work, seconds, min("torch.compile", "Liger", key=seconds.__getitem__), 0.99)
    yield speedup(work, seconds, "a plain add", 0.95)


def small_swiglu_rows() -> Iterator[Row]:
    up, gate = torch.randn(2, 1, 4096, device="cuda").half()
    assert_close(ops.swiglu(up, gate), eager_swiglu(up.float(), gate.float()))
    calls = {
        "tilewright": lambda: ops.swiglu(up, gate),
        "torch eager": lambda: eager_swiglu(up, gate),
        "Liger": lambda: liger_swiglu(gate, up),
    }
    seconds = wall_times(calls, sync=torch.cuda.synchronize)
    yield speedup("swiglu, 1x4096, wall time", seconds, "torch eager", 1.3)
    yield speedup("swiglu, 1x4096, wall time", seconds, "Liger", 4.0)


def extend_rows(batch: int) -> Iterator[Row]:
    before, after, _, free, out = arguments = extend_arguments(batch, TOKENS, "cuda")
    calls = {"tilewright": lambda: ops.alloc_extend(*arguments, 16), "a plain fill": lambda: out.fill_(7)}
    peers = Path(os.environ.get("TILEWRIGHT_SHARED", "."), "data", "ub_kernels.py")
    if peers.exists():
        tiled, longest = runpy.run_path(str(peers))["alloc_extend_tiled"], int((after - before).max())
        for block in (512, 1024, 2048, 4096, 8192):
            calls[f"tiled {block}"] = lambda block=block: tiled[(batch,)](
                before, after, free, out, batch, 16, longest, block
            )
    else:
        print("TILEWRIGHT_SHARED is not set, so the tiled Triton kernel is left out", file=sys.stderr)
    for name in calls.keys() - {"a plain fill"}:
        out.zero_()
        calls[name]()
        check_slots(arguments)
    seconds, work = kernel_times(calls, calls=20), f"alloc_extend, 1M tokens in {batch} requests"
    yield speedup(work, seconds, "a plain fill", 0.5)
    if peers.exists():
        yield speedup(
            work, seconds, min((name for name in calls if "tiled" in name), key=seconds.__getitem__), 1.0
        )


def run() -> Iterator[Row]:
    fused = torch.randn(32, 2048, 8192, device="cuda", dtype=torch.float16)
    yield from large_swiglu_rows("contiguous", *fused.view(2, 32, 2048, 4096))
    yield from large_swiglu_rows("halves", fused[..., 4096:], fused[..., :4096])
    yield from small_swiglu_rows()
    yield from extend_rows(256)
    yield from extend_rows(1)
    yield growth_row("cuda", kernel_times)
