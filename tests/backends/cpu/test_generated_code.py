"""Each instruction set that this machine runs."""

import platform
import threading

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from examples.flash_attention import attention_kernel
from tests.fuzz.differential import difference
from tests.fuzz.generator import generate
from tests.fuzz.modes import MODES
from tilewright.backends.cpu import CpuExecutable
from tilewright.backends.cpu.isa import ISAS, supported_isas
from tilewright.tolerances import assert_close


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    if ISAS[request.param] not in supported_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("TILEWRIGHT_CPU_ISA", request.param)


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels(isa, seed):
    assert difference(generate(seed, MODES["cpu"].weights), MODES["cpu"]) is None


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh"])
def test_transcendental_functions(isa, name):
    @tw.jit
    def apply(x, out, FN: tl.constexpr):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + at, FN(tl.load(x + at)))

    x = np.arange(0, 2**32, 2**14 + 1, dtype=np.uint32)[: 255 * 1024].view(np.float32)
    x[:400] = [np.inf, -np.inf, np.nan, -0.0, 88.7, 88.8, 127.99, 1, *range(-200, 192)]
    out = np.empty_like(x)
    apply[(255,)](x, out, getattr(tl, name))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=5e-7, atol=2e-38)
    if name == "exp2":
        np.testing.assert_array_equal(out[8:400], expected[8:400])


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
    assert CpuExecutable(function, ISAS["avx512"], {}).body
