"""Each instruction set that this machine runs, or can emulate."""

import platform
import threading

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from examples.flash_attention import attention_kernel
from tests.backends.cpu import emulated
from tests.fuzz.differential import difference
from tests.fuzz.generator import generate
from tests.fuzz.modes import MODES
from tilewright.backends.cpu import CpuExecutable
from tilewright.backends.cpu.isa import ISAS
from tilewright.tolerances import assert_close


@pytest.mark.parametrize("seed", range(8))
def test_random_kernels(isa, seed):
    assert difference(generate(seed, MODES["cpu"].weights), MODES["cpu"]) is None


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["neon", "neon_dot"])
def test_many_random_kernels_on_an_emulated_arm(name):
    if not emulated.IS_INSTALLED:
        pytest.skip(f"needs {emulated.COMPILER} and {emulated.EMULATOR}")
    with emulated.emulating(name):
        programs = (generate(seed, MODES["cpu"].weights) for seed in range(100, 200))
        assert not any(difference(program, MODES["cpu"]) for program in programs)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 64), (3, 20, 80), (7, 33, 5), (16, 64, 256), (50, 96, 32)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products(isa, m, n, k, transposed):
    @tw.jit
    def product(a, b, out, b_rows, b_columns, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
        rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
        left, right = (
            tl.load(a + rows * K + depth),
            tl.load(b + depth[:, None] * b_rows + columns * b_columns),
        )
        tl.store(out + rows * N + columns, tl.dot(left, right) + tl.load(out + rows * N + columns))

    rng = np.random.default_rng(0)
    a, b, out = (rng.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n)))
    b, out = np.asfortranarray(b) if transposed else b, out.astype(np.float32)
    expected = a.astype(np.float64) @ b + out
    product[(1,)](a, b, out, *(stride // 2 for stride in b.strides), m, n, k)
    assert_close(out, expected)


def test_the_largest_tile_fits_a_small_stack():
    @tw.jit
    def centre(x):
        at = tl.arange(0, 2**20)
        tile = tl.cumsum(tl.load(x + at), 0)
        tl.store(x + at, tile - tl.max(tile))

    x, previous = np.ones(2**20), threading.stack_size(512 * 1024)
    try:
        thread = threading.Thread(target=centre[(1,)], args=(x,))
        thread.start()
    finally:
        threading.stack_size(previous)
    thread.join()
    assert x[0] == 1 - 2**20 and x[-1] == 0


def test_names_and_text_cannot_break_the_c(capfd):
    @tw.jit
    def int32_t(float, W, arena):
        größe = tl.load(float) + W  # */ ??/ \
        tl.device_print('100% "sure"\n', größe)
        tl.store(arena, größe)

    out = np.zeros(1, np.float32)
    int32_t[(1,)](np.ones(1, np.float32), 2, out)
    assert out[0] == 3 and '100% "sure"\n 3' in capfd.readouterr().out


def test_without_fusion_a_product_is_added_in_one_step():
    @tw.jit
    def add_product(x):
        at, ones = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), tl.full((16, 16), 1, tl.float32)
        tl.store(x + at, tl.load(x + at) + tl.dot(ones, ones))

    x = np.full(256, 2**24, np.float32)  # adding 1 at a time would be lost to rounding
    add_product[(1,)](x, enable_fp_fusion=False)
    assert (x == 2**24 + 16).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx512_builds_even_where_it_cannot_run():
    signature = dict.fromkeys(attention_kernel.arg_names[:4], "*bf16") | {"length": "i32", "scale": "fp32"}
    function = attention_kernel.lower(signature, {"D": 64, "BLOCK_Q": 64, "BLOCK_K": 64})
    assert CpuExecutable(function, ISAS["avx512_bf16"], {}).body


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.float32])
def test_constant_vectors_that_end_in_zeros(isa, dtype):
    @tw.jit
    def steps(out):
        i = tl.arange(0, 16)
        for k in tl.static_range(16):
            tl.store(out + 16 * k + i, (i + 16 - k) // 16 - 1)
            tl.store(out + 256 + 16 * k + i, 1 - (i + 16 - k) // 16)

    out = np.full((2, 16, 16), 7, dtype)
    steps[(1,)](out)
    assert (out == [-np.tri(16, k=-1), np.tri(16, k=-1)]).all()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [4, 8, 16, 32])
def test_stores_that_overlap_from_trip_to_trip(isa, dtype, count):
    @tw.jit
    def smear(x, out, trips, COUNT: tl.constexpr):
        i = tl.arange(0, COUNT + 1)
        values = tl.load(x + i)
        for k in range(trips):
            tl.store(out + i + k, values, mask=i < COUNT)

    x, out = np.arange(1, count + 2, dtype=dtype), np.zeros(count + 2, dtype)
    smear[(1,)](x, out, 3, count)
    assert out.tolist() == [1, 1, *x[:count]]
