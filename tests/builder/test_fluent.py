import dataclasses

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import DType, Location, NPUFunctionBuilder, NPUModule
from tilewright.tolerances import assert_close

F32, I32 = DType.F32, DType.I32


def declared(name="k", shape=(4, 8), dtype=F32, tiles="abc", memrefs="XY", module=None):
    builder = NPUFunctionBuilder(name, module)
    for tile in tiles:
        builder.tile(tile, *shape, dtype)
    for memref in memrefs:
        builder.memref(memref, dtype)
    return builder


def random(*shape, device="cpu", dtype=torch.float32):
    seed = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=seed).to(device, dtype)


def test_elementwise_and_row_operations(device):
    kernel = (
        declared(shape=(5, 24))
        .tile("r", 5, 1, F32)
        .tile("s", 5, 1, F32)
        .scalar("scale", F32)
        .scalar_li("two", 2, I32)
        .load("a", "X")
        .mul("b", "a", "a")
        .add("b", "b", "two")
        .rsqrt("c", "b")
        .div("c", "c", "b")
        .rowmax("r", "a")
        .rowsum("s", "c")
        .rowexpandsub("a", "a", "r")
        .exp("a", "a")
        .rowexpandmul("a", "a", "s")
        .rowmean("s", "b")
        .rowexpandadd("a", "a", "s")
        .sub("a", "a", "c")
        .mul("a", "a", "scale")
        .store("a", "Y")
        .build()
    )
    x, y = random(5, 24, device=device), torch.zeros(5, 24, device=device)
    kernel(X=x, Y=y, scale=0.5)
    b = x * x + 2
    c = b**-1.5
    assert_close(y, ((x - x.amax(1, True)).exp() * c.sum(1, True) + b.mean(1, True) - c) * 0.5)


@pytest.mark.parametrize(("dtype", "kind"), [(F32, torch.float32), (DType.F16, torch.float16)])
@pytest.mark.parametrize("weight_rows", [1, 4])
def test_macros_compute_their_docstrings(device, dtype, kind, weight_rows):
    kernel = (
        declared(shape=(4, 40), dtype=dtype, memrefs="XWYZ")
        .tile("w", weight_rows, 40, dtype)
        .load("a", "X")
        .load("w", "W")
        .rmsnorm("b", "a", "w", eps=1e3)
        .store("b", "Y")
        .softmax("c", "b")
        .softmax("c", "a")
        .store("c", "Z")
        .build()
    )
    x, w = random(4, 40, device=device, dtype=kind) * 300, random(weight_rows, 40, device=device, dtype=kind)
    y, z = torch.zeros_like(x), torch.zeros_like(x)
    kernel(X=x, W=w.squeeze(0), Y=y, Z=z)
    wide = x.double()
    assert_close(y, wide * (wide.square().mean(1, True) + 1e3).rsqrt() * w)
    assert_close(z, wide.softmax(1))


def test_matmul_accumulates_from_zero_over_a_loop_with_a_scalar_bound(device):
    kernel = (
        declared(shape=(16, 16), memrefs="ABC")
        .scalar("n", I32)
        .for_loop("k", 0, "n", 16)
        .load("a", "A", col="k", async_=True, tag="in")
        .load("b", "B", row="k", async_=True, tag="in")
        .wait("in")
        .matmul("c", "a", "b", acc="c")
        .end_for()
        .store("c", "C")
        .pipeline("k", 2)
        .double_buffer("A")
        .set_tile_policy(tm=16)
        .build()
    )
    a, b, c = (
        random(16, 64, device=device),
        random(16, 64, device=device).T,
        torch.ones(16, 16, device=device),
    )
    for n in (48, 0):
        kernel(A=a, B=b, C=c, n=n)
        assert_close(c, a[:, :n].double() @ b[:n].double())


def test_branches_and_downward_loops(device):
    kernel = (
        declared(shape=(2, 8), tiles="a")
        .scalar("n", I32)
        .for_loop("i", 3, -1, -1)
        .load("a", "X", row="2*i")
        .if_then("i*2 < n")
        .add("a", "a", "i")
        .else_branch()
        .fill("a", -1)
        .end_if()
        .if_then("i")
        .store("a", "Y", row="6 - i*2")
        .end_if()
        .end_for()
        .build()
    )
    x, y = random(8, 8, device=device), torch.zeros(8, 8, device=device)
    kernel(X=x, Y=y, n=5)
    assert_close(y, torch.cat([x[:2] * 0 - 1, x[4:6] + 2, x[2:4] + 1, x[:2] * 0]))


def test_a_load_copies(device):
    kernel = declared(memrefs="X").load("a", "X").store("a", "X", row=2).store("a", "X", col=1).build()
    x = random(6, 9, device=device)
    expected, old = x.clone(), x[:4, :8].clone()
    expected[2:, :8] = old
    expected[:4, 1:] = old
    kernel(X=x)
    assert torch.equal(x, expected)


def test_names_never_become_code(device):
    tile, memref = "a); abort(); (", '*/ X\n""" import os'
    builder = NPUFunctionBuilder("1 k(){}\n").tile(tile, 2, 8, F32).memref(memref, F32).scalar("int", F32)
    x = torch.ones(2, 8, device=device)
    builder.load(tile, memref).add(tile, tile, "int").store(tile, memref).build()(**{memref: x, "int": 2})
    assert x.eq(3).all()


def test_module_handles_and_signatures():
    module = NPUModule("m")
    first = declared("first", module=module).scalar_li("one", 1, I32).load("a", "X").store("a", "Y").build()
    with pytest.warns(UserWarning, match="'Y' is neither loaded nor stored"):
        second = declared("second", module=module).load("a", "X").exp("a", "a").store("a", "X").build()
    assert (first.kernel_id, second.kernel_id, module.kernel("second").kernel_id) == (0, 1, 1)
    assert dataclasses.astuple(first.signature) == (["one"], ["X"], ["Y"])
    assert dataclasses.astuple(module.kernel("second").signature) == ([], ["X"], ["X"])
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.name = "other"
    with pytest.raises(ValueError, match="already has a kernel 'first'"):
        module.register(first)
    with pytest.raises(KeyError, match="first, second"):
        module.kernel("third")
    compiled, x = module.compile("cpu_sim"), np.zeros((4, 8), np.float32)
    compiled["second"](X=x)
    assert (x == 1).all()
    assert "exp" in compiled["second"].ir


def test_hints_reach_the_ir_with_the_line_of_each_call():
    builder = declared().tile("w", 8, 8, F32, Location.L1).for_loop("i", 0, 4)
    builder.load("a", "X", row="i*4").load("w", "X")
    builder.matmul("b", "a", "w", use_cube=False)
    builder.store("b", "Y", row="i*4").end_for().double_buffer("a", 3).pipeline("i", 2).hint_sram_budget(64)
    function = builder.build().lower()
    ops = {op.name: op for op in function.walk()}
    assert "builder.matmul" in ops["dot"].loc.text
    assert (ops["dot"].attrs["use_cube"], ops["for"].attrs["num_stages"]) == (False, 2)
    assert function.attrs["tiles"]["a"]["depth"] == 3
    assert (function.attrs["tiles"]["w"]["space"], function.attrs["sram_budget_kb"]) == ("L1", 64)
    with pytest.warns(UserWarning, match="no for_loop has that variable"):
        declared().load("a", "X").store("a", "Y").pipeline("tile_loop").build()


def test_hints_without_effect_are_reported():
    def copying():
        return declared().for_loop("i", 0, 2, unroll=2).load("a", "X").store("a", "Y").end_for()

    with pytest.warns(UserWarning, match="'load', 'compute', 'store'; 'junk' has no effect"):
        copying().pipeline("i", overlap=("junk",))
    assert copying().pipeline("i", overlap="load").build().schedule.pipeline["i"]["overlap"] == ("load",)
    with pytest.warns(UserWarning, match="set_tile_policy has no effect: the kernel has no matmul"):
        copying().set_tile_policy(tm=16).build()
    notes = copying().hint_sram_budget(64).build().compile("cpu").notes
    assert [note.split(":")[0] for note in notes if "effect" in note] == [
        "hint_sram_budget has no effect on cpu",
        "the attribute unroll has no effect on cpu",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.add("a", "a", "typo"), "'typo' is not declared"),
        (lambda b: b.load("X", "a"), "needs a tile here"),
        (lambda b: b.tile("a", 1, 1, F32), "already declared"),
        (lambda b: b.tile("t", 0, 1, F32), "at least 1"),
        (lambda b: b.tile("t", 1, 1, F32, Location.L2), "UB or L1"),
        (lambda b: b.matmul("c", "a", "b"), "shape mismatch in matmul"),
        (lambda b: b.rowsum("b", "a"), "must be 4×1"),
        (lambda b: b.tile("h", 4, 8, DType.F16).add("a", "a", "h"), "dtype mismatch"),
        (lambda b: b.tile("w", 2, 8, F32).rmsnorm("b", "a", "w"), "weight of rmsnorm"),
        (lambda b: b.for_loop("i", 0, 2), "never closed"),
        (lambda b: b.if_then("1").end_for(), "no matching for_loop"),
        (lambda b: b.if_then("a").end_if(), "needs a scalar"),
        (lambda b: b.load("a", "X", row="__import__('os').getpid()"), "no affine offset"),
        (lambda b: b.for_loop("i", 0, 2).load("a", "X", row="i*i").end_for(), "no affine offset"),
        (lambda b: b.for_loop("i", 0, 2).end_for().load("a", "X", row="i"), "enclosing loop"),
        (lambda b: b.load("a", "X", async_=True, tag="t").exp("b", "a").wait("t"), "before wait"),
        (lambda b: b.store("a", "Y", async_=True, tag="t").exp("a", "b").wait("t"), "before wait"),
        (lambda b: b.wait("t"), "no load or store before it"),
        (lambda b: b.memref("Z", F32, shape=(4, 8)).load("a", "Z", row=1), "out of range"),
        (lambda b: b.load("a", "X", row=-1), "out of range"),
        (lambda b: b.double_buffer("typo"), "not declared"),
    ],
)
def test_mistakes_fail_by_build_and_name_their_line(mistake, message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        mistake(declared().load("a", "X").store("a", "Y")).build()
    assert (caught.value.file, caught.value.line) == (__file__, mistake.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Y": None}, "Missing binding for 'Y'"),
        ({"Z": 1}, "Unknown binding 'Z'"),
        ({"one": 1}, "takes no binding"),
        ({"n": 1.5}, "must be a i32"),
        ({"n": 5}, r"out of range: 'k' reaches \[5:9, 0:8\] of 'X'"),
        ({"X": np.zeros((8, 8))}, "dtype mismatch"),
        ({"X": [1.0]}, "must be bound to an array"),
        ({"Y": np.broadcast_to(np.float32(0), (4, 8))}, "read-only"),
    ],
)
def test_wrong_bindings_fail_before_anything_runs(changes, message):
    builder = declared().scalar("n", I32).scalar_li("one", 1, I32)
    kernel = builder.fill("a", 7).store("a", "Y").load("a", "X", row="n").build()
    y = np.zeros((4, 8), np.float32)
    bindings = {"X": np.zeros((8, 8), np.float32), "Y": y, "n": 0} | changes
    with pytest.raises(ValueError, match=message) as caught:
        kernel(**{name: x for name, x in bindings.items() if x is not None})
    assert "kernel(**" in str(caught.value)
    assert not y.any()
