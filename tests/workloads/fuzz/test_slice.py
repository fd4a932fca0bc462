"""A quick slice of the workload fuzzer, a long one, and the faults that it must find."""

import pytest

from tests.workloads.fuzz.differential import difference, schedules_for
from tests.workloads.fuzz.generator import generate
from tests.workloads.kernels import SCHEDULES
from tilewright.workloads import plan, regions
from tilewright.workloads.executors.streams import steps_of


def seeds(quick, long):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(quick, long))]


@pytest.mark.time_limit(120)
@pytest.mark.parametrize("seed", seeds(12, 1000))
def test_random_graphs_equal_program_order_under_every_schedule(seed):
    assert difference(generate(seed), schedules_for(seed), runs=20) is None


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(3, 40))
def test_random_graphs_on_a_gpu(seed):
    assert difference(generate(seed, portable=True), schedules_for(seed), "cuda", runs=3) is None


def issue_as_a_gpu_would(program):
    for step in steps_of(program._prepared().plan):
        step.issue()


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_random_graphs_on_the_interpreter(seed):
    case, schedules = generate(seed), {name: SCHEDULES[name] for name in ("default", "window")}
    assert difference(case, {"default": SCHEDULES["default"]}, "cpu_sim") is None
    assert difference(case, schedules, "cpu_sim", execute=issue_as_a_gpu_would) is None


@pytest.mark.parametrize(
    ("holder", "name", "fault"),
    [
        (plan, "infer_edges", lambda uses: [set() for _ in uses]),
        (plan, "runs_in_parallel", lambda nest, bound: True),
        (regions.Region, "terms", lambda self: [(1, 0, 3)]),
    ],
    ids=["no dependencies", "every loop parallel", "views of one element"],
)
def test_a_planted_fault_is_found(holder, name, fault, monkeypatch):
    monkeypatch.setattr(holder, name, fault)
    cases = (case for case in map(generate, range(200)) if case.may_conflict or name != "runs_in_parallel")
    assert any(difference(case, SCHEDULES, runs=5) for case in cases)
