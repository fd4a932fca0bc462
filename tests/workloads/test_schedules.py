"""Each schedule has an effect, on native threads and on GPU streams."""

import itertools
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.workloads.kernels import SCHEDULES, fill, integers, mix, mix_range, traced
from tilewright import DispatchPolicy, P, TaskWindow, Tensor, tl, workload

PATIENCE = 20  # seconds that a task waits for another, which must be running at the same time


@workload
def calls(count, fn):
    for i in P(count):
        tw.host_task(fn, args=[i])


@pytest.mark.parametrize(
    ("policy", "worker"),
    [
        (DispatchPolicy.round_robin(3), lambda i: i % 3),
        (DispatchPolicy.affinity(lambda t: t.get("i") // 4, 2), lambda i: i // 4 % 2),
        (DispatchPolicy.affinity(lambda t: "low" if t.get("count") < 3 else "high", 2), lambda i: i >= 3),
    ],
)
def test_a_policy_decides_the_thread(policy, worker):
    threads = {}
    calls(12, lambda i: threads.update({i: threading.get_ident()})).dispatch(policy).compile("cpu").execute()
    assert all((threads[i] == threads[j]) == (worker(i) == worker(j)) for i in range(12) for j in range(12))


def test_hash_spreads_the_keys_that_affinity_piles_up(tmp_path):
    def workers(policy, target):
        scheduled = calls(32, abs).dispatch(policy(lambda t: t.get("i") // 2 * 4 - 8, 4))
        return [
            t["worker"] for t in sorted(traced(scheduled.compile(target), tmp_path), key=lambda t: t["id"])
        ]

    spread = workers(DispatchPolicy.hash, "cpu")
    assert (set(spread), set(workers(DispatchPolicy.affinity, "cpu"))) == ({0, 1, 2, 3}, {0})
    assert spread[::2] == spread[1::2]
    assert spread == workers(DispatchPolicy.hash, "cpu_sim")


def test_an_idle_worker_steals():
    rest_done, threads = threading.Event(), {}

    def work(i):
        threads[i] = threading.get_ident()
        if i == 0:
            assert rest_done.wait(PATIENCE)
        elif len(threads) == 7:
            rest_done.set()

    tasks = tw.combine(*(calls(1, lambda _, i=i: work(i)) for i in range(7)))
    tasks.dispatch(DispatchPolicy.work_steal(2)).compile("cpu").execute()
    assert threads[0] not in {threads[i] for i in range(1, 7)}


def test_the_grid_of_one_task_is_spread_over_workers(tmp_path):
    x, y = integers(1 << 22), integers(1 << 22)
    chain = tw.for_each(3, lambda i: mix_range[(1 << 12,)](x, y, 1 << 22, i, BLOCK=1024))
    program = chain.dispatch(DispatchPolicy.work_steal(2)).compile("cpu")
    spans, expected = traced(program, tmp_path), ((x * 3 + x) * 3 + x + 1) * 3 + x + 2
    assert torch.equal(y, expected)
    assert [span["id"] for span in spans] == sorted(span["id"] for span in spans)
    deadline = time.monotonic() + PATIENCE
    while len({(span["id"], span["worker"]) for span in spans}) == 3:  # the other thread had no core
        assert time.monotonic() < deadline
        spans = traced(program, tmp_path)


@pytest.mark.parametrize("streams", [1, 2])
def test_a_second_stream_lets_a_worker_overtake_a_blocked_task(streams):
    x, order, overtaken = np.zeros(1), [], threading.Event()

    @workload
    def tasks():
        tw.host_task(lambda: overtaken.wait(PATIENCE if streams == 2 else 0.1), writes=x, name="slow")
        tw.host_task(lambda: order.append("blocked"), reads=x, name="blocked")
        tw.host_task(lambda: (order.append("free"), overtaken.set()), name="free")

    scheduled = tasks().dispatch(DispatchPolicy.affinity(lambda t: t.kernel == "slow", 2))
    scheduled.streams(streams).stream_by(lambda t: t.kernel == "free").compile("cpu").execute()
    assert order == (["free", "blocked"] if streams == 2 else ["blocked", "free"])


def test_a_stream_runs_its_tasks_one_by_one(tmp_path):
    program = (
        calls(12, lambda i: time.sleep(0.001)).streams(3).stream_by(lambda t: t.get("i") // 4).compile("cpu")
    )
    spans = traced(program, tmp_path)
    for stream in range(3):
        own = [span for span in spans if span["stream"] == stream]
        assert [span["id"] for span in own] == list(range(4 * stream, 4 * stream + 4))
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(own))


@pytest.mark.parametrize("policy", [DispatchPolicy.work_steal(4), DispatchPolicy.round_robin(4)])
def test_a_window_caps_the_tasks_in_flight(policy):
    pair, running, seen = threading.Barrier(2, timeout=PATIENCE), set(), []

    def work(i):
        running.add(i)
        pair.wait()
        time.sleep(0.002)
        seen.append(len(running))
        pair.wait()
        running.remove(i)

    calls(8, work).dispatch(policy).task_graph(window=TaskWindow(2)).compile("cpu").execute()
    assert seen == [2] * 8


@pytest.mark.time_limit(60)
@pytest.mark.parametrize("workers", [2, 3])
def test_a_window_that_moves_during_a_claim_lets_no_task_run_twice_or_out_of_range(workers):
    memory = np.zeros((64, 4, 4), np.int32)  # the last rows belong to no task
    x, ones, runs = Tensor(memory[:60]), np.ones((4, 4), np.int32), 5000

    @workload
    def loops():
        for k in range(20):
            for i in P(3):
                mix(ones, x[3 * k + i])

    program = loops().dispatch(DispatchPolicy.work_steal(workers)).task_graph(TaskWindow(2)).compile("cpu")
    for _ in range(runs):
        memory[:] = 0
        program.execute()
        assert (memory[:60] == 2).all() and not memory[60:].any()


@pytest.mark.parametrize("loop", [P, P.seq])
def test_many_tasks_under_a_small_window_need_little_memory(loop):
    x = np.zeros((100_000, 4, 4), np.int32)

    @workload
    def tasks(n):
        for i in loop(n):
            fill(Tensor(x)[i], i)

    tasks(1).compile("cpu").execute()
    tracemalloc.start()
    tasks(100_000).dispatch(DispatchPolicy.work_steal(2)).task_graph(TaskWindow(16)).compile("cpu").execute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x[:, 3, 3] == np.arange(100_000)).all()
    assert peak < 200_000


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_failing_task_is_named_and_stops_what_depends_on_it(target, device, schedule):
    x, divisor = torch.zeros(4, 4, dtype=torch.int32, device=device), [3]

    @workload
    def tasks():
        for i in P(6):
            tw.host_task(lambda i: 1 / (i - divisor[0]), reads=x, args=[i], name="divide")
        fill(x)

    program = SCHEDULES[schedule](tasks()).compile()
    with pytest.raises(tw.TaskError, match=r"the task divide \(i=3\) failed: ZeroDivisionError") as caught:
        program.execute()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not x.any()
    divisor[0] = 9
    program.execute()
    assert x.all()


def test_a_kernel_fault_names_its_task():
    x = [np.zeros(16, np.int32) for _ in range(2)]
    program = tw.for_each(3, lambda i: mix_range[(1,)](x[0], x[1], 7 + 9 * i, 0, BLOCK=32)).compile("cpu_sim")
    with pytest.raises(tw.KernelFault, match=r"the task mix_range \(i=2\), made at .*test_schedules"):
        program.execute()


def test_host_tasks_get_their_views_and_run_at_every_execute(device):
    x, y = integers(3, 4, 4, device=device), torch.zeros(3, 4, 4, dtype=torch.int32, device=device)
    expected, seen = y.clone(), []

    @workload
    def tasks(x, y):
        for i in P(3):
            mix(x[i], y[i])
            tw.host_task(lambda a, b: b.sub_(a), reads=[x[i]], writes=[y[i]], capturable=True)
        tw.host_task(lambda whole: seen.append((int(whole.sum()), threading.get_ident())), reads=y)
        mix(x[0], y[0])

    program = tasks(Tensor(x), Tensor(y)).compile()
    for _ in range(3):
        program.execute()
        expected = expected * 3 + 1
        assert seen.pop() == (int(expected.sum()), threading.get_ident())
        expected[0] = expected[0] * 3 + x[0] + 1
    program.synchronize()
    assert program.is_complete()
    assert torch.equal(y, expected)


def test_a_task_cannot_run_its_own_program():
    program = calls(4, lambda i: program.execute()).dispatch(DispatchPolicy.round_robin(2)).compile("cpu")
    with pytest.raises(tw.TaskError, match="cannot run or rebind"):
        program.execute()


def test_stats_and_trace_describe_the_run(target, device, tmp_path):
    x = Tensor(integers(5, 4, 4, device=device))
    program = tw.parallel_for(5, lambda i: fill[i](x[i])).compile(codegen_artifact_dir=tmp_path / "code")
    with pytest.raises(tw.LaunchError, match="cannot write the trace"):
        program.execute(trace=tmp_path / "missing" / "trace.json")
    spans, stats = traced(program, tmp_path), program.stats
    assert sum(span["tasks"] for span in spans) == stats.task_count == 5
    assert (spans[0]["name"], spans[0]["params"]) == ("fill", [spans[0]["id"]])
    assert 0 < spans[0]["dur"] <= stats.execute_time_ms * 1e3
    assert stats.runs_on == ("interpreter" if target == "cpu_sim" else "hardware")
    assert list((tmp_path / "code").iterdir())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: w.streams(0), "number of streams"),
        (lambda w: w.dispatch("round_robin"), "takes a policy"),
        (
            lambda w: w.dispatch(DispatchPolicy.affinity(lambda t: t.get("typo"))).compile("cpu"),
            "are: count, i",
        ),
        (lambda w: w.stream_by(lambda t: None).compile("cpu"), "a key must be"),
        (lambda w: w.task_graph(TaskWindow(8, unit="bytes")), "unit='tasks'"),
        (lambda w: tw.combine(w.streams(2)), "only a whole workload"),
        (lambda w: w.compile("cpu", typo=1), "unknown option 'typo'"),
        (lambda w: w.compile("cpu_sim", require_hardware=True), "has no device"),
    ],
)
def test_wrong_schedules_name_their_line(mistake, message):
    with pytest.raises(tw.Error, match=message) as caught:
        mistake(calls(2, abs))
    assert caught.value.line == mistake.__code__.co_firstlineno


@tw.jit
def spin(out_ptr, rounds):
    x = tl.load(out_ptr)
    for _ in range(rounds):
        x = x * 1664525 + 1013904223
        x ^= x >> 7
    tl.store(out_ptr, x)


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [1, 2])
def test_independent_loops_overlap_on_streams(streams, tmp_path):
    x = Tensor(integers(2, 4, device="cuda"))
    loops = [tw.parallel_for(4, lambda i, k=k: spin[(1,)](x[k, i], 5_000_000)) for k in range(2)]
    program = tw.combine(*loops).streams(streams).compile()
    program.execute()
    first, second = traced(program, tmp_path)
    assert (first["tasks"], second["stream"]) == (4, streams - 1)
    assert (second["ts"] < first["ts"] + first["dur"] / 2) == (streams == 2)


@pytest.mark.gpu
def test_a_program_replays_as_one_graph_and_joins_an_outer_capture(monkeypatch):
    x, y = integers(8, 4, 4, device="cuda"), torch.zeros(8, 4, 4, dtype=torch.int32, device="cuda")
    halves = [tw.parallel_for(4, lambda i, k=k: mix(Tensor(x)[k + i], Tensor(y)[k + i])) for k in (0, 4)]
    program, replays, replay = tw.combine(*halves).compile(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            program.execute()
    assert len(replays) == 2
    with torch.cuda.graph(outer := torch.cuda.CUDAGraph()):
        program.execute()
    outer.replay()
    assert torch.equal(y, (x + 1) * (1 + 3 + 9 + 27))
