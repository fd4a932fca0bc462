"""Views, masks and loops at their ends, on every back end that runs."""

import sys

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tests.onchip.cases import assert_same, kernel_of, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)


@tw.jit
def block_copy(x, out, m, n, row, column, B: tl.constexpr):
    at = (row + tl.program_id(0) * B, column + tl.program_id(1) * B)
    tile = tl.load(tl.make_block_ptr(x, (m, n), (n, 1), at, (B, B), (1, 0)), boundary_check=(0, 1))
    tl.store(tl.make_block_ptr(out, (m, n), (n, 1), at, (B, B), (1, 0)), tile, boundary_check=(0, 1))


@tw.jit
def masked_copy(x, out, m, n, row, column, B: tl.constexpr):
    i = row + tl.program_id(0) * B + tl.arange(0, B)[:, None]
    j = column + tl.program_id(1) * B + tl.arange(0, B)[None, :]
    tl.store(out + i * n + j, tl.load(x + i * n + j, (i < m) & (j < n), 0.0), (i < m) & (j < n))


SIGNATURE = {"x": "*fp32", "out": "*fp32", **dict.fromkeys(("m", "n", "row", "column"), "i32")}


def test_a_block_pointer_costs_what_a_mask_does():
    block, masked = (k.compile("ascend_npu", SIGNATURE, {"B": 64}) for k in (block_copy, masked_copy))
    assert block.executable.cycles == masked.executable.cycles and not block.memory.scalar_loops
    assert tw.analyze(block_copy, signature=SIGNATURE, constexprs={"B": 128}).vendor_bytes == 65536
    block, masked = (k.compile("cpu", SIGNATURE, {"B": 64}) for k in (block_copy, masked_copy))
    assert not block.notes and block.source.count("for (") == masked.source.count("for (")


@pytest.mark.parametrize("target", ["cpu", "ascend_npu"])
def test_a_block_pointer_may_start_outside_its_tensor(target):
    x = rng.standard_normal((21, 37)).astype(np.float32)
    for corner in [(0, 0), (-3, 2), (5, -7), (-16, -40), (2, 30)]:
        arguments = (x, np.zeros_like(x), *x.shape, *corner)
        assert_same(*(results(block_copy, t, (2, 3), arguments, B=16) for t in (target, "cpu_sim")))


@pytest.mark.parametrize("target", ["cpu", "ascend_npu"])
@pytest.mark.parametrize("mask", ["i <= limit", "limit > i - 5", "i >= -limit", "i + 2 < limit + 1"])
def test_a_limit_at_the_end_of_its_type(target, mask, tmp_path):
    lines = [
        "i = tl.arange(0, 32)",
        f"tl.store(out + i, tl.load(x + i, {mask}, -1.0))",
        f"tl.store(out + 32 + i, 7.0, {mask})",
    ]
    kernel, x = kernel_of("x, out, limit: tl.int64", lines, tmp_path), np.arange(32, dtype=np.float32)
    for limit in (sys.maxsize, -sys.maxsize - 1, -sys.maxsize, 2**31, 9, -9):
        arguments = (x, np.zeros(64, np.float32), limit)
        assert_same(*(results(kernel, t, (1,), arguments) for t in (target, "cpu_sim")))


@pytest.mark.parametrize("target", ["cpu", "ascend_npu", "amd_aie"])
def test_a_loop_that_ends_at_the_end_of_its_type(target, tmp_path):
    loops = [(2**31 - 10, 2**31 - 1, 7), (-(2**31) + 9, -(2**31), -7), (2**63 - 10, 2**63 - 1, 7)]
    lines = ["count = 0"]
    for k, bounds in enumerate(loops):
        lines += [f"for _ in range{bounds}:", f"    count += {10**k}"]
    kernel = kernel_of("out", [*lines, "tl.store(out + tl.arange(0, 8), count)"], tmp_path)
    assert results(kernel, target, (1,), [np.zeros(8, np.int32)])[0].tolist() == [222] * 8


@tw.jit
def add_product(a, b, c):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.load(c + at)
    for k in range(2):
        total += tl.dot(tl.load(a + k * 256 + at), tl.load(b + at))
    tl.store(c + at, total)


@pytest.mark.parametrize("target", ["cpu", "ascend_npu", "amd_aie"])
def test_without_fusion_a_product_is_rounded_before_it_is_added(target, tmp_path, monkeypatch):
    """One at a time, the terms would each be lost in the sum."""
    a, b, c = (
        np.ones((32, 16), np.float32),
        np.ones((16, 16), np.float32),
        np.full((16, 16), 2.0**25, np.float32),
    )
    assert (results(add_product, target, (1,), (a, b, c), enable_fp_fusion=False)[2] == 2**25 + 32).all()


@tw.jit
def add_products(a, b, c):
    at, total = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], tl.zeros((16, 16), tl.float32)
    for k in range(2):
        total += tl.dot(tl.load(a + k * 256 + at), tl.load(b + at))
    tl.store(c + at, total)


def test_without_fusion_ascend_does_not_accumulate_in_its_matrix_unit():
    signature = dict.fromkeys("abc", "*fp32")
    fused, apart = (
        add_products.compile("ascend_npu", signature, enable_fp_fusion=f).source for f in (True, False)
    )
    assert "TMATMUL_ACC" in fused and "TMATMUL_ACC" not in apart


IN_RUNS = [
    "i % n", "i // n", "(i - 40) % n + 40", "(i // n) * 3 + (i % n) * 2", "tl.minimum(tl.maximum(i - 3, 0), n)",
    "tl.abs(i - n)", "tl.where(i < n, i, 2 * i - n)", "(i * 40503 * 40503) % 97 + 97", "i.to(tl.int64) // n % 3",
    "200 - i",
]  # fmt: skip
SCATTERED = ["(i >> 4) + (i & 31)", "(90 - i) // 9 + 20", "(i * i) % 64", "i * n"]


@pytest.mark.parametrize("index", IN_RUNS + SCATTERED)
def test_addresses_that_go_in_runs(index, tmp_path):
    lines = [
        "i = tl.program_id(0) * 64 + tl.arange(0, 64)",
        f"at, kept = {index}, ((i % 50 != 7) & (i >= 2)) | (i == n)",
        "tl.store(out + i, tl.load(x + at, kept, -1))",
        "tl.store(back + tl.program_id(0) * 9000 + at, tl.load(x + at), kept)",
    ]
    kernel, x = kernel_of("x, out, back, n", lines, tmp_path), np.arange(9000, dtype=np.int32)
    for n in (0, 3, 17, 70):
        arguments = (x, np.zeros(128, np.int32), np.zeros(18000, np.int32), n)
        assert_same(*(results(kernel, t, (2,), arguments) for t in ("cpu", "cpu_sim")))
    assert bool(kernel.warmup(*arguments, grid=(2,)).notes) == (index in SCATTERED)
