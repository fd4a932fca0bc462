"""Each way of moving, ordering or grouping lanes, at its edges, against the interpreter."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tests.fuzz.worker import GuardedArray
from tilewright.backends.cpu import outlining


def numbers(count, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, count).astype(dtype)


def agrees(kernel, grid, *arguments):
    """Each array ends at an unmapped page."""
    results = []
    for target in ("cpu_sim", "cpu"):
        guarded = [GuardedArray(x, False).array if isinstance(x, np.ndarray) else x for x in arguments]
        with tw.target(target):
            compiled = kernel[grid](*guarded)
        results.append([x for x in guarded if isinstance(x, np.ndarray)])
    for expected, ours in zip(*results):
        np.testing.assert_array_equal(
            *(x.astype(np.float32) if x.dtype.kind == "V" else x for x in (ours, expected))
        )
    return compiled


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_indices_taken_apart(isa, dtype):
    @tw.jit
    def moved(x, out, back, n, inner, middle, shift):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        column = (i + shift) % inner
        by_channel, inside = tl.load(x + i // inner % middle, i < n), (i < n) & (column > 0)
        strided = tl.load(x + 2 * column + tl.minimum(i // inner, 5), inside, 3)
        tl.store(out + i, by_channel + strided * tl.load(x + n - 1 - column, i < n), i < n)
        tl.store(
            back + i % inner + inner * (i // inner % middle * 2 + i // (inner * middle)), by_channel, i < n
        )

    for inner, middle, shift in [(3, 150, 0), (49, 9, 5), (64, 7, 0), (64, 7, 33), (400, 2, 7), (16, 3, 0)]:
        n = inner * middle * 2
        assert agrees(moved, (-(-n // 256),), *numbers((3, n), dtype), n, inner, middle, shift).notes == []


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atomic_extremes_of_floats(isa, dtype):
    @tw.jit
    def update(x, ids, out, old):
        i = tl.arange(0, 70)
        v = tl.load(x + i)
        tl.atomic_max(out + i, v, i < 67)
        tl.store(old + i, tl.atomic_min(out + 70 + i, v))
        tl.atomic_max(out + 140 + tl.load(ids + i), v)
        tl.atomic_min(out + 210 + i // 20, v, i % 3 > 0)
        tl.atomic_min(out + 279, tl.load(x))

    rng, edges = np.random.default_rng(0), np.array([0.0, -0.0, 1, -1, 2, -2, np.inf, np.nan, -np.nan], dtype)
    x, out = rng.choice(edges, 70), rng.choice(edges, 280)
    agrees(update, (1,), x, rng.integers(0, 70, 70), out, np.zeros_like(x))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_small_tables_up_to_their_last_entry(isa, dtype):
    @tw.jit
    def look_up(table, out, start, shift):
        lane = tl.arange(0, 100)
        i = start + lane
        tl.store(
            out + lane, tl.load(table + shift + i % 3, lane < 93, 7) + tl.load(table + shift + i // 3 % 5)
        )

    for size, start, shift in [(5, 0, 0), (200, 31, 0), (200, -50, 4)]:
        agrees(look_up, (1,), numbers(size, dtype), np.zeros(100, dtype), start, shift)


@pytest.mark.parametrize("fixed", [0, 3])
def test_long_indices_are_narrowed_only_where_they_are_small(isa, fixed):
    @tw.jit
    def moved(x, out, back, starts, inner, scale, FIXED: tl.constexpr):
        lane, by = tl.arange(0, 100), FIXED if FIXED else inner
        i, row = tl.load(starts + tl.program_id(0)) + lane, tl.program_id(0) * 400
        at = (i * scale // by % 50) * 3 + i % by
        tl.store(out + row + lane, tl.load(x + 200 + at, lane < 97))
        tl.store(back + row + 200 + (i + 1) % by * 40 + (i + 1) // by % 40, lane, lane < 90)

    starts = np.array([0, 77, -50, -3000, 2**28 - 50, 2**31 - 50, 2**32 + 5, -(2**31) - 50, 2**40])
    for inner, scale in [(3, 1), (4, -1), (3, 2**20)]:
        agrees(moved, (len(starts),), *numbers((3, 4000)), starts, inner, scale, fixed)


@pytest.mark.parametrize("wide", [False, True])
def test_a_walk_stores_in_place_only_what_it_will_not_read(isa, wide):
    @tw.jit
    def moved(x, to, n, start, inner, middle, step, WIDE: tl.constexpr):
        lane = tl.arange(0, 300)
        i = start + (lane.to(tl.int64) if WIDE else lane)
        at = 1000 + i % inner * step + i // inner % middle * 7 - tl.minimum(tl.abs(i // inner // middle), 3)
        tl.store(x + to + lane, tl.load(x + at, lane < n) + tl.load(x + lane + 1700, lane < n), lane < n)

    rng = np.random.default_rng(0)
    for _ in range(4 if isa.family == "neon" else 60):
        to, n = rng.choice([0, 700, 990, 1100, 1690, 1700, 1710]), rng.choice([300, 290, 37])
        start, inner = rng.choice([0, 33, -150, -999, 2**31 - 99]), rng.choice([13, 49, 64, 5, 0, -20])
        scalars = to, n, start, inner, rng.choice([2, 3, 9, 0, -2]), rng.choice([0, -1, 2, 5])
        agrees(moved, (1,), numbers(2048), *(int(x) + (x == 1) for x in scalars), wide)


def test_a_walk_whose_mask_is_loaded_reads_the_old_values():
    @tw.jit
    def spread(x, limits):
        i = tl.arange(0, 256)
        tl.store(x + i, tl.load(x + i // 16, tl.load(limits + i // 64) * 40 + i < 300, 3))

    agrees(spread, (1,), numbers(256), numbers(4, np.int32))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_writes_by_runs(isa, dtype):
    @tw.jit
    def written(x, ids, sums, moved, n, inner, step):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        value, row = tl.load(x + i, i < n), tl.load(ids + i // inner, i < n)
        tl.atomic_add(sums + row // 2 * 70 + i % inner * step, value, (i < n) & (value != 3))
        tl.atomic_add(sums + 2000 + i // inner % 5, value, i < n)
        tl.store(moved + row * inner + i % inner, value, i < n)
        tl.store(x + i, tl.load(x + i, i < n) * tl.load(ids + i // inner % 3, i < n), i < n)

    for inner, step in [(49, 2), (64, 0), (5, 2), (21, -1)]:
        ids, n = np.random.default_rng(0).permutation(12) + 2, 12 * inner
        arrays = numbers(n, dtype), ids, numbers(2005, dtype), numbers(14 * inner, dtype)
        assert agrees(written, (-(-n // 256),), *arrays, n, inner, step).notes == []


def test_a_product_skips_only_the_rows_that_are_masked_off(isa):
    @tw.jit
    def product(a, b, out, m):
        rows, k, total = tl.arange(0, 32)[:, None], tl.arange(0, 16), tl.zeros((32, 16), tl.float32)
        for turn in range(3):
            total = tl.dot(
                tl.load(a + rows % m * 48 + turn * 16 + k), tl.load(b + k[:, None] * 16 + k), total
            )
        tl.store(out + rows * 16 + k, total, rows < m + 2)

    for m in (2, 7, 13, 29):
        agrees(product, (1,), numbers(m * 48), numbers(256), numbers((m + 2) * 16), m)


def test_every_program_runs_once_in_memorys_order():
    @tw.jit
    def count(x, a, b, c):
        at = x + tl.program_id(0) * a + tl.program_id(1) * b + tl.program_id(2) * c + tl.arange(0, 16)
        tl.store(at, tl.load(at) + 1)

    for order in itertools.permutations(range(3)):
        grid, strides = np.take([4, 5, 3], order).tolist(), np.take([16, 64, 320], order).tolist()
        assert "by_rising_jumps" in agrees(count, tuple(grid), numbers(960), *strides).source


def test_loops_within_loops_that_share_a_tile(isa):
    @tw.jit
    def nested(x, out, n):
        i, total, other = tl.arange(0, 96), tl.zeros((96,), tl.float32), tl.zeros((96,), tl.float32)
        for outer in range(n):
            before = other
            for inner in range(outer):
                total += tl.load(x + i + inner, i >= inner, 1.0)
                other = other + total
            other -= before * 2
        tl.store(out + i, total + other)

    agrees(nested, (1,), numbers(100), numbers(96), 4)


@pytest.mark.parametrize("columns", [1, 20])
def test_a_long_cumsum_does_not_drift(isa, columns):
    @tw.jit
    def summed(x, COLUMNS: tl.constexpr):
        at = x + tl.arange(0, 16384)[:, None] * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(at, tl.cumsum(tl.load(at), 0))

    x = np.full((16384, columns), 0.1, np.float32)
    expected = x.cumsum(0, np.float64)
    summed[(1,)](x, columns)
    np.testing.assert_allclose(x, expected, rtol=3e-7)


def test_an_index_that_wraps_within_a_piece(isa):
    @tw.jit
    def wrapped(x, out, start, limit):
        i = start + tl.arange(0, 128)
        tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128) % 64, i < limit, -1))

    agrees(wrapped, (1,), numbers(64), numbers(128), 2**31 - 9, 2**31 - 1)


@pytest.mark.parametrize(
    ("step", "dtype"), [(-1, np.float16), (2, np.float32), (3, np.uint8), (4, np.float64)]
)
def test_short_strides(isa, step, dtype):
    @tw.jit
    def strided(x, out, origin, first, end, STEP: tl.constexpr):
        i = tl.arange(0, 70)
        inside, at = (i >= first) & (i < end), origin + i * STEP
        tl.store(out + at, tl.load(x + at, inside, 7) + 1, inside)
        tl.store(x + at, tl.sum(tl.load(out + at, inside, 1).to(tl.int32)) % 9, inside)

    for first, end in [(0, 70), (0, 33), (19, 70), (5, 6)]:
        count = (end - 1) * abs(step) + 1
        agrees(
            strided,
            (1,),
            *abs(numbers((2, count))).astype(dtype),
            count - 1 if step < 0 else 0,
            first,
            end,
            step,
        )


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
def test_transposes(isa, dtype):
    @tw.jit
    def turned(x, out, m, n):
        r, c = tl.program_id(0) * 85 + tl.arange(0, 85)[:, None], tl.arange(0, 37)[None, :]
        tl.store(out + c * m + r, tl.load(x + r * n + c, (r < m) & (c < n)), (r < m) & (c < n))

    for m, n in [(170, 37), (100, 20)]:
        assert agrees(turned, (2,), *numbers((2, m * n), dtype), m, n).notes == []


def test_rows_with_strides_that_only_a_launch_knows(isa):
    @tw.jit
    def scaled(x, out, n, down, across):
        r, c = tl.arange(0, 20)[:, None], tl.arange(0, 40)[None, :]
        tl.store(out + r * 50 + (c + 25) % n, tl.load(x + r * down + c * across, c < n, 0), c < n)

    for n, down, across in [(40, 80, 2), (33, 2, 0), (50, 3, 60), (70, 5, 3)]:
        agrees(
            scaled,
            (1,),
            numbers(19 * down + (min(n, 40) - 1) * across + 1),
            numbers(1020),
            min(n, 50),
            down,
            across,
        )


def test_an_update_in_place_reads_the_old_values(isa):
    @tw.jit
    def update(x, shift, down):
        i = tl.arange(0, 256)
        tl.store(x + shift + i, tl.load(x + i) + 1)
        at = x + tl.arange(0, 4)[:, None] * down + tl.arange(0, 80)[None, :]
        tl.store(at, tl.load(at) * 2)

    for shift, down in [(0, 80), (3, 0), (64, 40)]:
        agrees(update, (1,), numbers(320), shift, down)


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [(np.float32, 300, 5), (np.int64, 512, 20), (np.uint32, 9, 9), (np.float16, 2048, 40)],
)
def test_sort_and_topk(isa, dtype, n, k):
    @tw.jit
    def ordered(x, rising, top, N: tl.constexpr, K: tl.constexpr):
        rows = tl.arange(0, 3)[:, None]
        tile = tl.load(x + rows * N + tl.arange(0, N))
        tl.store(rising + rows * N + tl.arange(0, N), tl.sort(tile))
        tl.store(top + rows * K + tl.arange(0, K), tl.topk(tile, K))

    x = np.concatenate([numbers(n), np.arange(n), np.random.default_rng(0).normal(0, 999, n)])
    x = x.astype(dtype) if np.dtype(dtype).kind == "f" else x.astype(np.int64).astype(dtype)
    if np.dtype(dtype).kind == "f":
        x[-4:] = np.nan, -np.nan, np.inf, -np.inf
    assert agrees(ordered, (1,), x, np.empty_like(x), np.empty(3 * k, dtype), n, k).notes == []


@tw.jit
def then(factor, offset, next_factor, next_offset):
    return factor * next_factor, offset * next_factor + next_offset


@pytest.mark.parametrize("axis", [0, 1])
def test_a_combining_function_sees_the_lanes_in_order(isa, axis):
    @tw.jit
    def combined(a, b, scanned, reduced, AXIS: tl.constexpr):
        at = tl.arange(0, 7)[:, None] * 75 + tl.arange(0, 75)
        maps = tl.load(a + at) * 2 + 1, tl.load(b + at)
        tl.store(scanned + at, tl.associative_scan(maps, AXIS, then)[1])
        tl.store(reduced + tl.arange(0, 7 if AXIS else 75), tl.reduce(maps, AXIS, then)[1])

    assert agrees(combined, (1,), *numbers((4, 525), np.int32), axis).notes == []


@pytest.mark.parametrize("grid", [(3, 5), (2, 64), (1, 147)])
def test_a_program_for_each_column(isa, grid):
    @tw.jit
    def columns(x, out, totals, m, n):
        column, r = tl.program_id(1), tl.arange(0, 16)
        start, total = tl.program_id(0) * m * n + column, 0.0
        for top in range(0, m, 16):
            part = tl.load(x + start + (top + r) * n, top + r < m, 0.0)
            if column % 3:
                tl.store(out + start + (top + r) * n, total + tl.cumsum(part), top + r < m)
                total += tl.sum(part)
            else:
                total = tl.max(part)
        tl.atomic_add(totals + column % 2, total)
        tl.atomic_add(totals + 2, 1)

    compiled = agrees(columns, grid, *numbers((2, grid[0] * 21 * grid[1])), numbers(3), 21, grid[1])
    assert "one_by_one" in compiled.source


def test_programs_that_read_each_others_results_are_not_grouped():
    @tw.jit
    def chain(x):
        tl.store(x + tl.program_id(0) + 1, tl.load(x + tl.program_id(0)) + 1)

    assert "one_by_one" not in chain.compile("cpu", {"x": "*i32"}).source


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_products_with_few_rows_or_many(isa_with_extensions, dtype, transposed):
    @tw.jit
    def product(a, b, out, m, k, down, across, TOTAL: tl.constexpr):
        rows, columns, total = (
            tl.arange(0, 16)[:, None],
            tl.arange(0, 21)[None, :],
            tl.full((16, 21), 3, TOTAL),
        )
        for start in range(0, k, 72):
            depth = start + tl.arange(0, 72)
            left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
            total += tl.dot(
                left, tl.load(b + depth[:, None] * down + columns * across, depth[:, None] < k, 0)
            )
        tl.store(out + rows * 21 + columns, total)

    is_int, k = dtype is np.int8, 151
    a, b = (np.random.default_rng(n).integers(-128, 128, n * k).astype(dtype) for n in (16, 21))
    out, strides = np.zeros(16 * 21, np.int32 if is_int else np.float32), (1, k) if transposed else (21, 1)
    for m in (2, 3, 16):
        agrees(product, (1,), a[: m * k], b, out, m, k, *strides, tl.int32 if is_int else tl.float32)


def test_a_long_kernel_is_cut_into_functions(monkeypatch):
    @tw.jit
    def long(x, out, n):
        i, total, count = tl.arange(0, 128), tl.zeros((128,), tl.float32), 0
        first = tl.load(x + i)
        for turn in range(n):
            for step in tl.static_range(6):
                total += tl.load(x + i + step, i < 100 + turn, 1.0) * first
                count += tl.sum(total).to(tl.int32) % 5
                tl.store(x + i + step, total % 3, i < count)
        tl.store(out + i, total + count)

    monkeypatch.setattr(outlining, "_LONG_BLOCK", 40)
    monkeypatch.setattr(outlining, "_PIECE", 15)
    assert agrees(long, (1,), numbers(140), numbers(128), 3).source.count("OUTLINED void part") > 5


@pytest.mark.parametrize(("gap", "row_step"), [(1, 40), (-1, 40), (1, 1), (3, 40)])
def test_stores_to_even_and_odd_places(isa, gap, row_step):
    @tw.jit
    def pairs(x, out, n, GAP: tl.constexpr, ROW_STEP: tl.constexpr):
        k = tl.arange(0, 20)[None, :]
        at = 1 + tl.arange(0, 2)[:, None] * ROW_STEP + 2 * k
        a, b = tl.load(x + at, k < n), tl.load(x + at + GAP, k < n)
        tl.store(out + at, a + b, k < n)
        tl.store(out + at + GAP, a - b, k < n)

    size = row_step + 2 * 19 + max(gap, 0)
    agrees(pairs, (1,), numbers(size), numbers(size, seed=1), 19, gap, row_step)
