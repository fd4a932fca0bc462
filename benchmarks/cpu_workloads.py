"""Workloads on native threads, beside torch and beside the same launches made from Python."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator

import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.harness import Row, speedup, wall_times
from examples import builder_attention
from tilewright.tolerances import assert_close


@tw.jit
def advance(x_ptr, y_ptr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i) + 3 * tl.load(y_ptr + i) + 1)


@tw.jit
def barely(x_ptr, rounds):
    """Looks worth a thread to each program, and with no rounds does almost nothing."""
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    for _ in range(rounds):
        tl.store(x_ptr + i, tl.exp(tl.load(x_ptr + i)))
    tl.store(x_ptr + tl.program_id(0) * 4096, tl.load(x_ptr + tl.program_id(0) * 4096) + 1)


def attention_contenders(device: str) -> tuple[list[torch.Tensor], Callable[[], object]]:
    """The arrays of the builder's attention at batch 64, and torch's fastest spelling of it."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(64, 8, 32, 128, device=device) / 8, torch.randn(2, 64, 128, 128, device=device)
    scores, weights, theirs = torch.empty(3, 64, 256, 128, device=device)

    def with_bmm() -> torch.Tensor:
        torch.bmm(q.view(64, 256, 128), k, out=scores)
        return torch.bmm(torch.softmax(scores, -1, out=weights), v, out=theirs).view(q.shape)

    return [q, k, v, torch.empty_like(q)], with_bmm


def attention() -> Iterator[Row]:
    arrays, with_bmm = attention_contenders("cpu")
    programs = {n: builder_attention.scheduled(*arrays, workers=n).compile() for n in (0, 1, 2)}
    programs[0].execute()
    assert_close(arrays[3], with_bmm())
    work = "builder attention, batch 64"
    yield speedup(work, wall_times({"tilewright": programs[0].execute, "torch": with_bmm}), "torch", 0.9)
    seconds = wall_times({"tilewright": programs[2].execute, "one worker": programs[1].execute})
    yield speedup(f"{work}, two workers", seconds, "one worker", 1.7)


def against_loop(
    state: torch.Tensor, program: tw.Program, loop: Callable[[], object], **timing
) -> dict[str, float]:
    """Times a program and a Python loop, once both are seen to change `state` alike."""
    before = state.clone()
    loop()
    expected = state.clone()
    for _ in range(2):
        state.copy_(before)
        program.execute()
        assert torch.equal(state, expected)
    return wall_times({"tilewright": program.execute, "Python loop": loop}, **timing)


def looped(launches: list[tuple]) -> Callable[[], None]:
    """The fastest Python loop: its views are made beforehand."""
    advance[(1,)](*launches[0], 16)

    def loop() -> None:
        launch = advance[(1,)]
        for x, y in launches:
            launch(x, y, 16)

    return loop


def small_tasks() -> Iterator[Row]:
    state = torch.randint(0, 100, (2, 100_000, 16), dtype=torch.int32)
    x, y = state.numpy()
    tasks = tw.parallel_for(len(x), lambda i: advance[(1,)](tw.Tensor(x)[i], tw.Tensor(y)[i], 16))
    seconds = against_loop(state, tasks.compile(), looped(list(zip(x, y))), rounds=11)
    yield speedup("100,000 tiny independent tasks", seconds, "Python loop", 10)

    rng, flat = random.Random(0), x.reshape(-1)
    starts = [[4 * rng.randrange(2000) for _ in "xy"] for _ in range(10_000)]
    views = [(flat[a : a + 16], flat[b : b + 16]) for a, b in starts]
    loop = looped(views)
    program = tw.workload(loop)().compile()
    yield speedup("a random graph of 10,000 tasks", against_loop(state, program, loop), "Python loop", 3)


def threaded_chain() -> Iterator[Row]:
    programs = 4 * torch.get_num_threads()
    state = torch.zeros(programs * 4096)
    x = state.numpy()

    def chain() -> None:
        for _ in range(300):
            barely[(programs,)](x, 0)

    program = tw.workload(chain)().dispatch(tw.DispatchPolicy.work_steal()).compile()
    seconds = {name: total / 300 for name, total in against_loop(state, program, chain).items()}
    overhead = seconds["tilewright"] / seconds["Python loop"]
    yield Row(
        "chain of 300 threaded kernels, overhead a task", "of a Python launch", overhead, None, 0.5, seconds
    )

    counts = torch.zeros(2, 1 << 16, dtype=torch.int32)
    halves = counts.numpy()

    def working_chain() -> None:
        for step in range(300):
            advance[(64,)](halves[step % 2], halves[1 - step % 2], 1024)

    seconds = against_loop(counts, tw.workload(working_chain)().compile(), working_chain)
    yield speedup("chain of 300 threaded kernels on 256 KB each", seconds, "Python loop")


def compile_time() -> Iterator[Row]:
    x, y = (tw.Tensor(torch.empty(1_000_000, 16, dtype=torch.int32)) for _ in "xy")
    sizes = {"a million": 1_000_000, "a hundred": 100}
    loops = {name: tw.parallel_for(n, lambda i: advance[(1,)](x[i], y[i], 16)) for name, n in sizes.items()}
    seconds = wall_times({name: loop.compile for name, loop in loops.items()})
    ratio = seconds["a million"] / seconds["a hundred"]
    yield Row("compiling a loop of a million tasks", "x the time of 100", ratio, None, 1.2, seconds)


def run() -> Iterator[Row]:
    for benchmark in (attention, small_tasks, threaded_chain, compile_time):
        yield from benchmark()
