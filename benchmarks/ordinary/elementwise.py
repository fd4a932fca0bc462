"""One result for each element: arithmetic, libdevice, casts and random numbers."""

import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from benchmarks.ordinary.cases import Case, block, case, flat, twice
from tilewright.language.extra import libdevice

N = 500_000


@tw.jit
def mapped(out, n, x, FUNCTION: tl.constexpr):
    i = block(1024)
    tl.store(out + i, FUNCTION(tl.load(x + i, mask=i < n)), mask=i < n)


@tw.jit
def computed(out, n, x, y, NAME: tl.constexpr):
    i = block(1024)
    a, b = tl.load(x + i, mask=i < n), tl.load(y + i, mask=i < n)
    if NAME == "add":
        result = a + b
    elif NAME == "pow" or NAME == "atan2":
        result = getattr(libdevice, NAME)(a, b)
    else:
        result = getattr(libdevice, NAME)(a)
    tl.store(out + i, result, mask=i < n)


def like_torch(name, *inputs, within=1e-6):
    out, other = twice(N, dtype=inputs[0].dtype)
    launch, theirs = flat(computed, out, inputs[0], inputs[-1], name), getattr(torch, name)
    return Case(launch, out, lambda: theirs(*inputs), lambda: theirs(*inputs, out=other), within=within)


@case
def add():
    return like_torch("add", randn(N), randn(N))


@case
def add_int64():
    return like_torch("add", *torch.randint(2**40, (2, N)))


@case
def sine():
    return like_torch("sin", randn(N) * 10)


@case
def log1p():
    return like_torch("log1p", torch.rand(N))


@case
def power():
    return like_torch("pow", torch.rand(N) + 0.5, randn(N))


@case
def atan2():
    return like_torch("atan2", randn(N), randn(N))


@case
def exp_float64():
    return like_torch("exp", randn(N).double(), within=1e-15)


@tw.jit
def exact_gelu(x):
    wide = x.to(tl.float32)
    return wide * 0.5 * (1.0 + tl.erf(wide * 0.7071067811865475))


@tw.jit
def tanh_gelu(x):
    wide = x.to(tl.float32)
    return 0.5 * wide * (1 + libdevice.tanh(0.7978845608 * (wide + 0.044715 * wide * wide * wide)))


@case
def gelu_by_erf():
    x, out = randn(N), torch.empty(N)
    return Case(flat(mapped, out, x, exact_gelu), out, lambda: F.gelu(x), within=1e-6)


@case
def gelu_by_tanh_bfloat16():
    x, out = randn(2, N).bfloat16()
    return Case(flat(mapped, out, x, tanh_gelu), out, lambda: F.gelu(x, approximate="tanh"), within=1e-2)


@tw.jit
def same(x):
    return x


def conversion(source, target):
    x, (out, other) = (randn(N) * 20).to(source), twice(N, dtype=target)
    return Case(flat(mapped, out, x, same), out, lambda: x.to(target), lambda: other.copy_(x))


@case
def to_float8():
    return conversion(torch.float16, torch.float8_e4m3fn)


@case
def from_float8():
    return conversion(torch.float8_e5m2, torch.float32)


@tw.jit
def chosen(out, n, flags, x):
    i = block(1024)
    flag = tl.load(flags + i, mask=i < n)
    tl.store(out + i, tl.load(x + i, mask=(i < n) & ~flag, other=-1.0), mask=i < n)


@case
def masked_fill_by_a_load_mask():
    flags, x, (out, other), fill = randn(N) > 0, randn(N), twice(N), torch.tensor(-1.0)
    spellings = lambda: x.masked_fill(flags, -1), lambda: torch.where(flags, fill, x, out=other)
    return Case(flat(chosen, out, flags, x), out, *spellings)


@tw.jit
def seeded_dropout(out, n, x, keep, seed):
    i = block(1024)
    tl.store(out + i, tl.where(tl.rand(seed, i) < keep, tl.load(x + i, mask=i < n) / keep, 0), mask=i < n)


@case
def dropout():
    x, out = torch.rand(2, N) + 1
    spellings = lambda: F.dropout(x, 0.25), lambda: torch.rand(N).lt_(0.75).mul_(x).div_(0.75)
    is_fair = lambda y: (
        abs((y == 0).double().mean() - 0.25) < 0.01 and (y * (y - x / 0.75)).abs().max() < 1e-5
    )
    return Case(
        flat(seeded_dropout, out, x, 0.75, 7), out, *spellings, within=lambda *both: all(map(is_fair, both))
    )


@tw.jit
def noise(out, n, seed):
    i = block(1024)
    tl.store(out + i, tl.randn(seed, i), mask=i < n)


@case
def normal_noise():
    out, other = twice(N)
    is_normal = lambda y: abs(y.mean()) < 0.01 and abs(y.std() - 1) < 0.01
    return Case(
        flat(noise, out, 7),
        out,
        lambda: randn(N),
        other.normal_,
        within=lambda *both: all(map(is_normal, both)),
    )


@tw.jit
def rotate_halves(out, x, frequencies, HALF: tl.constexpr):
    token, k = tl.program_id(0), tl.arange(0, HALF)
    turn, at = token * tl.load(frequencies + k), token * 2 * HALF + k
    low, high = tl.load(x + at), tl.load(x + at + HALF)
    tl.store(out + at, low * tl.cos(turn) - high * tl.sin(turn))
    tl.store(out + at + HALF, high * tl.cos(turn) + low * tl.sin(turn))


@case
def rotary_with_its_angles():
    (x, out), frequencies, tokens = randn(2, 4000, 128), torch.logspace(0, -4, 64), torch.arange(4000.0)

    def plain():
        turn, (low, high) = tokens[:, None] * frequencies, x.chunk(2, 1)
        cos, sin = turn.cos(), turn.sin()
        return torch.cat(
            [torch.addcmul(low * cos, high, sin, value=-1), torch.addcmul(high * cos, low, sin)], 1
        )

    return Case(lambda: rotate_halves[(4000,)](out, x, frequencies, 64), out, plain, within=1e-5)


@tw.jit
def gate(out, x, width):
    row, k = tl.program_id(0).to(tl.int64), block(1024, 1)
    a = tl.load(x + row * 2 * width + k, mask=k < width).to(tl.float32)
    b = tl.load(x + row * 2 * width + width + k, mask=k < width)
    tl.store(out + row * width + k, (a * tl.sigmoid(a)).to(b.dtype) * b, mask=k < width)


@case
def silu_and_mul_float16():
    x, out = randn(200, 2 * 2816).half(), torch.empty(200, 2816).half()
    plain = lambda: F.silu(x[:, :2816]).mul_(x[:, 2816:])
    return Case(lambda: gate[(200, 3)](out, x, 2816), out, plain, within=2e-3)


@tw.jit
def one_each(out, x, y, n):
    i = tl.program_id(0)
    if i < n:
        tl.store(out + i, tl.load(x + i) * tl.load(y + i))


@case
def a_program_for_each_element():
    x, y, out, other = randn(4, N)
    return Case(lambda: one_each[(N,)](out, x, y, N), out, lambda: x * y, lambda: torch.mul(x, y, out=other))
