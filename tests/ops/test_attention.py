from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.ops.attention_cases import make_case, reference
from tilewright.runtime.context import recording
from tilewright.tolerances import assert_close

MIXED = [(1, 700), (70, 90), (0, 9), (1, 1), (3, 300), (30, 1100)]


def attention_for(case, **limits):
    (tokens, heads, size), (_, page, kv_heads, v_size) = case.q.shape, case.v_cache.shape
    limits = {"max_batch": len(case.context_lens), "max_tokens": tokens, "num_cus": 5} | limits
    return tw.ops.PagedAttention(
        heads, kv_heads, size, page, case.q.dtype, case.q.device, v_head_dim=v_size, **limits
    )


def assert_right(found, case, slack=2, **options):
    for ours, exact in zip(found, reference(case, **options), strict=True):
        assert_close(ours, exact, slack)


def check(case, attention=None, causal=True, window=None, slack=2, **options):
    attention = attention or attention_for(case)
    attention.plan(*case.batch, causal=causal, window=window)
    found = attention.run(*case.layer, return_lse=True, **options)
    assert_right(found, case, slack, causal=causal, window=window, **options)
    return found


def random_requests(draw):
    def request():
        queries = int(draw.choice([0, 1, 1, 1, draw.integers(2, 9), draw.integers(9, 150)]))
        return queries, int(draw.choice([queries, draw.integers(0, 40), queries + draw.integers(0, 900)]))

    return [request() for _ in range(draw.integers(1, 6))]


def check_random_batches(device, draw, count, features, **shape):
    heads = shape["heads"][0]
    options = {
        "softcap": {"softcap": 2.5},
        "sinks": {"sinks": torch.linspace(-2, 6, heads, device=device)},
        "scale": {"sm_scale": -0.2},
    }
    options = {name: value for feature in features for name, value in options[feature].items()}
    for seed in range(count):
        case = make_case(random_requests(draw), device, seed=seed, **shape)
        attention = attention_for(case, max_tokens=800, num_cus=int(draw.integers(1, 12)))
        window = (None, None, 1, int(draw.integers(2, 400)))[draw.integers(4)]
        check(case, attention, causal=bool(draw.integers(4)), window=window, **options)


@pytest.mark.parametrize(
    ("heads", "sizes", "page", "dtype", "features"),
    [
        ((4, 2), (32, 32), 4, torch.float32, []),
        ((7, 1), (80, 80), 1, torch.bfloat16, ["sinks"]),
        ((6, 2), (96, 48), 7, torch.float16, ["softcap"]),
        ((8, 2), (128, 128), 16, torch.bfloat16, []),
        ((2, 2), (256, 256), 128, torch.float16, ["scale"]),
        ((71, 1), (64, 64), 16, torch.float32, ["sinks", "softcap"]),
    ],
)
def test_random_batches(device, heads, sizes, page, dtype, features):
    draw, count = np.random.default_rng(page), 8 if heads[0] < 10 else 2
    check_random_batches(device, draw, count, features, heads=heads, sizes=sizes, page=page, dtype=dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(device, seed):
    draw = np.random.default_rng(seed)
    kv_heads, size = int(draw.integers(1, 4)), int(draw.choice([32, 40, 64, 72, 112, 128, 192, 256]))
    check_random_batches(
        device,
        draw,
        10,
        [feature for feature in ("softcap", "sinks", "scale") if draw.integers(3) == 0],
        heads=(kv_heads * int(draw.choice([1, 2, 3, 5, 8, 20])), kv_heads),
        sizes=(size, int(draw.choice([size, 64, 96]))),
        page=int(draw.choice([1, 2, 5, 16, 48, 256])),
        dtype=(torch.float32, torch.float16, torch.bfloat16)[seed % 3],
        index=(torch.int32, torch.int64)[seed % 2],
    )


def test_one_call_gives_the_same_bits_every_time(device):
    case = make_case(MIXED, device)
    first, second = (tw.ops.paged_attention(*case.layer, *case.batch, return_lse=True) for _ in range(2))
    assert_right(first, case)
    assert all(map(torch.equal, first, second))


def test_numpy_arrays_give_numpy_arrays():
    case = make_case(MIXED)
    out = tw.ops.paged_attention(*(x.numpy() for x in (*case.layer, *case.batch)))
    assert isinstance(out, np.ndarray)
    assert_close(out, reference(case)[0], 2)


def test_a_row_that_sees_no_key_is_zero(device):
    out, lse = check(make_case([(1, 0), (40, 3), (2, 1), (30, 0)], device))
    empty = [*range(38), 41, *range(43, 73)]
    assert not out[empty].any()
    assert lse[empty].isneginf().all()


def test_an_empty_batch(device):
    case = make_case([], device)
    assert tw.ops.paged_attention(*case.layer, *case.batch).shape == (0, 4, 32)


def test_scores_far_below_zero(device):
    case = make_case(MIXED, device)
    for x, big in ((case.q, 256), (case.k_cache, -256)):
        x.mul_(0.5).round_()[..., 0] = (
            big  # every score is an integer near -65536, which float32 holds exactly
        )
    check(case, sm_scale=1.0, slack=1000)  # but scaled by log2(e), a score is rounded by up to 1/256


def test_keys_outside_the_window_are_not_used(device):
    case = make_case([(1, 900), (40, 700)], device)
    expected, _ = reference(case, window=100)
    for request, gone in ((0, 800), (1, 561)):
        for cache in case.layer[1:]:
            cache[tuple(index[:gone] for index in case.slots(request))] = torch.nan
    assert_close(tw.ops.paged_attention(*case.layer, *case.batch, window=100), expected, 2)


def test_a_page_past_two_to_the_31_elements(device):
    case = make_case([(1, 9), (20, 30)], device, dtype=torch.float16)
    pages = len(case.k_cache)
    stride = (2**31 // (pages - 3) + 1024) // 512 * 512
    fused = torch.empty(pages * stride, dtype=torch.float16, device=device)  # only the used pages are touched
    k, v = (fused.as_strided(case.k_cache.shape, (stride, 128, 32, 1), offset) for offset in (0, 64))
    assert case.kv_indices[:-2].max().item() * stride > 2**31
    check(replace(case, k_cache=k.copy_(case.k_cache), v_cache=v.copy_(case.v_cache)))


def test_views_of_fused_buffers(device):
    case = make_case(MIXED, device, index=torch.int64)
    fused = torch.stack([case.k_cache, case.v_cache], 1).transpose(2, 3).contiguous().transpose(2, 3)
    rows = torch.cat([case.q, torch.zeros_like(case.q)], 1)
    odd = [torch.cat([x[:1], x])[1:] for x in case.batch]
    out = tw.ops.paged_attention(rows[:, :4], fused[:, 0], fused[:, 1], *odd, out=rows[:, 4:])
    assert_close(out, reference(case)[0], 2)
    assert torch.equal(rows[:, :4], case.q)


def test_the_output_may_replace_q(device):
    case = make_case(MIXED, device)
    expected, _ = reference(case)
    assert tw.ops.paged_attention(*case.layer, *case.batch, out=case.q) is case.q
    assert_close(case.q, expected, 2)


def test_tokens_of_no_request(device):
    case = make_case([(1, 50), (20, 30)], device)
    case = replace(case, q=torch.cat([case.q[:2], case.q, case.q[:3]]), qo_indptr=case.qo_indptr + 2)
    check(case)
    out = tw.ops.paged_attention(*case.layer, *case.batch, out=torch.ones_like(case.q))
    assert (out[:2] == 1).all()
    assert (out[-3:] == 1).all()


def test_one_workspace_serves_the_largest_batches_without_compiling(device):
    attention = attention_for(make_case([], device), max_batch=17, max_tokens=160)
    check(make_case(MIXED, device), attention)
    before = tw.cache_info().compiles
    for requests in (
        [(160, 2000)],
        [(1, 64)] * 16 + [(144, 144)],
        [(9, 16)] * 17,
        [(13, 333)] * 12,
        [(1, 1)],
    ):
        check(make_case(requests, device), attention)
    assert tw.cache_info().compiles == before


def test_an_object_made_for_decode_still_does_prefill(device):
    check(case := make_case([(40, 300), (1, 5)], device), attention_for(case, max_batch=41))


def test_recorded_launches_replay_with_new_lengths(device):
    case, other = (make_case(lengths, device) for lengths in ([(1, 400), (40, 80)], [(38, 40), (3, 440)]))
    attention, blank, records = attention_for(case), [torch.full_like(x, -1) for x in case.batch], []
    with recording(lambda kernel, grid, args, kwargs: records.append(kernel.bind(grid, *args, **kwargs))):
        attention.plan(*blank)
        found = attention.run(*case.layer, return_lse=True)
    for ours, new in zip((*case.layer, *blank), (*other.layer, *other.batch)):
        ours.copy_(new)
    for record in records:
        record.run()
    assert_right(found, other)


@pytest.mark.gpu
def test_plan_and_run_replay_in_one_graph_with_new_lengths():
    case, other = (make_case(lengths, "cuda") for lengths in ([(1, 4000), (40, 80)], [(38, 3040), (3, 1040)]))
    attention, graph = attention_for(case, num_cus=None), torch.cuda.CUDAGraph()
    check(case, attention)
    with torch.cuda.graph(graph):
        attention.plan(*case.batch)
        found = attention.run(*case.layer, return_lse=True)
    for ours, new in zip((*case.layer, *case.batch), (*other.layer, *other.batch)):
        ours.copy_(new)
    graph.replay()
    assert_right(found, other)


def test_shares_are_even_and_the_picture_shows_them():
    case = make_case([(1, 20000)] + [(1, 200)] * 9)
    attention = attention_for(case, num_cus=4)
    attention.plan(*case.batch)
    heights = {}
    for bar in ElementTree.fromstring(attention.draw_plan()).iterfind("{*}rect[@x]"):
        heights[bar.get("x")] = heights.get(bar.get("x"), 0) + float(bar.get("height"))
    assert len(heights) >= 4
    assert min(heights.values()) > 0.85 * max(heights.values())


def changed(x, position, value):
    x = x.clone()
    x[position] = value
    return x


DATA_FAULTS = [
    (lambda c: {"kv_indices": changed(c.kv_indices, 1, 999)}, "page 999, outside the cache"),
    (lambda c: {"kv_indices": changed(c.kv_indices, 1, -1)}, "page -1, outside the cache"),
    (lambda c: {"kv_indices": c.kv_indices[:5]}, "kv_indices has 5 entries"),
    (lambda c: {"context_lens": changed(c.context_lens, 0, 13)}, "request 0 has too few pages"),
    (lambda c: {"qo_indptr": changed(c.qo_indptr, 1, 30)}, "qo_indptr falls"),
    (lambda c: {"qo_indptr": c.qo_indptr + 9}, "but q has 21 tokens"),
    (lambda c: {"qo_indptr": changed(c.qo_indptr, 2, 10**6)}, "max_tokens is 21"),
]


@pytest.mark.parametrize(("fault", "message"), DATA_FAULTS)
def test_faults_in_the_data_are_found(device, fault, message):
    case = make_case([(1, 9), (20, 30)], device)
    with pytest.raises(ValueError, match=message):
        tw.ops.paged_attention(**vars(case) | fault(case), validate=device == "cuda")


@pytest.mark.parametrize("fault", [fault for fault, _ in DATA_FAULTS])
def test_unchecked_faults_stay_in_bounds(fault, monkeypatch):
    monkeypatch.setattr("tilewright.ops.arrays.is_recording", lambda: True)  # skips the checks, as a GPU does
    case = make_case([(1, 9), (20, 30)])
    arguments = {name: x.clone() for name, x in (vars(case) | fault(case)).items()}
    with tw.target("cpu_sim"):  # which raises on any access out of bounds
        assert tw.ops.paged_attention(**arguments).shape == case.q.shape


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda c: {"q": c.q[:, :3]}, ValueError, "multiple of the KV heads"),
        (lambda c: {"q": c.q[0]}, ValueError, r"q must be \[tokens"),
        (lambda c: {"q": c.q.double()}, TypeError, "float16, bfloat16 or float32"),
        (lambda c: {"q": c.q[..., :16]}, ValueError, "k_cache has the shape"),
        (lambda c: {"v_cache": c.v_cache[:, :, :1]}, ValueError, "v_cache has the shape"),
        (lambda c: {"v_cache": c.v_cache.half()}, TypeError, "v_cache has the dtype float16"),
        (lambda c: {"k_cache": c.k_cache.to("meta")}, ValueError, "k_cache .*meta"),
        (lambda c: {"kv_indices": c.kv_indices.short()}, TypeError, "int32 or int64"),
        (lambda c: {"kv_indptr": c.kv_indptr[1:]}, ValueError, "needs 3"),
        (lambda c: {"window": 0}, ValueError, "window must be at least 1"),
        (lambda c: {"softcap": 0.0}, ValueError, "softcap must be positive"),
        (lambda c: {"softcap": torch.finfo(torch.float32).max}, ValueError, "1e-18 to 1e18"),
        (lambda c: {"softcap": 10**400}, ValueError, "1e-18 to 1e18"),
        (lambda c: {"sm_scale": 1e-50}, ValueError, "1e-18 to 1e18"),
        (lambda c: {"sm_scale": float("nan")}, ValueError, "sm_scale must be finite"),
        (lambda c: {"sinks": torch.zeros(2)}, ValueError, "sinks has the shape"),
        (lambda c: {"out": c.q[:1].clone().expand_as(c.q)}, ValueError, "out overlaps itself"),
        (lambda c: {"out": c.q.view(4, 21, 32).transpose(0, 1)}, ValueError, "out overlaps q"),
    ],
)
def test_bad_arguments(fault, error, message):
    case = make_case([(1, 9), (20, 30)])
    with pytest.raises(error, match=message):
        tw.ops.paged_attention(**vars(case) | fault(case))


def test_the_stated_maxima_hold():
    case = make_case([(1, 9), (20, 30)])
    with pytest.raises(ValueError, match="2 requests, but max_batch is 1"):
        attention_for(case, max_batch=1).plan(*case.batch)
    with pytest.raises(ValueError, match="21 query tokens, but max_tokens is 20"):
        attention_for(case, max_tokens=20).plan(*case.batch)
    with pytest.raises(ValueError, match="call plan before run"):
        attention_for(case).run(*case.layer)


@pytest.mark.parametrize(("parts", "dtype"), [(1, torch.float32), (2, torch.float16), (4, torch.bfloat16)])
def test_merge_states(device, parts, dtype):
    generator = torch.Generator().manual_seed(parts)
    outs = torch.randn(parts, 11, 3, 80, generator=generator).to(dtype)
    lses = 3 * torch.randn(parts, 3, 11, generator=generator).transpose(1, 2) - 200
    empty = torch.rand(lses.shape, generator=generator) < 0.4
    empty[:, 0] = True
    exact = lses.double().masked_fill(empty, -torch.inf)
    expected = (exact.softmax(0).nan_to_num(0.0)[..., None] * outs).sum(0), exact.logsumexp(0)
    outs[empty], lses[empty] = torch.nan, -torch.inf
    lses[0][empty[0]] = torch.inf
    found = tw.ops.merge_states(list(outs.to(device)), list(lses.to(device)))
    assert found[0].dtype == dtype
    for ours, theirs in zip(found, expected):
        assert_close(ours, theirs, 2)


def test_merge_states_refuses_parts_that_differ():
    out, lse = torch.zeros(2, 3, 8), torch.zeros(2, 3)
    with pytest.raises(ValueError, match="one LSE for each"):
        tw.ops.merge_states([out, out], [lse])
    with pytest.raises(ValueError, match=r"outs\[1\] has the shape"):
        tw.ops.merge_states([out, out[:1]], [lse, lse])
    with pytest.raises(TypeError, match=r"lses\[0\] has the dtype float16"):
        tw.ops.merge_states([out], [lse.half()])


def test_many_small_items_are_left_uncut(device):
    case = make_case([(300, 300), (1, 90), *[(37, 100)] * 30, (129, 140)], device, heads=(16, 4))
    attention = attention_for(case, num_cus=2)
    check(case, attention)
    assert "0 items split" in attention.draw_plan().rpartition("Prefill")[2]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k_cache", "kv_indices"])
def test_arrays_left_on_the_host_are_refused(name):
    case = vars(make_case([(1, 9)], "cuda"))
    with pytest.raises(ValueError, match=f"{name} is on cpu"):
        tw.ops.paged_attention(**case | {name: case[name].cpu()})
