import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.ops import add_rms_norm, rms_norm, rope, softmax, write_kv
from tilewright.tolerances import assert_close

VIEWS = {
    "plain": (torch.float32, lambda make: make(5, 576)),
    "short rows": (torch.bfloat16, lambda make: make(3, 7, 3, 64)[:, 1:, :2]),
    "long rows": (torch.float16, lambda make: make(2, 20001)),
    "transposed": (torch.float64, lambda make: make(33, 4).T),
    "one element": (torch.float32, lambda make: make(1)),
    "no rows": (torch.float32, lambda make: make(0, 8)),
}


@pytest.fixture(params=VIEWS)
def x(request, device):
    dtype, view = VIEWS[request.param]
    return view(lambda *shape: torch.randn(shape, device=device).to(dtype))


def test_rms_norm(x):
    weight, residual = torch.randn(x.shape[-1], device=x.device).to(x.dtype), torch.randn_like(x)
    out, total = add_rms_norm(x, residual, weight, 1e-3)
    assert torch.equal(total, x + residual)
    assert_close(out, F.rms_norm(total.double(), weight.shape, weight.double(), 1e-3))
    expected = F.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)
    assert rms_norm(x, weight, out=x) is x
    assert_close(x, expected)


def test_softmax(x):
    x *= 10
    x[..., 1:4100:3] = -torch.inf
    assert_close(softmax(x), torch.softmax(x.double(), -1))


@pytest.mark.parametrize(("interleaved", "rotated"), [(False, 80), (True, 80), (False, 32)])
def test_rope(device, interleaved, rotated):
    fused = torch.randn(6, 9 + 3 + 3, 80, device=device).bfloat16()
    angles, positions = (
        torch.rand(50, rotated // 2, device=device) * 6,
        torch.tensor([0, 49, 3, 3, 7, 20], device=device),
    )
    expected = fused.double()
    halves = (
        (slice(0, rotated, 2), slice(1, rotated, 2))
        if interleaved
        else (slice(rotated // 2), slice(rotated // 2, rotated))
    )
    turned = torch.complex(*(expected[:, :12, half] for half in halves)) * torch.exp(
        1j * angles[positions, None]
    )
    expected[:, :12, halves[0]], expected[:, :12, halves[1]] = turned.real, turned.imag
    rope(fused[:, :9], fused[:, 9:12], positions, angles.cos(), angles.sin(), interleaved)
    assert_close(fused, expected)


def test_write_kv(device):
    cache = torch.zeros(5, 4, 3, 80 + 48, device=device, dtype=torch.float16)
    new, slots = (
        torch.randn(4, 3, 128, device=device).half(),
        torch.tensor([19, -1, 0, 6], device=device, dtype=torch.int32),
    )
    write_kv(new[..., :80], new[..., 80:], cache[..., :80], cache[..., 80:], slots)
    expected = torch.zeros_like(cache)
    expected.view(20, 3, 128)[[19, 0, 6]] = new[[0, 2, 3]]
    assert torch.equal(cache, expected)


def test_bad_arguments():
    x, heads, table, slots = torch.zeros(4, 8), torch.zeros(2, 2, 8), torch.ones(3, 4), torch.tensor([0, 6])
    k_cache, v_cache = torch.zeros(2, 3, 2, 2, 8)
    for error, message, call in [
        (ValueError, r"weight must have the shape \(8,\)", lambda: rms_norm(x, x[:, 0])),
        (ValueError, "overlaps weight", lambda: rms_norm(x, x[0], out=x)),
        (ValueError, "eps", lambda: rms_norm(x, x[0], -1)),
        (TypeError, "residual is float16", lambda: add_rms_norm(x, x.half(), x[0])),
        (TypeError, "x must be float16", lambda: softmax(x.long())),
        (ValueError, "partly overlaps x", lambda: softmax(x[1:], out=x[:3])),
        (ValueError, "cos has 3 rows", lambda: rope(heads, heads.clone(), slots, table, table)),
        (ValueError, "q overlaps k", lambda: rope(heads, heads, slots * 0, table, table)),
        (ValueError, "at most 4", lambda: rope(heads, heads.clone(), slots, x, x)),
        (ValueError, "only 6 slots", lambda: write_kv(heads, heads, k_cache, v_cache, slots)),
        (TypeError, "int32 or int64", lambda: write_kv(heads, heads, k_cache, v_cache, slots.float())),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not k_cache.any()


@pytest.mark.parametrize("op", [softmax, lambda x: tw.ops.swiglu(x, x), lambda x: rms_norm(x, x)])
def test_arrays_that_no_kernel_can_take(op):
    packed = np.zeros(4, [("value", "f4"), ("flag", "u1")])["value"]
    for x, message in [
        (torch.ones(4, device="meta"), "meta"),
        (torch.ones(4).to_sparse(), "dense"),
        (packed, "multiples"),
    ]:
        with pytest.raises(ValueError, match=message):
            op(x)
    with pytest.raises(TypeError, match="takes the array itself"):
        op(tw.Tensor(np.ones(4)))
