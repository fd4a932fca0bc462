import pytest
import torch

import tilewright as tw
from tests.backends.gpu.cases import CASES
from tilewright.backends.gpu.short_integers import widen_short_integers
from tilewright.ir import OPS, Block, Function, OpBuilder
from tilewright.ir.traits import OpDef
from tilewright.passes import run_passes
from tilewright.passes.padding import pad_tiles
from tilewright.runtime.compiler import compile_function
from tilewright.tolerances import assert_close


@pytest.mark.parametrize("name", CASES)
def test_padding_and_widening_change_no_result(name):
    case = CASES[name]
    copies = [x.clone() if torch.is_tensor(x) else x for x in case.arguments]
    with tw.target("cpu_sim"):
        record = case.kernel.bind(case.grid, *copies)
    padded = run_passes(record.executable.function, pad_tiles, widen_short_integers)
    assert all(n & (n - 1) == 0 for op in padded.walk() for value in op.results for n in value.shape)
    compile_function(padded, "cpu_sim", {}).launch(record.grid, record.arguments)
    for ours, expected in zip(filter(torch.is_tensor, copies), case.run("cpu_sim")):
        assert_close(ours, expected)


def test_an_op_that_padding_does_not_know_is_refused(monkeypatch):
    monkeypatch.setitem(OPS, "reverse", OpDef(lambda op: [op.operands[0].type]))
    builder = OpBuilder(Block())
    builder.value("reverse", builder.arange(12))
    with pytest.raises(tw.CompileError, match="'reverse' needs extents that are powers of two"):
        pad_tiles(Function("kernel", builder.block))
