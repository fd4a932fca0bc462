"""Tasks of a parallel loop, fused with tasks outside it or in another loop."""

import itertools
import json
import random

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.workloads.test_fusion import doubled, normal, run, scale
from tilewright import P, Tensor, ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def doubled_then_normed(device="cpu"):
    x, gain = normal(3, 2, 4, 8, device=device), normal(8, device=device)
    between, out = tw.scratch(x.shape, torch.float32, device), torch.empty_like(x)

    @tw.workload
    def tasks():
        for b, h in P(3, 2):
            doubled(Tensor(x)[b][h], between[b][h])
        ops.rms_norm(between, gain, out=out)

    return tasks(), out, torch.nn.functional.rms_norm(2 * x, (8,), gain, 1e-6)


def test_a_loop_fuses_with_an_op_over_the_whole_array(device, tmp_path):
    tasks, out, wanted = doubled_then_normed(device)
    program = tasks.compile()
    program.execute(trace=tmp_path / "trace.json")
    torch.testing.assert_close(out, wanted)
    assert (program.stats.task_count, program.stats.launches) == (7, 1)
    assert "still in use" not in program.explain()
    events = [
        e["args"] for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "dur" in e
    ]
    if device == "cpu":
        assert {event["id"] for event in events} == set(range(7))
    else:
        assert [(event["id"], event["tasks"]) for event in events] == [(0, 6), (6, 1)]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda tasks: tasks.dispatch(tw.DispatchPolicy.round_robin(2)),
        lambda tasks: tasks.task_graph(window=tw.TaskWindow(2)),
    ],
)
def test_a_schedule_that_places_the_tasks_keeps_them_apart(schedule):
    tasks, out, wanted = doubled_then_normed()
    program = schedule(tasks).compile()
    program.execute()
    torch.testing.assert_close(out, wanted)
    assert program.stats.launches == 7 and "the schedule places them apart" in program.explain()


def test_tasks_may_lie_further_apart_than_32_bits_count():
    step = (1 << 30) + 16
    memory = np.zeros(3 * step + 64, np.int8)  # only the pages that are touched exist
    rows, out = np.lib.stride_tricks.as_strided(memory, (4, 64), (step, 1)), np.empty((4, 64), np.int8)
    rows[:] = np.arange(256).reshape(4, 64) % 20
    between = tw.scratch((4, 64), np.int8)

    def tasks():
        for b in P(4):
            scale[(2,)](Tensor(rows)[b], between[b], 64, 2, 32)
        scale[(1,)](between, out, 256, 3, 256)

    assert run(tasks).stats.launches == 1
    assert (out == 6 * rows).all()


@tw.jit
def mixed(x, out, n, shift, STYLE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + i, i < n, 0) * 3 + shift
    if STYLE == "sum":
        y += tl.sum(tl.where(i < n, y, 0))
    if STYLE == "grid":
        y += tl.program_id(0) + 5 * tl.num_programs(0)
    tl.store(out + i, y, i < n)


def random_loops(seed, device):
    """Each link of a chain loops over none, one or both of the leading axes, forwards or backwards."""
    rng = random.Random(seed)
    shape = (rng.choice([1, 2, 5]), rng.choice([1, 3, 4]), rng.choice([16, 24, 100]))
    arrays = [torch.arange(np.prod(shape), dtype=torch.int32, device=device).reshape(shape) % 50]
    tensors = [Tensor(arrays[0])]
    for is_last in [False] * rng.randint(1, 3) + [True]:
        if not is_last and rng.random() < 0.5:
            tensors.append(tw.scratch(shape, torch.int32, device))
        elif not is_last and rng.random() < 0.3:
            tensors.append(tensors[-1])
        else:
            arrays.append(torch.zeros_like(arrays[0]))
            tensors.append(Tensor(arrays[-1]))

    def link(x, out):
        style, block = rng.choice(["plain"] * 4 + ["sum", "grid"]), rng.choice([16, 128, 2048])
        depth, shifts, turns = rng.choice([0, 1, 2]), rng.random() < 0.3, rng.random() < 0.2
        n, out_turns = int(np.prod(shape[depth:])), turns if x is out else rng.random() < 0.2
        for at in P(*shape[:depth]) if depth else [()]:
            at = (at,) if depth == 1 else at
            views = view(x, at, turns), view(out, at, out_turns)
            mixed[(tw.cdiv(n, block),)](*views, n, sum(at) if shifts else 1, style, block)

    def view(tensor, at, backwards):
        for index, extent in zip(at, shape):
            tensor = tensor[extent - 1 - index if backwards else index]
        return tensor

    tasks = tw.workload(lambda: [link(*pair) for pair in itertools.pairwise(tensors)])
    return tasks(), arrays


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(k, marks=pytest.mark.sweep) for k in range(8, 200))]
)
def test_random_loops_equal_their_tasks_apart(device, seed):
    results = []
    for fuse in (True, False):
        tasks, arrays = random_loops(seed, device)
        program = tasks.compile(fuse=fuse)
        for _ in range(3):
            program.execute()
        results.append(torch.stack(arrays))
    assert torch.equal(*results)
