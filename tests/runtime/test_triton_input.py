import json
import runpy
import threading

import pytest
import torch

import tilewright as tw
import tilewright.language as twl
from tilewright.tolerances import assert_close

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def twice(x):
    return x + x


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64}, num_warps=2)], key=["n"])
@triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
@triton.jit(do_not_specialize=["n"])
def double_in_place(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else at < n
    tl.extra.cuda.gdc_wait()
    tl.store(x + at, twice(tl.load(x + at, mask=mask)), mask=mask)


def grid(given):
    return (triton.cdiv(given["n"], given["BLOCK"]),)


def test_tuning_leaves_no_trace_in_the_result(device):
    kernel, x = tw.jit(double_in_place), torch.ones(200, device=device)
    kernel[grid](x, 100, launch_pdl=True)
    kernel[grid](x, 128)
    assert x.tolist() == [4] * 100 + [2] * 28 + [1] * 72 and kernel.best_config in double_in_place.configs


def test_our_own_wrappers(device):
    @tw.autotune([tw.Config({"BLOCK": 2**21}), tw.Config({"BLOCK": 8}), tw.Config({"BLOCK": 32})], key=["n"])
    @tw.heuristics({"STEP": lambda given: given["n"] // 10})
    @tw.jit
    def count(total, n, STEP: twl.constexpr, BLOCK: twl.constexpr):
        twl.atomic_add(
            total, twl.sum(twl.where(twl.program_id(0) * BLOCK + twl.arange(0, BLOCK) < n, STEP, 0))
        )

    total = torch.tensor([5], dtype=torch.int32, device=device)
    count[grid](total, 30)
    assert total.item() == 95


def test_interception_covers_other_threads_and_ends(tmp_path):
    x, original = torch.ones(20), triton.JITFunction.run
    with tw.intercept_triton(record=tmp_path / "launches.json"), tw.intercept_triton():
        thread = threading.Thread(target=double_in_place[grid], args=(x, 20))
        thread.start()
        thread.join()
        double_in_place[grid](x, 20)[(1,)](x, 2)
    assert x.tolist() == [8] * 2 + [4] * 18 and triton.JITFunction.run is original
    (launch,) = json.loads((tmp_path / "launches.json").read_text())
    assert launch["signature"] == {"x": "*fp32", "n": "i32"} and launch["constexprs"]["EVEN"] is False


def test_a_host_tensor_descriptor(device):
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def corner(source, out):
        out.store([0, 0], source.load([4, 12]))

    x, out = torch.randn(6, 16, device=device), torch.ones(4, 8, device=device)
    tw.jit(corner)[(1,)](*(TensorDescriptor.from_tensor(t, [4, 8]) for t in (x, out)))
    assert torch.equal(out, torch.nn.functional.pad(x[4:, 12:], (0, 4, 0, 2)))


def test_ten_ordinary_kernels(device, shared):
    theirs = runpy.run_path(str(shared / "data" / "ub_kernels.py"))

    def run(name, programs, inputs, like, *rest):
        out = torch.zeros_like(like)
        tw.jit(theirs[name])[programs](*inputs, out, *rest)
        assert_close(out, like)

    x, y = torch.randn(2, 7, 100, device=device)
    index = torch.randint(700, (7, 100), device=device)
    run("vector_add", (3,), [x, y], x + y, 700, 256)
    run("swiglu", (3,), [x.half(), y.half()], (torch.nn.functional.silu(x) * y).half(), 700, 256)
    run("row_softmax", (7,), [x], x.softmax(1), 100, 100, 128)
    run("broadcast_add_2d", (2, 4), [x, y[0], y[1]], x + y[0, :7, None] + y[1], 7, 100, 4, 32)
    run("masked_where", (3,), [x, y], torch.where(x > 0.3, x, y), 0.3, 700, 256)
    run("loop_dot", (7,), [x, y], (x * y).sum(1), 100, 32)
    run("gather", (3,), [x, index], x.flatten()[index], 700, 256)
    run("row_cumsum", (7,), [x], x.cumsum(1), 100, 128)
    lengths = [torch.tensor(values, device=device) for values in ([4, 0, 8], [12, 4, 20], [9, 2, 5, 7, 3, 1])]
    slots = (lengths[2][:, None] * 4 + torch.arange(4, device=device)).flatten()
    run("alloc_extend_untiled", (3,), lengths, slots, 4, 4, 16)
    run("alloc_extend_tiled", (3,), lengths, slots, 4, 4, 16, 8)


def test_kinds_of_values_can_be_told_apart():
    @triton.jit
    def kernel(x, N: tl.constexpr):
        descriptor = tl.make_tensor_descriptor(x, [8], [1], [8])
        tl.static_assert(isinstance(descriptor, tl.tensor_descriptor) and isinstance((x, x), tl.tuple))
        tl.static_assert(isinstance(N, (tl.constexpr, tl.tensor)) and not isinstance(x, tl.tuple))
        tl.static_assert(f"{N:03d}" == "007")
        tl.make_block_ptr(x, (3,), (1,), (0,), (8,), (0,)).store(
            descriptor.load([0]) + N, boundary_check=(0,)
        )

    x = torch.zeros(8)
    tw.jit(kernel)[(1,)](x, 7)
    assert x.tolist() == [7] * 3 + [0] * 5


def test_a_persistent_grid_is_sized_from_a_warm_up():
    @triton.jit
    def fill(x, n, num_stages: tl.constexpr):
        for at in tl.range(tl.program_id(0), n, tl.num_programs(0), num_stages=num_stages):
            tl.store(x + at, at)

    x = torch.zeros(50)
    with tw.target("cpu"), tw.intercept_triton():
        handle = fill.warmup(torch.float32, 50, num_stages=2, num_warps=8, grid=(1,))
        handle._init_handles()
        occupancy = min(
            65536 // (handle.n_regs * 32 * handle.metadata.num_warps), 4096 // handle.metadata.shared
        )
        handle[(occupancy, 1, 1)](x, 50, 2)
        double_in_place[grid](x, 50)
    assert x.tolist() == list(range(0, 100, 2)) and double_in_place.best_config in double_in_place.configs
    with pytest.raises(tw.CompileError, match="must be dicts"):
        tw.jit(fill).compile("cpu", "*fp32,i32")
