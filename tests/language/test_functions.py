"""Each function of the language beside its meaning in torch."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice
from tilewright.tolerances import assert_close


@tw.jit
def applied(x, out, FN: tl.constexpr):
    """Applies FN to a 4 x 16 tile, and stores all that it returns one after another."""
    results = FN(tl.load(x + tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)))
    for result in results:
        tl.store(out + tl.arange(0, result.numel), tl.reshape(result, (result.numel,)))
        out += result.numel


@pytest.fixture
def check(device):
    def run(fn, x, *expected):
        out = torch.zeros(sum(e.numel() for e in expected), dtype=x.dtype, device=device)
        applied[(1,)](x.to(device), out, tw.jit(fn))
        for actual, wanted in zip(out.split([e.numel() for e in expected]), expected):
            assert_close(actual, wanted.flatten())

    return run


X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
I = torch.randint(-9, 9, (4, 16), generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def test_maths(check):
    def fn(x):
        p = tl.abs(x) + 0.1
        plain = (
            tl.exp2(x),
            tl.log2(p),
            tl.cos(x),
            tl.erf(x),
            tl.tanh(x),
            tl.ceil(x),
            tl.fma(x, x, 2.0),
            tl.clamp(x, -0.5, 1.0),
        )
        return (
            *plain,
            libdevice.pow(p, x),
            libdevice.log1p(p),
            libdevice.rcp_rn(p),
            libdevice.round(x * 4),
            x % 0.7,
        )

    p = X.abs() + 0.1
    plain = X.exp2(), p.log2(), X.cos(), X.erf(), X.tanh(), X.ceil(), X * X + 2, X.clamp(-0.5, 1)
    check(fn, X, *plain, p**X, p.log1p(), 1 / p, (X * 4).round(), X.fmod(0.7))


def test_shapes(check):
    def fn(x):
        even, odd = tl.split(x.reshape(4, 8, 2))
        moved = tl.permute(x.reshape(2, 2, 16), (2, 0, 1)), tl.gather(x, tl.abs(x), 1), tl.flip(x, 0)
        return (
            *moved,
            tl.interleave(odd, even),
            tl.cat(tl.sum(x, 0), tl.max(x, 0)),
            tl.expand_dims(x, -1) + tl.arange(0, 2),
        )

    moved = I.reshape(2, 2, 16).permute(2, 0, 1), I.gather(1, I.abs().long()), I.flip(0)
    check(
        fn,
        I,
        *moved,
        I.reshape(4, 8, 2).flip(2),
        torch.cat([I.sum(0), I.amax(0)]),
        I[..., None] + torch.arange(2),
    )


@tw.jit
def chained(a, b, c, d):
    return a * c, b * c + d


@tw.jit
def first_largest(a, i, b, j):
    if b > a or (b == a and j < i):
        a, i = b, j
    return a, i


def test_reductions_and_scans(check):
    def fn(x):
        columns = tl.broadcast_to(tl.arange(0, 16), x.shape)
        own = tl.associative_scan((x % 2, x), 1, chained)[1], tl.reduce((x, columns), 1, first_largest)[1]
        ordered = tl.sort(x, descending=True), tl.topk(x, 4), tl.histogram(tl.abs(x).ravel(), 16)
        return (
            *own,
            *ordered,
            tl.argmin(x, 0),
            tl.cumsum(x, 1, reverse=True),
            tl.cumprod(x, 0),
            tl.xor_sum(x, 1),
        )

    recurrence = I.clone()
    for k in range(1, 16):
        recurrence[:, k] += recurrence[:, k - 1] * I[:, k].fmod(2)
    ordered = I.sort(descending=True)[0], I.topk(4)[0], I.abs().flatten().bincount(minlength=16)
    parity = torch.from_numpy(np.bitwise_xor.reduce(I.numpy(), 1))
    check(
        fn,
        I,
        recurrence,
        I.argmax(1),
        *ordered,
        I.argmin(0),
        I.flip(1).cumsum(1).flip(1),
        I.cumprod(0),
        parity,
    )


def test_bit_counts(check):
    def fn(x):
        return libdevice.popc(x), libdevice.clz(x), libdevice.ffs(x), tl.umulhi(x, 1 << 30)

    bits = [n % 2**32 for n in I.flatten().tolist()]
    rules = [int.bit_count, lambda n: 32 - n.bit_length(), lambda n: (n & -n).bit_length(), lambda n: n >> 2]
    check(fn, I, *(torch.tensor([rule(n) for n in bits]) for rule in rules))


def test_random_numbers(device):
    @tw.jit
    def draw(words, reals):
        at = tl.arange(0, 4096)
        for k in tl.static_range(4):
            tl.store(words + k, tl.randint4x(0, 0)[k])
        tl.store(reals + at, tl.rand(7, at))
        tl.store(reals + 4096 + at, tl.randn(7, at))

    words, reals = torch.zeros(4, dtype=torch.int64, device=device), torch.zeros(2, 4096, device=device)
    draw[(1,)](words, reals)
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Philox 4x32-10 of all zeros
    assert 0 <= reals[0].min() < reals[0].max() < 1 and abs(reals[0].mean() - 0.5) < 0.02
    assert abs(reals[1].mean()) < 0.06 and abs(reals[1].std() - 1) < 0.05


def test_atomics(device):
    @tw.jit
    def update(reals, halves, whole, tickets):
        me, at = tl.program_id(0), tl.arange(0, 8) % 2
        tl.atomic_add(reals + at, 0.5, mask=tl.arange(0, 8) < 7)
        tl.atomic_max(reals + 2, -3.0 - me)
        tl.atomic_add(halves + at, 0.25)
        tl.atomic_or(whole, 1 << me)
        tl.atomic_and(whole + 1, ~(1 << me))
        tl.store(
            tickets + tl.atomic_add(whole + 2, 1),
            tl.atomic_cas(whole + 3, 0, 9) + tl.atomic_xchg(whole + 4, 1),
        )

    reals, halves = torch.tensor([0.0, 0, -99], device=device), torch.zeros(2, device=device).half()
    whole, tickets = torch.tensor([0, -1, 0, 0, 0], device=device).int(), torch.zeros(20, device=device).int()
    update[(20,)](reals, halves, whole, tickets)
    assert reals.tolist() == [40, 30, -3] and halves.tolist() == [20, 20]
    assert whole.tolist() == [2**20 - 1, -(2**20), 20, 9, 1] and tickets.sum() == 19 * 10


def test_block_pointers_and_descriptors(device):
    @tw.jit
    def transpose(x, out, m, n):
        window = tl.make_block_ptr(x, (m, n), (n, 1), (0, 0), (8, 16), (1, 0))
        target = tl.make_tensor_descriptor(out, (n + 1, m), (m, 1), (16, 8))
        for row in range(0, m, 8):
            target.store([0, row], tl.load(window, boundary_check=(0, 1), padding_option="nan").T)
            window = tl.advance(window, (8, 0))

    x, out = torch.randn(19, 11, device=device), torch.zeros(13, 19, device=device)
    transpose[(1,)](x, out, 19, 11)
    assert torch.equal(out[:11], x.T) and out[11].isnan().all() and not out[12].any()


def test_a_table_of_pointers(device):
    @tw.jit
    def first_of_each(table, out):
        at = tl.arange(0, 2)
        tl.store(out + at, tl.load(tl.load(table + at).to(tl.pointer_type(tl.float32))))

    sources, out = [torch.full((3,), v, device=device) for v in (4.0, 5.0)], torch.zeros(2, device=device)
    first_of_each[(1,)](torch.tensor([x.data_ptr() for x in sources], device=device), out)
    assert out.tolist() == [4, 5]


@tw.jit
def converted(x, out, n):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + at, tl.load(x + at, mask=at < n), mask=at < n)
    if tl.program_id(0) == 0:  # scalars take another path on the CPU
        for k in range(0, n, 61):
            tl.store(out + n + k // 61, tl.load(x + k))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_narrow_float_converts_exactly(device, dtype):
    def convert(x, to):
        out = torch.zeros(len(x) + tw.cdiv(len(x), 61), device=device).to(to)
        converted[(tw.cdiv(len(x), 4096),)](x.to(device), out, len(x))
        np.testing.assert_array_equal(out[len(x) :].cpu().float(), out[: len(x)].cpu().float()[::61])
        return out[: len(x)].cpu().float().numpy()

    codes = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)
    codes = codes[~codes.float().isinf()] if dtype.itemsize == 1 else codes
    np.testing.assert_array_equal(convert(codes, torch.float32), codes.float())
    finite = codes.float()[codes.float().isfinite()].double().unique()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    near = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([math.nan, 3.4e38, -1e-44])]
    )
    limit = float(finite.max()) if dtype.itemsize == 1 else math.inf
    with np.errstate(all="ignore"):
        expected = near.clamp(-limit, limit).numpy().astype(getattr(ml_dtypes, str(dtype)[6:], np.float16))
    np.testing.assert_array_equal(convert(near, dtype), expected.astype(np.float32))
