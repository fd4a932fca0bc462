"""Tests that pass on the CPU, and that a stricter option or another target finds fault with."""

import pytest
import torch
import triton
import triton.language as tl
from kernels import double, doubled

SCALE = 2


@triton.jit
def scaled(x):
    tl.store(x, SCALE * tl.load(x))


@triton.jit
def product(x, M: tl.constexpr, K: tl.constexpr):
    m, k = tl.arange(0, M), tl.arange(0, K)
    a, b = tl.load(x + m[:, None] * K + k[None, :]), tl.load(x + k[:, None] * M + m[None, :])
    tl.store(x + m[:, None] * M + m[None, :], tl.dot(a, b).to(tl.float16))


def test_good():
    doubled(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("block", [96, 96, 131072])
def test_block(block):
    double[(1,)](torch.ones(3, device="cuda"), 3, BLOCK=block)


def test_global():
    scaled[(1,)](torch.ones(1, device="cuda"))


@pytest.mark.parametrize(("m", "k"), [(8, 8), (64, 1024)])
def test_dot(m, k):
    product[(1,)](torch.zeros(65536, device="cuda", dtype=torch.float16), m, k)


def test_tuning_passes_over_what_is_too_large():
    tuned = triton.autotune([triton.Config({"K": 1024}), triton.Config({"K": 32})], key=[])(product)
    tuned[(1,)](torch.zeros(65536, device="cuda", dtype=torch.float16), M=64)


def test_idle():
    assert torch.ones(3, device="cuda").sum() == 3


def test_out_of_bounds():
    double[(1,)](torch.zeros(100, device="cuda"), 101, BLOCK=128)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0.0, mask=tl.arange(0, BLOCK) < n)


@pytest.mark.parametrize("n", [20, 50])
def test_fill(n):
    fill[(1,)](out := torch.empty(n, device="cuda"), n)
    assert not out.any()


def test_hopper():
    assert torch.cuda.get_device_capability() == (9, 0)
    assert triton.runtime.driver.active.get_current_target().arch == 90
    assert ".target sm_90" in double[(1,)](torch.ones(3, device="cuda"), 3, BLOCK=4).asm["ptx"]


def test_generic():
    assert triton.runtime.driver.active.get_current_target().backend not in ("cuda", "hip")
    assert torch.version.cuda is None and doubled(torch.ones(3, device="cuda")).sum() == 6


@triton.jit
def overwrite(x: tl.const):
    tl.store(x, 1)


def test_const():
    overwrite[(1,)](torch.zeros(1, device="cuda"))


@triton.jit
def row_softmax(x):
    at = x + 2 * tl.arange(0, 2)[:, None] + tl.arange(0, 2)[None, :]
    tl.store(at, tl.softmax(tl.load(at), 1))


def test_softmax():
    row_softmax[(1,)](x := torch.tensor([0.0, 0, 5, 5], device="cuda"))
    assert x.tolist() == [0.5] * 4


def test_fill_with_a_broken_configuration():
    tuned = triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 0})], key=[])(fill.fn)
    tuned[(1,)](torch.empty(4, device="cuda"), 4)
