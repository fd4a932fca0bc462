"""Tests that were written for a GPU. Each passes on one, and must pass under the plug-in."""

import copy
import io
import multiprocessing
import threading

import pytest
import torch
import triton
from kernels import double, doubled
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import tilewright as tw

DEVICE = triton.runtime.driver.active.get_active_torch_device()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda and x.device == DEVICE
        with torch.cuda.device(x.device):
            return doubled(x.clone())

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.device == DEVICE
        return torch.full(gradient.shape, 2.0, device="cuda") * gradient


def test_autograd():
    layer = torch.nn.Linear(4, 4).to("cuda")
    x = torch.randn(3, 4, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
    checkpoint(lambda x: Double.apply(layer(x)), x, use_reentrant=False).sum().backward()
    torch.optim.Adam(layer.cuda().parameters()).step()
    with torch.device("cuda"):
        torch.testing.assert_close(layer.bias.grad, torch.full((4,), 6.0))
    host = torch.ones(2, requires_grad=True)
    (host.cuda() * host.to(DEVICE, torch.float64)).sum().backward()
    torch.testing.assert_close(host.grad, 2 * host)
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
    assert copy.deepcopy(layer).weight.is_cuda and not layer.cpu().weight.is_cuda


def test_copies_are_made_where_a_gpu_would_make_them():
    host, there = torch.ones(3), torch.ones(3, device="cuda")
    for moved in (
        host.to(DEVICE),
        torch.as_tensor(host.numpy(), device="cuda"),
        host.to(there),
        host.type_as(there),
    ):
        assert doubled(moved).is_cuda
    derived = there + 0
    saved = [
        derived.to("cpu"),
        derived.to(torch.device("cpu")),
        derived.to(device=host.device),
        derived.to(host),
    ]
    saved += [derived.cpu(), torch.as_tensor(derived, device="cpu"), derived.to("cpu", torch.float32)]
    for same in (derived.cuda(), derived.to(derived.device), derived.to(DEVICE), derived.to(torch.float32)):
        doubled(same)
    assert host.sum() == 3 and host.cpu() is host and derived.sum() == 48
    assert all(x.sum() == 3 and x.device.type == "cpu" for x in saved)


def test_where_tensors_are():
    x = torch.ones(3, device="cuda")
    assert (x.device.type, x.get_device(), x.is_cpu, x[1:].is_cuda) == ("cuda", 0, False, True)
    assert (
        torch.empty(1, device=x.device.type).is_cuda and x.new_ones(1).is_cuda and torch.ones_like(x).is_cuda
    )
    assert not any(
        y.is_cuda for y in (torch.ones(1), torch.tensor([x[0]]), torch.ones(3).copy_(x), x.to("meta"))
    )
    assert x.type() == "torch.cuda.FloatTensor" and x.cpu().type(x.half().type()).is_cuda
    assert x.cpu().pin_memory().is_pinned() and not x.cpu().is_pinned()
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).is_cuda
    assert not torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert torch.nn.Linear(1, 1).weight.is_cuda and not torch.ones(1, device="cpu").is_cuda
    finally:
        torch.set_default_device(None)
    made = []
    thread = threading.Thread(target=lambda: made.append(doubled(torch.ones(1, device="cuda"))))
    thread.start(), thread.join()
    assert made[0].item() == 2 and torch.vmap(torch.sin)(x).is_cuda
    with torch.autocast("cuda", torch.bfloat16):
        assert (x[None] @ x[:, None]).dtype == torch.bfloat16
    assert torch.compile(lambda x: x + 1, fullgraph=True)(x).sum() == 6


def test_our_own_ops_and_kernels():
    x, weight = torch.randn(4, 64, device="cuda"), torch.ones(64, device="cuda")
    torch.testing.assert_close(tw.ops.rms_norm(x, weight, 1e-6), functional.rms_norm(x, (64,), weight, 1e-6))
    tw.jit(double)[(1,)](weight, 64, BLOCK=64)
    assert weight.sum() == 128


def test_a_custom_op_runs_its_cuda_kernel():
    @torch.library.custom_op("project::twos", mutates_args=(), device_types="cuda")
    def twos(x: torch.Tensor) -> torch.Tensor:
        return doubled(torch.ones(3, device="cuda"))

    @torch.library.custom_op("project::other", mutates_args=())
    def other(x: torch.Tensor) -> torch.Tensor:
        return torch.zeros(3, device=x.device)

    @torch.library.triton_op("project::wrapped", mutates_args=())
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        torch.library.wrap_triton(double)[(1,)](out := x.clone(), 1, BLOCK=2)
        return out

    assert wrapped(torch.ones(1, device="cuda")) == 2
    twos.register_kernel("cpu")(lambda x: torch.zeros(3))
    other.register_kernel("cuda")(lambda x: doubled(torch.ones(3, device=x.device)))
    for op in (twos, other):
        assert op(torch.ones(1, device="cuda")).sum() == 6 and op(torch.ones(1)).sum() == 0


@pytest.mark.parametrize("keys", [("CPU", "CUDA"), ("CUDA", "CPU")])
def test_a_library_runs_its_cuda_kernel(keys):
    with torch.library._scoped_library("project", "FRAGMENT") as library:
        library.define("which(Tensor x) -> Tensor")
        for key in keys:
            library.impl("which", (lambda x: doubled(x.clone())) if key == "CUDA" else torch.neg, key)
        assert torch.ops.project.which(torch.ones(1, device="cuda")) == 2
        assert torch.ops.project.which(torch.ones(1)) == -1


def test_an_override_of_aten():
    x = torch.ones(3, device="cuda", requires_grad=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("add.Tensor", lambda a, b, alpha=1: doubled(a.clone()), "CUDA")
        library.impl("cos", lambda a: doubled(a.clone()), "CUDA")
        library.impl(
            "randperm", lambda n, **options: doubled(torch.ones(n, device=options["device"])), "CUDA"
        )
        assert (x + 5).tolist() == [2] * 3 == torch.randperm(3, device="cuda").tolist()
        assert (x.cpu() + 5).tolist() == [6] * 3 and torch.randperm(3).sum() == 3
        assert (torch.ones(1, dtype=torch.int32) + 0.5).dtype == torch.float32
        x.sin().sum().backward()
    assert x.grad.tolist() == [2] * 3 and (x + 5).sum() == 18


def test_generators():
    def draws():
        ones = torch.ones(50, device="cuda")
        return torch.cat(
            [torch.randn(4, device="cuda"), functional.dropout(ones), torch.multinomial(ones, 3)]
        )

    torch.manual_seed(3)
    host, state, first = torch.get_rng_state(), torch.cuda.get_rng_state(), draws()
    assert not torch.equal(first, draws()) and torch.equal(host, torch.get_rng_state())
    torch.cuda.manual_seed(3)
    torch.randn(5)
    with torch.random.fork_rng():
        assert torch.equal(first, draws())
    generator = torch.cuda.default_generators[0]
    assert state.view(torch.int64).tolist() == [3, 0] == [generator.initial_seed(), generator.get_offset()]
    own = torch.Generator("cuda").manual_seed(3)
    assert torch.equal(torch.randn(4, device="cuda", generator=own), first[:4]) and own.get_offset() > 0
    assert own.device.type == "cuda" and all(isinstance(x, torch.Generator) for x in (own, torch.Generator()))
    generator.set_offset(8)
    assert not torch.equal(first, draws())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_accumulate_in_float32(dtype):
    x, gradient = torch.rand(2, 4096, 16, device="cuda").to(dtype)
    rows = torch.randint(4, (4096,), device="cuda")
    uses = [
        lambda w, x: functional.layer_norm(x, (16,), w[0], w[1]),
        lambda w, x: functional.embedding(rows, w),
    ]
    uses += [
        lambda w, x: w[rows],
        lambda w, x: functional.batch_norm(x, w.data[2] * 0, w.data[3] * 1, w[0], w[1], True),
    ]
    uses += [lambda w, x: x[:, :4] @ w]
    for use in uses:
        short, wide = (
            torch.ones(4, 16, device="cuda", dtype=t, requires_grad=True) for t in (dtype, torch.float64)
        )
        use(short, x).backward(gradient), use(wide, x.double()).backward(gradient.double())
        torch.testing.assert_close(
            short.grad, wide.grad.to(dtype), atol=0.01, rtol=2 * torch.finfo(dtype).eps
        )
    assert torch.mm(x[:2], x[:2].T, out=(out := x.new_empty(0))) is out and out.shape == (2, 2)
    with pytest.raises(RuntimeError):
        x[:2] @ x[:2].T.float()


def test_what_a_cpu_lacks():
    x = torch.ones(4, 4, device="cuda")
    assert x.bool().trace() == 4 and x.half().trace().dtype == torch.float16
    assert (
        torch.addmm(x, (x * 256).half(), (x * 256).half(), out_dtype=torch.float32, beta=3)[0, 0] == 2**18 + 3
    )
    q, k, v = torch.randn(3, 1, 2, 9, 16, device="cuda").half()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        expected = functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, 4:]
    inputs = (y.transpose(1, 2) for y in (q[:, :, 4:], k, v))
    out, *_ = torch.ops.aten._flash_attention_forward(*inputs, None, None, 5, 9, 0.0, True, False)
    torch.testing.assert_close(out.transpose(1, 2), expected, atol=5e-3, rtol=5e-3)


def twice(x):
    return doubled(x + torch.zeros_like(x, device="cuda")).cpu(), x.is_cuda


def test_a_spawned_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result, was_there = pool.apply(twice, (x := torch.ones(3, device="cuda"),))
    assert was_there and torch.equal(result, 2 * x.cpu()) and not result.is_cuda


def test_streams_and_timers():
    stream, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("twos"):
        start.record()
        x = doubled(torch.ones(3, device="cuda"))
        x.record_stream(stream), end.record()
        assert torch.cuda.current_stream() == stream
    torch.cuda.synchronize()
    low, high = triton.testing.do_bench(lambda: doubled(x), rep=1, quantiles=[0.2, 0.8])
    assert start.elapsed_time(end) > 0 and 0 < low <= high


def test_a_graph():
    x, count, graph = (
        doubled(torch.ones(3, device="cuda")),
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        count += 1
        y = doubled(doubled(x) + count)[1:] + torch.ones(2, device="cuda")
    assert x.sum() == 6 and count == 0
    x.fill_(5)
    graph.replay(), graph.replay()
    assert y.tolist() == [45, 45]
