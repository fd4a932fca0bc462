import numpy as np
import pytest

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


def check(m, k, n, step=8, keeps=False, mask=-1, extreme=None):
    rng = np.random.default_rng(m)
    a, words = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-(2**31), 2**31, (k // 4, n), np.int32)
    if extreme is not None:
        a[:], words.view(np.int8)[:] = -128, extreme
    b = ((words & mask)[:, None] >> step * np.arange(4)[:, None]).astype(np.int8).reshape(k, n)
    out, kept = np.zeros((m, n), np.int32), np.zeros_like(b) if keeps else None
    with tw.target("cpu"):
        compiled = tw.jit(multiply)[(1,)](a, words, out, kept, m, k, n, step, mask)
    assert np.array_equal(out, a.astype(np.int32) @ b) and (kept is None or np.array_equal(kept, b))
    return compiled.source


def test_bytes_are_multiplied_in_their_words(isa_with_extensions):
    for mask in (-1, 0x7F7F7F7F):
        assert "narrow_8" not in check(3, 24, 37, mask=mask).partition("#line")[2]


@pytest.mark.parametrize(("mask", "extreme"), [(-1, -128), (0x0F0F0F0F, 15), (0x1F001F01, 31)])
def test_narrow_sums_never_overflow(mask, extreme):
    for m, k, n in [(2, 32, 20), (13, 1060, 24)]:
        check(m, k, n, mask=mask, extreme=extreme)
        check(m, k, n, mask=mask)


def test_rows_that_repeat_each_other():
    def padded(a, packed, out, m):
        rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        words = tl.load(packed + tl.arange(0, 128)[:, None] * 16 + columns)
        b = (words[:, None, :] >> 8 * tl.arange(0, 4)[None, :, None]).to(tl.int8).reshape(512, 16)
        tl.store(
            out + rows * 16 + columns, tl.dot(tl.load(a + rows % m * 512 + tl.arange(0, 512)[None, :]), b)
        )

    a, b = np.random.default_rng(0).integers(-128, 128, (2, 16, 512), np.int8)
    out, kernel = np.zeros((16, 16), np.int32), tw.jit(padded)
    for m in (3, 15):
        with tw.target("cpu"):
            kernel[(1,)](a, b.view(np.int32).T.copy(), out, m)
        assert np.array_equal(out, a[np.arange(16) % m].astype(np.int32) @ b.T)


def test_other_shapes_and_uses():
    check(13, 32, 20, keeps=True)
    check(2, 64, 1)
    check(2, 16, 16, step=4)
