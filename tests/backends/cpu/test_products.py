import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def small(*shape, dtype=np.float32):
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def scaled_blocks(
    a, b, scales, out, blocks, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr, FED_BACK: tl.constexpr
):
    rows, k, columns = tl.arange(0, M)[:, None], tl.arange(0, K), tl.arange(0, N)[None, :]
    y = tl.full([M, N], 1, tl.float32)
    for block in range(blocks):
        left = y if FED_BACK else tl.load(a + (block * M + rows) * K + k[None, :])
        sums = tl.dot(left, tl.load(b + (block * K + k[:, None]) * N + columns), input_precision="ieee")
        y += sums * tl.load(scales + block * N + columns)
    tl.store(out + rows * N + columns, y)


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "fed_back"),
    [
        (1, 32, 40, np.int8, False),
        (13, 16, 21, np.float32, False),
        (5, 8, 1, np.float32, False),
        (7, 24, 24, np.float32, True),
    ],
)
def test_sums_go_straight_into_a_carried_tile(m, k, n, dtype, fed_back):
    a, b, scales = small(2, m, k, dtype=dtype), small(2, k, n, dtype=dtype), small(2, n)
    out, wanted = np.zeros((2, m, n), np.float32) + 1
    with tw.target("cpu"):
        tw.jit(scaled_blocks)[(1,)](a, b, scales, out, 2, m, k, n, fed_back)
    for block in range(2):
        wanted += (wanted if fed_back else a[block].astype(np.float32)) @ b[block] * scales[block]
    assert np.array_equal(out, wanted)


def transposed(a, b, out, m, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    rows, k, columns = tl.arange(0, M)[:, None], tl.arange(0, K)[None, :], tl.arange(0, N)
    right = tl.load(b + columns[:, None] * K + k).to(tl.float32)
    y = tl.dot(tl.load(a + rows * K + k).to(tl.float32), right.T, input_precision="ieee")
    tl.store(out + rows * N + columns[None, :], y, rows < m)


def check_transposed(live, m, k, n):
    a, b, out = torch.tensor(small(m, k)), torch.tensor(small(n, k)).bfloat16(), torch.full((m, n), 0.5)
    with tw.target("cpu"):
        source = tw.jit(transposed)[(1,)](a, b, out, live, m, k, n).source.partition("#line")[2]
    assert torch.equal(out[:live], a[:live] @ b.float().T) and (out[live:] == 0.5).all()
    return source


def test_few_rows_take_bfloat16_in_pairs(isa):
    assert "high_bf16" in check_transposed(3, 3, 96, 11)


def test_a_product_stops_at_the_rows_that_are_stored():
    assert "lanes_needed" in check_transposed(7, 40, 20, 19)
