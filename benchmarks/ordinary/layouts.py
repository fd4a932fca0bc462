"""Transposes, strides, interleaving and windows."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice


@tw.jit
def transposing(out, x, height, width, SIDE: tl.constexpr):
    rows, columns = block(SIDE)[:, None], block(SIDE, 1)[None, :]
    inside = (rows < height) & (columns < width)
    tl.store(out + columns * height + rows, tl.load(x + rows * width + columns, inside), inside)


def transposed(dtype, side):
    x, (out, other) = (randn(900, 1100) * 50).to(dtype), twice(1100, 900, dtype=dtype)
    launch = lambda: transposing[(tw.cdiv(900, side), tw.cdiv(1100, side))](out, x, 900, 1100, side)
    return Case(launch, out, lambda: x.t().contiguous(), lambda: other.copy_(x.t()))


@case
def transpose():
    return transposed(torch.float32, 32)


@case
def transpose_float16():
    return transposed(torch.float16, 64)


@tw.jit
def copy_blocks(out, x, height, width, BY_POINTER: tl.constexpr):
    if BY_POINTER:
        at = tl.program_id(1) * 32, tl.program_id(0) * 128
        tile = tl.load(
            tl.make_block_ptr(x, (height, width), (width, 1), at, (32, 128), (1, 0)), boundary_check=(0, 1)
        )
        tl.store(
            tl.make_block_ptr(out, (height, width), (width, 1), at, (32, 128), (1, 0)),
            tile,
            boundary_check=(0, 1),
        )
    else:
        rows, columns = block(32, 1)[:, None], block(128)[None, :]
        inside = (rows < height) & (columns < width)
        tl.store(out + rows * width + columns, tl.load(x + rows * width + columns, inside), inside)


def copied(by_pointer):
    x, out, other = randn(3, 700, 1000)
    return Case(
        lambda: copy_blocks[(8, 22)](out, x, 700, 1000, by_pointer), out, x.clone, lambda: other.copy_(x)
    )


@case
def copy_by_masks():
    return copied(False)


@case
def copy_by_block_pointers():
    return copied(True)


@tw.jit
def rotate_pairs(out, x, cos, sin, HEADS: tl.constexpr, PAIRS: tl.constexpr, BY_SPLIT: tl.constexpr):
    token, k = tl.program_id(0), tl.arange(0, PAIRS)[None, :]
    heads = (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * PAIRS
    c, s = tl.load(cos + token * PAIRS + k), tl.load(sin + token * PAIRS + k)
    if BY_SPLIT:
        at = heads + tl.arange(0, 2 * PAIRS)[None, :]
        real, imaginary = tl.split(tl.reshape(tl.load(x + at), (HEADS, PAIRS, 2)))
        tl.store(out + at, tl.interleave(real * c - imaginary * s, real * s + imaginary * c))
    else:
        real, imaginary = tl.load(x + heads + 2 * k), tl.load(x + heads + 2 * k + 1)
        tl.store(out + heads + 2 * k, real * c - imaginary * s)
        tl.store(out + heads + 2 * k + 1, real * s + imaginary * c)


def rotated(by_split):
    (x, out, other), (cos, sin) = randn(3, 500, 8, 64, 2), randn(2, 500, 1, 64)
    turn, (z, w) = torch.complex(cos, sin), map(torch.view_as_complex, (x, other))
    plain = lambda: torch.stack([x[..., 0] * cos - x[..., 1] * sin, x[..., 0] * sin + x[..., 1] * cos], -1)
    launch = lambda: rotate_pairs[(500,)](out, x, cos, sin, 8, 64, by_split)
    return Case(launch, out, plain, lambda: torch.view_as_real(torch.mul(z, turn, out=w)), within=1e-6)


@case
def rotary_by_strides():
    return rotated(False)


@case
def rotary_by_split():
    return rotated(True)


@tw.jit
def luminance(out, n, rgb):
    i = block(1024)
    red, green = tl.load(rgb + 3 * i, i < n), tl.load(rgb + 3 * i + 1, i < n)
    tl.store(out + i, 0.299 * red + 0.587 * green + 0.114 * tl.load(rgb + 3 * i + 2, i < n), i < n)


@case
def grey_from_bytes():
    rgb, out = torch.randint(256, (300_000, 3), dtype=torch.uint8), torch.empty(300_000)
    weights = torch.tensor([0.299, 0.587, 0.114])
    return Case(
        flat(luminance, out, rgb),
        out,
        lambda: (rgb * weights).sum(1),
        lambda: rgb.float() @ weights,
        within=1e-6,
    )


@tw.jit
def backwards(out, n, x):
    i = block(1024)
    tl.store(out + i, tl.load(x + (n - 1 - i), mask=i < n), mask=i < n)


@case
def flip():
    x, out = randn(2, 500_000)
    return Case(flat(backwards, out, x), out, lambda: x.flip(0))


@tw.jit
def shifted(out, x, width, by, BLOCK: tl.constexpr):
    start, k = tl.program_id(0) * width, tl.arange(0, BLOCK)
    tl.store(out + start + k, tl.load(x + start + (k + width - by) % width, k < width), k < width)


@case
def roll():
    x, out = randn(2, 500, 1000)
    return Case(lambda: shifted[(500,)](out, x, 1000, 123, 1024), out, lambda: x.roll(123, 1))


@tw.jit
def convolve(out, x, taps, length, WIDTH: tl.constexpr):
    channel, t = tl.program_id(0), block(256, 1)
    total = tl.zeros((256,), tl.float32)
    for back in tl.static_range(WIDTH):
        earlier = tl.load(x + channel * length + t - back, (t >= back) & (t < length), 0.0)
        total += earlier * tl.load(taps + channel * WIDTH + WIDTH - 1 - back)
    tl.store(out + channel * length + t, total, t < length)


@case
def causal_convolution():
    (x, out), taps = randn(2, 768, 500), randn(768, 4)

    def by_slices():
        total = x * taps[:, 3:]
        for back in range(1, 4):
            total[:, back:].addcmul_(x[:, :-back], taps[:, 3 - back, None])
        return total

    plain = lambda: F.conv1d(x, taps[:, None], padding=3, groups=768)[:, :500]
    return Case(lambda: convolve[(768, 2)](out, x, taps, 500, 4), out, plain, by_slices, within=1e-6)


@tw.jit
def filter_3x3(out, x, taps, size):
    image, rows, columns = tl.program_id(1), block(8)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((8, 64), tl.float32)
    for down in range(3):
        for right in range(3):
            r, c = rows + down - 1, columns + right - 1
            near = tl.load(
                x + (image * size + r) * size + c, (r >= 0) & (r < size) & (c >= 0) & (c < size), 0.0
            )
            total += near * tl.load(taps + image * 9 + down * 3 + right)
    tl.store(out + (image * size + rows) * size + columns, total, (rows < size) & (columns < size))


@case
def depthwise_3x3():
    (x, out), taps = randn(2, 1, 96, 56, 56), randn(96, 1, 3, 3)
    plain = lambda: F.conv2d(x, taps, padding=1, groups=96)
    return Case(lambda: filter_3x3[(7, 96)](out, x, taps, 56), out, plain, within=1e-6)
