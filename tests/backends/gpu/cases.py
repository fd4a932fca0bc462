"""Small launches that together reach every spelling of the Triton printer."""

from dataclasses import dataclass, field

import numpy as np
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice
from tilewright.tolerances import assert_close


@dataclass
class Case:
    kernel: object
    arguments: tuple
    grid: tuple = (1,)
    options: dict = field(default_factory=dict)
    interpretable: bool = True  # Triton's interpreter has no libdevice, and gets bf16 and fp8 wrong

    def run(self, target, device="cpu"):
        copies = [x.clone().to(device) if torch.is_tensor(x) else x for x in self.arguments]
        with tw.target(target):
            self.kernel[self.grid](*copies, **self.options)
        return [x for x in copies if torch.is_tensor(x)]

    def check(self, target, device="cpu"):
        for ours, expected in zip(self.run(target, device), self.run("cpu_sim")):
            assert_close(ours, expected)


CASES = {}


def case(*arguments, **settings):
    def register(kernel):
        name = kernel.name + "_again" * sum(c.kernel is kernel for c in CASES.values())
        CASES[name] = Case(kernel, arguments, **settings)
        return kernel

    return register


def floats(*shape, dtype=torch.float32):
    return torch.from_numpy(np.random.default_rng(sum(shape)).standard_normal(shape)).to(dtype)


def ints(*shape, dtype=torch.int32):
    return torch.from_numpy(np.random.default_rng(sum(shape)).integers(-40, 40, shape)).to(dtype)


@tw.jit
def store_rows(out, rows):
    for k in tl.static_range(len(rows)):
        flat = tl.ravel(rows[k])
        tl.store(out + k * 64 + tl.arange(0, flat.shape[0]), flat)


EDGES = torch.tensor([[-7, 7, 5, -(2**31), 1, -1, 2**31 - 1, 9], [2, -2, 0, -1, 32, 40, 3, -5]])


@case(EDGES.int(), ints(12, 64))
@case(EDGES, ints(12, 64, dtype=torch.int64))
@case(EDGES.to(torch.int8), ints(12, 64, dtype=torch.int8))
@case(EDGES.to(torch.uint8), ints(12, 64, dtype=torch.uint8))
@tw.jit
def integer_edges(x, out):
    a, b = tl.load(x + tl.arange(0, 8)), tl.load(x + 8 + tl.arange(0, 8))
    store_rows(
        out, (a // b, a % b, a << b, a >> b, a * b - (a - b), tl.abs(a), ~a & b | a ^ 5, tl.minimum(a, b))
    )


@case(
    torch.tensor([1e30, -1e30, torch.nan, -0.7, 200.9, -129.0, 2.0**31, 3e9]), ints(6, 64, dtype=torch.int64)
)
@tw.jit
def saturating_casts(x, out):
    a = tl.load(x + tl.arange(0, 8))
    store_rows(
        out, (a.to(tl.int8), a.to(tl.uint8), a.to(tl.int32), a.to(tl.uint32), a.to(tl.int64), a.to(tl.int1))
    )


@case(ints(384, dtype=torch.int16), ints(5, 384, dtype=torch.int16))
@case(ints(384, dtype=torch.uint8), ints(5, 384, dtype=torch.uint8))
@tw.jit
def short_integers(x, out):
    i = tl.arange(0, 384)
    a = tl.load(x + i)
    rows = (
        a + a * a,
        tl.maximum(a, 3) - 1,
        tl.abs(a) // 3,
        a.to(tl.int32) + 1,
        tl.minimum(a.to(tl.int64), 7),
    )
    for k in tl.static_range(5):
        tl.store(out + k * 384 + i, rows[k])


@case(floats(2, 24), floats(12, 64), 0.3, True)
@case(floats(2, 24, dtype=torch.float64), floats(12, 64, dtype=torch.float64), 0.3, False)
@tw.jit
def float_maths(x, out, factor, flag):
    a, b = tl.load(x + tl.arange(0, 24)), tl.abs(tl.load(x + 24 + tl.arange(0, 24))) + 0.5
    chosen = tl.where(flag & (a > 0), a * factor, -b)
    rounded = tl.floor(a) + tl.ceil(b)
    store_rows(
        out,
        (tl.exp(a), tl.log(b), tl.rsqrt(b), tl.sin(a), tl.erf(a), tl.fma(a, b, a), a / b, chosen, rounded),
    )


@case(floats(16), floats(8, 64), interpretable=False)
@tw.jit
def library_maths(x, out):
    a = tl.load(x + tl.arange(0, 16))
    b = tl.abs(a) + 0.5
    store_rows(
        out, (tl.tanh(a), libdevice.pow(b, a), libdevice.log1p(b), libdevice.rint(a), a % b, tl.div_rn(a, b))
    )


@case(floats(2, 16, dtype=torch.float16), floats(8, 64, dtype=torch.float16))
@case(floats(2, 16, dtype=torch.bfloat16), floats(8, 64, dtype=torch.bfloat16), interpretable=False)
@tw.jit
def narrow_floats(x, out):
    a, b = tl.load(x + tl.arange(0, 16)), tl.load(x + 16 + tl.arange(0, 16))
    store_rows(
        out, (a * b + 0.1, tl.maximum(a, b), tl.where(a < b, a, 0.25), tl.cumsum(a, 0), a.to(tl.int16))
    )


@case(floats(16), floats(2, 64), interpretable=False)
@tw.jit
def fp8_round_trip(x, out):
    a = tl.load(x + tl.arange(0, 16))
    store_rows(out, (a.to(tl.float8e4nv).to(tl.float32), a.to(tl.float8e5).to(tl.float32)))


@tw.jit
def add_and_multiply(a, b, c, d):
    return a + c, b * d


@case(ints(5, 6), ints(12, 64), 5, 6)
@case(ints(4, 8), ints(12, 64), 4, 8)
@case(floats(3, 7), floats(12, 64), 3, 7)
@tw.jit
def along_axes(x, out, M: tl.constexpr, N: tl.constexpr):
    a = tl.load(x + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]) - 1
    sums, products = tl.reduce((a, a), 0, add_and_multiply)
    _, running = tl.associative_scan((a, a), 0, add_and_multiply)
    store_rows(out, (tl.sum(a, 0), tl.max(a, 1), tl.min(a, 0), tl.argmax(a, 1), tl.cumsum(a, 1), tl.sort(a)))
    store_rows(out + 6 * 64, (sums, products, running))


@case(ints(24), ints(8, 64), 6)
@case(ints(32), ints(8, 64), 8)
@tw.jit
def rearranging(x, out, N: tl.constexpr):
    a = tl.load(x + tl.arange(0, 4 * N))
    grid = tl.reshape(a, [N, 4])
    even, odd = tl.split(tl.reshape(a, [2 * N, 2]))
    taken = tl.gather(a, a, 0)
    store_rows(out, (tl.trans(grid), tl.join(odd, even), taken, tl.histogram(a, 32), tl.xor_sum(grid, 1)))


@case(floats(2, 32, 32), floats(32, 32), 32, 32, 32)
@case(floats(2, 32, 32, dtype=torch.float16), floats(32, 32), 20, 24, 3)
@case(floats(2, 32, 32, dtype=torch.bfloat16), floats(32, 32), 1, 8, 24, interpretable=False)
@case(ints(2, 32, 32, dtype=torch.int8), ints(32, 32), 16, 16, 8)
@tw.jit
def product(x, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    a, b = tl.load(x + m * 32 + k[None, :]), tl.load(x + 1024 + k[:, None] * 32 + n)
    tl.store(
        out + m * 32 + n, tl.dot(a, b, tl.load(out + m * 32 + n), "tf32x3", out_dtype=out.dtype.element_ty)
    )


@case(ints(3, 4), 9, 2, grid=(3,))
@case(ints(3, 4), 9, 0, grid=(3,))
@tw.jit
def control_flow(out, n, step):
    own = out + 4 * tl.program_id(0)
    a, b = 0, 0
    for i in range(0, n, step):
        a, b = b, a + i
    for i in range(n, 0, -3):
        a += i
    tl.store(own, a)
    if tl.program_id(0) == 1:
        return
    tl.store(own + 1, b)
    while tl.load(own + 1) < 50:
        tl.store(own + 1, tl.load(own + 1) + 7)
    tl.store(own + 2, b if b > 3 else tl.num_programs(0))


@case(ints(6, 8), floats(8), grid=(5,))
@tw.jit
def atomics(x, y):
    i, pid = tl.arange(0, 6), tl.program_id(0)
    tl.atomic_add(x + i, i + pid, mask=i < 5)
    tl.atomic_max(x + 8 + i, i * pid)
    tl.atomic_xor(x + 16 + i, i << pid)
    tl.atomic_min(y + i, -0.1 * pid)
    old = tl.atomic_xchg(x + 24 + pid, pid)
    tl.store(x + 32 + pid, tl.atomic_cas(x + 40 + pid, tl.load(x + 32 + pid), old))


@case(ints(4100), grid=(1,), options={"num_warps": 8})
@tw.jit
def overlapping_accesses(x):
    i = tl.arange(0, 4096)
    for _ in range(3):
        tl.store(x + i + 1, tl.load(x + i) + 1)
    tl.store(x + i, tl.load(x + 4095 - i))


@case(floats(70), floats(70), 70, grid=(3,))
@tw.jit
def awkward_names(range, tl_, lambda_):
    triton = tl.multiple_of(tl.program_id(0) * 32, 32) + tl.arange(0, 32)
    größe = tl.load(range + triton, triton < lambda_, float("-inf"), eviction_policy="evict_last")
    tl.store(tl_ + triton, größe, triton < lambda_)
