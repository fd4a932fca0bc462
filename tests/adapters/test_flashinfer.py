import functools
import math

import pytest
import torch

from tests.ops.attention_cases import make_case, reference
from tilewright.adapters.flashinfer import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    fast_decode_plan,
)
from tilewright.tolerances import assert_close

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def pages_of(case):
    return case.kv_indptr.cpu(), case.kv_indices, (case.context_lens - 1) % 4 + 1, 4, 2, 32, 4


@DEVICES
def test_decode_from_a_cache_by_heads_with_fixed_buffers(device):
    indices = torch.zeros(200, dtype=torch.int32, device=device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(indices, "HND", True, paged_kv_indices_buffer=indices)
    for requests in ([(1, 70), (1, 4), (1, 0)], [(1, 9), (1, 300), (1, 1)]):
        case = make_case(requests, device)
        wrapper.plan(*pages_of(case), q_data_type="float32", window_left=20)
        out, lse = wrapper.run_return_lse(case.q, torch.stack(case.layer[1:], 1).transpose(2, 3))
        wanted = reference(case, window=21)
        assert_close(out, wanted[0], 2)
        assert_close(lse, wanted[1] / math.log(2), 2)
    with pytest.raises(ValueError, match="batch size is fixed"):
        wrapper.plan(*pages_of(make_case([(1, 5)], device)), q_data_type="float32")


@DEVICES
def test_prefill_with_the_older_call_and_a_mask(device):
    case, wrapper = (
        make_case([(5, 30), (9, 9)], device),
        BatchPrefillWithPagedKVCacheWrapper(torch.empty(1, device=device)),
    )
    wrapper.begin_forward(case.qo_indptr, *pages_of(case), q_data_type=torch.float32)
    assert_close(wrapper.run(case.q, case.layer[1:]), reference(case, causal=False)[0], 2)
    assert_close(
        wrapper.forward(case.q, case.layer[1:], causal=True, sm_scale=0.1),
        reference(case, sm_scale=0.1)[0],
        2,
    )
    mask = torch.cat([torch.ones(5, 30).tril(25).flatten(), torch.ones(9, 9).tril().flatten()]).bool()
    wrapper.plan(case.qo_indptr, *pages_of(case), q_data_type=torch.float32, custom_mask=mask)
    assert_close(wrapper.run(case.q, case.layer[1:]), reference(case)[0], 2)
    with pytest.raises(NotImplementedError, match="k_scale"):
        wrapper.run(case.q, case.layer[1:], k_scale=torch.ones(2))
    lacked = {"custom_mask": ~mask, "pos_encoding_mode": "ALIBI", "o_data_type": "float16"}
    for name, value in (lacked | {"q_data_type": "float8_e4m3fn", "kv_data_type": torch.uint8}).items():
        with pytest.raises(NotImplementedError, match=name):
            wrapper.plan(case.qo_indptr, *pages_of(case), **{"q_data_type": torch.float32, name: value})


@DEVICES
def test_the_fast_plan_keeps_the_dtype_and_an_lse_is_filled(device):
    case = make_case([(1, 70), (1, 4)], device)
    buffers = (case.kv_indptr, case.kv_indices, case.context_lens)
    wrapper = CUDAGraphBatchDecodeWithPagedKVCacheWrapper(case.q, *buffers)
    wrapper.plan(*pages_of(case), q_data_type="float32")
    fast_decode_plan(wrapper, *pages_of(case), window_left=9)
    wanted, lse = reference(case, window=10), case.q.new_empty(2, 4)
    assert_close(wrapper.run(case.q, case.layer[1:], lse=lse), wanted[0], 2)
    assert_close(lse, wanted[1] / math.log(2), 2)


@pytest.mark.gpu
def test_a_graph_replays_with_the_mask_of_the_last_plan():
    case, graph = make_case([(4, 4), (3, 3)], "cuda"), torch.cuda.CUDAGraph()
    wrapper = BatchPrefillWithPagedKVCacheWrapper(case.q, "NHD", True, paged_kv_indices_buf=case.kv_indices)
    masks = [torch.ones(n, n, dtype=torch.bool) for n in (4, 3)]
    plan = functools.partial(wrapper.plan, case.qo_indptr, *pages_of(case), q_data_type="float32")
    plan(custom_mask=torch.cat([mask.flatten() for mask in masks]))
    assert_close(wrapper.run(case.q, case.layer[1:]), reference(case, causal=False)[0], 2)
    with torch.cuda.graph(graph):
        out = wrapper.run(case.q, case.layer[1:])
    plan(custom_mask=torch.cat([mask.tril().flatten() for mask in masks]))
    graph.replay()
    assert_close(out, reference(case)[0], 2)
