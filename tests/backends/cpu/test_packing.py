import numpy as np

import tilewright as tw
import tilewright.language as tl


def multiply(
    a,
    packed,
    out,
    kept,
    M: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    STEP: tl.constexpr,
    MASK: tl.constexpr,
):
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    words = tl.load(packed + tl.arange(0, K // 4)[:, None] * N + columns) & MASK
    b = (words[:, None, :] >> STEP * tl.arange(0, 4)[None, :, None]).to(tl.int8).reshape(K, N)
    tl.store(out + rows * N + columns, tl.dot(tl.load(a + rows * K + tl.arange(0, K)[None, :]), b))
    if kept is not None:
        tl.store(kept + tl.arange(0, K)[:, None] * N + columns, b)


def check(m, k, n, step=8, keeps=False, mask=-1):
    rng = np.random.default_rng(m)
    a, words = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-(2**31), 2**31, (k // 4, n), np.int32)
    b = ((words & mask)[:, None] >> step * np.arange(4)[:, None]).astype(np.int8).reshape(k, n)
    out, kept = np.zeros((m, n), np.int32), np.zeros_like(b) if keeps else None
    with tw.target("cpu"):
        compiled = tw.jit(multiply)[(1,)](a, words, out, kept, m, k, n, step, mask)
    assert np.array_equal(out, a.astype(np.int32) @ b) and (kept is None or np.array_equal(kept, b))
    return compiled.source


def test_bytes_are_multiplied_in_their_words(isa_with_extensions):
    for mask in (-1, 0x7F7F7F7F):
        assert "narrow_8" not in check(3, 24, 37, mask=mask).partition("#line")[2]


def test_other_shapes_and_uses():
    check(13, 32, 20, keeps=True)
    check(2, 64, 1)
    check(2, 16, 16, step=4)
