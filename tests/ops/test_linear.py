import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops.dense import linear, tilings
from tilewright.tolerances import assert_close


def operands(m, n, k, dtype, device="cpu", stored=None):
    values = torch.Generator().manual_seed(m)
    x, weight, bias = (torch.randn(shape, generator=values) for shape in ((m, k), (n, k), (n,)))
    return x.to(device, dtype), (weight / k**0.5).to(device, stored or dtype), bias.to(device, dtype)


def expected(x, weight, bias=0):
    return (x.double() @ weight.double().T + bias).to(x.dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("n", "k", "dtype", "stored"),
    [(100, 72, torch.float32, None), (96, 2304, torch.bfloat16, None), (33, 5, torch.float32, torch.float16)],
)
def test_any_number_of_rows(device, n, k, dtype, stored):
    for m in (0, 1, 7, 40, 130):
        x, weight, bias = operands(m, n, k, dtype, device, stored)
        assert_close(tw.ops.linear(x, weight, bias), expected(x, weight, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 50, 128])
def test_split_products_follow_one_another_and_take_any_view(m):
    x, weight, bias = operands(m, 4096, 4096, torch.bfloat16, "cuda")
    first = tw.ops.linear(x, weight, bias)
    assert_close(tw.ops.linear(first, weight), expected(first, weight))
    assert_close(first, expected(x, weight, bias))
    x, weight = x[:, 1:-63], weight[:1000, 1:-63]  # which the copy engine cannot take
    assert_close(tw.ops.linear(x, weight), expected(x, weight))


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 10, 300), (1, 5, 20000), (3, 70, 100), (130, 40, 48), (3, 80, 2048), (70, 48, 2048)]
)
def test_the_gpu_s_tilings_on_the_interpreter(m, n, k, monkeypatch):
    monkeypatch.setattr(tilings, "on_cpu", lambda m, n, k: tilings.on_gpu(m, n, k, 2, 132, True))
    linear._plan.cache_clear()
    x, weight, _ = operands(m, n, k, torch.float16)
    with tw.target("cpu_sim"):
        assert_close(tw.ops.linear(x, weight), expected(x, weight))
    linear._plan.cache_clear()


def test_views_and_leading_axes():
    x, weight, bias = (t.numpy() for t in operands(12, 20, 16, torch.float64))
    out = np.zeros((3, 4, 40))
    with tw.target("cpu_sim"):
        tw.ops.linear(x.reshape(3, 4, 16)[..., ::-1], np.asfortranarray(weight), bias[::-1], out[..., ::2])
        assert_close(tw.ops.linear(x[0], weight), weight @ x[0])
    assert_close(out[..., ::2].reshape(12, 20), x[:, ::-1] @ weight.T + bias[::-1])
    assert not out[..., 1::2].any()


def test_bad_arguments():
    x, weight, bias = operands(4, 8, 8, torch.float32)
    for arguments, error, message in [
        ((x[:, :7], weight), ValueError, "must end in the weight's 8 inputs"),
        ((x, weight[0]), ValueError, "weight must be"),
        ((x, weight, bias[:3]), ValueError, "bias must have the shape"),
        ((x.half(), weight), TypeError, "weight is float32, but x is float16"),
        ((x, weight, None, x), ValueError, "out overlaps x"),
        ((x.view(2, 2, 8).transpose(0, 1), weight), ValueError, "evenly spaced"),
    ]:
        with pytest.raises(error, match=message):
            tw.ops.linear(*arguments)
