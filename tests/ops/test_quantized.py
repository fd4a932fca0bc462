import numpy as np
import pytest
import torch

import tilewright as tw
from tests.ops.test_linear import expected, operands
from tilewright.ops.arrays import layout_of
from tilewright.ops.dense import tilings
from tilewright.ops.dense.quantized import _GpuWeight
from tilewright.tolerances import assert_close


def relative_error(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize(
    ("kind", "group", "dtype", "loss"),
    [("int8", 32, torch.float32, 0.0055), ("int4", 16, torch.bfloat16, 0.078)],
)
def test_products_are_within_the_stated_error(device, kind, group, dtype, loss):
    x, weight, bias = operands(70, 100, 200, dtype, device)
    weight[3] = 0
    packed = tw.ops.quantize(weight, kind, group)
    values = packed.dequantize()
    assert values.dtype == dtype and not values[3].any() and relative_error(values, weight) < loss
    # Each input is off by at most half a step of its group's scale.
    gains = 1 if packed._gains is None else packed._gains
    groups = torch.nn.functional.pad(x.double().abs() * gains, (0, -200 % group)).view(70, -1, group)
    steps = (groups.amax(2) / 254).repeat_interleave(group, 1)[:, :200] / gains
    for m in (70, 7, 1, 0):
        found, wanted = tw.ops.linear(x[:m], packed, bias), expected(x[:m], values, bias)
        bound = steps[:m] @ values.double().abs().T + (0.02 if dtype.itemsize == 2 else 1e-6)
        assert ((found - wanted).abs() <= bound).all()
        assert not m or relative_error(found, wanted) < 0.01


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "group", "dtype"),
    [
        ("int4", 32, torch.bfloat16),
        ("int4", 16, torch.float16),
        ("int4", 256, torch.bfloat16),
        ("int8", 32, torch.bfloat16),
        ("int8", 128, torch.float32),
    ],
)
def test_the_gpu_s_layout_and_kernels(device, kind, group, dtype, monkeypatch):
    """With no GPU, on the interpreter."""
    shapes = [(1, 70, 300), (3, 32, 512), (1, 16, 6144), (19, 16, 1024)]
    if device == "cpu":
        monkeypatch.setattr(tilings, "card_of", lambda _: (132, True))
    else:
        shapes += [(1, 8192, 4096), (9, 256, 8192), (100, 256, 2048), (300, 200, 1101)]
    with tw.target("cpu_sim" if device == "cpu" else "cuda"):
        for m, n, k in shapes:
            x, weight, bias = operands(m, n, k, dtype, device)
            packed = _GpuWeight.of(weight, layout_of("weight", weight), kind, group)
            found, values = tw.ops.linear(x, packed, bias), packed.dequantize()
            assert relative_error(values, weight) < (0.12 if kind == "int4" else 0.008)
            assert_close(found, expected(x, values, bias))


def test_an_input_with_large_weights_costs_the_others_little():
    _, weight, _ = operands(1, 100, 64, torch.float32)
    weight[:, ::32] *= 20
    values = tw.ops.quantize(weight, "int4").dequantize()
    assert relative_error(values[:, 1:32], weight[:, 1:32]) < 0.1


def test_extremes_and_nan():
    x, weight, _ = (t.numpy() for t in operands(3, 4, 64, torch.float32))
    weight *= np.array([[1e-30], [1e30], [1], [1]], np.float32)
    weight[2, 5], x[1, 40] = np.nan, np.inf
    packed = tw.ops.quantize(weight, "int8")
    assert (abs(packed.dequantize() - weight).max(1) < 0.01 * abs(weight).max(1))[:2].all()
    assert np.array_equal(np.isnan(tw.ops.linear(x, packed)), [[0, 0, 1, 0], [1, 1, 1, 1], [0, 0, 1, 0]])


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_float16_s_largest_weights_stay_finite(kind):
    weight = (operands(1, 16, 256, torch.float32)[1] * 5e5).clamp(-65504, 65504).half()
    with tw.target("cpu_sim"):
        values = _GpuWeight.of(weight, layout_of("weight", weight), kind, 32).dequantize()
    for found in (values, tw.ops.quantize(weight, kind).dequantize()):
        assert relative_error(found, weight) < (0.13 if kind == "int4" else 0.01)


def test_refusals():
    weight = np.ones((4, 32), np.float32)
    for call, cause in [
        (lambda: tw.ops.quantize(weight, "nf4"), "'int8' or 'int4'"),
        (lambda: tw.ops.quantize(weight, "int4", 24), "group_size must be one of"),
        (lambda: tw.ops.quantize(weight[0], "int4"), r"\[outputs, inputs\]"),
        (lambda: tw.ops.linear(weight[:, :31], tw.ops.quantize(weight, "int8")), "32 inputs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
