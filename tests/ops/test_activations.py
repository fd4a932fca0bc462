import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.ops import (
    Status,
    StatusError,
    SwiGLUDescriptor,
    TensorDescriptor,
    elementwise,
    silu_and_mul,
    swiglu,
)
from tilewright.ops.arrays import layout_of
from tilewright.tolerances import assert_close

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

# A shape, then the strides of up, gate and out; None is contiguous.
LAYOUTS = [
    *[(s, None, None, None) for s in [(13, 4), (13, 4, 4), (16, 5632), (4, 4, 5632), (2, 4), (128, 64)]],
    *[(s, None, None, None) for s in [(2, 4, 8), (4, 48, 6), (8, 16, 32), (), (1,)]],
    ((13, 4), *[(10, 1)] * 3),
    ((13, 4), (0, 1), None, None),
    ((13, 4, 4), *[(20, 4, 1)] * 3),
    ((13, 4, 4), (4, 0, 1), (0, 4, 1), None),
    ((16, 5632), *[(13312, 1)] * 3),
    ((4, 4, 5632), *[(45056, 5632, 1)] * 3),
    ((1, 2048), *[(4096, 1)] * 3),
    ((6, 2560), (2048, 1), (1, 2048), (2560, 1)),
    ((3, 2, 5, 2, 7), (1, 3, 6, 30, 60), (0, 200, 1, 0, 9), (400, 200, 30, 15, 2)),
    ((9, 33), (1, 0), None, (1, 9)),
]
LARGE = [
    ((1, 512, 16384), (16777216, 32768, 1), (16777216, 32768, 1), None),
    ((1, 16384, 16384), (536870912, 32768, 1), (536870912, 32768, 1), None),
]


def strided(shape, strides, dtype, device):
    if strides is None:
        return torch.randn(shape, device=device, dtype=dtype).mul_(3)
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    return torch.randn(span, device=device, dtype=dtype).mul_(3).as_strided(shape, strides)


def reference(up, gate):
    return gate.double() * torch.sigmoid(gate.double()) * up.double()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(d, marks=pytest.mark.sweep) for d in FLOATS[:2])]
)
def test_every_layout_in_every_mode(device, layout, dtype):
    shape, *strides = layout
    for mode in range(3):
        up, gate, out = (strided(shape, s, dtype, device) for s in strides)
        out = (up, gate, out)[mode]
        if layout_of("out", out).overlaps_itself:
            continue
        expected, everything = (
            reference(up, gate),
            torch.tensor([], dtype=dtype, device=device).set_(out.untyped_storage()),
        )
        untouched = everything.clone()
        descriptor = SwiGLUDescriptor.create(
            TensorDescriptor.of(out), [TensorDescriptor.of(up), TensorDescriptor.of(gate)]
        )
        descriptor.calculate(
            torch.empty(descriptor.workspace_size, dtype=torch.uint8, device=device), out, [up, gate]
        )
        assert_close(out, expected)
        untouched.as_strided(out.shape, out.stride()).copy_(out)
        assert torch.equal(everything, untouched)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LARGE, ids=str)
def test_large_layouts(layout):
    up, gate = (strided(layout[0], s, torch.float16, "cpu") for s in layout[1:3])
    assert_close(swiglu(up, gate)[:, ::127], reference(up[:, ::127], gate[:, ::127]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_huge_gates(device, dtype):
    gate = torch.tensor([-6e4, -800, -100, -20, -1e-3, 0, 1, 20, 100, 800, 6e4], device=device).to(dtype)
    up = torch.full_like(gate, 0.5)
    torch.testing.assert_close(swiglu(up, gate), reference(up, gate).to(dtype))


def test_halves_broadcasts_and_empty_tensors(device):
    x = torch.randn(3, 5, 2 * 768, device=device).bfloat16()
    assert_close(silu_and_mul(x), reference(x[..., 768:], x[..., :768]))
    assert_close(swiglu(x[0, 0], x[:, :, :1]), reference(x[0, 0], x[:, :, :1]))
    assert swiglu(x[:0], x[:0]).shape == (0, 5, 1536)
    expected = reference(x[..., 768:], x[..., :768])
    assert_close(silu_and_mul(x, out=x[..., :768]), expected)


def test_numpy_in_numpy_out():
    up, gate = np.random.default_rng(0).standard_normal((2, 6, 50)).astype(ml_dtypes.bfloat16)
    result = swiglu(up[::-1, ::-2], gate[:, ::2])
    assert isinstance(result, np.ndarray) and result.dtype == up.dtype
    assert_close(
        result, reference(*(torch.from_numpy(x.astype(np.float64)) for x in (up[::-1, ::-2], gate[:, ::2])))
    )


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.sweep), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_more_than_2_to_the_31_elements(device):
    x = torch.ones(2**31 + 4099, dtype=torch.float16, device=device)
    x[-3:] = 2
    swiglu(x, x, out=x)
    assert_close(x[-5:], reference(*[torch.tensor([1.0, 1, 2, 2, 2])] * 2))
    assert x[:-3].min() == x[:-3].max()


def test_the_token_count_causes_no_compile(device):
    silu_and_mul(torch.randn(3, 512, device=device))
    compiles = tw.cache_info().compiles
    for tokens in (1, 2, 16, 17, 100):
        silu_and_mul(torch.randn(tokens, 512, device=device))
    assert tw.cache_info().compiles == compiles


@tw.jit
def blend(flag, a, b):
    return tl.where(flag, a.to(tl.float32) * 2, b)


@tw.jit
def exceeds(a, b):
    return a > b


def test_elementwise_with_mixed_types(device):
    flag, a = torch.rand(4, 1, device=device) > 0.5, torch.arange(37, device=device, dtype=torch.int16)
    b = torch.randn(37, 4, device=device).half().T
    assert elementwise(blend, [flag, a, b]).dtype == torch.float16
    assert torch.equal(
        elementwise(blend, [flag, a, b], out_dtype=torch.float64), torch.where(flag, a * 2, b).double()
    )
    assert torch.equal(elementwise(exceeds, [b, a]), b > a)


def test_bad_arguments():
    x = torch.zeros(4, 8)
    for error, message, call in [
        (TypeError, "gate is float16", lambda: swiglu(x, x.half())),
        (TypeError, "up must be float16", lambda: swiglu(x.int(), x.int())),
        (TypeError, "NumPy array or a torch tensor", lambda: swiglu(x, 2.0)),
        (ValueError, "do not broadcast", lambda: swiglu(x, x.T)),
        (ValueError, "to that of out", lambda: swiglu(x, x, out=torch.zeros(8))),
        (ValueError, "overlaps itself", lambda: swiglu(x, x, out=torch.zeros(8).expand(4, 8))),
        (ValueError, "partly overlaps up", lambda: swiglu(x[1:], x[:3], out=x[:3])),
        (ValueError, "partly overlaps gate", lambda: swiglu(x, x[0], out=x)),
        (ValueError, "even length", lambda: silu_and_mul(x[:, 1:])),
        (TypeError, "jit function", lambda: elementwise(max, [x, x])),
        (TypeError, "cannot be applied to 1 inputs", lambda: elementwise(exceeds, [x])),
    ]:
        with pytest.raises(error, match=message):
            call()


def status_of(call, *args):
    with pytest.raises(StatusError) as caught:
        call(*args)
    return caught.value.status


def test_status_codes():
    good, create = TensorDescriptor((2, 1, 4), None, "float32"), SwiGLUDescriptor.create
    whole = TensorDescriptor((2, 1, 4), None, "int32")
    assert status_of(create, None, [good, good]) == Status.NULL_POINTER
    assert status_of(create, good, [good]) == Status.BAD_PARAM
    assert status_of(create, TensorDescriptor.of(torch.empty(2, device="meta")), [good, good]) == 5
    assert status_of(create, whole, [whole, whole]) == status_of(create, good, [good, whole]) == 10
    assert status_of(create, good, [good, TensorDescriptor((2, 1, 1), None, "float32")]) == 11
    assert status_of(create, TensorDescriptor((2, 1, 4), (4, 4, 0), "float32"), [good, good]) == 12
    x, descriptor = torch.zeros(2, 1, 4), create(good, [good, good])
    assert descriptor.workspace_size == 0
    assert status_of(descriptor.calculate, None, x, [x, torch.zeros(2, 1, 8)[..., ::2]]) == 12
    on_gpu = TensorDescriptor((2, 1, 4), None, "float32", "cuda")
    descriptor = create(on_gpu, [on_gpu, on_gpu])
    assert descriptor.workspace_size == 48 * 3 + 24
    assert status_of(descriptor.calculate, torch.empty(167, dtype=torch.uint8), x, [x, x]) == 13


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_share_a_descriptor(device):
    data = torch.randn(8, 3, 64, 700, device=device)
    descriptor = SwiGLUDescriptor.create(
        TensorDescriptor.of(data[0, 0]), [TensorDescriptor.of(data[0, 0])] * 2
    )
    workspace = torch.empty(descriptor.workspace_size, dtype=torch.uint8, device=device)
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in data]
    expected = reference(data[:, 1], data[:, 2]).cpu()

    def work(out, up, gate, stream):
        for _ in range(20):
            descriptor.calculate(workspace, out, [up, gate], stream)
        if stream:
            stream.synchronize()

    threads = [threading.Thread(target=work, args=(*own, stream)) for own, stream in zip(data, streams)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(data[:, 0], expected)
