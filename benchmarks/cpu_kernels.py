"""Liger's kernels and the examples on the CPU, beside torch."""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from liger_kernel.ops.layer_norm import layer_norm_forward
from liger_kernel.ops.rms_norm import rms_norm_forward
from liger_kernel.ops.softmax import _softmax_forward
from liger_kernel.ops.swiglu import _swiglu_forward_kernel, swiglu_forward

import tilewright as tw
from benchmarks.harness import Row, geometric_mean, speedup, wall_times
from examples.matmul import matmul
from examples.row_gather import gather_rows
from tilewright.tolerances import assert_close

Function = Callable[..., torch.Tensor]

# For each op: Liger's forward pass, torch's spellings of it, and how many matrices and vectors it takes.
OPS: dict[str, tuple[Function, list[Function], int, int]] = {
    "swiglu": (
        lambda a, b: swiglu_forward(a, b)[2],
        [lambda a, b: F.silu(a) * b, lambda a, b: F.silu(a).mul_(b)],
        2,
        0,
    ),
    "softmax": (lambda x: _softmax_forward(x)[0], [lambda x: torch.softmax(x, -1)], 1, 0),
    "rms_norm": (
        lambda x, w: rms_norm_forward(x, w, 1e-6, 0.0, "llama", None)[0],
        [lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)],
        1,
        1,
    ),
    "layer_norm": (
        lambda x, w, b: layer_norm_forward(x, w, b, 1e-5)[0],
        [lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5)],
        1,
        2,
    ),
}


def liger_rows() -> Iterator[Row]:
    """Both sides allocate their outputs."""
    eager_rows, compiled_rows = [], []
    for name, (liger, spellings, matrices, vectors) in OPS.items():
        for dtype in (torch.float32, torch.bfloat16):
            for rows in (256, 1024):
                args = [
                    torch.randn(shape).to(dtype) for shape in [(rows, 4096)] * matrices + [(4096,)] * vectors
                ]
                torch.compiler.reset()
                functions = {"tilewright": liger, "torch.compile": torch.compile(spellings[0], dynamic=False)}
                functions |= {f"eager {k}": spelling for k, spelling in enumerate(spellings)}
                with tw.intercept_triton():
                    assert_close(liger(*args), spellings[0](*(x.double() for x in args)))
                    seconds = wall_times({k: lambda f=f, args=args: f(*args) for k, f in functions.items()})
                seconds["torch eager"] = min(seconds[f"eager {k}"] for k in range(len(spellings)))
                work = f"Liger {name}, {rows}x4096 {str(dtype)[6:]}"
                eager_rows.append(speedup(work, seconds, "torch eager", 1.0))
                compiled_rows.append(speedup(work, seconds, "torch.compile"))
                yield from (eager_rows[-1], compiled_rows[-1])
    yield geometric_mean("Liger, geometric mean", eager_rows, 1.8)
    yield geometric_mean("Liger, geometric mean", compiled_rows, 1.3)


def example_rows() -> Iterator[Row]:
    """Neither side allocates."""
    a, b, out = torch.randn(3, 1024, 1024)
    assert_close(matmul(a, b, out), a @ b)
    seconds = wall_times(
        {"tilewright": lambda: matmul(a, b, out), "torch.matmul": lambda: torch.matmul(a, b, out=out)}
    )
    yield speedup("matmul example, 1024^3 float32", seconds, "torch.matmul", 0.7)

    table, index, out = torch.randn(16384, 1024), torch.randint(16384, (4096,)), torch.empty(4096, 1024)
    assert torch.equal(gather_rows(table, index, out), table[index])
    seconds = wall_times(
        {
            "tilewright": lambda: gather_rows(table, index, out),
            "torch.index_select": lambda: torch.index_select(table, 0, index, out=out),
        }
    )
    yield speedup("row gather example, 4096 rows of 1024 float32", seconds, "torch.index_select", 0.9)


def launch_swiglu(kernel: object, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(gate)
    kernel[(1,)](gate, up, out, 4096, 1.0, n_cols=4096, BLOCK_SIZE=4096)
    return out


def launch_rows() -> Iterator[Row]:
    kernel, (gate, up) = tw.jit(_swiglu_forward_kernel), torch.randn(2, 1, 4096)
    assert_close(launch_swiglu(kernel, gate, up), F.silu(gate) * up)
    seconds = wall_times(
        {"tilewright": lambda: launch_swiglu(kernel, gate, up), "eager": lambda: F.silu(gate) * up}
    )
    yield Row(
        "warm launch, 1x4096 swiglu",
        "of eager's time",
        seconds["tilewright"] / seconds["eager"],
        None,
        1.0,
        seconds,
    )
    with tempfile.TemporaryDirectory() as cache:
        for work, limit in (("first launch, empty cache", 1500), ("first launch, from the disk cache", 50)):
            child = [sys.executable, "-m", "benchmarks.cpu_kernels"]
            # An installed package has its bytecode, so this checkout may keep its own.
            settings = {"TILEWRIGHT_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            printed = subprocess.check_output(child, env=os.environ | settings)
            yield Row(f"{work} (Liger layer_norm)", "ms", float(printed) * 1000, at_most=limit)


def run() -> Iterator[Row]:
    yield from liger_rows()
    yield from example_rows()
    yield from launch_rows()


if __name__ == "__main__":  # times a new process's first launch
    inputs = torch.randn(256, 4096), torch.randn(4096), torch.randn(4096)
    gc.collect()  # or the first full collection, of all that torch has imported, may fall into the timing
    with tw.intercept_triton():
        start = time.perf_counter()
        layer_norm_forward(*inputs, 1e-5)
        print(time.perf_counter() - start)
