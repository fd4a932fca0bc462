import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import tilewright as tw
import tilewright.ops.torch_ops
from tests.ops.attention_cases import make_case, reference

OPS = torch.ops.tilewright


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def examples(device):
    def floats(*shape, grad=False):
        return torch.randn(shape, device=device, requires_grad=grad)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    case = make_case([(1, 9), (5, 7)], device)
    layer = (*(x.nan_to_num() for x in case.layer), *case.batch)
    plan = [torch.zeros(s, dtype=t, device=device) for s, t in tw.ops.get_ps_metadata_info_v1(2, 2, 5, 4, 4)]
    return {
        "swiglu": (floats(3, 8, grad=True), floats(8, grad=True)),
        "silu_and_mul": (floats(3, 8, grad=True),),
        "rms_norm": (floats(8, 3).T.requires_grad_(), floats(8, grad=True)),
        "add_rms_norm": (floats(3, 8), floats(3, 8), floats(8), 1e-5),
        "softmax": (floats(3, 8),),
        "linear": (floats(3, 8), floats(5, 8), floats(5)),
        "moe": (floats(2, 8), floats(3, 12, 8), floats(3, 8, 6), ints([2, 0], [1, -1]), floats(2, 2)),
        "rope": (floats(2, 4, 8), floats(2, 2, 8), ints(3, 0), floats(5, 4), floats(5, 4)),
        "write_kv": (floats(2, 2, 8), floats(2, 2, 8), floats(3, 4, 2, 8), floats(3, 4, 2, 8), ints(5, -1)),
        "alloc_extend": (ints(2, 0), ints(3, 4), ints(41, -1), ints(7, 3), ints(*[0] * 5), 4),
        "alloc_decode": (ints(3, 5), ints(41, 11), ints(7, 3), ints(0, 0), 4),
        "get_ps_metadata_v1": (*case.batch[:2], case.context_lens, 2, 2, *plan, 2, 4, 4, 4, True, False, 4),
        "paged_attention": layer,
        "paged_attention_with_lse": (*layer, True, 4),
        "merge_states": ([floats(3, 2, 8), floats(3, 2, 8)], [floats(3, 2), floats(3, 2)]),
    }


@pytest.mark.parametrize("name", list(examples("cpu")))
def test_opcheck(device, name):
    torch.library.opcheck(getattr(OPS, name), examples(device)[name])


def test_attention_takes_its_options(device):
    case, sinks = make_case([(1, 9), (5, 7)], device), torch.randn(4, device=device)
    options = {"causal": False, "window": 3, "sm_scale": 0.3, "softcap": 2.0, "sinks": sinks}
    out, lse = OPS.paged_attention_with_lse(*case.layer, *case.batch, **options)
    torch.testing.assert_close((out.cpu(), lse.cpu()), tuple(x.float() for x in reference(case, **options)))
    assert torch.equal(OPS.paged_attention(*case.layer, *case.batch, **options), out)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 37, 50), (3, 9000), (0, 50)])
def test_gradients(device, dtype, shape):
    def gradients(function, dtype):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        return [x.double() for x in torch.autograd.grad(function(*leaves), leaves, upstream.to(dtype))]

    inputs = [torch.randn(size, device=device).to(dtype) for size in (shape, shape[-1:])]
    upstream = torch.randn(shape, device=device).to(dtype)
    for ours, theirs in (
        (OPS.swiglu, lambda up, gate: functional.silu(gate) * up),
        (OPS.rms_norm, lambda x, weight: functional.rms_norm(x, shape[-1:], weight, 1e-6)),
        (
            lambda x, y: OPS.silu_and_mul(torch.cat([x, y.expand(shape)], -1)),
            lambda x, y: functional.silu(x) * y,
        ),
    ):
        for found, expected in zip(gradients(ours, dtype), gradients(theirs, torch.float64)):
            assert (found - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm()


def test_a_layer_compiles_as_one_graph(device):
    def layer(x, weight, k_cache, v_cache):
        qkv = OPS.rms_norm(x, weight).view(len(x), 8, 32)
        q, k, v = qkv.split([4, 2, 2], 1)
        OPS.rope(q, k, slots, cos, sin)
        OPS.write_kv(k, v, k_cache, v_cache, slots)
        out = OPS.paged_attention(q, k_cache, v_cache, *case.batch)
        return OPS.swiglu(out, out + 1), k_cache

    case = make_case([(1, 9), (5, 7)], device)
    cos, sin = torch.randn(2, 6, 16, device=device)
    slots, inputs = torch.arange(6, device=device), [torch.randn(s, device=device) for s in ((6, 256), 256)]
    found, expected = (
        call(*inputs, case.k_cache.nan_to_num(), case.v_cache.nan_to_num())
        for call in (torch.compile(layer, fullgraph=True), layer)
    )
    torch.testing.assert_close(found, expected)


def test_training_compiles_as_one_graph(device):
    def block(x, weight):
        return OPS.swiglu(OPS.rms_norm(x, weight, 1e-5), x)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        inputs = [torch.randn(size, device=device, requires_grad=True) for size in ((rows, 8), 8)]
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, block))
        )


@pytest.mark.parametrize(
    "imports", ["torch, tilewright", "tilewright, torch, tilewright.ops", "tilewright.ops.torch_ops, torch"]
)
def test_registration(imports):
    subprocess.run([sys.executable, "-c", f"import {imports}; torch.ops.tilewright.swiglu"], check=True)


def test_gradients_turn_back_through_rope_and_stop_at_a_cache():
    x = torch.ones(1, 2, 2, requires_grad=True)
    both, turn = x * 1, (torch.zeros(1, dtype=torch.int32), torch.zeros(1, 1), torch.ones(1, 1))
    torch.ops.tilewright.rope(both[:, :1], both[:, 1:], *turn)
    both[0, 0, 0].backward(retain_graph=True)
    assert x.grad.tolist() == [[[0, -1], [0, 0]]]
    caches = torch.zeros(1, 1, 2, 2), torch.zeros(1, 1, 2, 2)
    torch.ops.tilewright.write_kv(both, both, *caches, turn[0])
    with pytest.raises(RuntimeError, match="write_kv has no gradient"):
        caches[0].sum().backward()


def test_backward_notices_an_output_that_it_had_saved():
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    tw.ops.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_are_not_what_their_memory_holds_are_refused():
    z = torch.ones(4, dtype=torch.complex64)
    for _ in range(3):  # so that the native launcher knows this class of argument
        tw.ops.softmax(z.imag)
    with pytest.raises(tw.LaunchError, match="resolve_neg"):
        tw.ops.softmax(z.conj().imag)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    with pytest.raises(tw.LaunchError, match="has no memory"):
        tw.ops.softmax(fake, out=fake)


@pytest.mark.parametrize("name", ["rope", "write_kv", "alloc_extend", "get_ps_metadata_v1"])
def test_ops_write_to_tensors_of_inference_mode(device, name):
    def results(op):
        torch.manual_seed(0)
        op(*(given := examples(device)[name]))
        return given

    with torch.inference_mode():
        found = results(getattr(OPS, name))
    torch.testing.assert_close(found, results(getattr(OPS, name)))


def test_no_gradient_passes_what_a_plain_op_overwrote():
    both, one = torch.ones(1, 2, 2, requires_grad=True) * 1, torch.ones(1, 1)
    q, k = both.chunk(2, 1)
    tw.ops.rope(q, k, torch.tensor([0]), 0 * one, one)
    with pytest.raises(RuntimeError, match="no gradient can pass"):
        both.sum().backward()
