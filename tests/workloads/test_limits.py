"""A workload's cost follows its size, or it is refused before anything is spent."""

import functools
import operator
import random
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.workloads.kernels import SCHEDULES, fill, mix, mix_range
from tilewright import DispatchPolicy, P, Ragged, Tensor, for_each, parallel_for, workload
from tilewright.workloads import overlap, plan

HUGE = 10**9
UNROLLED, LISTED = "limit is 1,048,576", "limit is 33,554,432"
X = Tensor(np.zeros((4, 4, 4), np.int32))


def one(i=0):
    return fill(X[0], i)


def two(i=0):
    return tw.combine(fill(X[0]), fill(X[1]))


def report(*numbers):
    return tw.host_task(print, args=numbers)


def unprovable(i):
    return mix_range[(1,)](X[0], X[1], 0, 0, BLOCK=16)


def when(condition, body=one):
    with P.when(condition):
        body()


def doubled(times):
    return functools.reduce(lambda w, _: tw.sequential(w, w), range(times), fill.task(X[0]))


def compiled(tasks):
    return tasks.compile("cpu")


REFUSED = {
    "two calls": (UNROLLED, lambda: compiled(for_each(HUGE, two))),
    "a rebinding": (UNROLLED, lambda: compiled(for_each(n := tw.DenseDyn(1), two)).bind({n: HUGE}).execute()),
    "nested": (UNROLLED, lambda: compiled(for_each(10**4, lambda i: for_each(10**4, two)))),
    "in a parallel loop": (UNROLLED, lambda: compiled(parallel_for(2, lambda i: for_each(HUGE, report)))),
    "may conflict": ("may conflict", lambda: compiled(parallel_for(HUGE, lambda i: [unprovable(i), report()]))),
    "a shared part": (UNROLLED, lambda: compiled(doubled(40))),
    "a fold": ("recursion limit", lambda: compiled(functools.reduce(tw.sequential, [doubled(0)] * 3000))),
    "a remainder": (LISTED, lambda: compiled(for_each(HUGE, lambda i: fill(X[i % 2])))),
    "a product": (LISTED, lambda: compiled(for_each(10**5, lambda i: for_each(10**5, lambda j: report(i * j))))),
    "two tables": (LISTED, lambda: compiled(for_each(10**4, lambda i: for_each(10**4, lambda j: one(i % 2 + j % 2))))),
    "a condition": (LISTED, lambda: compiled(for_each(HUGE, lambda i: when(i < 2)))),
    "beside a condition": (LISTED, lambda: compiled(for_each(2, lambda i: [when(i), parallel_for(HUGE, report)]))),
    "a triangle": (LISTED, lambda: compiled(parallel_for(HUGE, lambda i: parallel_for(i, report)))),
    "long rows": (LISTED, lambda: compiled(parallel_for(Ragged(2, [2**62, 2**61]), report))),
    "many rows": (LISTED, lambda: compiled(parallel_for(Ragged(999, [10**6] * 999), report))),
    "a key": (UNROLLED, lambda: compiled(for_each(HUGE, one).dispatch(DispatchPolicy.hash(lambda t: t.id % 3)))),
    "enumerate": (UNROLLED, lambda: for_each(HUGE, one).enumerate()),
    "a trace": (UNROLLED, lambda: compiled(for_each(HUGE, one)).execute(trace="trace.json")),
    "a simulator": (UNROLLED, lambda: for_each(HUGE, one).compile("cpu_sim").execute()),
    "a GPU": (UNROLLED, lambda: for_each(HUGE, report).compile("cuda")),
    "a shift": ("limit is 1024", lambda: compiled(for_each(10**5, lambda i: report(1 << i)))),
    "a nest": ("limit is 281,474,976,710,656", lambda: compiled(for_each(10**30, report))),
}  # fmt: skip
COMPILED = {
    "one call": lambda: for_each(HUGE, one),
    "round robin": lambda: parallel_for(HUGE, report).dispatch(DispatchPolicy.round_robin()).streams(2),
    "a false condition": lambda: for_each(HUGE, lambda i: [one(i), when(tw.Symbol("debug", 0), two)]),
    "an empty loop outside": lambda: for_each(0, lambda i: for_each(HUGE, lambda j: [two(), report(j % 3)])),
    "an empty loop inside": lambda: for_each(HUGE, lambda i: for_each(0, lambda j: [two(), report(i % 3)])),
}


@pytest.fixture
def little_memory():
    compiled(tw.combine(for_each(2, one), workload(unprovable)(0)))
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000


@pytest.mark.time_limit(60)
@pytest.mark.parametrize("form", REFUSED)
def test_what_is_too_large_is_refused_with_its_limit_and_line(form, little_memory):
    limit, attempt = REFUSED[form]
    with pytest.raises(tw.WorkloadError, match=limit) as caught:
        attempt()
    assert caught.value.file == __file__


@pytest.mark.time_limit(60)
@pytest.mark.parametrize("form", COMPILED)
def test_what_needs_no_list_compiles_at_any_size(form, little_memory):
    assert compiled(COMPILED[form]()).stats.task_count == (0 if "empty" in form else HUGE)


def test_a_builder_loop_is_checked_at_its_ends_unless_it_branches(little_memory):
    def stores():
        builder = tw.NPUFunctionBuilder("k").tile("t", 4, 4, tw.DType.I32).memref("Y", tw.DType.I32)
        return builder.for_loop("i", 0, HUGE)

    assert stores().store("t", "Y", row="i").end_for().build().signature.outputs == ["Y"]
    with pytest.raises(ValueError, match=LISTED) as caught:
        stores().if_then("i < 3").store("t", "Y", row="i").end_if().end_for().build()
    assert "for_loop" in caught.value.text


def test_the_batches_are_counted_exactly(monkeypatch):
    @workload
    def tasks(x):
        for b in P(3):
            for t in P.seq(b + 2):
                fill(x[b])
                when(t > 1, lambda b=b: fill(x[b]))
        for_each(5, two)
        for_each(50, one)

    monkeypatch.setattr(plan, "MOST_UNROLLED", 17)
    assert len(compiled(tasks(X)).dispatch.groups) == 17
    monkeypatch.setattr(plan, "MOST_UNROLLED", 16)
    with pytest.raises(tw.WorkloadError, match="makes 17 here"):
        compiled(tasks(X))


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.sweep
def test_tasks_that_all_overlap_keep_their_order_at_a_linear_cost(columns, monkeypatch):
    steps, spent, spend = 1000, [], overlap.Budget.spend
    memory = (
        np.arange(16 * steps, dtype=np.int32).reshape(4, -1) if columns else np.ones((4 * steps, 4), np.int32)
    )
    expected = memory.copy()

    def body(x, loop):
        for t in loop(steps):
            tile = x[:, 4 * t : 4 * t + 4] if columns else x[4 * t : 4 * t + 4]
            mix(tile, tile, t)
            mix_range[(1,)](x[:, : 4 * t + 4] if columns else x[: 4 * t + 4], x[0], 1, t + 2, BLOCK=16)
            mix_range[(1,)](tile, x, 1, t + 2, BLOCK=16)

    body(expected, range)
    monkeypatch.setattr(
        overlap.Budget, "spend", lambda self, pairs: [spent.append(pairs), spend(self, pairs)]
    )
    SCHEDULES["work_steal"](workload(body)(Tensor(memory), P.seq)).compile("cpu").execute()
    assert (memory == expected).all()
    assert sum(spent) < steps**2


def test_a_dense_graph_is_compared_in_stretches_that_follow_each_other():
    x = np.zeros((600, 4, 4), np.int32)

    @workload
    def tasks():
        for k in range(1800):
            tw.host_task(print, writes=x[k % 600]) if k // 600 != 1 else tw.host_task(print, reads=x)

    ancestors = []
    for group in tasks().compile("cpu_sim").dispatch.groups:
        ancestors.append(set(group.after).union(*(ancestors[k] for k in group.after)))
    assert all(ancestors[k] >= set(range(k // 600 * 600)) for k in range(1800))
    assert 65 not in ancestors[66] and 65 in ancestors[128]


def test_an_expression_may_be_deep_and_share_its_parts():
    def scrambled(i):
        for _ in range(1500):
            i = (i ^ i >> 3) + 1
        return i

    out = np.zeros((5, 4, 4), np.int32)
    compiled(parallel_for(5, lambda i: fill(Tensor(out)[i], scrambled(i)))).execute()
    assert out[:, 0, 0].tolist() == [*map(scrambled, range(5))]


@pytest.mark.parametrize("seed", range(2))
def test_arithmetic_on_loop_variables_is_pythons(seed):
    rng, out = random.Random(seed), np.zeros((3, 4, 4, 4), np.int32)
    functions = [getattr(operator, name) for name in ["add", "sub", "mul", "mul", "xor", "and_", "or_", "lt"]]
    functions += [lambda a, b: a // (b | 1), lambda a, b: a % (b | 1), lambda a, b: a << b % 70]

    def expression(depth):
        if not depth:
            number = rng.choice([1, -7, 2**31, 2**62, 2**63 - 1, -(2**63), 6364136223846793005, 2**70])
            return rng.choice([lambda i, j: i, lambda i, j: j % 3, lambda i, j: j, lambda i, j: number])
        function, a, b = rng.choice(functions), expression(depth - 1), expression(rng.randrange(depth))
        return lambda i, j: function(a(i, j), b(i, j))

    @workload
    def tasks(value):
        for i, j in P(3, 4):
            fill(Tensor(out)[i, j], value(i, j) % 1009)

    for _ in range(150):
        compiled(tasks(value := expression(3))).execute()
        assert out[..., 0, 0].tolist() == [[value(i, j) % 1009 for j in range(4)] for i in range(3)]
