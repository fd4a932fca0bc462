"""Inputs that broke other compilers."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.tolerances import assert_close


@tw.jit
def masked_sum(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, mask=at < n)))


@tw.jit
def doubled(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def test_masked_lanes_count_as_zero(device):
    x, out = torch.full((64,), 7, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    masked_sum[(1,)](x, out, 5, 64)
    assert out.item() == 35


@pytest.mark.parametrize("target", ["cpu_sim", "cpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_masked_lanes_touch_no_memory(target, dtype):
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    whole = np.frombuffer(pages, dtype)
    guard = ctypes.c_void_p(whole.ctypes.data + mmap.PAGESIZE)
    x = whole[len(whole) // 2 - 13 : len(whole) // 2]
    x[:] = 3
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    with tw.target(target):
        doubled[(2,)](x, x, 13, 256)
        doubled[(1,)](x, x, 13, 13)
    assert x.tolist() == [12] * 13


def test_division_truncates_at_run_time_and_floors_between_constants(device):
    @tw.jit
    def divide(x, out, a, b):
        tile, at = tl.load(x + tl.arange(0, 2)), tl.arange(0, 2)
        tl.store(out + at, tile // 2)
        tl.store(out + 2 + at, tile % b)
        seven = -7
        values = (a // b, a % b, seven // 2, seven % 2, -7 // 2, -7 % 2)
        for k in tl.static_range(6):
            tl.store(out + 4 + k, values[k])

    out = torch.zeros(10, dtype=torch.int32, device=device)
    divide[(1,)](torch.tensor([-7, 7], dtype=torch.int32, device=device), out, -7, 2)
    assert out.tolist() == [-3, 3, -1, 1, -3, -1, -3, -1, -4, 1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_edge_cases_never_trap(device, dtype):
    @tw.jit
    def edges(a, b, out, n):
        at = tl.arange(0, 32)
        x, y = tl.load(a + at, mask=at < n), tl.load(b + at, mask=at < n)
        results = (x // y, x % y, x << y, x >> y)
        for k in tl.static_range(4):
            tl.store(out + k * n + at, results[k], mask=at < n)

    lowest = torch.iinfo(dtype).min
    a, b = (torch.tensor(v, dtype=dtype, device=device) for v in ([9, lowest, -9], [0, -1, 70]))
    out = torch.ones(4, 3, dtype=dtype, device=device)
    edges[(1,)](a, b, out, 3)
    assert out.tolist() == [[0, lowest, 0], [0, 0, -9], [9, 0, 0], [9, -1, -1]]


def test_offsets_into_a_huge_tensor_do_not_wrap(device):
    @tw.jit
    def stamp(x, stride, n):
        at = tl.program_id(0) * stride + tl.arange(0, 8)
        tl.store(x + at, tl.load(x + at, mask=at < n) + tl.program_id(0), mask=at < n)

    rows, stride = 34, 2**26
    x = torch.empty(rows, stride, dtype=torch.int8, device=device)  # only the touched pages take memory
    x[:, :8] = 1
    stamp[(rows,)](x, stride, (rows - 1) * stride + 5)
    assert x[:-1, 7].tolist() == list(range(1, rows)) and x[-1, :8].tolist() == [34] * 5 + [1] * 3


def test_nothing_to_do(device):
    @tw.jit
    def repeat(out, n):
        for _ in range(n):
            tl.store(out, 5.0)

    x = torch.ones(4, device=device)
    doubled[(0,)](x, x, 4, 4)
    doubled[(3, 0)](x, x, 4, 4)
    doubled[(1,)](x[:0].clone(), x[:0].clone(), 0, 4)
    repeat[(1,)](x, 0)
    repeat[(1,)](x, -3)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("grid", [(70000,), (2, 1, 66000)])
def test_every_program_of_a_large_grid_runs_once(target, device, grid):
    @tw.jit
    def count(seen):
        place = seen + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        tl.store(place, tl.load(place) + 1)

    if target == "cpu_sim":
        grid = tuple(min(n, 300) for n in grid)
    seen = torch.zeros(np.prod(grid), dtype=torch.int32, device=device)
    count[grid](seen)
    assert seen.min() == seen.max() == 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_bytes_after_a_row_are_untouched(device, dtype):
    x = torch.ones(100, dtype=dtype, device=device)
    doubled[(1,)](x, x, 37, 64)
    assert x.tolist() == [2] * 37 + [1] * 63


@pytest.mark.parametrize("shift", [1, -5, 300])
def test_a_store_sees_the_values_from_before_it(device, shift):
    @tw.jit
    def move(x, shift):
        at = 8 + tl.arange(0, 1024)
        tl.store(x + at + shift, tl.load(x + at))

    x = torch.arange(2000.0, device=device)
    expected = x.clone()
    expected[8 + shift : 1032 + shift] = x[8:1032]
    move[(1,)](x, shift)
    assert torch.equal(x, expected)


def test_a_bfloat16_dot_accumulates_in_float32(device):
    @tw.jit
    def product(a, b, out):
        rows, depth = tl.arange(0, 16), tl.arange(0, 256)
        left, right = tl.load(a + rows[:, None] * 256 + depth), tl.load(b + depth[:, None] * 16 + rows)
        tl.store(out + rows[:, None] * 16 + rows, tl.dot(left, right))

    a, b, out = (
        torch.rand(16, 256, device=device).bfloat16(),
        torch.rand(256, 16, device=device).bfloat16(),
        torch.zeros(16, 16, device=device),
    )
    product[(1,)](a, b, out)
    assert_close(out, a.double() @ b.double())


def test_many_lengths_cause_few_compiles(device):
    x, kernel = torch.ones(256, device=device), tw.jit(doubled.fn)
    compiles = tw.cache_info().compiles
    for n in range(1, 201):
        out = torch.zeros(256, device=device)
        kernel[(1,)](x, out, n, 256)
        assert out.sum() == 2 * n
    assert tw.cache_info().compiles - compiles == 3


def test_a_mask_whose_arithmetic_wraps(device):
    @tw.jit
    def count(x, out, seed):
        at = tl.arange(0, 512)
        chosen = at * 16777259 + seed < 1000  # true at both ends, but not in between
        tl.store(out, tl.sum(tl.where(chosen, 1, 0)))
        tl.store(out + 1, tl.sum(tl.load(x + at, mask=chosen, other=0)))

    out = torch.zeros(2, dtype=torch.int32, device=device)
    count[(1,)](torch.ones(512, dtype=torch.int32, device=device), out, 5)
    assert out.tolist() == [int(((torch.arange(512) * 16777259 + 5).int() < 1000).sum())] * 2


@pytest.mark.parametrize("name", ["cpu_sim", "cpu"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_block_pointer_reaches_the_end_of_a_huge_tensor(name, dtype):
    @tw.jit
    def mark(x, row, width):
        start = tl.load(row) * width
        window = tl.make_block_ptr(x, (start + 3,), (1,), (start,), (4,), (0,))
        tl.store(window, tl.full((4,), 7, tl.int8), boundary_check=(0,))

    x = np.zeros(2**31 + 4, np.int8)  # only the pages that are touched take memory
    with tw.target(name):
        mark[(1,)](x, np.array([2**11], dtype), 2**20)
    assert x[-4:].tolist() == [7, 7, 7, 0]
