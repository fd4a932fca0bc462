"""Unchanged Triton kernels on an sm_90 GPU, through tilewright and through Triton, each at its best settings."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from benchmarks import product_kernels as kernels
from benchmarks.harness import Row, geometric_mean, kernel_times, speedup, wall_times
from benchmarks.product_kernels import Maker, Settings, Work
from tilewright.tolerances import assert_close


def settings(*rows: tuple[int, ...]) -> list[Settings]:
    """Each row is the block's extents, then the warps and the stages."""
    return [dict(zip(("BM", "BN", "BK"), row[:-2]), num_warps=row[-2], num_stages=row[-1]) for row in rows]


MATMUL = settings((128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (128, 128, 64, 4, 3))
FP8 = settings((128, 256, 128, 8, 3), (128, 128, 128, 8, 5), (64, 128, 128, 4, 3), (64, 128, 128, 4, 4))
ATTENTION = settings((128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3), (64, 128, 4, 2))
TALL = settings((256, 64, 8, 3), (256, 64, 16, 3), (256, 32, 16, 4))
SMALL = settings((64, 128, 64, 4, 4), (128, 64, 64, 4, 4), (64, 64, 64, 4, 4))


class Case(NamedTuple):
    make: Callable[[Maker], Work]
    settings: list[Settings]
    at_least: float | None = 1.0
    vendor: str = ""


def attention(kernel: Any, length: int, d: int) -> Callable[[Maker], Work]:
    return lambda make: make.attention(kernel, 32, length, d)


POINTERS = {
    "matmul, 4,096^3": Case(lambda make: make.wrapped(4096, 4096, 4096), MATMUL, vendor="cuBLAS"),
    "block-pointer matmul, 6,000x4,096x2,048": Case(
        lambda make: make.block_pointers(6000, 4096, 2048), MATMUL
    ),
    "linear with bias and SiLU, 6,000x4,096^2": Case(lambda make: make.with_silu(6000, 4096, 4096), MATMUL),
    "FP8 with block scales, 4,096^3": Case(lambda make: make.block_scaled(4096, 4096, 4096), FP8[1:]),
    "int8 weights, 4,096^3": Case(lambda make: make.int8_weights(4096, 4096, 4096), MATMUL),
    "8 experts, 8,192x4,096x2,048": Case(lambda make: make.experts(4096, 4096, 2048), MATMUL),
    "causal attention, block pointers, 8k, 128": Case(
        attention(kernels.block_pointer_attention, 8192, 128), ATTENTION[:4], vendor="cuDNN"
    ),
    "causal attention, block pointers, 8k, 64": Case(
        attention(kernels.block_pointer_attention, 8192, 64), ATTENTION[:4] + TALL
    ),
    "causal attention, masks, 6,000, 128": Case(attention(kernels.pointer_attention, 6000, 128), ATTENTION),
    "causal attention, masks, 6,000, 64": Case(
        attention(kernels.pointer_attention, 6000, 64), ATTENTION + TALL
    ),
}
OTHERS = {
    "matmul, 8,192^3": Case(lambda make: make.wrapped(8192, 8192, 8192), MATMUL, vendor="cuBLAS"),
    "matmul, 8,192^2x256": Case(lambda make: make.wrapped(8192, 8192, 256), MATMUL, None),
    "matmul, 1,024^3": Case(lambda make: make.wrapped(1024, 1024, 1024), SMALL, None),
    "descriptor matmul, 4,096^3": Case(lambda make: make.descriptors(4096, 4096, 4096), MATMUL, 0.98),
    "descriptor matmul, FP8, 4,096^3": Case(
        lambda make: make.descriptors(4096, 4096, 4096, torch.float8_e4m3fn), FP8[:2], 0.98
    ),
    "descriptor attention, 4k, 128": Case(
        attention(kernels.descriptor_attention, 4096, 128), ATTENTION, 0.98
    ),
    "descriptor sum, 8,192^2": Case(
        lambda make: make.descriptor_sum(8192, 8192), settings((64, 128, 4, 1)), 0.98
    ),
}
CASES = POINTERS | OTHERS


def launchers(work: Work, chosen: Settings) -> dict[str, Callable[[], Any]]:
    """Those of the two sides that can run these settings."""
    found = {}
    for side, kernel in (("Triton", work.kernel), ("tilewright", tw.jit(work.kernel))):
        with contextlib.suppress(triton.OutOfResources, tw.MemoryOverflowError):
            (launch := work.launcher(kernel, chosen))()
            found[side] = launch
    return found


def compile_ahead(name: str, nth: int) -> None:
    launchers(CASES[name].make(Maker("cuda")), CASES[name].settings[nth])


def vendor_call(vendor: str, work: Work, chosen: Settings) -> Callable[[], torch.Tensor]:
    arguments = work.bind(chosen)[1]
    if vendor == "cuBLAS":
        return lambda: torch.matmul(*arguments[:2], out=work.out)
    q, k, v = (x.view(1, -1, arguments[4], x.shape[1]) for x in arguments[:3])
    attend = torch.nn.functional.scaled_dot_product_attention
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(lambda: attend(q, k, v, is_causal=True))


def compare(name: str, case: Case) -> Iterator[Row]:
    """Each side's best settings are found first, and then timed afresh."""
    work, expected = case.make(Maker("cuda")), None
    trials = {f"{side} {k}": f for k, s in enumerate(case.settings) for side, f in launchers(work, s).items()}
    for launch in trials.values():
        work.out.fill_(torch.nan)
        launch()
        expected = work.out[::61].clone() if expected is None else expected
        assert_close(work.out[::61], expected, slack=4)
    tried = kernel_times(trials, rounds=3, calls=3)
    best = {
        side: trials[min((trial for trial in tried if trial.startswith(side)), key=tried.__getitem__)]
        for side in ("tilewright", "Triton")
    }
    if case.vendor:
        best[case.vendor] = vendor_call(case.vendor, work, case.settings[0])
        assert_close(best[case.vendor]().reshape(work.out.shape)[::61], expected, slack=4)
    seconds = kernel_times(best, rounds=15, calls=5)
    yield speedup(
        f"{name}: {work.flops / seconds['tilewright'] / 1e12:.0f} TFLOP/s", seconds, "Triton", case.at_least
    )
    if case.vendor:
        yield speedup(name, seconds, case.vendor, 0.97 if case.vendor == "cuBLAS" else 0.95)


def launch_row() -> Row:
    work = Maker("cuda", units=1).descriptors(128, 128, 64)
    seconds = wall_times(launchers(work, MATMUL[-1]), sync=torch.cuda.synchronize)
    share = seconds["tilewright"] / seconds["Triton"]
    return Row("warm launch with three descriptors", "of Triton's time", share, None, 0.5, seconds)


def run() -> Iterator[Row]:
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 14)) as pool:
        pool.starmap(
            compile_ahead, [(n, k) for n, case in CASES.items() for k in range(len(case.settings))], 1
        )
    against_triton = []
    for name, case in CASES.items():
        rows = list(compare(name, case))
        against_triton += rows[:1] * (name in POINTERS)
        yield from rows
    yield geometric_mean("pointer and block-pointer kernels, geometric mean", against_triton, 1.25)
    yield launch_row()
