"""`tw.ops` on the simulator, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.onchip.cases import assert_same
from tests.ops.test_planner import OUTPUTS, batch, buffers, settings
from tilewright.backends.ascend import simulator as runner
from tilewright.backends.ascend import toolchain

rng = np.random.default_rng(5)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@pytest.fixture
def agree(simulator, monkeypatch):
    """Compares what a function returns on both targets, and gives the programs that the simulator ran."""
    programs, run = [], runner.run
    monkeypatch.setattr(runner, "run", lambda *a: (programs.append(a[1]), run(*a)))

    def compare(function, target="ascend_npu"):
        with tw.target("cpu_sim"):
            expected = function()
        with tw.target(target):
            assert_same(function(), expected)
        assert programs
        return programs

    return compare


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.sweep)])
def test_row_ops_have_no_scalar_loop(agree, dtype):
    x, y, weight = normal(13, 301, dtype=dtype), normal(13, 301, dtype=dtype), normal(301, dtype=dtype)
    programs = agree(lambda: [tw.ops.swiglu(x, y), tw.ops.rms_norm(x, weight), tw.ops.softmax(x)])
    assert not [str(note) for program in programs for note in program.report.scalar_loops]


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["ascend_npu", "ascend_a5"])
def test_long_rows_and_odd_strides(agree, target):
    x, weight = normal(2, 70001), normal(70001)
    agree(
        lambda: [tw.ops.rms_norm(x, weight), tw.ops.softmax(x), *tw.ops.add_rms_norm(x, x.copy(), weight)],
        target,
    )
    agree(lambda: [tw.ops.swiglu(x[:, :99:3], weight[:33]), tw.ops.silu_and_mul(x[::-1, :200])], target)


def test_alloc_extend(agree):
    def allocate():
        out = np.zeros(17, np.int64)
        lengths = np.array([2, 0, 5, 4, 1]), np.array([3, 4, 14, 4, 4])
        tw.ops.alloc_extend(*lengths, np.array([41, -1, 80, 99, 120]), np.array([7, 3, 9, 5]), out, 4)
        return [out]

    agree(allocate)


def test_the_planner(agree):
    chosen = settings()

    def plan():
        made = buffers(3, 9, chosen, cus=5)
        tw.ops.get_ps_metadata_v1(**batch([1, 9, 3], [40, 9, 17], 2), **made, **chosen, num_cus=5)
        return [made[name] for name in OUTPUTS]

    agree(plan)


def test_paged_attention(agree):
    lengths, qo_indptr = np.int32([37, 5, 20]), np.int32([0, 1, 6, 15])
    q, k, v = normal(15, 4, 32), normal(12, 8, 2, 32), normal(12, 8, 2, 32)
    tables = qo_indptr, np.int32([0, 5, 6, 9]), rng.permutation(12).astype(np.int32), lengths
    agree(lambda: tw.ops.paged_attention(q, k, v, *tables, return_lse=True))


def test_bf16_ops(agree):
    if not toolchain.find_compiler(bf16=True):
        pytest.skip("bf16 needs g++ 13 or later")
    x, weight = normal(5, 301, dtype=ml_dtypes.bfloat16), normal(301, dtype=ml_dtypes.bfloat16)
    programs = agree(lambda: [tw.ops.swiglu(x, x[::-1].copy()), tw.ops.rms_norm(x, weight)])
    assert len(programs) == 2 and not any(program.report.scalar_loops for program in programs)
