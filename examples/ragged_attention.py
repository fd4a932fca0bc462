"""Causal attention over sequences of different lengths: a task for each sequence and query head."""

import numpy as np

import tilewright as tw
import tilewright.language as tl
from tilewright import P


@tw.jit
def attend(q_ptr, k_ptr, v_ptr, out_ptr, length, q_stride, kv_stride, D: tl.constexpr, BLOCK: tl.constexpr):
    rows, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + rows[:, None] * q_stride + dims, rows[:, None] < length) * D**-0.5
    top, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        offsets, present = keys[:, None] * kv_stride + dims, keys[:, None] < length
        scores = tl.matmul(q, tl.load(k_ptr + offsets, present).T)
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        acc = tl.matmul(weights, tl.load(v_ptr + offsets, present), acc * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(out_ptr + rows[:, None] * q_stride + dims, acc / total[:, None], rows[:, None] < length)


@tw.workload
def ragged_attention(sequences, q, k, v, out, block=32):
    """q and out are contiguous [tokens, heads, d]; k and v have fewer heads. Sequences lie end to end."""
    (_, heads, d), kv_heads = q.shape, k.shape[1]
    for b, h in P(sequences.rows, heads):
        length, kv_head = sequences.length(b), h // (heads // kv_heads)
        own = slice(sequences.offset(b), sequences.offset(b) + length)
        views = q[own, h], k[own, kv_head], v[own, kv_head], out[own, h]
        attend[(tw.cdiv(length, block),)](*views, length, heads * d, kv_heads * d, D=d, BLOCK=block)


def reference(lengths, q, k, v):
    out, group = np.zeros_like(q), q.shape[1] // k.shape[1]
    for end, length in zip(np.cumsum(lengths), lengths):
        own = slice(end - length, end)
        scores = np.einsum("qhd,khd->hqk", q[own], k[own].repeat(group, 1)) * q.shape[2] ** -0.5
        weights = np.exp(scores) * np.tri(length)
        out[own] = np.einsum(
            "hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v[own].repeat(group, 1)
        )
    return out


def main():
    rng = np.random.default_rng(0)
    q, (k, v) = (
        rng.standard_normal((200, 4, 32), np.float32),
        rng.standard_normal((2, 200, 2, 32), np.float32),
    )
    out = np.zeros_like(q)
    program = ragged_attention(tw.Ragged(1, [200]), *map(tw.Tensor, (q, k, v, out))).compile()
    for lengths in ([1, 130, 0, 69], [77, 123]):  # no compile for other lengths
        program.bind(sequences=lengths).execute()
        np.testing.assert_allclose(out, reference(lengths, q, k, v), atol=1e-4)
        print(
            f"lengths {lengths}: {program.stats.task_count} tasks in {program.stats.execute_time_ms:.2f} ms"
        )


if __name__ == "__main__":
    main()
