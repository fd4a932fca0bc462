"""A tiled matrix product, with offsets that wrap around and pointers that advance."""

import numpy as np

import tilewright as tw
import tilewright.language as tl


@tw.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    # Rows and columns past the edge wrap around, so only the shared axis needs a mask.
    a_ptrs = a_ptr + (rows % M)[:, None] * stride_am + depth[None, :] * stride_ak
    b_ptrs = b_ptr + depth[:, None] * stride_bk + (columns % N)[None, :] * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, mask=depth[None, :] < K - start, other=0.0)
        b = tl.load(b_ptrs, mask=depth[:, None] < K - start, other=0.0)
        total = tl.dot(a, b, total, input_precision="tf32x3")
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c_ptr + rows[:, None] * stride_cm + columns[None, :], total, mask=inside)


def element_strides(x):
    return x.stride() if hasattr(x, "stride") else [stride // x.itemsize for stride in x.strides]


def matmul(a, b, out, kernel=matmul_kernel):
    """out = a @ b, for NumPy arrays or torch tensors. The rows of `out` must be contiguous."""
    (m, k), n = a.shape, b.shape[1]
    block_m, block_n, block_k = (64, 128, 32) if getattr(a, "is_cuda", False) else (128, 256, 128)
    strides = *element_strides(a), *element_strides(b), element_strides(out)[0]
    grid = tw.cdiv(m, block_m), tw.cdiv(n, block_n)
    kernel[grid](a, b, out, m, n, k, *strides, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k)
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, 200), np.float32), rng.standard_normal((200, 500), np.float32)
    print("largest error:", np.abs(matmul(a, b, np.empty((300, 500), np.float32)) - a @ b).max())
