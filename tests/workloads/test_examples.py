import re
import warnings

import numpy as np
import pytest
import torch

import pto_wsp
import tilewright as tw
from examples import builder_attention, ragged_attention
from pto.rt import npu
from tilewright.tolerances import assert_close


def attention_inputs(device, batch=3):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, 8, 32, 128), (batch, 128, 128), (batch, 128, 128)
    q, k, v = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    return q / 4, k, v, torch.zeros_like(q)


def check_attention(q, k, v, out):
    assert_close(out, (q.double() @ k.double()[:, None]).softmax(-1) @ v.double()[:, None])


def test_builder_attention(target, device):
    arrays = attention_inputs(device)
    program = builder_attention.scheduled(*arrays).compile()
    program.execute()
    check_attention(*arrays)
    assert (program.stats.task_count, program.stats.launches) == (24, 1 if target == "cuda" else 24)


def test_the_specifications_complete_workflow_runs_as_written(shared, target, device):
    (specification,) = shared.glob("*/002_*.txt")
    code = re.search(r"### 4\.3.*?```python\n(.*?)```", specification.read_text(), re.DOTALL)[1]
    arrays = attention_inputs(device)
    tensors = {name: tw.Tensor(x, x.shape, tw.DType.F32) for name, x in zip("QKVO", arrays)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        exec(code.replace('"ascend_npu"', repr(target)), {"batch_size": 3, **tensors})
    check_attention(*arrays)


def test_ragged_attention(device):
    rng = np.random.default_rng(1)
    arrays = [rng.standard_normal((90, heads, 16), np.float32) for heads in (6, 2, 2, 6)]
    tensors = [torch.tensor(x, device=device) for x in arrays]
    program = ragged_attention.ragged_attention(tw.Ragged(2, [45, 45]), *map(tw.Tensor, tensors)).compile()
    compiles = tw.cache_info().compiles
    for lengths in ([1, 0, 65, 24], [32, 58], [90]):
        program.bind(sequences=lengths).execute()
        assert_close(tensors[3], ragged_attention.reference(lengths, *arrays[:3]))
        assert not program.dispatch.groups[0].serial
    assert tw.cache_info().compiles == compiles


@pytest.mark.parametrize("example", [builder_attention, ragged_attention])
def test_examples_run(example, capsys):
    example.main()
    assert "task" in capsys.readouterr().out


def test_the_pto_import_paths_give_the_same_objects():
    aliases = {"kernel": "jit_kernel", "pto": "tl"}
    for module in (pto_wsp, npu):
        assert all(getattr(module, n) is getattr(tw, aliases.get(n, n)) for n in module.__all__)
