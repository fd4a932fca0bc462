"""What a back end that places tasks on cores gets to see."""

import numpy as np

import tilewright as tw
from tests.workloads.kernels import fill, mix
from tilewright import DispatchPolicy, P, Tensor, workload
from tilewright.backends import get_backend


@workload
def tasks(x):
    for i in P(4):
        fill(x[i])
        mix(x[i], x[i])


def test_a_back_end_emits_its_dispatch_from_placed_tasks(monkeypatch):
    def dispatch_files(dispatch):
        placed = [task for group in dispatch.groups for task in group.tasks()]
        rows = [(t.id, t.worker, t.record.arguments[0].address - x.ctypes.data) for t in placed]
        return {f"{dispatch.name}.txt": repr(sorted(rows))}

    monkeypatch.setattr(get_backend("cpu_sim"), "dispatch_files", dispatch_files)
    x = np.zeros((4, 4, 4), np.int32)
    program = tasks(Tensor(x)).dispatch(DispatchPolicy.round_robin(3)).compile("cpu_sim")
    assert program.files()["tasks.txt"] == repr([(k, k % 3, k // 2 * 64) for k in range(8)])
    assert [(group.name, group.after) for group in program.dispatch.groups] == [("fill", ()), ("mix", (0,))]


def test_modelled_cycles_follow_the_schedule(monkeypatch):
    x = Tensor(None, (4, 4, 4), tw.DType.I32)
    program = tasks(x).compile("cpu_sim")
    assert program.stats.total_cycles is None
    for group, cycles in zip(program.dispatch.groups, (10, 100)):
        monkeypatch.setattr(group.executable, "cycles", cycles)

    def cycles(workers, window=None):
        scheduled = tasks(x).dispatch(DispatchPolicy.affinity(lambda t: t.get("i"), workers))
        return scheduled.task_graph(window).compile("cpu_sim").stats.total_cycles

    assert (cycles(1), cycles(4), cycles(4, window=2)) == (440, 110, 220)
