import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.analysis.affine import AffineForms
from tilewright.analysis.views import view_of
from tilewright.ir import Block, Function, OpBuilder, TileType, Value, types, verify
from tilewright.passes.carried import carry_offsets
from tilewright.passes.widen import widen_offsets


def ops_of(function, name):
    return [op for op in function.walk() if op.name == name]


@tw.jit
def walk(x, n):
    pointers, unused, constant, total = x + tl.arange(0, 8), 0, n, tl.zeros((8,), tl.float32)
    for _ in range(n):
        for i in range(constant):
            unused += tl.load(x).to(tl.int32)
            constant *= 1
            total += tl.load(pointers)
            pointers += i
    tl.store(x + (tl.program_id(0) * n ^ 1) * n + tl.arange(0, 8), total)


def lowered():
    return walk.lower({"x": "*fp32", "n": "i32"})


def test_loops_carry_only_what_changes_and_is_used():
    function = lowered()
    assert [len(loop.results) for loop in ops_of(function, "for")] == [2, 2]
    assert len(ops_of(function, "load")) == len(ops_of(function, "arange")) == 1


def test_a_pointer_advanced_in_nested_loops_stays_affine():
    kinds = [
        view_of(ops_of(f, "load")[0], AffineForms()).kind(0) for f in (lowered(), carry_offsets(lowered()))
    ]
    assert kinds == ["index", "affine"]


def test_widening_stops_at_bit_operations():
    assert [op.result.dtype for op in ops_of(widen_offsets(lowered()), "mul")] == [types.i32, types.i64]


def test_the_verifier_finds_a_use_before_its_definition():
    builder = OpBuilder(Block([Value(TileType(types.i32), "n")]))
    builder.binary("add", builder.block.params[0], 1)
    builder.block.ops.reverse()
    with pytest.raises(tw.CompileError, match="not defined here"):
        verify(Function("broken", builder.block))
