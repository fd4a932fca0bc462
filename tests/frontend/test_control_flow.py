from typing import NamedTuple

import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def sign(x):
    if x > 0:
        if x > 2:
            return 2, x * 0.5
        x += 10
    elif x < 0:
        return -1, 0.0
    return x, 1.0


def test_early_returns(device):
    @tw.jit
    def kernel(out):
        me = tl.program_id(0)
        for k in tl.static_range(2):
            if me == 5 + k:
                return
        a, b = sign(me - 1)
        tl.store(out + me, a + b)

    out = torch.full((8,), 99.0, device=device)
    kernel[(8,)](out)
    assert out.tolist() == [-1, 1, 12, 13, 3.5, 99, 99, 5]


def test_loops_swap_what_they_carry(device):
    @tw.jit
    def kernel(out, n, last):
        a, b, steps = tl.zeros((4,), tl.int32), tl.arange(0, 4), 0
        for _ in range(n, 0, -1):
            a, b = b, a + b
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        for _ in range(last - 3, last, 2):  # the index would overflow after the last iteration
            steps += 100
        tl.store(out + tl.arange(0, 4), a * 1000 + steps)

    out = torch.zeros(4, dtype=torch.int32, device=device)
    kernel[(1,)](out, 6, 2**31 - 2)
    assert out.tolist() == [208, 8208, 16208, 24208]
    kernel[(1,)](out, 1, 9)  # an argument of 1 is a constant, until a loop changes it
    assert out.tolist() == [200, 1200, 2200, 3200]


class Window(NamedTuple):
    base: object
    stride: object


def test_constants_tuples_and_none(device):
    @tw.jit
    def kernel(out, bias, window, MODE: tl.constexpr, SIZES: tl.constexpr = (1, 2)):
        total: tl.constexpr = SIZES[0] + SIZES[1] + len(SIZES)
        values = [tl.load(window.base + k * window.stride) for k in range(2)]
        if MODE == "nonsense":
            tl.no_such_function(values)
        if bias is not None and MODE in ("add", "both"):
            values = values[0] + tl.load(bias), values[1]
        tl.store(out, max(values[0], values[1], 0) * total)

    x, out = torch.tensor([1.0, 2, 3], device=device), torch.zeros(1, device=device)
    kernel[(1,)](out, None, Window(x, 2), "add")
    assert out.item() == 15
    kernel[(1,)](out, x[2:], Window(x, 1), "add")
    assert out.item() == 20
