import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tests.onchip.cases import (
    REFERENCE_KERNELS,
    assert_same,
    kernel_from,
    kernel_of,
    launch_of,
    reference,
    results,
    signature_of,
)
from tests.onchip.random_kernels import random_kernel, run_ir
from tests.onchip.test_plan import assert_no_overlap
from tilewright.backends.ascend import backend, vendor
from tilewright.onchip.planning import plan_function
from tilewright.onchip.retiling import fit
from tilewright.targets import TARGETS

rng = np.random.default_rng(3)
N = 1 << 17


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def retiled_agrees(kernel, grid, arguments, folder, slack=1.0, **constexprs):
    signature = signature_of(kernel, arguments)
    assert not tw.analyze(kernel, signature=signature, constexprs=constexprs).fits
    source = tw.retile(kernel, signature=signature, constexprs=constexprs)
    fitted = kernel_from(source, folder, kernel.name)
    report = tw.analyze(fitted, signature=signature)
    assert report.fits and report.vendor_fits
    assert_same(
        results(fitted, "cpu_sim", grid, arguments),
        results(kernel, "cpu_sim", grid, arguments, **constexprs),
        slack,
    )
    return source


@pytest.mark.parametrize("name", REFERENCE_KERNELS)
def test_reference_kernels_at_eight_times_their_overflow(shared, tmp_path, name):
    kernel, _, constexprs = reference(shared, name, 8)
    slack = 4 if name == "row_cumsum" else 1  # the reference adds 2**18 terms one after another
    retiled_agrees(kernel, *launch_of(name, constexprs), tmp_path, slack, **constexprs)


@pytest.mark.skipif(
    not vendor.is_installed(), reason="`tilewright check --vendor` installs the vendor's compiler"
)
@pytest.mark.sweep
@pytest.mark.parametrize("name", REFERENCE_KERNELS)
def test_the_vendors_compiler_accepts_what_is_printed(shared, name):
    kernel, signature, constexprs = reference(shared, name, 8)
    source = tw.retile(kernel, signature=signature, constexprs=constexprs)
    assert vendor.ask_about_source(source, name, signature, {}, multibuffer=True).fits


def test_the_allocator_becomes_one_loop_of_the_largest_block_that_fits(shared):
    kernel, signature, constexprs = reference(shared, "alloc_extend_untiled", 8)
    before, loop = tw.retile(kernel, signature=signature, constexprs=constexprs).split("    for ")
    assert loop.startswith("start in range(0, 131072, 4096):\n        tok = start + tl.arange(0, 4096)\n")
    assert loop.count("tl.load(") == loop.count("tl.store(") == 1 and before.count("tl.sum(") == 2
    tiled, signature, constexprs = reference(shared, "alloc_extend_tiled", 0)
    assert not tw.analyze(tiled, signature=signature, constexprs=constexprs | {"BLOCK": 8192}).vendor_fits


def test_a_stored_broadcast(tmp_path):
    lines = [
        "rows, cols = tl.arange(0, 512)[:, None], tl.arange(0, 256)[None, :]",
        "tl.store(out_ptr + rows * 256 + cols, tl.load(x_ptr + cols))",
        "tl.store(flat_ptr + tl.arange(0, 131072), tl.load(x_ptr + 3))",
    ]
    kernel = kernel_of("x_ptr, out_ptr, flat_ptr", lines, tmp_path)
    retiled_agrees(kernel, (1,), [normal(256), normal(N), normal(N)], tmp_path)


@tw.jit
def add_then_normalize(x_ptr, residual_ptr, weight_ptr, out_ptr, n, N: tl.constexpr):
    cols = tl.arange(0, N)
    at, inside = tl.program_id(0) * n + cols, cols < n
    total = tl.load(x_ptr + at, mask=inside) + tl.load(residual_ptr + at, mask=inside)
    tl.store(residual_ptr + at, total, mask=inside)
    scale = tl.rsqrt(tl.sum(total * total) / n)
    tl.store(out_ptr + at, total * scale * tl.load(weight_ptr + cols, mask=inside), mask=inside)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_store_waits_for_the_last_pass_that_loads_what_it_overwrites(tmp_path, in_place):
    x, n = normal(2, N - 5), N - 5
    retiled_agrees(
        add_then_normalize,
        (2,),
        [x, normal(2, n), normal(n), x if in_place else normal(2, n), n],
        tmp_path,
        N=N,
    )


@tw.jit
def affine_step(a, b, c, d):
    return a * c, b * c + d


@tw.jit
def larger_with_place(a, i, b, j):
    return tl.maximum(a, b), tl.where((a > b) | ((a == b) & (i < j)), i, j)


@tw.jit
def own_combiners(x_ptr, out_ptr, place_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(x_ptr + i)
    tl.store(out_ptr + i, tl.associative_scan((tl.sigmoid(x), x), 0, affine_step)[1])
    tl.store(place_ptr, tl.reduce((x, i), 0, larger_with_place)[1])
    tl.store(place_ptr + 1, tl.argmin(x, 0))
    tl.store(place_ptr + 2 + tl.arange(0, 8), tl.histogram(x.to(tl.int32) + 4, 8))


def test_scans_and_reductions_of_the_users_own(tmp_path):
    n = 1 << 15
    retiled_agrees(own_combiners, (1,), [normal(n), normal(n), np.zeros(10, np.int32)], tmp_path, N=n)


@tw.jit
def product(a_ptr, b_ptr, c_ptr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    a, b = tl.load(a_ptr + m[:, None] * K + k[None, :]), tl.load(b_ptr + k[:, None] * N + n[None, :])
    tl.store(c_ptr + m[:, None] * N + n[None, :], tl.dot(a, b))


@pytest.mark.parametrize("m, n, k", [(512, 512, 512), (300, 200, 700), (16, 16, 8192)])
def test_products(tmp_path, m, n, k):
    retiled_agrees(product, (1,), [normal(m, k), normal(k, n), normal(m, n)], tmp_path, M=m, N=n, K=k)


def test_a_loop_that_carries_and_stores_the_axis(tmp_path):
    lines = [
        f"i = tl.arange(0, {N})",
        f"state = tl.zeros([{N}], tl.float32)",
        "for t in range(n):",
        f"    state = state * 0.5 + tl.load(x_ptr + t * {N} + i)",
        f"    tl.store(out_ptr + t * {N} + i, state)",
        "tl.store(last_ptr + i, state + 1)",
    ]
    kernel = kernel_of("x_ptr, out_ptr, last_ptr, n", lines, tmp_path)
    retiled_agrees(kernel, (1,), [normal(3, N), normal(3, N), normal(N), 3], tmp_path)


@tw.jit
def latest(a, b):
    return tl.where(b != 0, b, a)


ACROSS_LANES = {
    "adds": "tl.atomic_add(out_ptr + i, x, mask=i < n); tl.atomic_add(out_ptr + (x & 7), 1)",
    "old values": "tl.store(out_ptr + N + i, tl.atomic_max(out_ptr + i, x) * x)",
    "adds in a loop": "for k in range(3): x = x * 3 + k; tl.atomic_add(out_ptr + (x & 63), x)",
    "flip": "tl.store(out_ptr + i, tl.flip(x * i, 0) - x + tl.sum(x))",
    "reverse scan": "tl.store(x_ptr + i, x.cumsum(0, reverse=True) + x, mask=i < n)",
    "both scans": "tl.store(out_ptr + i, x.cumsum(0)); tl.store(out_ptr + N + i, x.cumsum(0, reverse=True))",
    "own reverse scan": "tl.store(out_ptr + i, tl.associative_scan(x * (x > 97), 0, latest, reverse=True))",
    "scan of a flip": "tl.store(out_ptr + i, tl.flip(x, 0).cumsum(0))",
    "flip of a scan": "tl.store(out_ptr + i, tl.flip(x.cumsum(0), 0))",
    "gather": "tl.store(out_ptr + i, tl.gather(x + i, x * 997, 0))",
    "elements": "tl.store(out_ptr, x.get_element([n]) + x.cumsum(0).get_element([n]))",
    "halves": "a, b = x.extract_slice([0], [N // 2], [1]), x.extract_slice([N // 2], [N // 2], [1]); "
    "tl.store(out_ptr + i, x.insert_slice(a - b, [0], [N // 2], [1]).insert_slice(a + b, [N // 2], [N // 2], [1]))",
    "odd slices": "part = x.extract_slice([n % 9], [N // 4], [3]); "
    "tl.store(out_ptr + i, x.insert_slice(part, [n % 7], [N // 4], [2]))",
    "heads": "y = x.reshape(N // 64, 64); y = (y - tl.max(y, 1)[:, None]).reshape(N // 128, 2, 64); "
    "tl.store(out_ptr + i, (y + tl.sum(y, 1)[:, None, :]).reshape(N) + x)",
    "rows": "at = tl.arange(0, N // 64)[:, None] * 64 + tl.arange(0, 64)[None, :]; y = tl.load(x_ptr + at); "
    "z = y.insert_slice(y.extract_slice([3, 8], [5, 16], [1, 1]), [n % 300, 32], [5, 16], [1, 1]); "
    "tl.store(out_ptr + at, tl.flip(z, 0) + y.cumsum(0, reverse=True) + tl.flip(y, 1))",
}


@pytest.mark.parametrize("size", [1 << 16, 50048])
@pytest.mark.parametrize("name", ACROSS_LANES)
def test_work_across_lanes(tmp_path, name, size):
    lines = [f"N: tl.constexpr = {size}", "i = tl.arange(0, N)", "x = tl.load(x_ptr + i)", ACROSS_LANES[name]]
    kernel = kernel_of("x_ptr, out_ptr, n", lines, tmp_path)
    kernel.fn.__globals__["latest"] = latest
    arguments = [*(rng.integers(-100, 100, n, np.int32) for n in (size, 2 * size)), size - 1001]
    function = kernel.lower(signature_of(kernel, arguments))
    fitted = fit(function, TARGETS["ascend_npu"], for_vendor=True)
    assert fitted.loops and fitted.planned.report.fits
    for ours, theirs in zip(run_ir(fitted.planned.function, arguments), run_ir(function, arguments)):
        np.testing.assert_array_equal(ours, theirs)


def test_a_pointer_that_is_made_after_an_early_return(tmp_path):
    lines = ["if True:", "    if n < 0:", "        return", "    source = x_ptr + n"]
    lines += [f"i = tl.arange(0, {N})", "tl.store(out_ptr + i, tl.load(source + i))"]
    retiled_agrees(
        kernel_of("x_ptr, out_ptr, n", lines, tmp_path), (1,), [normal(N + 3), normal(N), 3], tmp_path
    )


def test_halves_of_one_row_in_place(tmp_path):
    lines = [
        f"i = tl.arange(0, {N})",
        "a, b = tl.load(x_ptr + i, mask=i < half), tl.load(x_ptr + half + i, mask=i < half)",
        "tl.store(x_ptr + i, a - b, mask=i < half)",
        "tl.store(x_ptr + half + i, a + b, mask=i < half)",
    ]
    retiled_agrees(kernel_of("x_ptr, half", lines, tmp_path), (1,), [normal(2 * N - 6), N - 3], tmp_path)


@pytest.mark.parametrize(
    "lines, reason",
    [
        (["tl.store(x_ptr + i + 1, tl.load(x_ptr + i))"], "other offsets"),
        (["tl.store(x_ptr + i, tl.load(x_ptr + 131071 - i))"], "other offsets"),
        (["tl.store(x_ptr + i, 1.0)", "tl.store(out_ptr + i, tl.load(x_ptr + i + 1))"], "other offsets"),
        (
            ["x = tl.load(x_ptr + i)", "tl.store(x_ptr + 5, 0.0)", "tl.store(out_ptr + i, x)"],
            "run again after",
        ),
        (
            [
                "at = x_ptr + tl.arange(0, 256)[:, None] * 59 + tl.arange(0, 512)[None, :]",
                "tl.store(at, tl.load(at) + 1)",
            ],
            "other offsets",
        ),
        (["tl.store(out_ptr + i, tl.sort(tl.load(x_ptr + i)))"], "whole axis"),
        (["tl.store(x_ptr + i, tl.flip(tl.load(x_ptr + i), 0))"], "run again"),
        (["tl.store(out_ptr, tl.sum(tl.atomic_add(x_ptr + i, 1.0)))"], "old values"),
        (
            ["x = tl.load(x_ptr + i)", "tl.store(out_ptr + i, x.cumsum(0) + x.cumsum(0, reverse=True))"],
            "reverse",
        ),
        (
            [
                "x = tl.load(x_ptr + i)",
                "for _ in range(3):",
                "    x = x / tl.sum(x)",
                "tl.store(out_ptr + i, x)",
            ],
            "each iteration",
        ),
    ],
)
def test_it_refuses_where_the_result_could_change(tmp_path, lines, reason):
    kernel = kernel_of("x_ptr, out_ptr", [f"i = tl.arange(0, {N})", *lines], tmp_path)
    with pytest.raises(tw.MemoryOverflowError, match=f"cannot be re-tiled: .*{reason}") as caught:
        tw.retile(kernel, signature={"x_ptr": "*fp32", "out_ptr": "*fp32"})
    assert caught.value.line and not caught.value.report.fits


def test_arguments_that_must_differ_are_named_and_checked(tmp_path):
    kernel = kernel_of(
        "x_ptr, out_ptr",
        [f"i = tl.arange(0, {N})", "tl.store(out_ptr + i + 1, tl.load(x_ptr + i))"],
        tmp_path,
    )
    x = normal(N + 1)
    assert "disjoint: out_ptr and x_ptr" in retiled_agrees(kernel, (1,), [x, x.copy()], tmp_path)
    with tw.target("ascend_npu"), pytest.raises(tw.LaunchError, match="cannot be the same buffer"):
        kernel[(1,)](x, x)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 700), marks=pytest.mark.sweep)])
def test_random_kernels_under_random_budgets(tmp_path, seeds):
    split = 0
    for seed in seeds:
        chance = random.Random(seed)
        kernel, arguments = random_kernel(chance, tmp_path)
        function = kernel.lower(signature_of(kernel, arguments))
        target = TARGETS["ascend_npu"]
        budget = int(plan_function(function, target).report.peak_bytes["UB"] * chance.uniform(0.2, 1.1))
        target = replace(target, memory={**target.memory, "UB": budget})
        try:
            fitted = fit(function, target, multibuffer=chance.random() < 0.5)
        except tw.MemoryOverflowError:
            continue
        split += bool(fitted.loops)
        assert fitted.planned.report.fits
        assert_no_overlap(fitted.planned.report)
        for ours, theirs in zip(run_ir(fitted.planned.function, arguments), run_ir(function, arguments)):
            np.testing.assert_array_equal(ours, theirs, err_msg=f"seed {seed}")
    assert split > len(seeds) // 3


RELOADED = ["v = tl.load(x_ptr + i)", "for _ in range(3):", "    tl.store(y_ptr + i, tl.load(y_ptr + i) + v)"]
SHIFTING = [
    "f = tl.load(y_ptr + i)",
    "for k in range(3):",
    "    f *= 2",
    "    tl.store(x_ptr + k * step + i, f)",
]


def looping(lines, folder, parameters="x_ptr, y_ptr"):
    return kernel_of(parameters, ["i = tl.arange(0, 65536)", *lines], folder)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([line.replace("y_ptr", "x_ptr") for line in RELOADED], "run again, in each iteration"),
        ([line.replace("step", "1000") for line in SHIFTING], "iterations of the store"),
        ([line.replace("step", "-65535") for line in SHIFTING], "iterations of the store"),
    ],
)
def test_a_loop_over_overlapping_memory_is_refused(tmp_path, lines, reason):
    with pytest.raises(tw.MemoryOverflowError, match=reason):
        tw.retile(looping(lines, tmp_path), signature={"x_ptr": "*fp32", "y_ptr": "*fp32"})


def test_a_loop_that_carries_the_axis_and_uses_an_atomics_old_values_is_refused(tmp_path):
    lines = [
        "v = tl.load(y_ptr + i)",
        "for k in range(3):",
        "    old = tl.atomic_add(x_ptr + i, v)",
        "    v = tl.load(y_ptr + i + (k + 1) * 65536)",
        "    tl.store(z_ptr + k * 65536 + i, old * 2)",
    ]
    signature = dict.fromkeys(("x_ptr", "y_ptr", "z_ptr"), "*i32")
    with pytest.raises(tw.MemoryOverflowError, match="an atomic's old values"):
        tw.retile(looping(lines, tmp_path, ", ".join(signature)), signature=signature)


def launched(kernel, *arguments):
    with pytest.warns(RuntimeWarning, match="no NPU"):
        backend._warn_once.cache_clear()
        assert_same(*(results(kernel, target, (1,), arguments) for target in ("ascend_npu", "cpu_sim")))


def test_a_launch_checks_the_arrays_that_re_tiling_took_to_differ(tmp_path):
    kernel, x = looping(RELOADED, tmp_path), normal(65537)
    launched(kernel, x, x.copy())
    for y in (x, x[1:]):
        with tw.target("ascend_npu"), pytest.raises(tw.LaunchError, match="'x_ptr' and 'y_ptr' cannot be"):
            kernel[(1,)](x, y)


def test_a_launch_checks_run_time_strides(tmp_path):
    kernel, x, y = looping(SHIFTING, tmp_path, "x_ptr, y_ptr, step"), normal(3 << 16), normal(1 << 16)
    source = tw.retile(kernel, signature=signature_of(kernel, (x, y, 0)))
    assert "over all its iterations, must not overlap" in " ".join(source.replace("#", "").split())
    launched(kernel, x, y, 65536)
    with tw.target("ascend_npu"), pytest.raises(tw.LaunchError, match="must not overlap"):
        kernel[(1,)](x, y, 1000)


def test_in_place_is_right_only_at_the_same_offsets(tmp_path):
    kernel, x = looping(["tl.store(y_ptr + i, 2 * tl.load(x_ptr + i))"], tmp_path), normal(65544)
    launched(kernel, x, x)
    with tw.target("ascend_npu"), pytest.raises(tw.LaunchError, match="overlap as they do here"):
        kernel[(1,)](x, x[8:])


def test_block_pointers_stay_block_pointers(tmp_path):
    lines = [
        "source = tl.make_block_ptr(x_ptr, (n, n), (n, 1), (-3, 5), (512, 256), (1, 0))",
        "to = tl.make_block_ptr(y_ptr, (n, n), (n, 1), (0, 0), (512, 256), (1, 0))",
        "tl.store(to, 2 * tl.load(source, boundary_check=(0, 1)), boundary_check=(0, 1))",
    ]
    kernel = kernel_of("x_ptr, y_ptr, n", lines, tmp_path)
    source = retiled_agrees(kernel, (1,), [normal(250, 250), normal(250, 250), 250], tmp_path)
    assert source.count("boundary_check=(0, 1)") == 2
