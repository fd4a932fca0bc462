"""Axes, views, rebinding and the errors of a workload's body."""

import tracemalloc

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.workloads.kernels import fill, integers, mix, mix_range
from tilewright import Dense, DenseDyn, DType, P, Ragged, Sparse, Symbol, Tensor, tl, workload


def corners(x):
    return x[..., 0, 0].tolist()


def zeros(*shape, device="cpu"):
    return torch.zeros(*shape, 4, 4, dtype=torch.int32, device=device)


def test_enumerate_lists_tasks_in_program_order_under_every_name():
    x = Tensor(None, (2, 3, 4, 4), DType.I32)

    @workload
    def tasks(batch, heads):
        for b in P(batch):
            fill[b](x[b, 0])
            for h in P.seq(heads, name="step"):
                with P.when(h >= b):
                    mix[b, h + 1](x[b, h], x[b, 2], h)

    axis = Dense[2]
    listed = tasks(axis, axis()).enumerate()
    assert [(t.id, t.kernel, t.params) for t in listed] == [
        (0, "fill", [0]),
        (1, "mix", [0, 1]),
        (2, "mix", [0, 2]),
        (3, "fill", [1]),
        (4, "mix", [1, 2]),
    ]
    assert listed[2].bindings == {"batch": 0, "b": 0, "step": 1, "heads": 1, "h": 1}
    assert listed[2].resources["salt"] == 1
    assert np.shares_memory(listed[2].resources["x"].data, x.data[0, 1])
    assert listed[0].get("heads", 7) == 7
    with pytest.raises(ValueError, match="the names are: batch, b"):
        listed[0].get("heads")


def test_ragged_and_sparse_loops(device):
    rows, routes = Ragged(3, [2, 0, 3]), Sparse(2, [0, 1, 3], [4, 0, 2])
    out = zeros(6, 5, device=device)

    @workload
    def tasks(x):
        for b, t in P(rows):
            fill(x[0, rows.offset(b) + t], 10 * b + t + 1)
        for i in P(rows):
            fill(x[1, i], i + 1)
        for b, t in P(3, rows):
            mix(x[1, t], x[2, rows.offset(b) + t], b)
        for b in P(2):
            for e in P.sel(routes[b]):
                fill(x[3, e], b + 1)
        for e in P.sel(routes):
            fill(x[4, e], e + 1)
        for e in P.sel(routes[1]):
            fill(x[5, e], 9)

    tasks(Tensor(out)).compile().execute()
    assert corners(out) == [
        [1, 2, 21, 22, 23],
        [1, 2, 3, 4, 5],
        [1, 2, 3, 4, 5],
        [2, 0, 2, 0, 1],
        [1, 0, 3, 0, 5],
        [9, 0, 9, 0, 0],
    ]
    assert (rows.total(), rows.length(2), routes.nnz(), routes.row_nnz(1), routes[1]) == (5, 3, 3, 2, [0, 2])


def test_pointer_launches_take_views_grids_and_scalars_that_vary(device):
    rows = Ragged(4, [70, 0, 1, 200])
    x, y = integers(271, device=device), integers(271, device=device) + 1
    expected = y * 3 + x + torch.tensor([0] * 70 + [32] + [48] * 200, dtype=torch.int32, device=device)

    @workload
    def tasks(x, y):
        for b in P(4):
            start, n = rows.offset(b), rows.length(b)
            views = x[start : start + n], y.slice(start, start + n)
            mix_range[lambda meta: (tw.cdiv(meta["n"], meta["BLOCK"]),)](*views, n, b * 16, BLOCK=32)

    program = tasks(Tensor(x), Tensor(y)).compile()
    program.execute()
    assert torch.equal(y, expected)
    assert program.stats.launches == (1 if device == "cuda" else 4)


def test_a_task_keeps_its_own_grid_and_float_arguments(device):
    @tw.jit
    def stamp(out_ptr, scale: tl.float32):
        at = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(out_ptr + at, scale * tl.num_programs(1) + tl.program_id(0))

    out = torch.zeros(3, 6, device=device)
    tw.parallel_for(3, lambda i: stamp[(2, i + 1)](Tensor(out)[i], i + 10)).compile().execute()
    assert out.tolist() == [[10, 11, 0, 0, 0, 0], [22, 23, 22, 23, 0, 0], [36, 37] * 3]


def test_functional_forms_nest(device):
    out = zeros(4, 2, device=device)
    x = Tensor(out)

    @workload
    def row(i):
        tw.sequential(fill(x[i, 0], i), tw.cond(i % 2, mix.task(x[i, 0], x[i, 1]), fill.task(x[i, 1], 9)))

    rest = tw.select(Sparse(1, [0, 1], [3]), lambda e: tw.task(mix, [e], {"x": x[e, 1], "y": x[e, 0]}))
    program = tw.combine(tw.parallel_for(Dense[4], row), rest).compile()
    program.execute()
    assert (corners(out), program.stats.task_count) == ([[0, 9], [1, 2], [2, 9], [14, 4]], 9)


def test_sizes_lengths_tensors_and_symbols_rebind_with_no_compile(device):
    batch, rows, out = DenseDyn(2), Ragged(2, [1, 2]), Tensor(zeros(2, 3, device=device))

    @workload
    def tasks(batch, rows, out):
        for b, t in P(batch, rows):
            fill(out[b, t], base + b)

    base = Symbol("base")
    program = tasks(batch, rows, out).compile()
    compiles = tw.cache_info().compiles
    with pytest.raises(ValueError, match="'base' has no value"):
        program.execute()
    program.set_symbol_u64("base", 1)
    program.execute()
    assert corners(out.data) == [[1, 0, 0], [2, 2, 0]]

    larger = zeros(3, 3, device=device)
    program.set_axis_sizes({"batch": 3})
    program.bind({out: larger}, rows=[3, 0, 1], base=16).execute()
    assert (corners(larger), program.stats.task_count) == ([[16, 16, 16], [0, 0, 0], [18, 0, 0]], 4)

    batch.size, out.data = 1, zeros(1, 3, device=device)
    program.execute()
    assert corners(out.data) == [[16, 16, 16]]
    batch.size = 0
    program.execute()
    assert (program.stats.task_count, tw.cache_info().compiles) == (0, compiles)

    batch.size = 3
    with pytest.raises(ValueError, match="out of range"):
        program.execute()
    with pytest.raises(ValueError, match="Unknown binding 'typo'"):
        program.bind(typo=1)
    with pytest.raises(ValueError, match="dtype mismatch"):
        program.bind(out=larger.float())


def test_compiling_a_regular_loop_does_not_grow_with_it():
    x, y = Tensor(np.empty((1000, 250, 4, 4), np.int32)), Tensor(np.empty((1000, 1000, 4, 4), np.int32))

    @workload
    def tasks():
        for b, h in P(1000, 1000):
            mix[b, h](x[b, h // 4], y[b, h], b)

    scheduled = tasks().dispatch(tw.DispatchPolicy.affinity(lambda t: t.get("b"))).streams(2)
    scheduled.compile("cpu")
    tracemalloc.start()
    program = scheduled.compile("cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert program.stats.task_count == 1_000_000
    assert peak < 200_000


def test_views_know_their_shapes():
    x, i = Tensor(np.arange(60, dtype=np.float32).reshape(3, 20)), Symbol("i")
    assert (x.shape, x.dtype, x.nbytes()) == ((3, 20), DType.F32, 240)
    assert (x[-1, 2:9:3].shape, x[-1, 2:9:3].data.tolist()) == ((3,), [42, 45, 48])
    assert (x[..., i].shape, x[:, 1:][i].shape, x.slice(1, 3).shape) == ((3,), (19,), (2, 20))
    with pytest.raises(ValueError, match="shape mismatch"):
        Tensor(x.data, (20, 3), DType.F32)


ROWS = tw.NPUFunctionBuilder("rows").tile("t", 4, 4, DType.I32).memref("Y", DType.I32).scalar("r", DType.I32)
ROWS = ROWS.store("t", "Y", row="r").build()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, i: fill(x[i + 1]), r"out of range: the task fill \(i=2\) takes \[3\]"),
        (lambda x, i: fill(x[i - 1]), r"\(i=0\) takes \[-1\]"),
        (lambda x, i: fill(x[i, 1:5]), r"takes \[1:5\] on axis 1, whose extent is 4"),
        (lambda x, i: fill(x[i, : i + 2]), "shape mismatch for 'y'"),
        (lambda x, i: fill(Tensor(np.zeros((3, 4, 4)))[i]), "dtype mismatch for 'y'"),
        (lambda x, i: fill(x[i], 2**31 - 2 + i), "must be a i32"),
        (lambda x, i: fill(), "Missing binding for 'y'"),
        (lambda x, i: fill(x[i], z=1), "Unknown binding 'z'"),
        (lambda x, i: fill(x.data[i]), "wrap it in Tensor"),
        (lambda x, i: fill(torch.zeros(3, 4, 4)[i]), "wrap it in Tensor"),
        (lambda x, i: fill(x[i // 0]), "divides by zero"),
        (lambda x, i: fill(x[i], 1 << (i - 1)), "shifts by a negative count"),
        (lambda x, i: fill(x[i], i * 2**62), "must fit in i64"),
        (lambda x, i: fill(x[0, 0, 0, i]), "4 indices"),
        (lambda x, i: i < 2 and fill(x[i]), "P.when"),
        (lambda x, i: P.otherwise(), "straight after"),
        (lambda x, i: next(iter(P(2))), "left before its end"),
        (lambda x, i: fill(x[Ragged(2, [0, 1]).length(i)]), "out of range: row 2 of 2"),
        (lambda x, i: mix_range[(1,)](x[i], x[i], 16, 0, BLOCK=i), "cannot depend on a loop variable"),
        (lambda x, i: mix_range[(i - 1,)](x[i], x[i], 16, 0, BLOCK=16), "not -1"),
        (lambda x, i: mix_range[(1,)](x[i]), "missing a required argument"),
        (lambda x, i: ROWS(Y=x[i], r=i), r"the task rows \(i=2\) reaches \[2:6, 0:4\]"),
        (lambda x, i: tw.host_task(print, writes=[3]), "must be an array or a Tensor"),
    ],
)
def test_mistakes_fail_before_anything_runs_and_name_their_line(mistake, message):
    @workload
    def tasks(x):
        for i in P(3):
            mistake(x, i)

    with pytest.raises(tw.Error, match=message) as caught:
        tasks(Tensor(np.zeros((3, 4, 4), np.int32))).compile("cpu_sim")
    assert f"{__file__}:{mistake.__code__.co_firstlineno}" in str(caught.value)


def test_loops_and_their_variables_stay_inside():
    with pytest.raises(ValueError, match="only inside a function decorated with @workload"):
        list(P(2))

    @workload
    def leaks(x):
        for i in P(2):  # noqa: B007
            pass
        fill(x[i])

    with pytest.raises(ValueError, match="outside its loop"):
        leaks(Tensor(None, (2, 4, 4), DType.I32)).compile("cpu_sim")


def test_operators_on_a_loop_variable():
    seen = []
    tw.for_each(
        3, lambda i: tw.host_task(lambda *n: seen.append(n), args=[1 << i, 8 >> i])
    ).compile().execute()
    assert seen == [(1, 8), (2, 4), (4, 2)]
    for misuse in (lambda i: ~(i == 1), lambda i: 1 / i, lambda i: 2**i):
        with pytest.raises(tw.Error, match="inside the kernel") as caught:
            tw.for_each(3, misuse)
        assert caught.value.file == __file__
