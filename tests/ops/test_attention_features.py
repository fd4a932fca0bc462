"""FP8 caches, trees, MLA, block tables, windows by layer, invariance, and torch.compile."""

import random
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tests.ops.attention_cases import make_case, reference
from tests.ops.test_attention import MIXED, assert_right, attention_for, check
from tilewright.ops.attention import paged, tilings
from tilewright.tolerances import assert_close

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("fp8", [FP8, torch.float8_e5m2])
def test_an_fp8_cache_holds_scaled_values(device, fp8):
    most = torch.finfo(fp8).max
    case, scales = make_case(MIXED, device), {"k_scale": 0.02, "v_scale": 2 / most}
    caches = [torch.empty_like(x, dtype=fp8) for x in case.layer[1:]]
    slots = torch.arange(caches[0].shape[0] * 4, device=device)
    tw.ops.write_kv(case.k_cache.flatten(0, 1), case.v_cache.flatten(0, 1), *caches, slots, **scales)
    held = [x.float() * scale for x, scale in zip(caches, scales.values())]
    exact = (case.v_cache.cpu() / scales["v_scale"]).clamp(-most, most).to(fp8).float()
    assert torch.equal(caches[1].float().cpu().nan_to_num(7), exact.nan_to_num(7)) and (exact == most).any()
    (attention := attention_for(case)).plan(*case.batch)
    found = attention.run(case.q, *caches, return_lse=True, **scales)
    assert_right(found, replace(case, k_cache=held[0], v_cache=held[1]))
    with pytest.raises(TypeError, match="but v_cache is float32"):
        attention.run(case.q, caches[0], case.v_cache)


@pytest.mark.parametrize(
    ("fp8", "options"), [(FP8, {}), (FP8, {"softcap": 5.0}), (torch.float8_e5m2, {"sm_scale": -0.1})]
)
def test_an_fp8_cache_takes_queries_outside_float16_s_range(device, fp8, options):
    case = make_case([(1, 300), (3, 9), (40, 150)], device, (8, 2), (128, 128), 16, torch.bfloat16)
    case.q[:, 1], case.q[:, 2], case.q[:, 3] = case.q[:, 1] * 2**-20, case.q[:, 2] * 2**-127, 0
    case.q[:, 4] = torch.eye(128)[7] * 2**20
    caches = [x.to(fp8) for x in case.layer[1:]]
    found = tw.ops.paged_attention(case.q, *caches, *case.batch, **options)
    held = replace(case, k_cache=caches[0].float(), v_cache=caches[1].float())
    assert_close(found, reference(held, **options)[0].bfloat16(), 2)


@pytest.mark.parametrize(("page", "window"), [(16, None), (128, 333)])
def test_the_gpu_s_blocks_of_fp8_may_end_inside_the_next_share(page, window, monkeypatch):
    monkeypatch.setattr(paged, "tilings_for", lambda *_: tilings.for_gpu(4, 32, 32, 2, 227 << 10))
    case = make_case([(1, 900), (2, 65), (1, 330)], "cpu", (8, 2), (32, 32), page, torch.bfloat16)
    caches = [x.to(FP8) for x in case.layer[1:]]
    attention = tw.ops.PagedAttention(
        8, 2, 32, page, torch.bfloat16, "cpu", max_batch=4, max_tokens=4, num_cus=5
    )
    attention.plan(*case.batch)
    found = attention.run(case.q, *caches, return_lse=True, window=window)
    assert_right(found, replace(case, k_cache=caches[0].float(), v_cache=caches[1].float()), window=window)


@pytest.mark.gpu
def test_a_tree_mask_on_the_matrix_units():
    case = make_case(
        [(32, 4096), (1, 9), (200, 300), (5, 129)], "cuda", (8, 2), (128, 128), 16, torch.bfloat16
    )
    mask = torch.rand(len(case.q), 200, generator=torch.Generator().manual_seed(0)) < 0.4
    found = tw.ops.paged_attention(*case.layer, *case.batch, tree_mask=mask.cuda(), return_lse=True)
    assert_right(found, case, tree_mask=mask)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page"), [(16, 64), (128, 64), (128, 1), (96, 16), (40, 128)])
def test_latent_attention_on_the_matrix_units(heads, page):
    case = make_case(
        [(1, 3000), (2, 500), (9, 40), (1, 1)], "cuda", (heads, 1), (576, 512), page, torch.bfloat16
    )
    check(replace(case, v_cache=case.k_cache[..., :512]))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "k_size"), [(torch.bfloat16, 576), (FP8, 576), (torch.bfloat16, 520)])
def test_latent_attention_s_sizes_with_other_caches(dtype, k_size):
    case = make_case([(1, 700), (9, 40)], "cuda", (16, 1), (k_size, 512), 16, torch.bfloat16)
    k, v = (x.to(dtype) for x in case.layer[1:])
    for values in (v, k[..., :512]):
        found = tw.ops.paged_attention(case.q, k, values, *case.batch, return_lse=True)
        assert_right(found, replace(case, k_cache=k.float(), v_cache=values.float()))


def test_a_tree_mask_picks_among_the_new_tokens(device):
    case = make_case([(5, 700), (1, 9), (0, 4), (70, 70), (33, 200)], device)
    mask = torch.rand(len(case.q), 75, generator=torch.Generator().manual_seed(0)) < 0.4
    (attention := attention_for(case)).plan(*case.batch)
    assert_right(attention.run(*case.layer, return_lse=True, tree_mask=mask.to(device)), case, tree_mask=mask)
    with pytest.raises(ValueError, match="70 new tokens, but tree_mask has 8 columns"):
        tw.ops.paged_attention(*case.layer, *case.batch, tree_mask=mask[:, :8].to(device), validate=True)


def test_values_may_be_the_first_features_of_the_keys(device):
    case = make_case([(1, 300), (9, 40), (1, 1)], device, (16, 1), (576, 512), 16, torch.bfloat16)
    cache, new = torch.empty_like(case.k_cache), case.k_cache.flatten(0, 1)
    slots = torch.arange(len(new), device=device)
    tw.ops.write_kv(new, new[..., :512], cache, cache[..., :512], slots)
    check(replace(case, k_cache=cache, v_cache=cache[..., :512]))
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        tw.ops.write_kv(new, new[..., 64:], cache, cache[..., :512], slots)


def test_a_block_table_and_a_window_for_each_layer(device):
    case = make_case(MIXED, device)
    lists = case.kv_indices[: case.kv_indptr[-1]].split(case.kv_indptr.diff().tolist())
    table = torch.nn.utils.rnn.pad_sequence(lists, True, -1).repeat(1, 2)[:, :280]
    attention = attention_for(case)
    for planned in (None, 500):
        attention.plan(case.qo_indptr, None, table, case.context_lens, window=planned)
        for window in (1, 65, 500):
            assert_right(attention.run(*case.layer, return_lse=True, window=window), case, window=window)
    with pytest.raises(ValueError, match="at most the plan's 500"):
        attention.run(*case.layer, window=501)
    with pytest.raises(ValueError, match="too few pages"):
        attention.plan(case.qo_indptr, None, table[:, :9], case.context_lens, validate=True)


@pytest.mark.parametrize(("window", "dtype"), [(None, torch.float32), (100, torch.float16)])
def test_invariant_bits_depend_on_neither_batch_nor_chunks(device, window, dtype):
    case = make_case([(300, 300), (1, 2000), (40, 90)], device, (6, 2), dtype=dtype)

    def attend(q, *batch):
        given = (torch.tensor(x, dtype=torch.int32, device=device) for x in batch)
        qo_indptr, kv_indptr, lengths = given
        return tw.ops.paged_attention(
            q,
            *case.layer[1:],
            qo_indptr,
            kv_indptr,
            case.kv_indices,
            lengths,
            window=window,
            batch_invariant=True,
        )

    whole = attend(case.q, *(x.tolist() for x in (case.qo_indptr, case.kv_indptr, case.context_lens)))
    assert_close(whole, reference(case, window=window)[0], 2)
    for start, end in [(0, 1), (1, 130), (130, 299), (299, 300)]:
        assert torch.equal(attend(case.q[start:end], [0, end - start], [0, 75], [end]), whole[start:end])
    assert torch.equal(attend(case.q[300:301], [0, 1], [75, 575], [2000]), whole[300:301])


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (32, torch.float32, {"window": 2500}),
        (128, torch.bfloat16, {}),
        pytest.param(128, torch.float16, {"window": 2500, "softcap": 9.0}, marks=pytest.mark.gpu),
    ],
)
def test_invariant_bits_do_not_depend_on_who_folds_the_segments(device, size, dtype, options):
    case = make_case([(30, 6150)], device, (4, 1), (size, size), 16, dtype)
    sinks = torch.randn(4, device=device)

    def attend(start, end):
        batch = [0, end - start], [0, 385], [6120 + end]
        qo_indptr, kv_indptr, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in batch)
        return tw.ops.paged_attention(
            *(case.q[start:end], *case.layer[1:], qo_indptr, kv_indptr, case.kv_indices, lengths),
            **options | {"sinks": sinks, "return_lse": True, "batch_invariant": True},
        )

    whole = attend(0, 30)
    assert_right(whole, case, sinks=sinks, **options)
    for start, end in [(0, 1), (23, 25), (3, 22), (29, 30)]:
        assert all(torch.equal(part, all_[start:end]) for part, all_ in zip(attend(start, end), whole))


def test_plan_and_run_trace_whole(device):
    first, second = (make_case(requests, device) for requests in ([(1, 70), (9, 20)], [(9, 9), (1, 81)]))
    attention = attention_for(first)

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def step(layer, batch, out):
        attention.plan(batch[0], batch[1], batch[2] + 0, batch[3])
        attention.run(*layer, out=out, window=5)
        return attention.run(*layer, return_lse=True)

    for case in (first, second):
        assert_right(step(case.layer, case.batch, out := torch.empty_like(case.q)), case)
        assert_close(out, reference(case, window=5)[0], 2)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(48))
def test_random_mixes_of_these_features(device, seed):
    if device == "cpu_sim":
        pytest.skip("the contexts are too long for the interpreter")
    draw, is_latent = random.Random(seed), seed % 4 == 0
    sizes = (
        (576, 512)
        if is_latent
        else draw.choice([(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
    )
    kv_heads = 1 if is_latent else draw.choice([1, 2, 3])
    heads = kv_heads * draw.choice([5, 16, 64, 128] if is_latent else [1, 4, 7, 16, 24]), kv_heads
    requests = [(n, n + draw.choice([0, 70, 2040, 4500])) for n in draw.choices([1, 1, 2, 5, 33], k=4)]
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    case = make_case(
        requests, device, heads, sizes, draw.choice([1, 3, 16, 16, 24, 64, 256]), dtype, seed=seed
    )
    stored = draw.choice([FP8, FP8, torch.float8_e5m2]) if seed % 3 == 0 else dtype
    k, v = (x.to(stored) for x in case.layer[1:])
    v = k[..., :512] if is_latent else v
    extras = [{"window": 2100}, {"tree_mask": torch.rand(len(case.q), 33) < 0.5}, {}]
    options = draw.choice(extras) | draw.choice([{"softcap": 8.0}, {"sinks": torch.randn(heads[0])}, {}])
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    given |= {"return_lse": True, "batch_invariant": draw.random() < 0.5}
    found = tw.ops.paged_attention(case.q, k, v, *case.batch, **given)
    assert_right(found, replace(case, k_cache=k.float(), v_cache=v.float()), **options)
    if given["batch_invariant"] and "tree_mask" not in given:
        last = torch.tensor([0, 1], dtype=torch.int32, device=device), case.kv_indptr[-2:]
        alone = tw.ops.paged_attention(
            case.q[-1:], k, v, *last, case.kv_indices, case.context_lens[-1:], **given
        )
        assert all(torch.equal(one, all_[-1:]) for one, all_ in zip(alone, found))
