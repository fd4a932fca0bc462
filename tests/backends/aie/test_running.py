import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.backends.aie import kernels
from tilewright import DType, In, InOut, Scalar, Tile, tl
from tilewright.backends.aie.syntax import parse_design
from tilewright.tolerances import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*host model")


def designs_of(program):
    return [parse_design(text) for name, text in program.files().items() if name.endswith("/design.mlir")]


@pytest.mark.parametrize("kernel", [kernels.swiglu, kernels.rmsnorm, kernels.softmax, kernels.matmul])
@pytest.mark.parametrize(
    ("target", "dtype", "shape", "tasks"),
    [
        ("amd_aie", DType.F32, (8, 64), 19),
        ("amd_aie_npu1", DType.BF16, (5, 48), 3),
        ("amd_aie", DType.F32, (12, 3000), 2),
    ],
    ids=["many cores", "npu1", "re-tiled"],
)
def test_kernels_equal_the_interpreter(kernel, target, dtype, shape, tasks):
    results = {}
    for name in ("cpu_sim", target):
        element = np.float32 if dtype is DType.F32 else ml_dtypes.bfloat16
        workload, results[name] = kernels.spread(*kernel(dtype, *shape), tasks, element)
        program = workload.compile(target=name)
        program.execute()
    for ours, expected in zip(results[target], results["cpu_sim"]):
        assert_close(ours, expected)
    (design,) = designs_of(program)
    assert len(design.cores) == min(tasks, 16) and program.stats.runs_on == "simulator"
    assert design.device == ("npu2" if target == "amd_aie" else "npu1")


def test_the_specifications_example_with_only_its_target_changed(shared):
    (specification,) = shared.glob("*/002_*.txt")
    code = re.search(r"### 4\.3.*?```python\n(.*?)```", specification.read_text(), re.DOTALL)[1]
    rng = np.random.default_rng(0)
    q, k, v, out = (
        rng.standard_normal(s, np.float32) / 2
        for s in [(3, 8, 32, 128), (3, 128, 128), (3, 128, 128), (3, 8, 32, 128)]
    )
    names = {"batch_size": 3, **{name: tw.Tensor(x) for name, x in zip("QKVO", (q, k, v, out))}}
    exec(code.replace('"ascend_npu"', '"amd_aie"'), names)
    weights = np.exp(q.astype(np.float64) @ k[:, None])
    assert_close(out, weights / weights.sum(-1, keepdims=True) @ v[:, None])
    assert len(designs_of(names["program"])[0].cores) == 3  # one for each batch, by affinity


@tw.jit_kernel
def below_the_top(x: In[Tile[131, 257, DType.F32]], y: InOut[Tile[131, 257, DType.F32]]):
    tl.store(y, x - tl.max(x, 0)[None, :])


def test_prime_extents_are_not_split_into_single_lanes():
    x, y = np.random.default_rng(0).standard_normal((2, 131, 257), np.float32)

    @tw.workload
    def once():
        below_the_top[0](tw.Tensor(x), tw.Tensor(y))

    assert len(below_the_top.compile("amd_aie").memory.notes) == 1
    once().compile(target="amd_aie").execute()
    assert np.array_equal(y, x - x.max(0))


def test_hints_and_policies_shape_the_design():
    workload, _ = kernels.spread(*kernels.softmax(DType.F32, 4, 64), tasks=6)
    policy = tw.DispatchPolicy.affinity(lambda task: 9 * (task.get("k") % 2))
    (design,) = designs_of(workload.dispatch(policy).compile(target="amd_aie"))
    assert list(design.cores) == [(0, 2), (1, 3)]
    assert {name[:2]: fifo.depth for name, fifo in design.fifos.items()} == {"in": 3, "ou": 2}


@tw.jit_kernel
def blend(x: In[Tile[4, 16, DType.F32]], total: InOut[Tile[4, 16, DType.F32]], weight: Scalar[DType.F32]):
    tl.store(total, total * weight + tl.cumsum(x, 1))


def test_dependent_tasks_on_different_cores_and_strided_views():
    x, total = (
        np.random.default_rng(0).standard_normal((9, 16, 4), np.float32).transpose(0, 2, 1),
        np.zeros((4, 40), np.float32),
    )

    @tw.workload
    def chain(x, total):
        for k in tw.P.seq(9):
            blend[k](x[k], total[:, 3:19], 0.5)

    program = (
        chain(tw.Tensor(x), tw.Tensor(total))
        .dispatch(tw.DispatchPolicy.round_robin(4))
        .compile(target="amd_aie")
    )
    program.execute()
    assert_close(total[:, 3:19], sum(x[k].cumsum(1) * 0.5 ** (8 - k) for k in range(9)))
    assert not total[:, 19:].any() and len(designs_of(program)[0].cores) == 4


def test_a_load_sees_an_earlier_store_and_scalars_steer_the_design():
    built = kernels.builder("shift", DType.I32, "X", x=(1, 8)).scalar("n", DType.I32).for_loop("i", 0, "n")
    built.load("x", "X", row="i").if_then("i != 2").add("x", "x", "i").store(
        "x", "X", row="i + 1"
    ).end_if().end_for()
    x = np.zeros((7, 8), np.int32)
    built.double_buffer("x", 4).build().compile("amd_aie")(X=x, n=6)
    assert x[:, 0].tolist() == [0, 0, 1, 0, 3, 7, 12]


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "sqrt_rn", "rsqrt", "tanh", "floor", "ceil"])
def test_the_cores_own_maths(name):
    @tw.jit
    def apply(x, FN: tl.constexpr):
        tl.store(x + tl.arange(0, 8192), FN(tl.load(x + tl.arange(0, 8192))))

    x = np.arange(0, 2**32, 2**19 - 1, dtype=np.uint32)[:8192].view(np.float32)
    x[:3], results = (np.inf, -np.inf, 0), []
    for target in ("cpu_sim", "amd_aie"):
        results.append(x.copy())
        with tw.target(target):
            apply[(1,)](results[-1], getattr(tl, name))
    np.testing.assert_allclose(results[1], results[0], rtol=1e-6 * (name != "sqrt_rn"), atol=1e-44)


def test_the_files_of_a_kernel():
    compiled = kernels.swiglu(DType.F32, 64, 512)[0].compile("amd_aie")
    assert {"design.mlir", "kernels.cc", "Makefile", "resources.txt"} < compiled.executable.files().keys()
    assert (
        compiled.memory.fits and compiled.memory.capacity_bytes == {"core": 65536} and compiled.memory.notes
    )
    assert "aie.objectfifo" in compiled.source and 'extern "C"' in compiled.source


@tw.jit
def pointers(x, index, out, CASE: tl.constexpr):
    at = tl.arange(0, 8)
    if CASE == "address":
        tl.store(out + at, tl.load(x + tl.load(index + at)))  # refused
    elif CASE == "branch":
        if tl.load(index) > 0:  # refused
            tl.store(out + at, 1)
    elif CASE == "mask":
        tl.store(out + at, 1, mask=at < 5)  # refused
    elif CASE == "sine":
        tl.store(out + at, tl.sin(tl.load(x + at)))  # refused
    else:
        tl.atomic_add(out + at, 1)  # refused


@pytest.mark.parametrize(
    ("case", "reason"),
    {
        "address": "address .* data-dependent",
        "branch": "'if' .* data-dependent",
        "mask": "mask",
        "sine": "no sin",
        "atomic": "'atomic'",
    }.items(),
)
def test_what_the_array_cannot_do(case, reason):
    with pytest.raises(tw.CompileError, match=reason) as caught:
        pointers.compile("amd_aie", {"x": "*fp32", "index": "*i32", "out": "*fp32"}, {"CASE": case})
    assert caught.value.text.endswith("# refused")


def test_refusals_give_the_numbers():
    for dtype, shape, options, reason in [
        (DType.F16, (4, 8), {}, "no float16"),
        (DType.F64, (4, 8), {}, "no float64"),
        (DType.BF16, (4, 7), {}, "is 14 bytes"),
        (DType.F32, (64, 512), {"fit": False}, r"needs [\d,]+ of 65,536 B"),
    ]:
        with pytest.raises(tw.CompileError, match=reason) as caught:
            kernels.swiglu(dtype, *shape)[0].compile("amd_aie", **options)
        assert caught.value.file == kernels.__file__
    x = np.zeros((4, 9), ml_dtypes.bfloat16)[:, :8]
    with pytest.raises(tw.CompileError, match=r"runs of 16 bytes with the strides \[18\]"):
        kernels.swiglu(DType.BF16, 4, 8)[0].compile("amd_aie")(x, x, x)


@tw.jit
def counts_to_the_top(out, start):
    for i in range(start, 2**31 - 1, 7):
        tl.store(out + (i - start) // 7 + tl.arange(0, 1), i)


def test_a_loop_is_written_out_only_as_far_as_its_launch_takes_it():
    out = np.zeros(3, np.int32)
    with tw.target("amd_aie"):
        counts_to_the_top[(1,)](out, 2**31 - 10)
        assert out.tolist() == [2**31 - 10, 2**31 - 3, 0]
        with pytest.raises(tw.CompileError, match="may run 1,048,576 times in all"):
            counts_to_the_top[(1,)](out, 5)
