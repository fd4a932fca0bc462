"""Kernels that were first put to the vendor's compiler after the rules of the estimate were fixed."""

import triton
import triton.language as tl


@triton.jit
def axpby(x_ptr, y_ptr, out_ptr, alpha, beta, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + i, mask=i < n), tl.load(y_ptr + i, mask=i < n)
    tl.store(out_ptr + i, alpha * x + beta * y, mask=i < n)


@triton.jit
def adam_step(p_ptr, g_ptr, m_ptr, v_ptr, alpha, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    g = tl.load(g_ptr + i, mask=inside)
    m = 0.9 * tl.load(m_ptr + i, mask=inside) + 0.1 * g
    v = 0.999 * tl.load(v_ptr + i, mask=inside) + 0.001 * g * g
    tl.store(m_ptr + i, m, mask=inside)
    tl.store(v_ptr + i, v, mask=inside)
    tl.store(p_ptr + i, tl.load(p_ptr + i, mask=inside) - alpha * m / (tl.sqrt(v) + 1e-8), mask=inside)


@triton.jit
def softplus(x_f16, out_f16, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_f16 + i, mask=i < n).to(tl.float32)
    tl.store(out_f16 + i, tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(x))), mask=i < n)


@triton.jit
def residual_norm(x_bf16, residual_bf16, weight_bf16, out_bf16, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + cols, cols < n
    total = tl.load(x_bf16 + at, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(residual_bf16 + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(residual_bf16 + at, total, mask=inside)
    scale = 1.0 / tl.sqrt(tl.sum(total * total, 0) / n + 1e-6)
    tl.store(
        out_bf16 + at, total * scale * tl.load(weight_bf16 + cols, mask=inside).to(tl.float32), mask=inside
    )


@triton.jit
def cross_entropy(logits_ptr, label_i64, loss_ptr, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * n + cols, mask=cols < n, other=-float("inf"))
    top = tl.max(logits, 0)
    picked = tl.load(logits_ptr + row * n + tl.load(label_i64 + row))
    tl.store(loss_ptr + row, top + tl.log(tl.sum(tl.exp(logits - top), 0)) - picked)


@triton.jit
def softmax_backward(y_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + cols, cols < n
    y, dy = tl.load(y_ptr + at, mask=inside, other=0.0), tl.load(dy_ptr + at, mask=inside, other=0.0)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy, 0)), mask=inside)


@triton.jit
def dequantize_rows(q_i8, scale_ptr, out_f16, m, n, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, BLOCK // 32)
    at, inside = rows[:, None] * n + cols[None, :], (rows[:, None] < m) & (cols[None, :] < n)
    scale = tl.load(scale_ptr + rows, mask=rows < m)
    tl.store(out_f16 + at, tl.load(q_i8 + at, mask=inside).to(tl.float32) * scale[:, None], mask=inside)


@triton.jit
def copy_in_pieces(source_f16, slot_i64, cache_f16, n, BLOCK: tl.constexpr):
    slot = tl.load(slot_i64 + tl.program_id(0))
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(
            cache_f16 + slot * n + i, tl.load(source_f16 + tl.program_id(0) * n + i, mask=i < n), mask=i < n
        )


@triton.jit
def running_moments(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    first, second = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i, mask=i < n, other=0.0)
        first += x
        second += x * x
    tl.store(out_ptr, tl.sum(first, 0))
    tl.store(out_ptr + 1, tl.sum(second, 0))


@triton.jit
def gated_recurrence(x_ptr, gate_ptr, out_ptr, m, BLOCK: tl.constexpr):
    i, state = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for t in range(m):
        state = state * tl.exp(tl.load(gate_ptr + t * BLOCK + i)) + tl.load(x_ptr + t * BLOCK + i)
        tl.store(out_ptr + t * BLOCK + i, state)


@triton.jit
def matrix_vector(a_ptr, x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, BLOCK // 16)
    total = tl.zeros([16], tl.float32)
    for start in range(0, n, BLOCK // 16):
        a = tl.load(a_ptr + rows[:, None] * n + start + cols[None, :])
        total += tl.sum(a * tl.load(x_ptr + start + cols)[None, :], 1)
    tl.store(out_ptr + rows, total)


@triton.jit
def embedding_rows(table_ptr, token_i32, out_ptr, n, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, BLOCK // 8)
    tokens = tl.load(token_i32 + rows)
    tl.store(
        out_ptr + rows[:, None] * n + cols[None, :],
        tl.load(table_ptr + tokens[:, None] * n + cols[None, :]) * 8.0,
    )


@triton.jit
def positions(start_i64, out_i64, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out_i64 + tl.program_id(0) * n + i, tl.load(start_i64 + tl.program_id(0)) + i, mask=i < n)


@triton.jit
def repetition_penalty(logits_ptr, count_i32, alpha, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    logits, seen = tl.load(logits_ptr + i, mask=i < n), tl.load(count_i32 + i, mask=i < n) > 0
    tl.store(
        logits_ptr + i,
        tl.where(seen, tl.where(logits > 0, logits / alpha, logits * alpha), logits),
        mask=i < n,
    )


@triton.jit
def top_p_cut(sorted_ptr, out_ptr, alpha, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    p = tl.load(sorted_ptr + i, mask=i < n, other=0.0)
    tl.store(out_ptr + i, tl.where(tl.cumsum(p, 0) - p < alpha, p, 0.0), mask=i < n)


@triton.jit
def clamped_square(x_ptr, out_ptr, alpha, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.minimum(tl.maximum(tl.load(x_ptr + i, mask=i < n), -alpha), alpha)
    tl.store(out_ptr + i, x * x, mask=i < n)
