"""The launches that a GPU makes of a plan, run here on the interpreter."""

import numpy as np
import pytest

import tilewright as tw
from tests.workloads.kernels import integers, mix, mix_range
from tilewright import P, Ragged, Tensor, workload
from tilewright.workloads.executors.streams import steps_of


@workload
def tasks(x, y, flat, rows):
    for b, h in P(3, 4):
        mix(x[b, h // 2], y[2 - b, h], b * h)
    for b in P(3):
        start, n = rows.offset(b), rows.length(b)
        mix_range[(tw.cdiv(n, 16),)](
            flat[0, start : start + n], flat[1, start : start + n], n, b * 16, BLOCK=16
        )
    for b in P(3):
        for t in P.seq(2):
            mix(x[b, t], y[b, 0], t)


@pytest.mark.parametrize(("window", "launches"), [(None, 4), (5, 6)])
def test_a_parallel_loop_is_one_launch_with_the_same_result(window, launches):
    def arrays():
        return [integers(*shape).numpy() for shape in ((3, 2, 4, 4), (3, 4, 4, 4), (2, 60))]

    def program(given):
        return tasks(*map(Tensor, given), Ragged(3, [7, 0, 50])).task_graph(window).compile("cpu_sim")

    expected, actual = arrays(), arrays()
    program(expected).execute()
    steps = steps_of(program(actual)._prepared().plan)
    for step in steps:
        step.issue()
    assert len(steps) == launches
    assert [step.stream for step in steps] == ([0] * 6 if window else [0, 1, 0, 0])
    assert all(np.array_equal(a, b) for a, b in zip(actual, expected))
