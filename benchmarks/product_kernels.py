"""Matmuls and attention in the forms that Triton's users write, with nothing of tilewright in them.

Each `Work` makes its inputs for a device, and launches its kernel through whatever `launch` it is given.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

Settings = dict[str, Any]


@triton.jit
def tile_of(index, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Tiles go down bands of eight, so that neighbours share their operands in the cache."""
    in_band = 8 * tl.cdiv(N, BN)
    top = index // in_band * 8
    height = min(tl.cdiv(M, BM) - top, 8)
    return top + index % in_band % height, index % in_band // height


@triton.jit
def wrapped_matmul(
    a,
    b,
    c,
    M,
    N,
    K,
    a_row,
    a_step,
    b_step,
    b_column,
    c_row,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, columns, depth = m * BM + tl.arange(0, BM), n * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = a + (rows % M)[:, None] * a_row + depth[None, :] * a_step
    right = b + depth[:, None] * b_step + (columns % N)[None, :] * b_column
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        x = tl.load(left, depth[None, :] < K - k * BK, 0.0)
        y = tl.load(right, depth[:, None] < K - k * BK, 0.0)
        total = tl.dot(x, y, total)
        left += BK * a_step
        right += BK * b_step
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * c_row + columns[None, :], total.to(c.dtype.element_ty), inside)


@triton.jit
def linear_with_silu(x, w, bias, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, columns = m * BM + tl.arange(0, BM), n * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        depth = first + tl.arange(0, BK)
        a = tl.load(x + rows[:, None] * K + depth[None, :], (rows[:, None] < M) & (depth[None, :] < K), 0.0)
        b = tl.load(
            w + columns[:, None] * K + depth[None, :], (columns[:, None] < N) & (depth[None, :] < K), 0.0
        )
        total += tl.dot(a, b.T)
    total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total * tl.sigmoid(total), inside)


@triton.jit
def block_pointer_matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    left = tl.make_block_ptr(a, (M, K), (K, 1), (m * BM, 0), (BM, BK), (1, 0))
    right = tl.make_block_ptr(b, (K, N), (N, 1), (0, n * BN), (BK, BN), (1, 0))
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        x = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        total += tl.dot(x, tl.load(right, boundary_check=(0, 1), padding_option="zero"))
        left, right = tl.advance(left, (0, BK)), tl.advance(right, (BK, 0))
    out = tl.make_block_ptr(c, (M, N), (N, 1), (m * BM, n * BN), (BM, BN), (1, 0))
    tl.store(out, total.to(c.dtype.element_ty), boundary_check=(0, 1))


@triton.jit
def block_scaled_matmul(
    x,
    w,
    x_scales,
    w_scales,
    out,
    M,
    N,
    K,
    group,
    scales_row,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, columns, depth = m * BM + tl.arange(0, BM), n * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = x + (rows % M)[:, None] * K + depth[None, :]
    right = w + depth[:, None] + (columns % N)[None, :] * K
    by_row, by_column = x_scales + rows % M * scales_row, w_scales + columns % N // group * scales_row
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        a = tl.load(left, depth[None, :] < K - k * BK, 0.0)
        b = tl.load(right, depth[:, None] < K - k * BK, 0.0)
        row_scale, column_scale = tl.load(by_row + k * BK // group), tl.load(by_column + k * BK // group)
        total += tl.dot(a, b) * row_scale[:, None] * column_scale[None, :]
        left += BK
        right += BK
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit
def int8_weight_matmul(x, w, scales, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, columns = m * BM + tl.arange(0, BM), n * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        depth = first + tl.arange(0, BK)
        a = tl.load(x + rows[:, None] * K + depth[None, :], (rows[:, None] < M) & (depth[None, :] < K), 0.0)
        b = tl.load(
            w + columns[None, :] * K + depth[:, None], (columns[None, :] < N) & (depth[:, None] < K), 0
        )
        total = tl.dot(a, b.to(a.dtype), total)
    total *= tl.load(scales + columns, columns < N)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def expert_matmul(
    x, w, out, order, experts, used, picks, M, N, K, TOP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """`order` lists the picks expert by expert, each expert's padded to whole tiles."""
    m, n = tile_of(tl.program_id(0), M, N, BM, BN)
    if m * BM >= tl.load(used):
        return
    pick = tl.load(order + m * BM + tl.arange(0, BM)).to(tl.int64)
    columns, depth = n * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = x + (pick // TOP)[:, None] * K + depth[None, :]
    right = w + tl.load(experts + m).to(tl.int64) * N * K + depth[:, None] + (columns % N)[None, :] * K
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        a = tl.load(left, (pick < picks)[:, None] & (depth[None, :] < K - first), 0.0)
        total += tl.dot(a, tl.load(right, depth[:, None] < K - first, 0.0))
        left += BK
        right += BK
    tl.store(
        out + pick[:, None] * N + columns[None, :], total, (pick < picks)[:, None] & (columns[None, :] < N)
    )


@triton.jit
def fold_in(scores, v, total, peak, mass):
    top = tl.maximum(peak, tl.max(scores, 1))
    shares, fade = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
    return tl.dot(shares.to(v.dtype), v, total * fade[:, None]), top, mass * fade + tl.sum(shares, 1)


@triton.jit
def pointer_attention(q, k, v, out, length, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, first = tl.program_id(1) * length * D, tl.program_id(0) * BM
    queries, features = first + tl.arange(0, BM), tl.arange(0, D)
    own = head + queries[:, None] * D + features[None, :]
    asked = tl.load(q + own, queries[:, None] < length, 0.0)
    total = tl.zeros((BM, D), tl.float32)
    peak, mass = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, min(first + BM, length), BN):
        keys = start + tl.arange(0, BN)
        theirs = head + keys[:, None] * D + features[None, :]
        scores = tl.dot(asked, tl.load(k + theirs, keys[:, None] < length, 0.0).T) * scale
        scores = tl.where(keys[None, :] <= queries[:, None], scores, -float("inf"))
        total, peak, mass = fold_in(
            scores, tl.load(v + theirs, keys[:, None] < length, 0.0), total, peak, mass
        )
    tl.store(out + own, total / mass[:, None], queries[:, None] < length)


@triton.jit
def fold_blocks(
    asked, keys, values, total, peak, mass, low, high, scale, BN: tl.constexpr, CAUSAL: tl.constexpr
):
    keys, values = tl.advance(keys, (0, low)), tl.advance(values, (low, 0))
    for start in range(low, high, BN):
        scores = tl.dot(asked, tl.load(keys))
        if CAUSAL:
            seen = start + tl.arange(0, BN)[None, :] <= low + tl.arange(0, asked.shape[0])[:, None]
            scores = tl.where(seen, scores, -1e9)
        top = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - top[:, None]), tl.exp2(peak - top)
        total = tl.dot(shares.to(asked.dtype), tl.load(values), total * fade[:, None])
        peak, mass = top, mass * fade + tl.sum(shares, 1)
        keys, values = tl.advance(keys, (0, BN)), tl.advance(values, (BN, 0))
    return total, peak, mass


@triton.jit
def block_pointer_attention(q, k, v, out, length, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Only the blocks on the diagonal are masked. `length` is a multiple of BM, and BM of BN."""
    head, first = tl.program_id(1).to(tl.int64) * length * D, tl.program_id(0) * BM
    asked = tl.load(tl.make_block_ptr(q + head, (length, D), (D, 1), (first, 0), (BM, D), (1, 0)))
    keys = tl.make_block_ptr(k + head, (D, length), (1, D), (0, 0), (D, BN), (0, 1))
    values = tl.make_block_ptr(v + head, (length, D), (D, 1), (0, 0), (BN, D), (1, 0))
    total = tl.zeros((BM, D), tl.float32)
    peak, mass = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total, peak, mass = fold_blocks(asked, keys, values, total, peak, mass, 0, first, scale, BN, False)
    total, peak, mass = fold_blocks(
        asked, keys, values, total, peak, mass, first, first + BM, scale, BN, True
    )
    own = tl.make_block_ptr(out + head, (length, D), (D, 1), (first, 0), (BM, D), (1, 0))
    tl.store(own, (total / mass[:, None]).to(out.dtype.element_ty))


@triton.jit
def descriptor_matmul(
    a, b, c, M, N, K, UNITS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    for index in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), UNITS, flatten=True):
        m, n = tile_of(index, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(K, BK)):
            total = tl.dot(a.load([m * BM, k * BK]), b.load([n * BN, k * BK]).T, total)
        c.store([m * BM, n * BN], total.to(c.dtype))


@triton.jit
def descriptor_attention(q, k, v, out, length, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, first = tl.program_id(1) * length, tl.program_id(0) * BM
    asked, total = q.load([head + first, 0]), tl.zeros((BM, D), tl.float32)
    peak, mass = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, length, BN):
        scores = tl.dot(asked, k.load([head + start, 0]).T) * scale
        total, peak, mass = fold_in(scores, v.load([head + start, 0]), total, peak, mass)
    out.store([head + first, 0], (total / mass[:, None]).to(out.dtype))


@triton.jit
def descriptor_add(x, y, out, BM: tl.constexpr, BN: tl.constexpr):
    at = [tl.program_id(1) * BM, tl.program_id(0) * BN]
    out.store(at, x.load(at) + y.load(at))


@dataclass
class Work:
    kernel: Any
    bind: Callable[[Settings], tuple[tuple[int, ...], list[Any]]]  # the grid and the arguments
    out: torch.Tensor
    flops: float

    def launcher(self, kernel: Any, settings: Settings) -> Callable[[], Any]:
        grid, arguments = self.bind(settings)
        return lambda: kernel[grid](*arguments, **settings)


class Maker:
    """Makes each kind of work on one device."""

    def __init__(self, device: str, units: int = 132) -> None:
        self.device, self.units = device, units

    def _randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype)

    def _matmul(
        self, kernel: Any, sizes: tuple[int, int, int], inputs: list[Any], rest: tuple[int, ...] = ()
    ) -> Work:
        m, n, k = sizes
        out = self._randn(m, n)

        def bind(s: Settings) -> tuple[tuple[int, ...], list[Any]]:
            return (triton.cdiv(m, s["BM"]) * triton.cdiv(n, s["BN"]),), [*inputs, out, m, n, k, *rest]

        return Work(kernel, bind, out, 2 * m * n * k)

    def wrapped(self, m: int, n: int, k: int, transposed: bool = False) -> Work:
        a, b = self._randn(m, k), self._randn(n, k).T if transposed else self._randn(k, n)
        return self._matmul(wrapped_matmul, (m, n, k), [a, b], (*a.stride(), *b.stride(), n))

    def with_silu(self, m: int, n: int, k: int) -> Work:
        return self._matmul(
            linear_with_silu, (m, n, k), [self._randn(m, k), self._randn(n, k), self._randn(n)]
        )

    def block_pointers(self, m: int, n: int, k: int) -> Work:
        return self._matmul(block_pointer_matmul, (m, n, k), [self._randn(m, k), self._randn(k, n)])

    def block_scaled(self, m: int, n: int, k: int) -> Work:
        groups, fp8 = triton.cdiv(k, 128), torch.float8_e4m3fn
        scales = [torch.rand(rows, groups, device=self.device) for rows in (m, triton.cdiv(n, 128))]
        inputs = [self._randn(m, k, dtype=fp8), self._randn(n, k, dtype=fp8), *scales]
        return self._matmul(block_scaled_matmul, (m, n, k), inputs, (128, groups))

    def int8_weights(self, m: int, n: int, k: int) -> Work:
        w = torch.randint(-127, 128, (n, k), dtype=torch.int8, device=self.device)
        return self._matmul(
            int8_weight_matmul, (m, n, k), [self._randn(m, k), w, torch.rand(n, device=self.device)]
        )

    def experts(self, tokens: int, n: int, k: int, experts: int = 8, top: int = 2) -> Work:
        x, w, out = self._randn(tokens, k), self._randn(experts, n, k), self._randn(tokens * top, n)
        chosen = torch.rand(tokens, experts).topk(top).indices.flatten()

        def bind(s: Settings) -> tuple[tuple[int, ...], list[Any]]:
            picks = [(chosen == e).nonzero().flatten() for e in range(experts)]
            padded = [torch.cat([p, p.new_full((-len(p) % s["BM"],), len(chosen))]) for p in picks]
            owners = torch.cat([torch.full((len(p) // s["BM"],), e) for e, p in enumerate(padded)])
            tables = [
                t.int().to(self.device)
                for t in (torch.cat(padded), owners, torch.tensor([len(owners) * s["BM"]]))
            ]
            rows = len(chosen) + experts * (s["BM"] - 1)
            grid = (triton.cdiv(rows, s["BM"]) * triton.cdiv(n, s["BN"]),)
            return grid, [x, w, out, *tables, len(chosen), rows, n, k, top]

        return Work(expert_matmul, bind, out, 2 * tokens * top * n * k)

    def attention(self, kernel: Any, heads: int, length: int, d: int) -> Work:
        tensors = [self._randn(heads * length, d) for _ in range(4)]

        def bind(s: Settings) -> tuple[tuple[int, ...], list[Any]]:
            given: list[Any] = tensors
            if kernel is descriptor_attention:
                given = [
                    TensorDescriptor.from_tensor(t, [s[b], d])
                    for t, b in zip(tensors, ("BM", "BN", "BN", "BM"))
                ]
            return (triton.cdiv(length, s["BM"]), heads), [*given, length, d**-0.5 * 1.442695, d]

        return Work(
            kernel, bind, tensors[3], (4 if kernel is descriptor_attention else 2) * heads * length**2 * d
        )

    def descriptors(self, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Work:
        tensors = [self._randn(m, k, dtype=dtype), self._randn(n, k, dtype=dtype), self._randn(m, n)]

        def bind(s: Settings) -> tuple[tuple[int, ...], list[Any]]:
            blocks = [s["BM"], s["BK"]], [s["BN"], s["BK"]], [s["BM"], s["BN"]]
            return (self.units,), [*map(TensorDescriptor.from_tensor, tensors, blocks), m, n, k, self.units]

        return Work(descriptor_matmul, bind, tensors[2], 2 * m * n * k)

    def descriptor_sum(self, m: int, n: int) -> Work:
        tensors = [self._randn(m, n) for _ in range(3)]

        def bind(s: Settings) -> tuple[tuple[int, ...], list[Any]]:
            given = [TensorDescriptor.from_tensor(t, [s["BM"], s["BN"]]) for t in tensors]
            return (triton.cdiv(n, s["BN"]), triton.cdiv(m, s["BM"])), given

        return Work(descriptor_add, bind, tensors[2], m * n)
