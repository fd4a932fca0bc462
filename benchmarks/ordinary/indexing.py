"""Flat indices taken apart by // and %, and addresses that come from data."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice


@tw.jit
def add_by_channel(out, n, x, bias, inner, channels):
    i = block(1024)
    tl.store(
        out + i, tl.load(x + i, mask=i < n) + tl.load(bias + i // inner % channels, mask=i < n), mask=i < n
    )


def biased(outer, channels, inner):
    x, bias, (out, other) = randn(outer, channels, inner), randn(channels, 1), twice(outer, channels, inner)
    launch = flat(add_by_channel, out, x, bias, inner, channels)
    return Case(launch, out, lambda: x + bias, lambda: torch.add(x, bias, out=other))


@case
def bias_of_rows():
    return biased(400, 1000, 1)


@case
def bias_of_7x7_channels():
    return biased(16, 512, 49)


@case
def bias_of_3_channels():
    return biased(150_000, 3, 1)


@tw.jit
def swap_middle(out, n, x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    i = block(1024)
    x0, x1, x2, x3 = i % C, i // C % A, i // (C * A) % B, i // (C * A * B)
    tl.store(out + i, tl.load(x + (x0 + C * x2 + C * B * x1 + A * B * C * x3), i < n), i < n)


def swapped(n, a, b, c):
    x, (out, other) = randn(n, a, b, c), twice(n, b, a, c)
    spellings = lambda: x.transpose(1, 2).contiguous(), lambda: other.copy_(x.transpose(1, 2))
    return Case(flat(swap_middle, out, x, a, b, c), out, *spellings)


@case
def heads_to_the_front():
    return swapped(2, 200, 16, 64)


@case
def to_channels_last():
    return swapped(8, 64, 28 * 28, 1)


@tw.jit
def scale_groups(out, n, codes, scales, GROUP: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(codes + i, mask=i < n) * tl.load(scales + i // GROUP, mask=i < n), mask=i < n)


@case
def dequantize_groups_of_32():
    codes, scales = torch.randint(-128, 128, (16000, 32), dtype=torch.int8), randn(16000, 1)
    out, other = twice(16000, 32)
    spellings = lambda: codes * scales, lambda: other.copy_(codes).mul_(scales)
    return Case(flat(scale_groups, out, codes, scales, 32), out, *spellings)


@tw.jit
def nibbles(out, n, packed):
    i = block(1024)
    tl.store(out + i, (tl.load(packed + i // 2, mask=i < n) >> (i % 2 * 4) & 15).to(tl.int8) - 8, mask=i < n)


@case
def unpack_int4():
    packed, out = torch.randint(256, (300_000,), dtype=torch.uint8), torch.empty(600_000, dtype=torch.int8)
    return Case(
        flat(nibbles, out, packed),
        out,
        lambda: torch.stack([packed & 15, packed >> 4], 1).view(torch.int8) - 8,
    )


@tw.jit
def doubled(out, n, x, width):
    i = block(1024)
    tl.store(
        out + i, tl.load(x + i // (2 * width) // 2 * width + i % (2 * width) // 2, mask=i < n), mask=i < n
    )


@case
def upsample_nearest():
    x, out = randn(4, 32, 30, 30), torch.empty(4, 32, 60, 60)
    return Case(flat(doubled, out, x, 30), out, lambda: F.interpolate(x, scale_factor=2))


@tw.jit
def pooled(out, n, x, WIDTH: tl.constexpr):
    i = block(1024)
    corner = x + 2 * (i % WIDTH) + 4 * WIDTH * (i // WIDTH)
    top = tl.maximum(tl.load(corner, i < n), tl.load(corner + 1, i < n))
    bottom = tl.maximum(tl.load(corner + 2 * WIDTH, i < n), tl.load(corner + 2 * WIDTH + 1, i < n))
    tl.store(out + i, tl.maximum(top, bottom), i < n)


@case
def max_pool():
    x, out = randn(4, 48, 56, 56), torch.empty(4, 48, 28, 28)

    def by_slices():
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])

    return Case(flat(pooled, out, x, 28), out, lambda: F.max_pool2d(x, 2), by_slices)


@tw.jit
def bordered(out, n, x, size):
    i = block(1024)
    column, row, image = i % (size + 2) - 1, i // (size + 2) % (size + 2) - 1, i // ((size + 2) * (size + 2))
    inside = (column >= 0) & (column < size) & (row >= 0) & (row < size) & (i < n)
    tl.store(out + i, tl.load(x + (image * size + row) * size + column, mask=inside, other=0.0), mask=i < n)


@case
def pad_images():
    x, out = randn(128, 56, 56), torch.empty(128, 58, 58)
    return Case(flat(bordered, out, x, 56), out, lambda: F.pad(x, (1, 1, 1, 1)))


@tw.jit
def side_by_side(out, n, a, b, LEFT: tl.constexpr, RIGHT: tl.constexpr):
    i = block(1024)
    row, column = i // (LEFT + RIGHT), i % (LEFT + RIGHT)
    left = tl.load(a + (LEFT * row + column), (column < LEFT) & (i < n), other=0.0)
    right = tl.load(b + (RIGHT * row + column - LEFT), (column >= LEFT) & (i < n), other=0.0)
    tl.store(out + i, tl.where(column < LEFT, left, right), i < n)


@case
def concatenate():
    a, b, (out, other) = randn(1000, 320), randn(1000, 192), twice(1000, 512)
    spellings = lambda: torch.cat([a, b], 1), lambda: torch.cat([a, b], 1, out=other)
    return Case(flat(side_by_side, out, a, b, 320, 192), out, *spellings)


@tw.jit
def lower_triangle(out, n, x, size):
    i = block(1024)
    tl.store(out + i, tl.load(x + i, mask=(i < n) & (i % size <= i // size), other=0), mask=i < n)


@case
def tril():
    x, out, other = randn(3, 700, 700)
    return Case(flat(lower_triangle, out, x, 700), out, x.tril, lambda: torch.tril(x, out=other))


@tw.jit
def look_up_rows(out, table, ids, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = block(ROWS), block(COLUMNS, 1)[None, :]
    inside = (rows < count)[:, None] & (columns < width)
    found = tl.load(table + tl.load(ids + rows, rows < count, 0)[:, None] * width + columns, inside)
    tl.store(out + rows[:, None] * width + columns, found, inside)


@case
def embedding():
    table, ids, (out, other) = randn(10_000, 512), torch.randint(10_000, (2000,)), twice(2000, 512)
    launch = lambda: look_up_rows[(32, 4)](out, table, ids, 2000, 512, 64, 128)
    return Case(
        launch, out, lambda: F.embedding(ids, table), lambda: torch.index_select(table, 0, ids, out=other)
    )


@tw.jit
def take(out, n, x, ids):
    i = block(1024)
    tl.store(out + i, tl.load(x + tl.load(ids + i, mask=i < n), mask=i < n), mask=i < n)


@case
def gather():
    x, ids, (out, other) = randn(60_000), torch.randint(60_000, (500_000,)), twice(500_000)
    spellings = lambda: torch.gather(x, 0, ids, out=other), lambda: torch.index_select(x, 0, ids, out=other)
    return Case(flat(take, out, x, ids), out, lambda: x[ids], *spellings)


@tw.jit
def put(out, n, x, ids):
    i = block(1024)
    tl.store(out + tl.load(ids + i, mask=i < n), tl.load(x + i, mask=i < n), mask=i < n)


@case
def scatter():
    x, ids, (out, other) = randn(200_000), torch.randperm(200_000), twice(200_000)
    return Case(flat(put, out, x, ids), out, lambda: other.scatter_(0, ids, x))


@tw.jit
def write_cache(cache, x, slots, HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    token, i = tl.program_id(0), tl.arange(0, HEADS * SIZE)
    slot = tl.load(slots + token)
    if slot >= 0:
        place = ((slot // PAGE * HEADS + i // SIZE) * PAGE + slot % PAGE) * SIZE + i % SIZE
        tl.store(cache + place, tl.load(x + token * HEADS * SIZE + i))


@case
def write_paged_cache():
    x, slots = randn(1000, 8, 128).bfloat16(), torch.randperm(2048)[:1000]
    (out, other), where = twice(128, 8, 16, 128, dtype=torch.bfloat16), (slots // 16, slots % 16)
    plain = lambda: other.transpose(1, 2).index_put_(where, x).transpose(1, 2)
    return Case(lambda: write_cache[(1000,)](out, x, slots, 8, 128, 16), out, plain)


@tw.jit
def tally(out, n, x):
    i = block(1024)
    tl.atomic_add(out + tl.load(x + i, mask=i < n), 1, mask=i < n)


@case
def histogram_by_atomics():
    x, out = torch.randint(200, (500_000,), dtype=torch.int32), torch.empty(200, dtype=torch.int32)
    count = flat(tally, out, x, count=len(x))
    return Case(lambda: (out.zero_(), count()), out, lambda: torch.bincount(x, minlength=200))


@tw.jit
def add_rows(out, x, ids, width, BLOCK: tl.constexpr):
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(ids + row) * width + k, tl.load(x + row * width + k, k < width), k < width)


@case
def embedding_gradient():
    x, ids, (out, other) = randn(2000, 384), torch.randint(600, (2000,)), twice(600, 384)
    launch = lambda: add_rows[(2000,)](out.zero_(), x, ids, 384, 512)
    return Case(launch, out, lambda: other.zero_().index_add_(0, ids, x), within=1e-6)


@tw.jit
def add_elements(out, n, x, ids):
    i = block(1024)
    tl.atomic_add(out + tl.load(ids + i, mask=i < n), tl.load(x + i, mask=i < n), mask=i < n)


@case
def scatter_add():
    x, ids, (out, other) = randn(400_000), torch.randint(10_000, (400_000,)), twice(10_000)
    add = flat(add_elements, out, x, ids, count=len(x))
    return Case(lambda: (out.zero_(), add()), out, lambda: other.zero_().scatter_add_(0, ids, x), within=1e-5)
