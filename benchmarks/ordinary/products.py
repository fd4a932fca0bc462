"""Matrix products and attention."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, twice


@tw.jit
def multiply(
    out, a, b, m, n, k, b_down, b_across, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr
):
    """Programs go down a band of eight tiles before they go across, and rows past the edge wrap around."""
    in_band = 8 * tl.cdiv(n, TILE_N)
    first = tl.program_id(0) // in_band * 8
    height, place = tl.minimum(tl.cdiv(m, TILE_M) - first, 8), tl.program_id(0) % in_band
    rows = (first + place % height) * TILE_M + tl.arange(0, TILE_M)
    columns, depth = place // height * TILE_N + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    left = a + (rows % m)[:, None] * k + depth[None, :]
    right = b + depth[:, None] * b_down + (columns % n)[None, :] * b_across
    total = tl.zeros((TILE_M, TILE_N), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for done in range(0, k, TILE_K):
        total += tl.dot(
            tl.load(left, depth[None, :] < k - done, 0), tl.load(right, depth[:, None] < k - done, 0)
        )
        left, right = left + TILE_K, right + TILE_K * b_down
    tl.store(out + rows[:, None] * n + columns[None, :], total, (rows < m)[:, None] & (columns < n)[None, :])


def product(m, n, k, dtype, tile, is_linear=True):
    a, b = ((randn(shape) * 20).to(dtype) for shape in ((m, k), (n, k) if is_linear else (k, n)))
    b, is_int = b.t() if is_linear else b, dtype == torch.int8
    out, other = twice(m, n, dtype=torch.int32 if is_int else dtype)
    grid, own = (tw.cdiv(m, tile[0]) * tw.cdiv(n, tile[1]),), torch._int_mm if is_int else torch.mm
    spellings = [
        lambda: own(a, b),
        lambda: own(a, b, out=other),
        lambda: (a.float() @ b.float()).to(out.dtype),
    ]
    within = {torch.int8: 0, torch.float32: 1e-5}.get(dtype, 1e-2)
    return Case(
        lambda: multiply[grid](out, a, b, m, n, k, *b.stride(), *tile), out, *spellings, within=within
    )


@case
def matmul():
    return product(400, 500, 600, torch.float32, (64, 64, 32), is_linear=False)


@case
def linear_float16():
    return product(256, 768, 512, torch.float16, (128, 64, 32))


@case
def linear_bfloat16():
    return product(256, 768, 512, torch.bfloat16, (64, 128, 64))


@case
def linear_bfloat16_of_one_row():
    return product(1, 1024, 1024, torch.bfloat16, (16, 64, 128))


@case
def linear_of_one_row():
    return product(1, 1024, 1024, torch.float32, (16, 64, 64))


@case
def linear_int8():
    return product(256, 768, 512, torch.int8, (64, 128, 128))


@tw.jit
def matrix_times_vector(out, weights, x, height, width):
    rows, totals = block(8), tl.zeros((8, 256), tl.float32)
    for start in range(0, width, 256):
        k = start + tl.arange(0, 256)
        tile = tl.load(weights + rows[:, None] * width + k, (rows < height)[:, None] & (k < width), 0.0)
        totals += tile.to(tl.float32) * tl.load(x + k, k < width, 0.0).to(tl.float32)
    tl.store(out + rows, tl.sum(totals, 1), rows < height)


@case
def gemv_without_dot():
    weights, x, out = randn(1000, 1500), randn(1500), torch.empty(1000)
    return Case(
        lambda: matrix_times_vector[(125,)](out, weights, x, 1000, 1500),
        out,
        lambda: weights @ x,
        within=1e-5,
    )


@tw.jit
def multiply_in_parts(out, a, b, n, k, PART: tl.constexpr):
    rows, columns, total = block(32)[:, None], block(64, 1)[None, :], tl.zeros((32, 64), tl.float32)
    for start in range(0, PART, 64):
        depth = tl.program_id(2) * PART + start + tl.arange(0, 64)
        total = tl.dot(
            tl.load(a + rows * k + depth[None, :]), tl.load(b + depth[:, None] * n + columns), total
        )
    tl.atomic_add(out + rows * n + columns, total)


@case
def matmul_split_along_k():
    a, b, out = randn(64, 2048), randn(2048, 256), torch.empty(64, 256)
    launch = lambda: multiply_in_parts[(2, 4, 8)](out.zero_(), a, b, 256, 2048, 256)
    return Case(launch, out, lambda: a @ b, within=1e-5)


@tw.jit
def multiply_by_nibbles(out, a, words, scales, n, k):
    rows, columns, total = tl.arange(0, 16)[:, None], block(64)[None, :], tl.zeros((16, 64), tl.float32)
    for start in range(0, k, 32):
        depth = start + tl.arange(0, 32)
        codes = tl.load(words + (depth // 8)[:, None] * n + columns) >> (depth % 8 * 4)[:, None] & 15
        weights = (codes - 8) * tl.load(scales + start // 128 * n + columns)
        total += tl.dot(tl.load(a + rows * k + depth[None, :]), weights.to(tl.bfloat16))
    tl.store(out + rows * n + columns, total)


@case
def linear_int4():
    a, scales, out = (
        randn(16, 1024).bfloat16(),
        torch.rand(8, 768).bfloat16(),
        torch.empty(16, 768).bfloat16(),
    )
    codes, shifts = torch.randint(16, (1024, 768), dtype=torch.int32), torch.arange(0, 32, 4).int()[:, None]
    words = (codes.view(128, 8, 768) << shifts).sum(1, dtype=torch.int32)
    plain = lambda: (
        a @ (((words[:, None] >> shifts & 15) - 8).view(8, 128, 768) * scales[:, None]).view(1024, 768)
    )
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.t().contiguous(), 1)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1)
    own = lambda: torch._weight_int4pack_mm_for_cpu(a, packed, 128, scales_and_zeros)
    return Case(
        lambda: multiply_by_nibbles[(12,)](out, a, words, scales, 768, 1024), out, plain, own, within=2e-2
    )


@tw.jit
def attend(out, q, k, v, length, SIZE: tl.constexpr):
    queries, lanes = block(64), tl.program_id(1) * length * SIZE + tl.arange(0, SIZE)[None, :]
    asked = tl.load(q + queries[:, None] * SIZE + lanes, (queries < length)[:, None], 0.0)
    top, weight = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    total = tl.zeros((64, SIZE), tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 64):
        keys = start + tl.arange(0, 64)
        at, present = keys[:, None] * SIZE + lanes, (keys < length)[:, None]
        scores = tl.dot(asked, tl.trans(tl.load(k + at, present, 0.0))) * (SIZE**-0.5 * 1.44269504)
        scores = tl.where(keys[None, :] <= queries[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(shares.to(asked.dtype), tl.load(v + at, present, 0.0), total * fade[:, None])
        top, weight = new_top, weight * fade + tl.sum(shares, 1)
    tl.store(out + queries[:, None] * SIZE + lanes, total / weight[:, None], (queries < length)[:, None])


def attended(dtype, within):
    q, k, v, out = randn(4, 1, 4, 500, 64).to(dtype)
    plain = lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return Case(lambda: attend[(8, 4)](out, q, k, v, 500, 64), out, plain, within=within)


@case
def causal_attention():
    return attended(torch.float32, 1e-5)


@case
def causal_attention_bfloat16():
    return attended(torch.bfloat16, 2e-2)
