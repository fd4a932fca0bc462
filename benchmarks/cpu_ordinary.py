"""Ordinary kernels beside torch eager, on one thread and on all; square products; and the cost of unrolling."""

from __future__ import annotations

import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.harness import Row, geometric_mean, speedup, wall_times
from benchmarks.ordinary import CASES
from benchmarks.ordinary.cases import Case
from benchmarks.ordinary.given import given_cases
from benchmarks.ordinary.products import product

EAGER = "torch eager"


def beside(work: str, case: Case, peer: str, at_least: float | None, rounds: int = 15) -> Row:
    for spelling in case.spellings:
        case.check(spelling)
    seconds = wall_times(
        {"tilewright": case.launch, **{str(k): f for k, f in enumerate(case.spellings)}}, rounds
    )
    seconds[peer] = min(time for name, time in seconds.items() if name != "tilewright")
    return speedup(work, seconds, peer, at_least)


def over_cases(measure: Callable[[str, Case], Row | None], at_least: float) -> Iterator[Row]:
    rows, threads = [], f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    for prefix, cases in (("reference ", given_cases()), ("", CASES)):
        for name, make in cases.items():
            torch.manual_seed(0)
            if row := measure(f"{prefix}{name}, {threads}", make()):
                rows.append(row)
                yield row
        if rows:
            yield geometric_mean(f"geometric mean of {len(rows)}, {threads}", rows, at_least)
    worst = min(rows, key=lambda row: row.value)
    yield Row(f"the worst: {worst.work}", worst.measure, worst.value, worst.at_least)


def product_rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        for n in (256, 512, 1024, 2048):
            # Without instructions for them, torch takes minutes over narrow operands in any other layout.
            case = product(
                n, n, n, dtype, (128, 128, 128 // dtype.itemsize), is_linear=dtype != torch.float32
            )
            yield beside(f"matmul {n}^3 {str(dtype)[6:]}", case, EAGER, 1.0, rounds=5)


@tw.jit
def unrolled(out, x, n, STEPS: tl.constexpr):
    for step in tl.static_range(STEPS):
        i = step * 1024 + tl.arange(0, 1024)
        tl.store(out + i, tl.exp(tl.load(x + i, i < n, 0.0)), i < n)


def compile_seconds(steps: int) -> float:
    def spent() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=cache):
        start = spent()
        unrolled.compile("cpu", {"out": "*fp32", "x": "*fp32", "n": "i32"}, {"STEPS": steps})
        return spent() - start


def run() -> Iterator[Row]:
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        yield from over_cases(lambda work, case: beside(work, case, EAGER, 0.7), 1.3)
    yield from product_rows()
    seconds = {f"{steps} steps": compile_seconds(steps) for steps in (10, 100)}
    growth = seconds["100 steps"] / seconds["10 steps"]
    yield Row("compiling ten times the unrolling", "x the time", growth, at_most=12, seconds=seconds)
