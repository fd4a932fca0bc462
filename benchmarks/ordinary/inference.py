"""Kernels in the forms that inference servers and linear-attention libraries use."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice


@tw.jit
def decode_one_head(out, q, k, v, slots, length, HEADS: tl.constexpr, D: tl.constexpr):
    request, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    asked = tl.load(q + (request * HEADS + head) * D + d)
    top, weight, total = float("-inf"), 0.0, tl.zeros((D,), tl.float32)
    for start in range(0, length, 64):
        n = start + tl.arange(0, 64)
        at = (tl.load(slots + request * length + n, n < length, 0)[:, None] * HEADS + head) * D + d[None, :]
        scores = tl.sum(asked[None, :] * tl.load(k + at, n[:, None] < length, 0.0), 1) * D**-0.5
        scores = tl.where(n < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        shares, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(shares[:, None] * tl.load(v + at, n[:, None] < length, 0.0), 0)
        top, weight = new_top, weight * fade + tl.sum(shares)
    tl.store(out + (request * HEADS + head) * D + d, total / weight)


@case
def decode_attention_without_dot():
    (q, out), (k, v), slots = randn(2, 4, 4, 1, 64), randn(2, 2000, 4, 64), torch.randperm(2000).view(4, 500)
    plain = lambda: F.scaled_dot_product_attention(q, k[slots].transpose(1, 2), v[slots].transpose(1, 2))
    return Case(lambda: decode_one_head[(4, 4)](out, q, k, v, slots, 500, 4, 64), out, plain, within=1e-5)


@tw.jit
def multiply_by_experts(out, x, weights, order, experts, tokens, n, k):
    token, columns, depth = tl.load(order + block(16)), block(64, 1) % n, tl.arange(0, 64)
    left = x + token[:, None] // 2 * k + depth[None, :]
    right = weights + tl.load(experts + tl.program_id(0)) * n * k + depth[:, None] + columns[None, :] * k
    total = tl.zeros((16, 64), tl.float32)
    for done in range(0, k, 64):
        a = tl.load(left, (token < tokens)[:, None] & (depth[None, :] < k - done), 0.0)
        total += tl.dot(a, tl.load(right, depth[:, None] < k - done, 0.0))
        left, right = left + 64, right + 64
    tl.store(out + token[:, None] * n + block(64, 1)[None, :], total, (token < tokens)[:, None])


@case
def mixture_of_experts():
    x, weights, (out, other) = randn(52, 512).bfloat16(), randn(8, 256, 512).bfloat16(), twice(104, 256)
    groups, experts = torch.randperm(104).view(8, 13), torch.arange(8)
    order = F.pad(groups, (0, 3), value=104).int()
    plain = lambda: other.index_put_((groups,), torch.bmm(x[groups // 2], weights.mT).float())
    launch = lambda: multiply_by_experts[(8, 4)](out, x, weights, order, experts, 104, 256, 512)
    return Case(launch, out, plain, within=1e-2)


@tw.jit
def multiply_scaled_blocks(out, a, b, a_scales, b_scales, n, k):
    rows, columns, total = block(64), block(128, 1), tl.zeros((64, 128), tl.float32)
    for step in range(k // 128):
        depth = step * 128 + tl.arange(0, 128)
        part = tl.dot(tl.load(a + rows[:, None] * k + depth), tl.load(b + depth[:, None] + columns * k))
        down = tl.load(a_scales + rows * (k // 128) + step)
        total += part * down[:, None] * tl.load(b_scales + columns // 128 * (k // 128) + step)[None, :]
    tl.store(out + rows[:, None] * n + columns, total)


@case
def linear_float8_in_blocks():
    a, b = (randn(n, 512).to(torch.float8_e4m3fn) for n in (128, 512))
    a_scales, b_scales, out = torch.rand(128, 4), torch.rand(4, 4), torch.empty(128, 512)
    left = lambda: (a.float().view(128, 4, 128) * a_scales[..., None]).view(128, 512)
    right = lambda: (b.float().view(4, 128, 4, 128) * b_scales[:, None, :, None]).view(512, 512)
    launch = lambda: multiply_scaled_blocks[(2, 4)](out, a, b, a_scales, b_scales, 512, 512)
    return Case(launch, out, lambda: left() @ right().T, within=1e-5)


@tw.jit
def unpack_across(out, words, zeros, scales, width):
    rows, packed, columns = block(32, 1)[:, None], block(32)[None, :], block(256)[None, :]
    codes, zero = (
        tl.load(words + rows * width + packed),
        tl.load(zeros + tl.program_id(1) // 4 * width + packed),
    )
    for _ in tl.static_range(3):
        codes, zero = tl.interleave(codes, codes), tl.interleave(zero, zero)
    shifts = columns % 8 * 4
    scale = tl.load(scales + tl.program_id(1) // 4 * width * 8 + columns)
    tl.store(out + rows * width * 8 + columns, ((codes >> shifts & 15) - (zero >> shifts & 15)) * scale)


@case
def dequantize_by_interleaving():
    words, zeros = (torch.randint(1 << 31, (n, 128), dtype=torch.int32) for n in (512, 4))
    scales, out, shifts = randn(4, 1024).half(), torch.empty(512, 1024).half(), torch.arange(0, 32, 4).int()
    spread = lambda x: (x[..., None] >> shifts & 15).view(4, -1, 1024)
    plain = lambda: (spread(words) - spread(zeros)) * scales[:, None]
    return Case(lambda: unpack_across[(4, 16)](out, words, zeros, scales, 128), out, plain, within=1e-3)


@tw.jit
def decode_by_table(out, count, codes, table, scales):
    i = block(1024)
    pair, scale = tl.load(codes + i, i < count), tl.load(scales + i // 32, i < count)
    tl.store(out + 2 * i, tl.load(table + (pair >> 4)) * scale, i < count)
    tl.store(out + 2 * i + 1, tl.load(table + (pair & 15)) * scale, i < count)


@case
def dequantize_by_a_codebook():
    codes, table, scales = torch.randint(256, (1 << 18,), dtype=torch.uint8), randn(16), randn(1 << 13)
    out = torch.empty(1 << 19)
    plain = lambda: table[torch.stack([codes >> 4, codes & 15], 1).int()].view(-1, 64) * scales[:, None]
    return Case(flat(decode_by_table, out, codes, table, scales, count=len(codes)), out, plain)


@tw.jit
def step_state(out, state, x, dt, a, b, c, dim, N: tl.constexpr):
    batch, m, n = tl.program_id(1), block(32), tl.arange(0, N)
    at, inside = state + (batch * dim + m[:, None]) * N + n, (m < dim)[:, None]
    step = tl.load(dt + batch * dim + m, m < dim, 0.0)
    fade = tl.exp(tl.load(a + m[:, None] * N + n, inside, 0.0) * step[:, None])
    push = (step * tl.load(x + batch * dim + m, m < dim, 0.0))[:, None] * tl.load(b + batch * N + n)
    new = tl.load(at, inside, 0.0) * fade + push
    tl.store(out + batch * dim + m, tl.sum(new * tl.load(c + batch * N + n), 1), m < dim)


@case
def selective_state_step():
    state, (x, dt, out), a = randn(8, 1536, 16), torch.rand(3, 8, 1536), -torch.rand(1536, 16)
    b, c = randn(2, 8, 1, 16)
    plain = lambda: (state * (a * dt[..., None]).exp() + (dt * x)[..., None] * b) @ c.mT
    return Case(lambda: step_state[(48, 8)](out, state, x, dt, a, b, c, 1536, 16), out, plain, within=1e-5)


@tw.jit
def recur(out, q, k, v, length, D: tl.constexpr):
    at, state = tl.program_id(0) * length * D + tl.arange(0, D), tl.zeros((D, D), tl.float32)
    for _ in range(length):
        state += tl.load(k + at)[None, :] * tl.load(v + at)[:, None]
        tl.store(out + at, tl.sum(state * tl.load(q + at)[None, :], 1))
        at += D


@case
def linear_attention_by_steps():
    q, k, v, out = randn(4, 8, 128, 64)
    return Case(lambda: recur[(8,)](out, q, k, v, 128, 64), out, lambda: (q @ k.mT).tril_() @ v, within=1e-5)


@tw.jit
def recur_by_chunks(out, q, k, v, length, D: tl.constexpr):
    head, state, i = tl.program_id(0) * length * D, tl.zeros((D, D), tl.float32), tl.arange(0, 64)
    for start in range(0, length, 64):
        asked = tl.make_block_ptr(q + head, (length, D), (D, 1), (start, 0), (64, D), (1, 0))
        keys = tl.make_block_ptr(k + head, (D, length), (1, D), (0, start), (D, 64), (0, 1))
        values = tl.make_block_ptr(v + head, (length, D), (D, 1), (start, 0), (64, D), (1, 0))
        to = tl.make_block_ptr(out + head, (length, D), (D, 1), (start, 0), (64, D), (1, 0))
        asked, keys = tl.load(asked, boundary_check=(0, 1)), tl.load(keys, boundary_check=(0, 1))
        values = tl.load(values, boundary_check=(0, 1))
        near = tl.where(i[:, None] >= i[None, :], tl.dot(asked, keys), 0)
        tl.store(to, tl.dot(asked, state) + tl.dot(near, values), boundary_check=(0, 1))
        state += tl.dot(keys, values)


@case
def linear_attention_by_chunks():
    q, k, v, out = randn(4, 8, 250, 64)
    launch = lambda: recur_by_chunks[(8,)](out, q, k, v, 250, 64)
    return Case(launch, out, lambda: (q @ k.mT).tril_() @ v, within=1e-5)


@tw.jit
def convolve_channels_last(out, x, weights, length, width):
    t, c, total = block(32)[:, None], block(64, 1)[None, :], tl.zeros((32, 64), tl.float32)
    for tap in tl.static_range(4):
        inside = (t + tap >= 3) & (t + tap - 3 < length) & (c < width)
        total += tl.load(x + (t + tap - 3) * width + c, inside, 0.0) * tl.load(
            weights + c * 4 + tap, c < width
        )
    tl.store(out + t * width + c, total * tl.sigmoid(total), (t < length) & (c < width))


@case
def short_convolution_and_silu():
    x, weights, out = randn(500, 768), randn(768, 1, 4), torch.empty(500, 768)
    plain = lambda: F.silu(F.conv1d(x.T, weights, padding=3, groups=768)[:, :500]).T
    launch = lambda: convolve_channels_last[(16, 12)](out, x, weights, 500, 768)
    return Case(launch, out, plain, within=1e-5)


@tw.jit
def merge_states(out, a, b, a_weights, b_weights, D: tl.constexpr):
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    first, second, d = tl.load(a_weights + head), tl.load(b_weights + head), head * D + tl.arange(0, D)
    top = tl.maximum(first, second)
    first, second = tl.exp(first - top), tl.exp(second - top)
    tl.store(out + d, (tl.load(a + d) * first + tl.load(b + d) * second) / (first + second))


@case
def merge_attention_states():
    (a, b, out), (first, second) = randn(3, 256, 16, 64), randn(2, 256, 16, 1)
    plain = lambda: torch.lerp(b, a, (first - second).sigmoid())
    return Case(lambda: merge_states[(256, 16)](out, a, b, first, second, 64), out, plain, within=1e-5)


@tw.jit
def ban(out, logits, bits, width):
    row, i = tl.program_id(1), block(4096)
    words = tl.load(bits + row * (width // 32) + block(128), block(128) < width // 32)
    allowed = (words[:, None] >> tl.arange(0, 32)[None, :] & 1).reshape(4096)
    tl.store(
        out + row * width + i,
        tl.where(allowed != 0, tl.load(logits + row * width + i, i < width), -1e9),
        i < width,
    )


@case
def mask_logits_by_bits():
    (logits, out), bits = randn(2, 16, 32000), torch.randint(1 << 31, (16, 1000), dtype=torch.int32)
    shifts = torch.arange(32).int()
    plain = lambda: torch.where((bits[..., None] >> shifts & 1).view(16, -1).bool(), logits, -1e9)
    return Case(lambda: ban[(8, 16)](out, logits, bits, 32000), out, plain)


@tw.jit
def best_token(out, logits, width):
    best, where = tl.full((1024,), float("-inf"), tl.float32), tl.zeros((1024,), tl.int64)
    for start in range(0, width, 1024):
        i = start + tl.arange(0, 1024)
        value = tl.load(logits + tl.program_id(0) * width + i, i < width, float("-inf"))
        best, where = tl.maximum(best, value), tl.where(value > best, i, where)
    tl.store(out + tl.program_id(0), tl.min(tl.where(best == tl.max(best), where, width)))


@case
def greedy_sampling():
    logits, out = randn(16, 50257), torch.empty(16, dtype=torch.int64)
    launch = lambda: best_token[(16,)](out, logits, 50257)
    return Case(launch, out, lambda: logits.argmax(1), lambda: logits.max(1)[1])


@tw.jit
def count_tokens(out, experts, share, count):
    for i in range(tl.program_id(0) * share, tl.program_id(0) * share + share):
        if i < count:
            cell = out + tl.program_id(0) * 64 + tl.load(experts + i)
            tl.store(cell, tl.load(cell) + 1)


@case
def count_by_a_scalar_loop():
    experts, out = torch.randint(64, (64, 1000), dtype=torch.int32), torch.empty(64, 64, dtype=torch.int32)
    plain = lambda: torch.zeros_like(out).scatter_add_(1, experts.long(), torch.ones_like(experts))
    return Case(lambda: count_tokens[(64,)](out.zero_(), experts, 1000, 64000), out, plain)


@tw.jit
def write_keys(cache, keys, slots, D: tl.constexpr, WIDTH: tl.constexpr):
    """The cache is [page, head, D / 8, 16 slots, 8]."""
    slot, i = tl.load(slots + tl.program_id(0)), tl.arange(0, WIDTH)
    at = slot // 16 * 16 * WIDTH + i // D * 16 * D + i % D // 8 * 128 + slot % 16 * 8 + i % 8
    tl.store(cache + at, tl.load(keys + tl.program_id(0) * WIDTH + i))


@case
def write_keys_in_groups_of_8():
    keys, slots, (out, other) = (
        randn(512, 64, 8).half(),
        torch.randperm(1024)[:512],
        twice(64, 64, 16, 8, dtype=torch.half),
    )

    def plain():
        other[slots // 16, :, slots % 16] = keys
        return other

    return Case(lambda: write_keys[(512,)](out, keys, slots, 64, 512), out, plain)


@tw.jit
def convolve_by_products(out, x, weights, count, SIDE: tl.constexpr, C: tl.constexpr):
    place, c, total = block(64), tl.arange(0, C), tl.zeros((64, C), tl.float32)
    column, row, image = place % SIDE, place // SIDE % SIDE, place // (SIDE * SIDE)
    for tap in range(9):
        v, u = row + tap // 3 - 1, column + tap % 3 - 1
        inside = (v >= 0) & (v < SIDE) & (u >= 0) & (u < SIDE) & (place < count)
        at = ((image * C * SIDE + v) * SIDE + u)[:, None] + c[None, :] * SIDE * SIDE
        total += tl.dot(
            tl.load(x + at, inside[:, None], 0.0), tl.load(weights + (c[None, :] * C + c[:, None]) * 9 + tap)
        )
    at = ((image * C * SIDE + row) * SIDE + column)[:, None] + c[None, :] * SIDE * SIDE
    tl.store(out + at, total, (place < count)[:, None])


@case
def convolution_3x3():
    (x, out), weights = randn(2, 4, 32, 28, 28), randn(32, 32, 3, 3)
    launch = lambda: convolve_by_products[(49,)](out, x, weights, 4 * 784, 28, 32)
    return Case(launch, out, lambda: F.conv2d(x, weights, padding=1), within=1e-5)
