"""Liger's kernels and the examples on a GPU, through tilewright and through Triton."""

from __future__ import annotations

import inspect
import runpy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from liger_kernel.ops.swiglu import _swiglu_forward_kernel

import tilewright as tw
from benchmarks.cpu_kernels import OPS
from benchmarks.harness import Row, kernel_times, speedup, wall_times
from examples.flash_attention import attention
from examples.matmul import matmul
from examples.row_gather import gather_rows
from tilewright.tolerances import assert_close

Function = Callable[..., torch.Tensor]


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def compare(work: str, ours: Function, theirs: Function, *args: Any) -> Row:
    found = ours(*args)
    kept = found[:64].clone()
    found.fill_(torch.nan)  # the examples share their output
    assert_close(kept, theirs(*args)[:64])
    seconds = kernel_times({"tilewright": lambda: ours(*args), "Triton": lambda: theirs(*args)}, rounds=31)
    return speedup(work, seconds, "Triton", 0.98)


def intercepted(function: Function) -> Function:
    def call(*args: Any) -> torch.Tensor:
        with tw.intercept_triton():
            return function(*args)

    return call


def liger_rows() -> Iterator[Row]:
    for name, (liger, _, matrices, vectors) in OPS.items():
        for dtype in (torch.float32, torch.bfloat16):
            for rows in (256, 1024, 16384):
                args = [
                    randn(*shape, dtype=dtype) for shape in [(rows, 4096)] * matrices + [(4096,)] * vectors
                ]
                yield compare(f"Liger {name}, {rows}x4096 {str(dtype)[6:]}", intercepted(liger), liger, *args)


def under_triton(example: Function, folder: str) -> Function:
    """The example's own file, with Triton imported in tilewright's place."""
    path = Path(folder, f"{example.__name__}.py")
    path.write_text(Path(inspect.getfile(example)).read_text().replace("import tilewright", "import triton"))
    return runpy.run_path(str(path))[example.__name__]


def example_rows() -> Iterator[Row]:
    index = torch.randint(16384, (4096,), device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        for work, example, args in (
            ("matmul example, 1024^3 float32", matmul, randn(3, 1024, 1024)),
            ("matmul example, 4096^3 float16", matmul, randn(3, 4096, 4096, dtype=torch.float16)),
            ("row gather example, 4096 rows", gather_rows, (randn(16384, 1024), index, randn(4096, 1024))),
            ("attention example, 32x2048x64 float16", attention, randn(4, 32, 2048, 64, dtype=torch.float16)),
        ):
            yield compare(work, example, under_triton(example, folder), *args)


def launch_row() -> Row:
    gate, up, out = randn(3, 1, 4096)

    def launcher(kernel: Any) -> Callable[[], object]:
        return lambda: kernel[(1,)](gate, up, out, 4096, 1.0, n_cols=4096, BLOCK_SIZE=4096)

    calls = {
        "tilewright": launcher(tw.jit(_swiglu_forward_kernel)),
        "Triton": launcher(_swiglu_forward_kernel),
    }
    calls["tilewright"]()
    assert_close(out, torch.nn.functional.silu(gate) * up)
    seconds = wall_times(calls, sync=torch.cuda.synchronize)
    share = seconds["tilewright"] / seconds["Triton"]
    return Row("warm launch, 1x4096 swiglu", "of Triton's time", share, None, 0.6, seconds)


def run() -> Iterator[Row]:
    yield launch_row()
    yield from liger_rows()
    yield from example_rows()
