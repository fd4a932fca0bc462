"""Kernels in the forms that code generators write: every index is flat, and every stride an argument or a number."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice


@tw.jit
def add_strided(out, count, x, y, n1, n2, x0, x1, x2, y0, y1, y2):
    i = block(1024)
    i2, i1, i0 = i % n2, i // n2 % n1, i // n2 // n1
    left = tl.load(x + i0 * x0 + i1 * x1 + i2 * x2, i < count)
    tl.store(out + i, left + tl.load(y + i0 * y0 + i1 * y1 + i2 * y2, i < count), i < count)


def added(x, y):
    (out, other), y = twice(*x.shape), y.expand(x.shape)
    launch = flat(add_strided, out, x, y, *x.shape[1:], *x.stride(), *y.stride())
    return Case(launch, out, lambda: x + y, lambda: torch.add(x, y, out=other))


@case
def add_with_any_strides():
    return added(randn(16, 100, 400)[:, :, :200], randn(16, 100, 1))


@case
def add_a_transposed_operand():
    return added(randn(8, 200, 200), randn(8, 200, 200).transpose(1, 2))


@tw.jit
def grid_stride_loop(out, x, count, rounds):
    for turn in range(rounds):
        i = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64) * 512 + tl.arange(0, 512)
        value = tl.load(x + i, i < count).to(tl.float32)
        tl.store(out + i, tl.where(value > 0, value, value * 0.01), i < count)


@case
def leaky_relu_in_a_loop():
    x, out = randn(500_000).half(), torch.empty(500_000).half()
    launch = lambda: grid_stride_loop[(64,)](out, x, len(x), 16)
    return Case(launch, out, lambda: F.leaky_relu(x), within=1e-3)


@tw.jit
def normalize_channels(out, count, x, mean, variance, gain, shift, AREA: tl.constexpr, C: tl.constexpr):
    i = block(1024)
    c = i // AREA % C
    scale = 1 / tl.sqrt(tl.load(variance + c, i < count) + 1e-5)
    centred = tl.load(x + i, i < count) - tl.load(mean + c, i < count)
    value = centred * scale * tl.load(gain + c, i < count) + tl.load(shift + c, i < count)
    tl.store(out + i, tl.maximum(value, 0), i < count)


@case
def batch_norm_and_relu():
    x, out, numbers = randn(16, 128, 14, 14), torch.empty(16, 128, 14, 14), torch.rand(4, 128) + 0.5
    plain = lambda: F.batch_norm(x, *numbers).relu_()
    return Case(flat(normalize_channels, out, x, *numbers, 196, 128), out, plain, within=1e-5)


@tw.jit
def reduce_in_a_loop(out, x, n, R: tl.constexpr, INNER: tl.constexpr, XB: tl.constexpr, RB: tl.constexpr):
    i, totals = block(XB)[:, None], tl.zeros((XB, RB), tl.float32)
    for start in range(0, R, RB):
        r = start + tl.arange(0, RB)[None, :]
        value = tl.load(x + (i % INNER + INNER * r + INNER * R * (i // INNER)), (r < R) & (i < n), 0.0)
        totals = tl.where((r < R) & (i < n), totals + value, totals)
    tl.store(out + i, tl.sum(totals, 1)[:, None], i < n)


def summed(outer, middle, inner, tile):
    x, out = randn(outer, middle, inner), torch.empty(outer * inner)
    launch = lambda: reduce_in_a_loop[(tw.cdiv(len(out), tile[0]),)](out, x, len(out), middle, inner, *tile)
    return Case(launch, out, lambda: x.sum(1), within=1e-5)


@case
def sum_over_the_middle():
    return summed(16, 120, 300, (64, 8))


@case
def sum_of_49():
    return summed(8192, 49, 1, (32, 64))


@tw.jit
def channel_means(out, x, C: tl.constexpr, AREA: tl.constexpr, R: tl.constexpr):
    totals = tl.zeros((1024,), tl.float32)
    for start in range(0, R, 1024):
        r = start + tl.arange(0, 1024)
        totals += tl.load(x + r % AREA + AREA * tl.program_id(0) + AREA * C * (r // AREA), r < R, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(totals) / R)


@case
def means_of_channels():
    x, out = randn(12, 64, 28, 28), torch.empty(64)
    launch = lambda: channel_means[(64,)](out, x, 64, 784, 12 * 784)
    return Case(launch, out, lambda: x.mean((0, 2, 3)), within=1e-4)


@tw.jit
def rotate_halves(out, count, x, cos, sin, D: tl.constexpr, S: tl.constexpr):
    i = block(1024)
    d, row = i % D, i // D
    low = tl.load(x + (D // 2 + d + D * row), (d < D // 2) & (i < count), 0.0)
    high = tl.load(x + (d - D // 2 + D * row), (d >= D // 2) & (i < count), 0.0)
    turned = tl.where(d < D // 2, -low, high) * tl.load(sin + i % (D * S), i < count)
    tl.store(out + i, tl.load(x + i, i < count) * tl.load(cos + i % (D * S), i < count) + turned, i < count)


@case
def rotary_by_concatenation():
    x, out, (cos, sin) = randn(16, 256, 64), torch.empty(16, 256, 64), randn(2, 256, 64)
    plain = lambda: x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin
    return Case(flat(rotate_halves, out, x, cos, sin, 64, 256), out, plain, within=1e-6)


@tw.jit
def look_up_rows(out, count, table, ids, D: tl.constexpr, ROWS: tl.constexpr):
    i = block(1024)
    row = tl.load(ids + i // D, i < count)
    row = tl.where(row < 0, row + ROWS, row)
    tl.store(out + i, tl.load(table + (i % D + D * row), i < count), i < count)


@case
def embedding_by_flat_index():
    table, ids, (out, other) = randn(3000, 384), torch.randint(3000, (1000,)), twice(1000, 384)
    launch = flat(look_up_rows, out, table, ids, 384, 3000)
    return Case(launch, out, lambda: table[ids], lambda: torch.index_select(table, 0, ids, out=other))


@tw.jit
def reflect(out, count, x, SIDE: tl.constexpr):
    i = block(1024)
    column, row, image = i % (SIDE + 2), i // (SIDE + 2) % (SIDE + 2), i // ((SIDE + 2) * (SIDE + 2))
    column, row = (
        SIDE - 1 - tl.abs(SIDE - 1 - tl.abs(column - 1)),
        SIDE - 1 - tl.abs(SIDE - 1 - tl.abs(row - 1)),
    )
    tl.store(out + i, tl.load(x + column + SIDE * row + SIDE * SIDE * image, i < count), i < count)


@case
def reflection_pad():
    x, out = randn(1, 96, 62, 62), torch.empty(1, 96, 64, 64)
    return Case(flat(reflect, out, x, 62), out, lambda: F.pad(x, (1, 1, 1, 1), "reflect"))


@tw.jit
def pool_3x3(out, count, x, SIDE: tl.constexpr):
    i, HALF = block(1024), SIDE // 2
    column, row, image, total = i % HALF, i // HALF % HALF, i // (HALF * HALF), tl.zeros((1024,), tl.float32)
    for dy in tl.static_range(-1, 2):
        for dx in tl.static_range(-1, 2):
            v, u = 2 * row + dy, 2 * column + dx
            inside = (v >= 0) & (v < SIDE) & (u >= 0) & (u < SIDE) & (i < count)
            total += tl.load(x + u + SIDE * v + SIDE * SIDE * image, inside, 0.0)
    tl.store(out + i, total / 9, i < count)


@case
def average_pool_with_padding():
    x, out = randn(2, 64, 56, 56), torch.empty(2, 64, 28, 28)
    return Case(flat(pool_3x3, out, x, 56), out, lambda: F.avg_pool2d(x, 3, 2, 1), within=1e-5)


@tw.jit
def to_channels_first(out, x, C: tl.constexpr, AREA: tl.constexpr, planes):
    plane, place = block(32, 1)[None, :], block(32)[:, None]
    inside = (place < AREA) & (plane < planes)
    value = tl.load(x + (plane % C + C * place + C * AREA * (plane // C)), inside)
    tl.store(out + (place + AREA * plane), value, inside)


@case
def tiled_permute():
    x, (out, other) = randn(8, 196, 192), twice(8, 192, 196)
    launch = lambda: to_channels_first[(7, 48)](out, x, 192, 196, 8 * 192)
    return Case(launch, out, lambda: x.mT.contiguous(), lambda: other.copy_(x.mT))


@tw.jit
def every_other(out, count, x, stride):
    i = block(1024)
    tl.store(out + i, tl.load(x + i * stride, i < count), i < count)


@case
def copy_with_a_stride_argument():
    x, (out, other) = randn(600_000)[::2], twice(300_000)
    return Case(flat(every_other, out, x, 2), out, lambda: x.contiguous(), lambda: other.copy_(x))


@tw.jit
def compare(out, count, x, y):
    i = block(1024)
    tl.store(out + i, tl.load(x + i, i < count) > tl.load(y + i, i < count), i < count)


@case
def compare_to_bools():
    (x, y), (out, other) = randn(2, 400_000), twice(400_000, dtype=torch.bool)
    return Case(flat(compare, out, x, y), out, lambda: x > y, lambda: torch.gt(x, y, out=other))


@tw.jit
def both(out, count, x, y):
    i = block(1024)
    tl.store(out + i, tl.load(x + i, i < count) & tl.load(y + i, i < count), i < count)


@case
def and_of_bytes():
    (x, y), (out, other) = (randn(2, 1 << 20) * 40).to(torch.int8), twice(1 << 20, dtype=torch.int8)
    return Case(flat(both, out, x, y), out, lambda: x & y, lambda: torch.bitwise_and(x, y, out=other))


@tw.jit
def search(out, count, x, edges, n, STEPS: tl.constexpr):
    i = block(1024)
    value, low, high = tl.load(x + i, i < count), tl.zeros((1024,), tl.int32), tl.full((1024,), n, tl.int32)
    for _ in range(STEPS):
        middle = (low + high) // 2
        is_above = tl.load(edges + middle, middle < n, float("inf")) < value
        low, high = tl.where(is_above, middle + 1, low), tl.where(is_above, high, middle)
    tl.store(out + i, low, i < count)


@case
def bucketize():
    x, edges, out = randn(50_000), randn(200).sort()[0], torch.empty(50_000, dtype=torch.int64)
    return Case(flat(search, out, x, edges, 200, 8), out, lambda: torch.bucketize(x, edges))


@tw.jit
def mark(out, count, ids, classes):
    i = block(1024).to(tl.int64)
    tl.store(out + i, (tl.load(ids + i // classes, i < count) == i % classes).to(tl.int64), i < count)


@case
def one_hot():
    ids, out = torch.randint(100, (3000,)), torch.empty(3000, 100, dtype=torch.int64)
    return Case(flat(mark, out, ids, 100), out, lambda: F.one_hot(ids, 100))


@tw.jit
def gather_along_rows(out, count, x, ids, taken, width):
    i = block(1024)
    tl.store(out + i, tl.load(x + i // taken * width + tl.load(ids + i, i < count), i < count), i < count)


@case
def take_along_rows():
    x, ids, (out, other) = randn(1000, 500), torch.randint(500, (1000, 200)), twice(1000, 200)
    launch = flat(gather_along_rows, out, x, ids, 200, 500)
    return Case(launch, out, lambda: x.gather(1, ids), lambda: torch.gather(x, 1, ids, out=other))


@tw.jit
def unfold(out, count, x, SIDE: tl.constexpr, PATCH: tl.constexpr):
    i, ACROSS = block(1024), SIDE // PATCH
    u, v, channel = i % PATCH, i // PATCH % PATCH, i // (PATCH * PATCH) % 3
    patch = i // (3 * PATCH * PATCH)
    top, left = patch // ACROSS % ACROSS * PATCH, patch % ACROSS * PATCH
    plane = patch // (ACROSS * ACROSS) * 3 + channel
    tl.store(out + i, tl.load(x + (plane * SIDE + top + v) * SIDE + left + u, i < count), i < count)


@case
def images_to_patches():
    x, (out, other) = randn(2, 3, 224, 224), twice(2, 14, 14, 3, 16, 16)
    view = x.view(2, 3, 14, 16, 14, 16).permute(0, 2, 4, 1, 3, 5)
    return Case(flat(unfold, out, x, 224, 16), out, lambda: view.contiguous(), lambda: other.copy_(view))
