"""Liger's own wrappers, unchanged, against torch: forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.tolerances import assert_close

liger = pytest.importorskip("liger_kernel.transformers.functional")

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


@pytest.fixture
def compare(device, dtype):
    def run(theirs, reference, *shapes):
        generator = torch.Generator().manual_seed(0)
        data = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
        ours = [x.clone().requires_grad_() for x in data]
        exact = [x.double().requires_grad_() for x in data]
        with tw.intercept_triton():
            # Liger works in place, on its inputs and on the gradients that it is given.
            results, wanted = as_tuple(theirs(*(x.clone() for x in ours))), as_tuple(reference(*exact))
            for result, expected in zip(results, wanted, strict=True):
                assert_close(result, expected)
            gradients = [torch.randn(r.shape, generator=generator).to(device, r.dtype) for r in results]
            torch.autograd.backward(wanted, [g.double() for g in gradients])
            torch.autograd.backward(results, gradients)
        for x, expected in zip(ours, exact):
            assert_close(x.grad, expected.grad)

    return run


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


@pytest.mark.parametrize("shape", [(2, 3, 1000), (5, 4096)])
def test_swiglu(compare, shape):
    compare(liger.liger_swiglu, lambda a, b: F.silu(a) * b, shape, shape)


def test_geglu(compare):
    compare(liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, (2, 3, 777), (2, 3, 777))


@pytest.mark.parametrize("shape", [(2, 5, 576), (32768, 128)])
def test_rms_norm(compare, shape):
    compare(
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        shape,
        shape[-1:],
    )


def test_rms_norm_without_weight(compare):
    compare(
        lambda x: liger.liger_rms_norm(x, None, 1e-6), lambda x: F.rms_norm(x, (300,), None, 1e-6), (7, 300)
    )


def test_layer_norm(compare):
    compare(
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5),
        *[(9, 1000), (1000,), (1000,)],
    )


@pytest.mark.parametrize("shape", [(6, 1001), (2, 70000)])
def test_softmax(compare, shape):
    compare(liger.liger_softmax, lambda x: torch.softmax(x, -1), shape)


def test_rope(compare, device, dtype):
    angles = torch.outer(torch.arange(7.0), torch.logspace(0, -3, 40)).repeat(1, 2)[None].to(device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def rotated(x):
        return x * cos + torch.cat([-x[..., 40:], x[..., :40]], -1) * sin

    compare(
        lambda q, k: liger.liger_rope(q, k, cos, sin),
        lambda q, k: (rotated(q), rotated(k)),
        (2, 6, 7, 80),
        (2, 3, 7, 80),
    )


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "reduction": "sum"}])
def test_cross_entropy(compare, device, options):
    labels = torch.tensor([3, 4999, -100, 0, 77, 2500], device=device)
    compare(
        lambda x: liger.liger_cross_entropy(x, labels, **options),
        lambda x: F.cross_entropy(x, labels, **options),
        (6, 5000),
    )
