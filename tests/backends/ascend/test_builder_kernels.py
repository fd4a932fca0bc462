import json
import re
import subprocess

import numpy as np
import pytest

import tilewright as tw
from tests.onchip.test_plan import attention_tile
from tilewright import (
    Dense,
    DenseDyn,
    DispatchPolicy,
    DType,
    NPUFunctionBuilder,
    NPUModule,
    P,
    Tensor,
    workload,
)
from tilewright.backends.ascend import toolchain
from tilewright.tolerances import assert_close

rng = np.random.default_rng(11)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def attention_workload(batch_size):
    module = NPUModule("attention_ops")
    attention_tile(module).build()
    arrays = normal(batch_size, 8, 32, 128) / 8, normal(batch_size, 128, 128), normal(batch_size, 128, 128)
    arrays += (np.zeros_like(arrays[0]),)
    Q, K, V, O = (Tensor(a, a.shape, DType.F32) for a in arrays)
    flash_attn_tile = module.kernel("flash_attn_tile")

    @workload
    def attention(batch, heads):
        for b, h in P(batch, heads):
            flash_attn_tile[b, h](Q=Q[b, h], K=K[b], V=V[b], O=O[b, h])

    scheduled = attention(DenseDyn(batch_size), Dense[8]).dispatch(
        DispatchPolicy.affinity(lambda t: t.get("batch"))
    )
    q, k, v, _ = arrays
    weights = np.exp(q @ k[:, None])
    return (
        scheduled.streams(2).compile(target="ascend_npu"),
        arrays,
        weights / weights.sum(-1, keepdims=True) @ v[:, None],
    )


def test_the_specifications_workflow_runs_as_written(simulator, shared):
    (specification,) = shared.glob("*/002_*.txt")
    code = re.search(r"### 4\.3.*?```python\n(.*?)```", specification.read_text(), re.DOTALL)[1]
    _, arrays, expected = attention_workload(1)
    names = {"batch_size": 1, **{name: Tensor(a, a.shape, DType.F32) for name, a in zip("QKVO", arrays)}}
    exec(code, names)
    assert names["program"].stats.runs_on == "simulator" and names["program"].stats.total_cycles > 0
    assert_close(arrays[3], expected)


def test_the_emitted_dispatch_runs_every_task_on_its_core(simulator, tmp_path):
    program, arrays, expected = attention_workload(2)
    files = {name.removeprefix("dispatch/"): text for name, text in program.files().items() if "/" in name}
    assert files["dispatch.cpp"].count("on core 0") == files["dispatch.cpp"].count("on core 1") == 8
    offsets = np.cumsum([0, *(a.nbytes for a in arrays)])
    main = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    main += """int main(int argc, char **argv) {
        auto slots = tw::sim::read_slots(argc, argv);
        std::vector<int64_t> table(attention_table_bytes / 8);
        std::vector<uint8_t> workspace(attention_workspace_bytes);
        run_attention((uint8_t **)slots.data(), table.data(), workspace.data(), nullptr, nullptr);
    }"""
    built = toolchain.build(
        files | {"simulator-main.cpp": main}, toolchain.find_compiler(), toolchain.include_folder()
    )
    image = tmp_path / "memory"
    image.write_bytes(b"".join(a.tobytes() for a in arrays))
    subprocess.run([built, image, *(f"@{offset}" for offset in offsets[:-1])], check=True, timeout=60)
    assert_close(np.fromfile(image, np.float32, offset=offsets[3]).reshape(expected.shape), expected)


def matmul_builder(m=32, n=64, use_cube=True):
    builder = NPUFunctionBuilder("matmul").scalar("k", DType.I32)
    for name, rows, cols in (("a", m, 32), ("b", 32, n), ("c", m, n)):
        builder.tile(name, rows, cols, DType.F32).memref(name.upper(), DType.F32)
    builder.for_loop("i", 0, "k").load("a", "A", col="i*32", async_=True, tag="left").load(
        "b", "B", row="i*32"
    )
    return builder.wait("left").matmul("c", "a", "b", acc="c", use_cube=use_cube).end_for().store("c", "C")


def multiplies(compiled, m, n, steps):
    a, b, c = normal(m, 32 * 7), normal(32 * 7, n), normal(m, n)
    compiled(A=a, B=b, C=c, k=steps)
    assert compiled.runs_on == "simulator"
    assert_close(c, a[:, : 32 * steps] @ b[: 32 * steps])


@pytest.mark.parametrize("stages", [2, pytest.param(3, marks=pytest.mark.sweep)])
def test_a_pipelined_matmul_for_any_trip_count(simulator, stages):
    compiled = matmul_builder().pipeline("i", stages).build().compile("ascend_npu")
    assert {b.name: b.copies for b in compiled.memory.buffers if b.copies > 1} == {"a": stages, "b": stages}
    assert not compiled.memory.notes and "GetValue" not in compiled.source
    for steps in (0, 1, 2, 7):
        multiplies(compiled, 32, 64, steps)


def test_pipelining_a_matmul_saves_modelled_cycles_or_says_that_it_does_not():
    plain = matmul_builder().build().compile("ascend_npu")
    piped = matmul_builder().pipeline("i", 2).build().compile("ascend_npu")
    assert piped.executable.cycles < 0.9 * plain.executable.cycles and not piped.notes
    idle = matmul_builder().pipeline("i", 2, overlap=("store",)).build().compile("ascend_npu")
    assert [note.split(":")[0] for note in idle.notes] == ["2 stages save no modelled cycle over 1"]


def test_a_second_copy_that_is_not_made_gets_a_note():
    compiled = matmul_builder().double_buffer("A").double_buffer("c").build().compile("ascend_npu")
    assert [note.split(":")[0] for note in compiled.notes] == ["double_buffer gives 'c' no second copy"]


def test_a_matmul_on_the_vector_unit_when_asked(simulator):
    compiled = matmul_builder(use_cube=False).double_buffer("a").build().compile("ascend_npu")
    assert "TMATMUL" not in compiled.source and "GetValue" not in compiled.source
    assert [note.message for note in compiled.memory.notes] == ["dot on the vector unit (as asked)"]
    multiplies(compiled, 32, 64, 3)


def test_the_tile_policy_splits_a_matmul(simulator):
    compiled = matmul_builder(64, 96).set_tile_policy(tm=32, tn=48, tk=16).build().compile("ascend_npu")
    assert "TileLeft<float, 32, 16>" in compiled.source and "TileAcc<float, 32, 48>" in compiled.source
    multiplies(compiled, 64, 96, 3)


def test_a_matmul_beyond_the_accumulator_is_split(simulator):
    kernel = matmul_builder(256, 256).build()
    assert tw.analyze(kernel).overflowing == ["L0C"]
    multiplies(kernel.compile("ascend_npu"), 256, 256, 2)


def streaming(depth):
    builder = NPUFunctionBuilder("stream").memref("X", DType.F32).memref("Y", DType.F32)
    builder.tile("x", 32, 128, DType.F32).tile("y", 32, 128, DType.F32).for_loop("i", 0, 8)
    builder.load("x", "X", row="i*32").exp("y", "x").mul("y", "y", "x").store("y", "Y", row="i*32").end_for()
    return (builder.pipeline("i", depth) if depth > 1 else builder).build().compile("ascend_npu")


def test_double_buffering_overlaps_in_the_modelled_timeline(simulator):
    def overlap(trace, a, b):
        spans = [
            [(e["ts"], e["ts"] + e["dur"]) for e in trace["traceEvents"] if e.get("cat") == pipe]
            for pipe in (a, b)
        ]
        return sum(max(0, min(x[1], y[1]) - max(x[0], y[0])) for x in spans[0] for y in spans[1])

    single, double = streaming(1), streaming(2)
    plain, piped = (json.loads(c.executable.files()["stream.modelled-trace.json"]) for c in (single, double))
    assert "not measured" in piped["otherData"]["model"]
    assert overlap(plain, "MTE2", "V") == overlap(plain, "MTE3", "V") == 0
    assert min(overlap(piped, "MTE2", "V"), overlap(piped, "MTE3", "V"), overlap(piped, "MTE2", "MTE3")) > 0
    assert double.executable.cycles < 0.8 * single.executable.cycles
    x, y = normal(256, 128), normal(256, 128)
    double(X=x, Y=y)
    assert_close(y, np.exp(x) * x)
