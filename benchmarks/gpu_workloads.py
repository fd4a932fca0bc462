"""Workloads as CUDA graphs, beside torch and beside the same launches made one by one."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import tilewright as tw
from benchmarks.cpu_workloads import advance, against_loop, attention_contenders
from benchmarks.harness import Row, kernel_times, speedup, wall_times
from examples import builder_attention
from tilewright.tolerances import assert_close


def run() -> Iterator[Row]:
    torch.backends.cuda.matmul.allow_tf32 = False
    arrays, with_bmm = attention_contenders("cuda")
    program = builder_attention.scheduled(*arrays).compile()
    program.execute()
    assert_close(arrays[3], with_bmm())
    contenders = {"tilewright": program.execute, "torch": with_bmm}
    yield speedup(
        "builder attention, batch 64", wall_times(contenders, sync=torch.cuda.synchronize), "torch", 1
    )
    yield speedup("the same, both in CUDA graphs", kernel_times(contenders), "torch", 1)

    state = torch.ones(2, 1024, dtype=torch.int32, device="cuda")
    views = [(state[k % 2], state[1 - k % 2]) for k in range(100)]

    def chain() -> None:
        launch = advance[(1,)]
        for x, y in views:
            launch(x, y, 1024)

    seconds = against_loop(state, tw.workload(chain)().compile(), chain, sync=torch.cuda.synchronize)
    yield speedup("a chain of 100 small dependent tasks", seconds, "Python loop", 2)
