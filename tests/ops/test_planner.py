import itertools
import json
import math
import warnings

import numpy as np
import pytest
import torch

import tilewright as tw

INPUTS = ("seqlens_qo_indptr", "pages_kv_indptr", "context_lens")
OUTPUTS = ("work_indptr", "work_info", "reduce_indptr", "reduce_final_map", "reduce_partial_map")
UNWRITTEN = -77


def settings(heads=2, tile=4, unit=4, page=2, causal=True, group=3):
    return {
        **{"gqa_ratio": group, "qhead_granularity": group, "num_heads_k": heads, "is_causal": causal},
        **{"qlen_granularity": tile, "kvlen_granularity": unit, "block_size": page},
    }


def batch(queries, contexts, page, device="cpu", dtype=torch.int32, bases=(0, 0), spare=0):
    pages = [-(-context // page) + spare for context in contexts]
    columns = (np.cumsum([bases[0], *queries]), np.cumsum([bases[1], *pages]), contexts)
    return {name: torch.tensor(column, dtype=dtype, device=device) for name, column in zip(INPUTS, columns)}


def buffers(requests, max_qlen, chosen, cus, device="cpu", total=None):
    info = tw.ops.get_ps_metadata_info_v1(
        requests, chosen["num_heads_k"], max_qlen, chosen["qlen_granularity"], cus, total_qlen=total
    )
    made = {"work_metadata_ptrs": torch.empty(info[0][0], dtype=info[0][1], device=device)}
    for name, (shape, dtype) in zip(OUTPUTS, info[1:]):
        made[name] = torch.empty(shape, dtype=dtype, device=device).fill_(UNWRITTEN)
    return made


def assert_plan(found, expected):
    for name in OUTPUTS:
        whole = np.full(found[name].shape, expected[name][-1] if name == "reduce_indptr" else 0)
        if len(expected[name]):
            whole[: len(expected[name])] = expected[name]
        np.testing.assert_array_equal(found[name].cpu().numpy(), whole, err_msg=name)


def dealt_one_by_one(inputs, chosen, cus):
    """The plan, by handing each unit of keys to its compute unit in turn."""
    qo, kv, contexts = (inputs[name].tolist() for name in INPUTS)
    tile, unit, heads = chosen["qlen_granularity"], chosen["kvlen_granularity"], chosen["num_heads_k"]
    clusters, width, step = math.gcd(heads, cus), chosen["qhead_granularity"], unit // chosen["block_size"]
    line = []
    for b, context in enumerate(contexts):
        starts = list(range(qo[b], qo[b + 1], tile))
        for turn in range(len(starts)):
            start = starts.pop(-(turn % 2))
            end = min(start + tile, qo[b + 1])
            count = -(-(context - (qo[b + 1] - end) * chosen["is_causal"]) // unit)
            line += [((b, start, end, count), x) for x in range(count)]
    shares, groups, partials = [], {}, itertools.count(0, tile)
    for positions in np.array_split(np.arange(len(line)), cus // clusters):
        shares.append([])
        for (b, start, end, count), run in itertools.groupby(
            (line[p] for p in positions), key=lambda e: e[0]
        ):
            xs = [x for _, x in run]
            place = -1 if len(xs) == count and not chosen.get("need_lse") else next(partials)
            if place >= 0:
                groups.setdefault((start, end), []).append(place)
            pages = [kv[b] + xs[0] * step, min(kv[b] + (xs[-1] + 1) * step, kv[b + 1])]
            after = 0 if xs[-1] + 1 == count else contexts[b] - (xs[-1] + 1) * unit
            shares[-1].append([b, place, start, end, *pages, after])
    work = [
        [[*item, y * width | (y + 1) * width << 16] for y in own for item in share]
        for own in np.split(np.arange(heads), clusters)
        for share in shares
    ]
    return {
        "work_indptr": np.cumsum([0, *map(len, work)]),
        "work_info": [item for items in work for item in items],
        "reduce_indptr": np.cumsum([0, *(len(groups[key]) for key in sorted(groups))]),
        "reduce_final_map": sorted(groups),
        "reduce_partial_map": [place for key in sorted(groups) for place in groups[key]],
    }


def test_reference_plans(device, shared):
    data = json.loads((shared / "data" / "planner_cases.json").read_text())
    for case in data["cases"] + data["upstream_wrong"]:
        chosen = dict(case["inputs"])
        cus, max_qlen = chosen.pop("cu_num"), chosen.pop("max_qlen")
        inputs = {name: torch.tensor(chosen.pop(name), dtype=torch.int32, device=device) for name in INPUTS}
        made = buffers(len(inputs["context_lens"]), max_qlen, chosen, cus, device)
        shapes = {name: list(x.shape) for name, x in made.items()}
        assert shapes.pop("reduce_partial_map") >= case["shapes"].pop("reduce_partial_map")  # for need_lse
        assert shapes == case["shapes"], case["name"]
        tw.ops.get_ps_metadata_v1(**inputs, **made, **chosen, num_cus=cus)
        assert_plan(made, case["expected"])


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.sweep)])
def test_random_plans_at_the_finest_granularities(device, seeds):
    for seed in seeds:
        draw = np.random.default_rng(seed)
        unit = int(draw.choice([1, 1, 2, 8]))
        page, tile = int(draw.choice([1, unit])), int(draw.choice([1, 1, 3, 16]))
        chosen = settings(int(draw.integers(1, 7)), tile, unit, page, causal=bool(draw.integers(2)))
        requests, cus = int(draw.integers(0, 7)), int(draw.integers(1, 14))
        queries, contexts = draw.integers(0, 20, requests), draw.integers(0, 30, requests)
        dtype, bases = (torch.int32, torch.int64)[seed % 2], draw.integers(0, 9, 2)
        inputs = batch(queries, contexts, page, device, dtype, bases, spare=seed % 3)
        chosen["need_lse"], total = seed % 4 >= 2, int(queries.sum()) if seed % 5 < 2 else None
        made = buffers(requests, max(queries, default=0), chosen, cus, device, total)
        tw.ops.get_ps_metadata_v1(**inputs, **made, **chosen, num_cus=cus)
        assert_plan(made, dealt_one_by_one(inputs, chosen, cus))


def test_more_tiles_than_one_block_of_lanes(device):
    draw, chosen = np.random.default_rng(0), settings(tile=2)
    inputs = batch(draw.integers(0, 6, 700), draw.integers(0, 20, 700), 2, device)
    made = buffers(700, 5, chosen, 6, device)
    tw.ops.get_ps_metadata_v1(**inputs, **made, **chosen, num_cus=6)
    assert_plan(made, dealt_one_by_one(inputs, chosen, 6))


def test_numpy_arrays_and_the_default_compute_units():
    chosen, inputs = settings(), batch([9, 1], [30, 50], 2)
    made = [np.empty(*info) for info in tw.ops.get_ps_metadata_info_v1(2, 2, 9, 4, framework="numpy")]
    tw.ops.get_ps_metadata_v1(*(x.numpy() for x in inputs.values()), 3, 2, *made, 3, 4, 4, 2, need_lse=False)
    found = dict(zip(OUTPUTS, map(torch.from_numpy, made[1:])))
    assert_plan(found, dealt_one_by_one(inputs, chosen, len(made[1]) - 1))


def test_new_sizes_compile_nothing(device):
    for requests in (3, 1, 16, 17):
        chosen = settings(heads=requests, tile=requests)
        made = buffers(requests, 5, chosen, 4, device)
        inputs = {
            name: torch.cat([x[:1], x])[1:]
            for name, x in batch([5] * requests, [9] * requests, 2, device).items()
        }
        before = tw.cache_info().compiles
        tw.ops.get_ps_metadata_v1(**inputs, **made, **chosen, num_cus=4)
        assert requests == 3 or tw.cache_info().compiles == before


def good_call(device="cpu"):
    chosen = settings()
    return {**batch([9, 1], [30, 50], 2, device), **buffers(2, 9, chosen, 6, device), **chosen, "num_cus": 6}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


DATA_FAULTS = [
    ({"seqlens_qo_indptr": ints(0, 9, 4)}, "falls from 9 to 4 at request 1"),
    ({"pages_kv_indptr": ints(0, 15, 3)}, "pages_kv_indptr falls"),
    ({"pages_kv_indptr": ints(0, 15, 39)}, "request 1 has too few pages"),
    ({"context_lens": ints(30, -1)}, r"context_lens\[1\] is -1"),
    ({"seqlens_qo_indptr": ints(0, 9, 2**31 - 1)}, "query tiles, but the buffers hold 6"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *((change, ValueError, message) for change, message in DATA_FAULTS),
        ({"kvlen_granularity": 6}, ValueError, "power of two"),
        ({"block_size": 3}, ValueError, "must divide"),
        ({"qlen_granularity": 0}, ValueError, "qlen_granularity must be at least 1"),
        ({"num_heads_k": 2.0}, TypeError, "num_heads_k must be an integer"),
        ({"qhead_granularity": 20000}, ValueError, "32767"),
        ({"num_cus": 7}, ValueError, "work_indptr has 7 entries"),
        ({"context_lens": [30, 50]}, TypeError, "context_lens must be a NumPy array"),
        ({"context_lens": torch.ones(2)}, TypeError, "int32 or int64"),
        ({"context_lens": ints(30)}, ValueError, "needs 2"),
        ({"context_lens": ints(30, 0, 50, 0)[::2]}, ValueError, "contiguous"),
        ({"work_info": torch.zeros(24, 8, dtype=torch.int64)}, TypeError, "work_info must be int32"),
        ({"work_info": torch.zeros(7, 8, dtype=torch.int32)}, ValueError, "work_info is too short"),
        ({"work_info": torch.zeros(24, 7, dtype=torch.int32)}, ValueError, r"\[n, 8\]"),
        ({"reduce_partial_map": ints(0)}, ValueError, "reduce_partial_map is too short"),
        (
            {"reduce_indptr": torch.zeros(7, dtype=torch.int32, device="meta")},
            ValueError,
            "reduce_indptr .*meta",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, error, message):
    call = good_call()
    with pytest.raises(error, match=message):
        tw.ops.get_ps_metadata_v1(**call | change)
    assert all((call[name] == UNWRITTEN).all() for name in OUTPUTS)


def test_overlapping_buffers_are_refused():
    call = good_call()
    with pytest.raises(ValueError, match="overlaps"):
        tw.ops.get_ps_metadata_v1(**call | {"reduce_indptr": call["work_indptr"]})
    with pytest.raises(ValueError, match="context_lens overlaps work_info"):
        tw.ops.get_ps_metadata_v1(**call | {"context_lens": call["work_info"][3, :2]})


def test_head_ranges_that_miss_heads_warn():
    with tw.target("cpu_sim"), pytest.warns(UserWarning, match="span 2 query heads, not 6"):
        tw.ops.get_ps_metadata_v1(**good_call() | {"qhead_granularity": 1})


@pytest.mark.parametrize("change", [change for change, _ in DATA_FAULTS])
def test_unchecked_faults_stay_in_bounds(change, monkeypatch):
    monkeypatch.setattr("tilewright.ops.arrays.is_recording", lambda: True)  # skips the checks, as a GPU does
    call = good_call() | change
    with tw.target("cpu_sim"):  # which checks every access
        tw.ops.get_ps_metadata_v1(**call)
    assert not any((call[name] == UNWRITTEN).any() for name in OUTPUTS)


@pytest.mark.gpu
@pytest.mark.parametrize(("change", "message"), DATA_FAULTS)
def test_validate_finds_faults_on_a_gpu(change, message):
    with pytest.raises(ValueError, match=message):
        tw.ops.get_ps_metadata_v1(
            **good_call("cuda") | {k: x.cuda() for k, x in change.items()}, validate=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cuda", "cpu"])
def test_a_gpu_is_never_waited_for(source):
    inputs = batch([9, 1], [30, 50], 2, source)
    call = good_call("cuda") | inputs
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        tw.ops.get_ps_metadata_v1(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_plan(call, dealt_one_by_one(inputs, settings(), 6))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    call, graph = good_call("cuda"), torch.cuda.CUDAGraph()
    tw.ops.get_ps_metadata_v1(**call)
    with torch.cuda.graph(graph):
        tw.ops.get_ps_metadata_v1(**call)
    inputs = batch([2, 7], [91, 8], 2)
    for name in INPUTS:
        call[name].copy_(inputs[name])
    graph.replay()
    assert_plan(call, dealt_one_by_one(inputs, settings(), 6))
