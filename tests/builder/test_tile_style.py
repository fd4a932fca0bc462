import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import Constexpr, DType, In, InOut, Out, Scalar, Tile, tl
from tilewright.tolerances import assert_close

F32 = DType.F32


def random(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


@tw.jit_kernel
def rmsnorm(x: In[Tile[6, 48]], w: In[Tile[1, 48]], out: Out[Tile[6, 48]], eps: Scalar[F32] = 1e-6):
    scale = tl.rsqrt(tl.add(tl.rowmean(tl.mul(x, x)), eps))
    tl.store(out, tl.colmul(tl.rowmul(x, scale), w))


def test_parameters_stand_for_their_contents(device):
    x, w = random(6, 48, device=device).half(), random(48, device=device).half()
    out = torch.zeros_like(x)
    rmsnorm(x, w, out, eps=2)
    assert_close(out, x.float() * (x.float().square().mean(1, True) + 2).rsqrt() * w)
    assert "rsqrt" in {op.name for op in rmsnorm.trace().walk()}


def test_matmul_loops_helpers_and_constexprs(device):
    @tw.jit
    def softmax(x):
        powers = tl.exp(tl.sub(x, tl.rowmax(x)))
        return tl.div(powers, tl.rowsum(powers))

    @tw.jit_kernel
    def attend(
        q: In[Tile["N", 16, F32]],  # noqa: F821
        k: "In[Tile[16, 16, F32]]",
        o: InOut[Tile["N", 16, F32]],  # noqa: F821
        N: Constexpr[int],
    ):
        total = tl.alloc((N, 16), DType.F32, tw.Location.UB)
        for _ in range(2):
            total = tl.matmul(softmax(q), tl.load(k), total)
        q += tl.constant(1.0, F32)
        tl.store(o, o + total * q)

    for n in (16, 32):
        q, k, o = (
            random(n, 16, device=device),
            random(16, 16, device=device).T,
            torch.ones(n, 16, device=device),
        )
        attend(q, k, o, N=n)
        assert_close(o, 1 + 2 * (q.double().softmax(1) @ k.double()) * (q + 1))


def test_activations_and_column_operations_on_half_floats(device):
    @tw.jit_kernel
    def mixed(x: In[Tile[4, 8]], out: Out[Tile[4, 8, F32]]):
        total = tl.relu(x).to(F32) + tl.gelu(x) + tl.silu(x) + tl.neg(tl.exp(x)) + tl.max(x, tl.tanh(x))
        tl.store(out, tl.coladd(total, tl.colsum(x) * tl.colmax(x)), mask=x > -1)

    x, out = random(4, 8, device=device).half(), torch.zeros(4, 8, device=device)
    mixed(x, out)
    x, functions = x.float(), torch.nn.functional
    total = x.relu() + functions.gelu(x) + functions.silu(x) - x.exp() + x.maximum(x.tanh())
    assert_close(out.half(), (total + x.sum(0) * x.amax(0)) * (x > -1))


SCALE = 2.0


def test_an_edited_global_is_noticed(monkeypatch):
    @tw.jit_kernel
    def scale(x: InOut[Tile[1, 4, F32]]):
        tl.store(x, x * SCALE)

    x = np.ones(4, np.float32)
    with tw.target("cpu_sim"):
        scale(x)
        monkeypatch.setitem(globals(), "SCALE", 5.0)
        scale(x)
    assert (x == 10).all()


def writes_input(x: In[Tile[4, 4]], y: Out[Tile[4, 4]]):
    tl.store(x, 1.0)


def reads_output(x: In[Tile[4, 4]], y: Out[Tile[4, 4]]):
    tl.store(y, tl.add(y, x))


def wrong_shape(x: In[Tile[4, 8]], y: Out[Tile[4, 4]]):
    tl.store(y, tl.matmul(x, x))


def offset(x: In[Tile[4, 4]], y: Out[Tile[4, 4]]):
    tl.store(y, tl.load(x, offset=(1, 0)))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (writes_input, "'x' is In, so it cannot be written"),
        (reads_output, "'y' is Out, so it cannot be read"),
        (wrong_shape, "shapes don't chain"),
        (offset, "bind a slice"),
    ],
)
def test_mistakes_name_their_line(fn, message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        tw.jit_kernel(fn).trace()
    assert caught.value.line == fn.__code__.co_firstlineno + 1


def test_wrong_annotations_and_views_are_refused():
    def bare(x: In[Tile[4, 4]], n):
        pass

    with pytest.raises(tw.CompileError, match="parameter 'n'"):
        tw.jit_kernel(bare)
    x = np.zeros((6, 48), np.float16)
    with pytest.raises(ValueError, match="shape mismatch for 'x'"):
        rmsnorm(x[:5], x[0], x)
