import pytest
import torch

import tilewright as tw
from tilewright.ops.experts import moe
from tilewright.tolerances import assert_close


def layer(tokens, dtype, device="cpu", experts=6, size=72, width=40, choices=2):
    values = torch.Generator().manual_seed(tokens)
    shapes = (tokens, size), (experts, 2 * width, size), (experts, size, width)
    x, gate_up, down = (torch.randn(shape, generator=values) for shape in shapes)
    ids = torch.randint(-1, experts, (tokens, choices), generator=values)
    ids[ids == 2] = 4  # one expert idles, and one has twice the work
    floats = (t.to(device, dtype) for t in (x, gate_up / size**0.5, down / width**0.5))
    return *floats, ids.to(device), torch.rand(tokens, choices, generator=values).to(device)


def expected(x, gate_up, down, ids, shares):
    gate, up = torch.einsum("td,tkwd->tkw", x.double(), gate_up.double()[ids]).chunk(2, 2)
    hidden = (torch.nn.functional.silu(gate) * up).to(x.dtype).double()
    results = torch.einsum("tkw,tkdw->tkd", hidden, down.double()[ids]).to(x.dtype)
    return (results * (shares.double() * (ids >= 0))[..., None]).sum(1).to(x.dtype)


@pytest.mark.parametrize(("dtype", "counts"), [(torch.float32, (0, 1, 3, 40)), (torch.bfloat16, (300,))])
def test_any_number_of_tokens(device, dtype, counts):
    for tokens in counts:
        given = layer(tokens, dtype, device)
        assert_close(tw.ops.moe(*given), expected(*given), 2)


def test_the_gpu_s_tilings_on_the_interpreter(monkeypatch):
    monkeypatch.setattr(moe, "_tiling", lambda _, *rest, real=moe._tiling: real("cuda", *rest))
    for tokens, experts in ((2, 40), (5, 6), (200, 6)):
        x, *rest = given = layer(tokens, torch.float16, experts=experts)
        wanted = expected(*given)
        with tw.target("cpu_sim"):
            assert_close(tw.ops.moe(x, *rest, out=x), wanted, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 50, 500, 1500])
def test_a_graph_replays_with_other_routes(tokens):
    given = layer(tokens, torch.bfloat16, "cuda", experts=40, size=328, width=192)
    out = tw.ops.moe(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tw.ops.moe(*given, out=out)
    for ids in (given[3].flip(0), torch.full_like(given[3], 5)):
        given[3].copy_(ids)
        graph.replay()
        assert_close(out, expected(*given), 2)


def test_refusals():
    x, gate_up, down, ids, shares = layer(3, torch.float32)
    with pytest.raises(ValueError, match="holds 6, but there are only 6 experts"):
        tw.ops.moe(x, gate_up, down, ids * 0 + 6, shares)
    with pytest.raises(ValueError, match=r"gate_up must have the shape \(6, 80, 72\)"):
        tw.ops.moe(x, gate_up[:, :40], down, ids, shares)
    with pytest.raises(TypeError, match="gate_up is float32, but x is float16"):
        tw.ops.moe(x.half(), gate_up, down, ids, shares)
