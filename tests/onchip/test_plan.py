import itertools
import sys

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tests.onchip.cases import kernel_of
from tilewright import DType, Location, NPUFunctionBuilder

KB = 1024


def assert_no_overlap(report):
    for a, b in itertools.combinations(report.buffers, 2):
        if a.space == b.space and a.first_write <= b.last_read and b.first_write <= a.last_read:
            assert a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset, (a, b)
    assert all(
        b.offset % 32 == 0 and b.offset + b.bytes <= report.peak_bytes[b.space] for b in report.buffers
    )


def attention_tile(module=None, location=Location.UB):
    builder = NPUFunctionBuilder("flash_attn_tile", module=module)
    for name in "qkvspo":
        builder.tile(
            name, 128 if name in "kv" else 32, 128, DType.F32, location if name in "kv" else Location.UB
        )
    for name in "QKVO":
        builder.memref(name, DType.F32, Location.Global)
    builder.load("q", "Q").load("k", "K").load("v", "V").matmul("s", "q", "k", use_cube=True).softmax(
        "p", "s"
    )
    return builder.matmul("o", "p", "v", use_cube=True).store("o", "O").double_buffer("q", 2).hint_cube(True)


def test_the_attention_tile_fits_only_with_reuse():
    report = tw.TileBufferAnalyzer(attention_tile().build()).analyze()
    assert report.fits and report.peak_bytes["UB"] == 176 * KB
    assert {b.name: b.bytes // KB for b in report.live_at_peak("UB")} == {"q": 32, "k": 64, "v": 64, "s": 16}
    assert sum(b.bytes for b in report.buffers) > report.capacity_bytes["UB"] == 192 * KB
    assert_no_overlap(report)


def test_declared_locations_and_the_budget_count():
    in_l1 = tw.TileBufferAnalyzer(attention_tile(location=Location.L1).build()).analyze()
    assert in_l1.peak_bytes["L1"] == 128 * KB and in_l1.peak_bytes["UB"] <= 64 * KB
    tight = tw.TileBufferAnalyzer(attention_tile().hint_sram_budget(128).build()).analyze()
    assert not tight.fits and tight.capacity_bytes["UB"] == 128 * KB


def test_the_lowered_plan_places_tiles_by_their_use():
    report = tw.analyze(attention_tile().build())
    assert report.fits and report.peak_bytes["L0B"] == 64 * KB
    assert {"q": 2, "k": 1, "v": 1}.items() <= {
        b.name: b.copies for b in report.buffers if b.space == "L1"
    }.items()
    assert_no_overlap(report)


def test_scratch_and_double_buffers_overflow_what_is_declared():
    builder = NPUFunctionBuilder("sums").tile("x", 64, 320, DType.F32).tile("total", 64, 1, DType.F32)
    builder.memref("X", DType.F32).memref("T", DType.F32).for_loop("i", 0, 4).load("x", "X", row="i*64")
    builder.rowsum("total", "x").store("total", "T", row="i*64").end_for()
    assert tw.analyze(builder.build()).fits
    kernel = builder.double_buffer("x").build()
    assert not tw.TileBufferAnalyzer(kernel).analyze().fits
    with pytest.raises(tw.MemoryOverflowError) as caught:
        kernel.compile("ascend_npu", fit=False)
    live = caught.value.report.live_at_peak("UB")
    assert [(b.name, b.kind) for b in live[:2]] == [("x", "tile"), ("(reduction scratch)", "scratch")]
    assert all(
        f"{b.bytes:,} B  {b.label}" in str(caught.value) and f"test_plan.py:{b.line}" in str(caught.value)
        for b in live
    )
    assert kernel.compile("ascend_npu").memory.fits


@tw.jit
def unrolled(x_ptr, out_ptr, STEPS: tl.constexpr):
    i = tl.arange(0, 2048)
    total = tl.load(x_ptr + i)
    for step in tl.static_range(1, STEPS + 1):
        temporary = tl.load(x_ptr + step * 2048 + i)
        total += temporary * temporary
    tl.store(out_ptr + i, total)


def analyze_unrolled(steps, dtype="fp32"):
    return tw.analyze(
        unrolled, signature={"x_ptr": f"*{dtype}", "out_ptr": f"*{dtype}"}, constexprs={"STEPS": steps}
    )


def test_a_temporary_in_an_unrolled_loop_counts_once():
    once, often = analyze_unrolled(1), analyze_unrolled(16)
    assert once.peak_bytes["UB"] == often.peak_bytes["UB"] == often.vendor_bytes == 16 * KB
    assert analyze_unrolled(16, "i64").peak_bytes["UB"] == analyze_unrolled(64, "i64").peak_bytes["UB"]


def test_work_grows_linearly():
    def calls(steps):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            analyze_unrolled(steps)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls(400) < 4.4 * calls(100)


def test_bf16_counts_its_float32_copies_and_a5_has_more_room(tmp_path):
    lines = ["i = tl.arange(0, 20480)", "tl.store(x_ptr + i, tl.load(x_ptr + i) + tl.load(y_ptr + i))"]
    kernel = kernel_of("x_ptr, y_ptr", lines, tmp_path)
    halves, brains = ({"x_ptr": dtype, "y_ptr": dtype} for dtype in ("*fp16", "*bf16"))
    assert tw.analyze(kernel, signature=halves).peak_bytes["UB"] == 80 * KB
    assert not tw.analyze(kernel, signature=brains).fits
    assert tw.analyze(kernel, "ascend_a5", brains).fits


def test_a_target_without_on_chip_memory_is_refused():
    with pytest.raises(tw.CompileError, match="pass one of ascend_npu"):
        tw.analyze(unrolled, "cpu", {"x_ptr": "*fp32", "out_ptr": "*fp32"}, {"STEPS": 1})


@pytest.mark.filterwarnings("ignore:.*no NPU is used")
def test_autotune_drops_what_cannot_fit():
    @tw.autotune([tw.Config({"BLOCK": block}) for block in (1 << 17, 1 << 16, 1 << 10)], key=["n"])
    @tw.jit
    def double(x_ptr, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x_ptr + i, 2 * tl.load(x_ptr + i, mask=i < n), mask=i < n)

    x, before = np.ones(3000, np.float32), tw.cache_info().compiles
    with tw.target("ascend_npu"):
        double[lambda meta: (tw.cdiv(3000, meta["BLOCK"]),)](x, 3000)
    assert double.best_config.kwargs == {"BLOCK": 1024} and (x == 2).all()
    assert tw.cache_info().compiles - before <= 2
