"""Causal attention with an online softmax, so that the score matrix is never held whole."""

import numpy as np

import tilewright as tw
import tilewright.language as tl


@tw.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, length, scale, D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr
):
    head = tl.program_id(1) * length * D
    first = tl.program_id(0) * BLOCK_Q
    queries, features = first + tl.arange(0, BLOCK_Q), tl.arange(0, D)
    own = head + queries[:, None] * D + features[None, :]
    q = tl.load(q_ptr + own, mask=queries[:, None] < length)
    peak = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
    weight = tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, D), tl.float32)
    for start in range(0, min(first + BLOCK_Q, length), BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        theirs = head + keys[:, None] * D + features[None, :]
        k = tl.load(k_ptr + theirs, mask=keys[:, None] < length)
        v = tl.load(v_ptr + theirs, mask=keys[:, None] < length)
        scores = tl.dot(q, k.T, input_precision="tf32x3") * scale
        scores = tl.where(keys[None, :] <= queries[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shares, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        weight = weight * fade + tl.sum(shares, axis=1)
        total = tl.dot(shares.to(v.dtype), v, total * fade[:, None], input_precision="tf32x3")
        peak = new_peak
    tl.store(out_ptr + own, total / weight[:, None], mask=queries[:, None] < length)


def attention(q, k, v, out, kernel=attention_kernel):
    """All four are contiguous, of shape [heads, length, d]."""
    heads, length, d = q.shape
    kernel[tw.cdiv(length, 64), heads](q, k, v, out, length, d**-0.5, D=d, BLOCK_Q=64, BLOCK_K=64)
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 200, 64), np.float32)
    shares = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 8))
    expected = shares / shares.sum(-1, keepdims=True) @ v
    print("largest error:", np.abs(attention(q, k, v, np.empty_like(q)) - expected).max())
