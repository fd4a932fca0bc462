"""Reductions, scans and orderings, along rows and down columns."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat
from tilewright.language.extra import libdevice


@tw.jit
def softmax(out, x, count, inner, BLOCK: tl.constexpr):
    line, k = tl.program_id(0), tl.arange(0, BLOCK)
    at = line // inner * count * inner + line % inner + k * inner
    logits = tl.load(x + at, k < count, float("-inf"))
    powers = tl.exp(logits - tl.max(logits))
    tl.store(out + at, powers / tl.sum(powers), k < count)


def softmaxed(outer, count, inner, dtype=torch.float32):
    x, out = randn(2, outer, count, inner).to(dtype).squeeze(-1)
    launch = lambda: softmax[(outer * inner,)](out, x, count, inner, tw.next_power_of_2(count))
    return Case(launch, out, lambda: x.softmax(1), within=1e-5)


@case
def softmax_of_12():
    return softmaxed(40_000, 12, 1)


@case
def softmax_over_channels():
    return softmaxed(8, 21, 2500)


@case
def softmax_float64():
    return softmaxed(300, 1000, 1, torch.float64)


@tw.jit
def normalize(out, x, weight, bias, width, BLOCK: tl.constexpr):
    start, k = tl.program_id(0) * width, tl.arange(0, BLOCK)
    row = tl.load(x + start + k, k < width, 0.0)
    centred = tl.where(k < width, row - tl.sum(row) / width, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    tl.store(
        out + start + k, scaled * tl.load(weight + k, k < width) + tl.load(bias + k, k < width), k < width
    )


@case
def layer_norm_of_96():
    (x, out), (weight, bias) = randn(2, 5000, 96), randn(2, 96)
    launch = lambda: normalize[(5000,)](out, x, weight, bias, 96, 128)
    return Case(launch, out, lambda: F.layer_norm(x, (96,), weight, bias), within=1e-5)


@tw.jit
def sum_down(out, x, height, width):
    columns, totals = block(64)[None, :], tl.zeros((32, 64), tl.float32)
    for top in range(0, height, 32):
        rows = top + tl.arange(0, 32)[:, None]
        totals += tl.load(x + rows * width + columns, (rows < height) & (columns < width), 0.0)
    tl.store(out + columns, tl.sum(totals, 0, keep_dims=True), columns < width)


@case
def column_sums_by_tiles():
    x, out, ones = randn(1500, 1000), torch.empty(1000), torch.ones(1500)
    return Case(
        lambda: sum_down[(16,)](out, x, 1500, 1000), out, lambda: x.sum(0), lambda: ones @ x, within=1e-5
    )


@tw.jit
def sum_lines(out, x, count, line_step, step, BLOCK: tl.constexpr):
    k = tl.arange(0, BLOCK)
    tl.store(
        out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * line_step + k * step, k < count, 0))
    )


@case
def column_sums_one_each():
    x, out = randn(900, 800), torch.empty(800)
    return Case(lambda: sum_lines[(800,)](out, x, 900, 1, 800, 1024), out, lambda: x.sum(0), within=1e-5)


@case
def row_sums_of_24():
    x, out, ones = randn(20_000, 24), torch.empty(20_000), torch.ones(24)
    launch = lambda: sum_lines[(20_000,)](out, x, 24, 24, 1, 32)
    return Case(launch, out, lambda: x.sum(1), lambda: x @ ones, within=1e-5)


@tw.jit
def sum_of_squares(out, n, x):
    i = block(1024)
    part = tl.load(x + i, i < n, 0.0)
    tl.atomic_add(out, tl.sum(part * part))


@case
def total_by_atomics():
    x, out = randn(1_000_000), torch.empty(1)
    add = flat(sum_of_squares, out, x, count=len(x))
    return Case(lambda: (out.zero_(), add()), out, lambda: x.square().sum(), lambda: x @ x, within=1e-4)


@tw.jit
def merge_moments(mean, spread, count, other_mean, other_spread, other_count):
    gap, both = other_mean - mean, count + other_count
    share = tl.where(both == 0, 0.0, other_count / both)
    return mean + gap * share, spread + other_spread + gap * gap * count * share, both


@tw.jit
def variance(out, x, height, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = block(ROWS)[:, None]
    mean = spread = count = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        inside = (rows < height) & (k < width)
        value = tl.load(x + rows * width + k, inside, 0.0)
        mean, spread, count = merge_moments(mean, spread, count, value, 0.0, inside.to(tl.float32))
    mean, spread, count = tl.reduce((mean, spread, count), 1, merge_moments)
    tl.store(out + rows, (spread / count)[:, None], rows < height)


@case
def variance_by_welford():
    x, out = randn(500, 1000), torch.empty(500)
    return Case(
        lambda: variance[(125,)](out, x, 500, 1000, 4, 256), out, lambda: x.var(1, correction=0), within=1e-5
    )


@tw.jit
def losses(out, logits, labels, classes):
    row, top, total = logits + tl.program_id(0).to(tl.int64) * classes, float("-inf"), 0.0
    for start in range(0, classes, 4096):
        k = start + tl.arange(0, 4096)
        part = tl.load(row + k, k < classes, float("-inf"))
        new_top = tl.maximum(top, tl.max(part))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(part - new_top))
    tl.store(out + tl.program_id(0), top + tl.log(total) - tl.load(row + tl.load(labels + tl.program_id(0))))


@case
def cross_entropy():
    logits, labels, out = randn(32, 32000), torch.randint(32000, (32,)), torch.empty(32)
    plain = lambda: F.cross_entropy(logits, labels, reduction="none")
    return Case(lambda: losses[(32,)](out, logits, labels, 32000), out, plain, within=1e-5)


@tw.jit
def along_rows(out, x, width, kept, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.load(
        x + tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width, float("-inf")
    )
    result = FUNCTION(row)
    k = tl.arange(0, result.shape[0])
    tl.store(out + tl.program_id(0) * kept + k, result, k < kept)


def by_rows(function, shape, kept, *spellings, dtype=torch.float32, within=0):
    x, out, size = randn(shape), torch.empty(shape[0], kept, dtype=dtype), tw.next_power_of_2(shape[1])
    launch = lambda: along_rows[shape[:1]](out, x, shape[1], kept, function, size)
    return Case(launch, out, *(lambda f=f: f(x) for f in spellings), within=within)


@tw.jit
def place_of_largest(row):
    return tl.argmax(row, 0, keep_dims=True)


@tw.jit
def falling(row):
    return tl.sort(row, descending=True)


@tw.jit
def running(row):
    return tl.cumsum(row)


@tw.jit
def best_8(row):
    return tl.topk(row, 8)


@case
def argmax():
    return by_rows(
        place_of_largest, (200, 5000), 1, lambda x: x.argmax(1), lambda x: x.max(1)[1], dtype=torch.int64
    )


@case
def sort():
    return by_rows(falling, (200, 500), 500, lambda x: x.sort(descending=True)[0])


@case
def top_8_of_2000():
    return by_rows(best_8, (100, 2000), 8, lambda x: x.topk(8)[0])


@case
def cumsum():
    return by_rows(running, (400, 1200), 1200, lambda x: x.cumsum(1), within=1e-5)


@tw.jit
def route(out, scores, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr):
    tokens, experts = block(16), tl.arange(0, EXPERTS)[None, :]
    left = tl.load(scores + tokens[:, None] * EXPERTS + experts)
    for k in range(CHOSEN):
        best = tl.argmax(left, 1)
        tl.store(out + tokens * CHOSEN + k, best)
        left = tl.where(experts == best[:, None], float("-inf"), left)


@case
def route_to_4_of_64_experts():
    scores, out = randn(4096, 64), torch.empty(4096, 4, dtype=torch.int64)
    return Case(lambda: route[(256,)](out, scores, 64, 4), out, lambda: scores.topk(4)[1])


@tw.jit
def sum_in_chunks(out, x, length, WIDTH: tl.constexpr):
    corner = tl.program_id(0) * 64, 0
    chunk = tl.load(
        tl.make_block_ptr(x, (length, WIDTH), (WIDTH, 1), corner, (64, WIDTH), (1, 0)), boundary_check=(0,)
    )
    to = tl.make_block_ptr(out, (length, WIDTH), (WIDTH, 1), corner, (64, WIDTH), (1, 0))
    tl.store(to, tl.cumsum(chunk, 0), boundary_check=(0,))


@case
def cumsum_down_chunks():
    x, out = randn(2, 120, 64, 64)
    return Case(lambda: sum_in_chunks[(120,)](out, x, 120 * 64, 64), out, lambda: x.cumsum(1), within=1e-5)


@tw.jit
def then(decay, state, next_decay, next_input):
    return decay * next_decay, state * next_decay + next_input


@tw.jit
def recur(out, decays, x, LENGTH: tl.constexpr):
    at = block(LENGTH)
    tl.store(out + at, tl.associative_scan((tl.load(decays + at), tl.load(x + at)), 0, then)[1])


@case
def linear_recurrence():
    decays, (x, out) = 1 - torch.rand(1000, 256) / 50, randn(2, 1000, 256)
    plain = lambda: (x / (kept := decays.cumprod(1))).cumsum(1).mul_(kept)
    return Case(lambda: recur[(1000,)](out, decays, x, 256), out, plain, within=1e-4)


@tw.jit
def quantize(out, scales, x, LARGEST: tl.constexpr, GROUP: tl.constexpr):
    values = tl.load(x + block(GROUP)).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-8) / LARGEST
    tl.store(scales + tl.program_id(0), scale)
    scaled = tl.clamp(values / scale, -LARGEST, LARGEST)
    tl.store(out + block(GROUP), libdevice.round(scaled) if LARGEST == 127 else scaled)


def quantized(groups, size, dtype, largest, within):
    x, out, scales = (
        randn(groups, size).bfloat16(),
        torch.empty(groups, size, dtype=dtype),
        torch.empty(groups),
    )

    def plain():
        scaled = x / (x.abs().amax(1, keepdim=True).float().clamp_(min=1e-8) / largest)
        return (scaled.round_() if largest == 127 else scaled.clamp_(-largest, largest)).to(dtype)

    return Case(lambda: quantize[(groups,)](out, scales, x, largest, size), out, plain, within=within)


@case
def quantize_tokens_to_int8():
    return quantized(128, 4096, torch.int8, 127, within=0.01)  # ties round differently


@case
def quantize_groups_to_float8():
    return quantized(4000, 128, torch.float8_e4m3fn, 448, within=0.08)
