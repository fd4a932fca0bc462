"""Backward passes, losses and optimizers."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice


@tw.jit
def adam(out, count, weights, gradients, first, second, rate):
    i = block(1024)
    g = tl.load(gradients + i, i < count)
    m, v = 0.9 * tl.load(first + i, i < count) + 0.1 * g, 0.99 * tl.load(second + i, i < count) + 0.01 * g * g
    tl.store(out + i, tl.load(weights + i, i < count) - rate * m / (tl.sqrt(v) + 1e-8), i < count)


@case
def adam_step():
    w, g, m, v, out = torch.rand(5, 300_000)
    plain = lambda: w.addcdiv(
        m.lerp(g, 0.1), v.mul(0.99).addcmul_(g, g, value=0.01).sqrt_().add_(1e-8), value=-0.01
    )
    return Case(flat(adam, out, w, g, m, v, 0.01), out, plain, within=1e-5)


@tw.jit
def norm_gradient(out, sums, locks, dy, x, gain, means, scales, n):
    row, c = tl.program_id(0), tl.arange(0, 1024)
    scale, given = tl.load(scales + row), tl.load(dy + row * n + c, c < n, 0.0)
    normal = tl.where(c < n, (tl.load(x + row * n + c, c < n, 0.0) - tl.load(means + row)) * scale, 0.0)
    pulled = given * tl.load(gain + c, c < n, 0.0)
    tl.store(
        out + row * n + c, (pulled - (normal * tl.sum(normal * pulled) + tl.sum(pulled)) / n) * scale, c < n
    )
    while tl.atomic_cas(locks + row % 16, 0, 1) == 1:
        pass
    at = sums + row % 16 * n + c
    tl.store(at, tl.load(at, c < n) + given * normal, c < n)
    tl.atomic_xchg(locks + row % 16, 0)


@case
def layer_norm_gradient_with_locks():
    (dy, x, out), gain, sums, locks = (
        randn(3, 512, 768),
        randn(768),
        torch.zeros(16, 768),
        torch.zeros(16).int(),
    )
    _, means, scales = torch.native_layer_norm(x, (768,), gain, None, 1e-5)
    backward = torch.ops.aten.native_layer_norm_backward
    plain = lambda: backward(dy, x, (768,), means, scales, gain, None, (True, True, False))[0]
    launch = lambda: norm_gradient[(512,)](out, sums, locks, dy, x, gain, means, scales, 768)
    return Case(launch, out, plain, within=1e-5)


@tw.jit
def norm_in_three_passes(out, x, gain, shift, n):
    x, out = x + tl.program_id(0) * n, out + tl.program_id(0) * n
    totals, squares = tl.zeros((256,), tl.float32), tl.zeros((256,), tl.float32)
    for start in range(0, n, 256):
        c = start + tl.arange(0, 256)
        totals += tl.load(x + c, c < n, 0.0).to(tl.float32)
    mean = tl.sum(totals) / n
    for start in range(0, n, 256):
        c = start + tl.arange(0, 256)
        centred = tl.where(c < n, tl.load(x + c, c < n, 0.0).to(tl.float32) - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares) / n + 1e-5)
    for start in range(0, n, 256):
        c = start + tl.arange(0, 256)
        normal = (tl.load(x + c, c < n, 0.0).to(tl.float32) - mean) * scale
        tl.store(out + c, normal * tl.load(gain + c, c < n) + tl.load(shift + c, c < n), c < n)


@case
def layer_norm_by_loops():
    (x, out), (gain, shift) = randn(2, 400, 1200).half(), randn(2, 1200).half()
    launch = lambda: norm_in_three_passes[(400,)](out, x, gain, shift, 1200)
    return Case(launch, out, lambda: F.layer_norm(x, (1200,), gain, shift), within=2e-3)


@tw.jit
def normalize_groups(out, x, gain, shift, area, GROUP: tl.constexpr):
    c, i = tl.arange(0, GROUP)[:, None], tl.arange(0, 1024)[None, :]
    at, channel = (tl.program_id(0) * GROUP + c) * area + i, tl.program_id(0) % 16 * GROUP + c
    value = tl.load(x + at, i < area, 0.0)
    centred = tl.where(i < area, value - tl.sum(value) / (GROUP * area), 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / (GROUP * area) + 1e-5)
    tl.store(out + at, centred * scale * tl.load(gain + channel) + tl.load(shift + channel), i < area)


@case
def group_norm():
    (x, out), (gain, shift) = randn(2, 8, 64, 28, 28), randn(2, 64)
    launch = lambda: normalize_groups[(128,)](out, x, gain, shift, 784, 4)
    return Case(launch, out, lambda: F.group_norm(x, 16, gain, shift), within=1e-5)


@tw.jit
def softmax_gradient_of_rows(out, y, dy, n):
    at, inside = block(4)[:, None] * n + tl.arange(0, 256), tl.arange(0, 256)[None, :] < n
    shares, given = tl.load(y + at, inside, 0.0), tl.load(dy + at, inside, 0.0)
    tl.store(out + at, shares * (given - tl.sum(shares * given, 1)[:, None]), inside)


@case
def softmax_gradient():
    y, dy, out = randn(3, 2000, 197)
    plain = lambda: torch._softmax_backward_data(dy, y, 1, torch.float32)
    return Case(lambda: softmax_gradient_of_rows[(500,)](out, y, dy, 197), out, plain, within=1e-5)


@tw.jit
def pass_where_positive(out, count, y, dy):
    i = block(1024)
    tl.store(out + i, tl.where(tl.load(y + i, i < count) > 0, tl.load(dy + i, i < count), 0.0), i < count)


@case
def relu_gradient_bfloat16():
    y, dy, out = randn(3, 1 << 19).bfloat16()
    return Case(
        flat(pass_where_positive, out, y, dy), out, lambda: torch.ops.aten.threshold_backward(dy, y, 0)
    )


@tw.jit
def weight_gradient_of_linear(out, dy, x, tokens, n, k):
    rows, columns, total = block(64), block(64, 1), tl.zeros((64, 64), tl.float32)
    for start in range(0, tokens, 32):
        t = start + tl.arange(0, 32)[:, None]
        given = tl.load(dy + t * n + rows, t < tokens, 0.0)
        total = tl.dot(tl.trans(given), tl.load(x + t * k + columns, t < tokens, 0.0), total)
    tl.store(out + rows[:, None] * k + columns, total)


@case
def weight_gradient_bfloat16():
    dy, x, out = randn(500, 256).bfloat16(), randn(500, 512).bfloat16(), torch.empty(256, 512).bfloat16()
    launch = lambda: weight_gradient_of_linear[(4, 8)](out, dy, x, 500, 256, 512)
    return Case(launch, out, lambda: dy.T @ x, lambda: (dy.T.float() @ x.float()).bfloat16(), within=1e-2)


@tw.jit
def multiply_small(out, a, b, N: tl.constexpr):
    at = tl.program_id(0) * N * N + tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tl.store(out + at, tl.sum(tl.load(a + at)[:, :, None] * tl.load(b + at)[None, :, :], 1))


@case
def products_of_4x4():
    a, b, out = randn(3, 10_000, 4, 4)
    return Case(lambda: multiply_small[(10_000,)](out, a, b, 4), out, lambda: a @ b, within=1e-5)


@tw.jit
def measure(out, a, b, n):
    rows, columns, squares = block(32)[:, None], block(32, 1)[None, :], tl.zeros((32, 32), tl.float32)
    for axis in range(3):
        gap = tl.load(a + rows * 3 + axis, rows < n) - tl.load(b + columns * 3 + axis, columns < n)
        squares += gap * gap
    tl.store(out + rows * n + columns, tl.sqrt(squares), (rows < n) & (columns < n))


@case
def distances_between_points():
    (a, b), out = randn(2, 600, 3), torch.empty(600, 600)
    return Case(lambda: measure[(19, 19)](out, a, b, 600), out, lambda: torch.cdist(a, b), within=1e-3)


@tw.jit
def sum_bag(out, table, ids, starts, D: tl.constexpr):
    d, total = tl.arange(0, D), tl.zeros((D,), tl.float32)
    for i in range(tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)):
        total += tl.load(table + tl.load(ids + i) * D + d)
    tl.store(out + tl.program_id(0) * D + d, total)


@case
def embedding_bag():
    table, starts, out = (
        randn(5000, 64),
        F.pad(torch.randint(20, (2000,)).cumsum(0), (1, 0)),
        torch.empty(2000, 64),
    )
    ids = torch.randint(5000, (int(starts[-1]),))
    plain = lambda: F.embedding_bag(ids, table, starts, mode="sum", include_last_offset=True)
    return Case(lambda: sum_bag[(2000,)](out, table, ids, starts, 64), out, plain, within=1e-5)


@tw.jit
def count_in_blocks(out, count, x):
    i = block(1024)
    tl.atomic_add(out + tl.arange(0, 64), tl.histogram(tl.load(x + i, i < count), 64, mask=i < count))


@case
def histogram_of_blocks():
    x, out = torch.randint(64, (400_000,), dtype=torch.int32), torch.empty(64, dtype=torch.int32)
    launch = flat(count_in_blocks, out, x, count=len(x))
    return Case(lambda: (out.zero_(), launch()), out, lambda: torch.bincount(x, minlength=64))


@tw.jit
def compact(out, x, n):
    at, c = tl.program_id(0) * n, tl.arange(0, 1024)
    value = tl.load(x + at + c, c < n, 0.0)
    tl.store(out + at + tl.cumsum((value > 0).to(tl.int32)) - 1, value, value > 0)


@case
def keep_the_positive():
    x, (out, other) = randn(200, 1000), twice(200, 1000)
    plain = lambda: other.scatter_(1, torch.where(x > 0, (x > 0).cumsum(1) - 1, 999), x.relu())
    return Case(lambda: compact[(200,)](out, x, 1000), out, plain)


@tw.jit
def pick_losses(out, count, scores, targets, classes):
    i = block(1024)
    target = tl.load(targets + i, i < count, -100)
    tl.store(out + i, -tl.load(scores + i * classes + target, target != -100, 0.0), i < count)


@case
def negative_log_likelihood():
    scores, targets, out = randn(50_000, 10), torch.randint(10, (50_000,)), torch.empty(50_000)
    targets[::7] = -100
    return Case(
        flat(pick_losses, out, scores, targets, 10),
        out,
        lambda: F.nll_loss(scores, targets, reduction="none"),
    )


@tw.jit
def column_extremes(out, x, m, n):
    r, c = block(64)[:, None], block(64, 1)
    tile = tl.load(x + r * n + c, (r < m) & (c < n), 0.0)
    tl.atomic_max(out + c, tl.max(tl.abs(tile), 0), c < n)


@case
def column_maxima_by_atomics():
    x, out = randn(1000, 700), torch.empty(700)
    return Case(lambda: column_extremes[(16, 11)](out.zero_(), x, 1000, 700), out, lambda: x.abs().amax(0))
