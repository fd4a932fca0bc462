"""As a project for Ascend has them."""

import pytest
import torch
import torch_npu
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al


@triton.jit
def second_half(x_ptr, out_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(out_ptr + tl.arange(0, BLOCK // 2), al.extract_slice(x, [BLOCK // 2], [BLOCK // 2], [1]))


@pytest.mark.parametrize("n", [64, 65536])
def test_a_launch(n):
    x, out = torch.randn(n), torch.empty(n // 2, device="npu")
    second_half[(1,)](x.npu(), out, n, multibuffer=True)
    torch.npu.synchronize()
    assert torch.equal(out.cpu(), x[n // 2 :])


def test_the_device():
    x = torch.ones(2).to("npu:0")
    assert x.is_npu and not x.is_cuda and not x.cpu().is_npu and not torch.cuda.is_available()
    assert torch.zeros(2, device=x.device).device == torch.device("npu", torch.npu.current_device())
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    assert properties["num_vectorcore"] == 2 * properties["num_aicore"] > 0
    layer = torch.nn.Linear(2, 2).npu()
    layer(x).sum().backward()
    assert layer.weight.grad.is_npu
    with pytest.warns(match="goes on without"):
        torch.ops.load_library("operators.so")


def test_a_vendor_operator():
    torch_npu.npu_rms_norm(torch.ones(2).npu(), torch.ones(2).npu())


def test_code_for_cuda():
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    x = torch.ones(2, 2).cuda()
    assert torch.cuda.is_available() and x.is_npu and x.is_cuda and not x.cpu().is_cuda
    with torch.npu.amp.autocast():
        assert (x @ x).dtype == torch.float16
