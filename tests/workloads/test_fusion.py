import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.workloads.fuzz import chains
from tilewright import DType, In, Out, P, Tensor, Tile, ops
from tilewright.tolerances import assert_close
from tilewright.workloads.fusion import graph, inlining, joining


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@tw.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


@tw.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@tw.jit_kernel
def doubled(x: In[Tile[4, 8, DType.F32]], out: Out[Tile[4, 8, DType.F32]]):
    tl.store(out, x + x)


def normal(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(device, dtype)


def run(body, **options):
    program = tw.workload(body)().compile(**options)
    for _ in range(3):
        program.execute()
    return program


def test_a_needless_scratch_is_never_written_and_other_tensors_are(device):
    x, kept, out = (normal(1000, device=device) for _ in range(3))
    between = tw.scratch((1000,), torch.float32, device)
    between.data.fill_(-1)

    def chain():
        scale[(8,)](x, between, 1000, 0.1, 128)
        add[(2,)](between, x, kept, 1000, 512)
        scale[(32,)](kept, out, 1000, 3.0, 32)

    program = run(chain)
    assert (program.stats.launches, program.stats.task_count) == (1, 3)
    assert (between.data == -1).all() and "is never written" in program.explain()
    assert torch.equal(kept, x * 0.1 + x) and torch.equal(out, kept * 3)  # the product is no part of an fma
    assert run(chain, fuse=False).stats.launches == 3 and torch.equal(between.data, x * 0.1)


def test_values_round_to_their_tensor_s_dtype(device):
    x, out, narrow = normal(64, device=device), normal(64, device=device), tw.scratch(64, tl.bfloat16, device)
    program = run(lambda: [scale[(1,)](x, narrow, 64, 1.0, 64), add[(1,)](narrow, x, out, 64, 64)])
    assert program.stats.launches == 1 and torch.equal(out, x.bfloat16().float() + x)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_block_of_plain_ops_becomes_two_launches(device, rows):
    x, gain, both, down = (
        normal(*shape, device=device) / 4 for shape in ((rows, 64), (64,), (256, 64), (64, 128))
    )
    normed, gate_up, gated, change = (
        tw.scratch((rows, n), torch.float32, device) for n in (64, 256, 128, 64)
    )
    out = torch.empty_like(x)

    def block():
        ops.linear(ops.rms_norm(x, gain, out=normed), both, out=gate_up)
        ops.linear(ops.silu_and_mul(gate_up, out=gated), down, out=change)
        add[(rows,)](x, change, out, x.numel(), 64)

    program = run(block)
    gate, up = (torch.nn.functional.rms_norm(x, [64], gain, 1e-6).double() @ both.double().T).chunk(2, 1)
    assert_close(out, (x + (torch.nn.functional.silu(gate) * up) @ down.double().T).float())
    assert program.stats.launches == 2 and "1 scratch tensors are still in use" in program.explain()


@pytest.mark.parametrize(("rows", "half"), [(1, 1024), (2, 4864), (7, 4864)])
def test_a_gated_layer_on_a_cpu_is_one_launch_with_no_scratch(rows, half):
    x, gain, weight, out = normal(rows, 256), normal(256), normal(2 * half, 256), torch.empty(rows, half)
    normed, both = tw.scratch((rows, 256), torch.float32), tw.scratch((rows, 2 * half), torch.float32)

    def gated():
        ops.rms_norm(x, gain, out=normed)
        ops.linear(normed, weight, out=both)
        ops.silu_and_mul(both, out=out)

    program = run(gated)
    assert program.stats.launches == 1 and "still in use" not in program.explain()
    assert_close(out, ops.silu_and_mul(ops.linear(ops.rms_norm(x, gain), weight)))


def test_an_op_refuses_a_view_by_a_loop_variable():
    x, out = normal(3, 4), tw.scratch((2, 3, 4), torch.float32)
    with pytest.raises(tw.WorkloadError, match=r"(?s)an op takes the whole tensor.*test_fusion.py"):
        run(lambda: [ops.softmax(x, out=out[b]) for b in P(2)])


def test_each_reader_computes_a_cheap_producer_again():
    x, gain, weights = normal(1, 64), normal(64), normal(3, 64, 64)
    normed, outs = tw.scratch((1, 64), torch.float32), torch.empty(3, 1, 64)
    program = run(
        lambda: [
            ops.rms_norm(x, gain, out=normed),
            *(ops.linear(normed, w, out=o) for w, o in zip(weights, outs)),
        ]
    )
    assert (program.stats.launches, program.stats.task_count) == (3, 4)
    assert_close(outs, ops.rms_norm(x, gain) @ weights.mT)


def test_a_costly_prologue_is_refused_and_explained():
    x, weight, out = normal(256, 512), normal(4096, 512), torch.empty(256, 4096)
    between = tw.scratch((256, 512), torch.float32)

    @tw.jit
    def costly(x):
        for _ in tl.static_range(12):
            x = tl.sin(x) * x
        return x

    program = tw.workload(
        lambda: ops.linear(ops.elementwise(costly, [x], out=between), weight, out=out)
    )().compile()
    assert program.stats.launches == 2 and "would cost more than it saves" in program.explain()


def test_tasks_of_parallel_loops_fuse_one_with_one_and_keep_their_names(tmp_path):
    x, out, between = Tensor(normal(5, 4, 8)), Tensor(torch.empty(5, 4, 8)), tw.scratch((5, 4, 8), DType.F32)

    def loops():
        for b in P(5):
            doubled[b](x[b], between[b])
        for b in P(5):
            scale[(2,)](between[b], out[b], 32, 3.0, 16)

    program = run(loops)
    program.execute(trace=tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert sorted((e["args"]["id"], e["name"]) for e in events) == [
        (k, ["doubled", "scale"][k // 5]) for k in range(10)
    ]
    assert (program.stats.launches, program.stats.task_count) == (5, 10) and torch.equal(out.data, x.data * 6)


def test_rebinding_checks_again_and_compiles_nothing_for_a_new_size():
    memory, n = np.arange(400, dtype=np.float32), tw.Symbol("n")
    x, out, between = Tensor(memory[:200]), Tensor(memory[200:]), tw.scratch(200, np.float32)
    tasks = tw.workload(
        lambda: [scale[(tw.cdiv(n, 32),)](x, between, n, 2.0, 32), scale[(1,)](between, out, n, 2.0, 256)]
    )
    program = tasks().compile().bind(n=100)
    program.execute()
    compiles = tw.cache_info().compiles
    program.bind(n=151).execute()
    assert tw.cache_info().compiles == compiles and (memory[200:351] == 4 * np.arange(151)).all()
    program.bind({out: memory[40:240]}).execute()  # which the first kernel reads
    assert (memory[40:191] == 4 * np.arange(151)).all()


def test_scratch_tensors_share_memory_by_liveness():
    x, n = np.ones(1 << 20, np.float32), 1 << 20
    tracemalloc.start()
    chain = [x, *(tw.scratch(n, np.float32) for _ in range(20)), x]
    program = tw.workload(
        lambda: [scale[(256,)](*pair, n, 2.0, 4096) for pair in itertools.pairwise(chain)]
    )().compile(fuse=False)
    program.execute()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (x == 2**21).all() and held < 4 * x.nbytes


def test_a_host_task_sees_its_scratch():
    x, between, seen = np.ones(8, np.float32), tw.scratch(8, np.float32), []
    run(
        lambda: [
            scale[(1,)](x, between, 8, 2.0, 8),
            tw.host_task(lambda a: seen.append(a.sum()), [between]),
            scale[(1,)](between, x, 8, 0.5, 8),
        ]
    )
    assert seen == [16] * 3


def test_a_fused_kernel_that_does_not_compile_leaves_the_tasks_apart(monkeypatch):
    def refuse(*_):
        raise tw.CompileError("too large")

    monkeypatch.setattr(graph, "compiled_once", refuse)
    x, y = np.ones(8, np.float64), np.ones(8, np.float64)
    program = run(lambda: [scale[(1,)](x, y, 8, 2.0, 8), scale[(1,)](y, x, 8, 1.0, 8)])
    assert (
        (x == 8).all() and program.stats.launches == 2 and "does not compile: too large" in program.explain()
    )


def test_a_scratch_that_an_op_has_taken_cannot_be_rebound():
    x, out, between = normal(32), normal(32), tw.scratch(32, torch.float32)

    @tw.workload
    def tasks(between):
        scale[(1,)](x, between, 32, 2.0, 32)
        ops.softmax(between, out=out)

    program = tasks(between).compile()
    with pytest.raises(tw.Error, match="cannot be rebound"):
        program.bind(between=normal(32))
    with pytest.raises(tw.Error, match="cannot be rebound"):
        between.data = normal(32)
    assert between.data.shape == (32,)
    program.execute()
    torch.testing.assert_close(out, (2 * x).softmax(0))


def test_bad_scratch():
    for arguments, message in [
        ((4, "complex64"), "takes no dtype"),
        ((4, np.float32, "tpu"), "'cpu' or 'cuda'"),
        (((1 << 40,), np.int8), "2..40"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.scratch(*arguments)
    with pytest.raises(TypeError, match="in a workload, a scratch"):
        ops.softmax(tw.scratch(4, np.float32))


def test_views_that_coincide_only_in_the_first_task_stay_two(device):
    x, between, out = (normal(rows, 32, device=device) for rows in (16, 8, 8))

    def chain():
        given, held, result = map(Tensor, (x, between, out))
        for row in P(8):
            add[(1,)](given[row], given[2 * row], held[row], 32, 32)
            scale[(1,)](held[row], result[row], 32, 2.0, 32)

    assert "Fused" in run(chain).explain()
    assert torch.equal(out, (x[:8] + x[::2]) * 2)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(12, 600, 12))]
)
def test_random_chains_on_the_interpreter(first):
    assert "as its epilogue" in "".join(chains.compare(seed, "cpu_sim") for seed in range(first, first + 12))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 100))])
def test_random_chains(device, seed):
    assert "tasks in" in chains.compare(seed, device)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("holder", "name", "fault"),
    [
        (inlining, "checked", lambda launch: launch.function),
        (inlining, "_takes_each_once", lambda sites: True),
        (joining, "may_clash", lambda *_: False),
    ],
)
def test_a_planted_fault_is_found(holder, name, fault, monkeypatch):
    monkeypatch.setattr(holder, name, fault)
    with pytest.raises((AssertionError, tw.KernelFault)):
        for seed in range(1000, 1200):
            chains.compare(seed, "cpu_sim")
