"""Triton's wrappers, hooks, arguments and errors keep their meaning, intercepted or under `tw.jit`."""

import pickle

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw
from tilewright.runtime import context, trials

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture(params=["intercepted", "adopted"])
def ours(request):
    """Makes one of Triton's kernels run here."""
    if request.param == "adopted":
        yield tw.jit
    else:
        with tw.intercept_triton():
            yield lambda kernel: kernel


def add_one():
    @triton.jit
    def kernel(x, optional, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at) + 1)

    return kernel


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], key=[], **options)(add_one())


def grid(given):
    return (8 // given["BLOCK"],)


@pytest.mark.parametrize("target", ["cpu", "cpu_sim"])
@pytest.mark.parametrize("full", [torch.full, np.full])
def test_reset_to_zero(ours, target, full):
    theirs = tuned(2, 4, reset_to_zero=["x", "optional"], restore_value=["optional"])
    own = tw.autotune(theirs.configs, [], reset_to_zero=["x", "optional"])(tw.jit(theirs.fn))
    for kernel in (ours(theirs), own):
        with tw.target(target):
            kernel[grid](x := full((8,), 100), None)
            assert x.tolist() == [1] * 8
            kernel[grid](x, None)  # as in Triton, only a launch that tunes is reset
            assert x.tolist() == [2] * 8


@pytest.mark.parametrize("choice", ["fastest", "first", "all"])
def test_hooks(ours, choice):
    calls = []

    def before(given, reset_only=False):
        calls.append("reset" if reset_only else "before")
        given["x"].fill_(7)

    theirs = tuned(2, 4, pre_hook=before, post_hook=lambda given, exception: calls.append("after"))
    theirs.fn.add_pre_run_hook(lambda x, optional, BLOCK, **options: calls.append("run"))
    with trials.tuning_by(trials.Policy(choice)):
        ours(theirs)[grid](x := torch.zeros(8), None)
    assert (
        x.tolist() == [8] * 8 and calls[:3] == ["before", "run", "after"] and calls[-2:] == ["reset", "run"]
    )


def test_a_hook_of_a_plain_kernel(ours):
    (theirs := add_one()).add_pre_run_hook(lambda x, *args, **kwargs: x.zero_())
    for _ in range(3):
        ours(theirs)[(1,)](x := torch.ones(8), None, BLOCK=8)
        assert x.sum() == 8


def test_a_configurations_hook_shapes_a_descriptor_before_the_compile(ours):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def shape(given):
        given["out"].block_shape = [given["BLOCK"]]

    @triton.autotune([triton.Config({"BLOCK": n}, pre_hook=shape) for n in (4, 8)], key=[])
    @triton.jit
    def ones(out, BLOCK: tl.constexpr):
        tl.static_assert(out.block_shape[0] == BLOCK)
        out.store([tl.program_id(0) * BLOCK], tl.full((BLOCK,), 1, tl.float32))

    for kernel in (ours(ones), tw.autotune(ones.configs, [])(tw.jit(ones.fn))):
        kernel[grid](TensorDescriptor.from_tensor(x := torch.zeros(8), [1]))
        assert x.sum() == 8


def test_configurations_are_read_at_each_launch_and_pruned(ours):
    theirs = tuned(2, 4, 8, prune_configs_by={"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 1})
    kernel = ours(theirs)
    assert kernel[grid](torch.zeros(8), None).constants["BLOCK"] == 8
    theirs.configs = [triton.Config({"BLOCK": 1})]
    assert kernel[grid](torch.zeros(8), None).constants["BLOCK"] == 1 == theirs.best_config.kwargs["BLOCK"]


def test_a_choice_is_not_kept_for_a_gpu(ours, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ours(tuned(2, 4, cache_results=True))[grid](torch.zeros(8), None)
    assert not list(tmp_path.iterdir())


def test_all_configurations_must_agree(ours):
    theirs = tuned(2, 4, 3)
    for kernel in (ours(theirs), tw.autotune(theirs.configs, [])(tw.jit(theirs.fn))):
        with (
            trials.tuning_by(trials.Policy("all")),
            pytest.raises(tw.KernelFault, match=r"x\[6\] is 1.0 with"),
        ):
            kernel[grid](x := torch.zeros(8), None)
        assert not x.any()


def test_edited_source():
    @triton.jit
    def step():
        return 1

    @triton.jit
    def kernel(x):
        tl.store(x, tl.load(x) + step())

    x = torch.zeros(1)
    with tw.intercept_triton():
        kernel[(1,)](x), kernel[(1,)](x)
        kernel._unsafe_update_src(kernel.src.replace("+ step()", "+ 10 * step()"))
        kernel[(1,)](x), kernel[(1,)](x)
        assert x == 22
        step._unsafe_update_src(step.src.replace("1", "2"))
        kernel.hash = None
        kernel[(1,)](x)
    assert x == 42


class Pointer:
    def __init__(self, address, dtype, holding=None):
        self.address, self.dtype, self.holding = address, dtype, holding

    def data_ptr(self):
        return self.address


@pytest.mark.parametrize("target", ["cpu", "cpu_sim"])
def test_whatever_has_an_address_and_a_dtype(ours, target):
    x, kernel = torch.zeros(16, dtype=torch.int32), ours(tuned(2, 4))
    views = [Pointer(x.data_ptr(), torch.int32), Pointer(x[4:].data_ptr(), tl.int32, x)]
    views += [triton.reinterpret(x[8:].view(torch.float32), dtype) for dtype in (tl.uint32, torch.int32)]
    with tw.target(target):
        for view in views:
            kernel[grid](view, None)
    assert x.tolist() == [1] * 4 + [2] * 4 + [3] * 4 + [2] * 4
    with tw.target("cpu_sim"), pytest.raises(tw.KernelFault, match="out of bounds"):
        kernel[grid](Pointer(x[12:].data_ptr(), tl.int32, x), None)
    with tw.target(target), pytest.raises(tw.LaunchError, match="no memory"):
        kernel[grid](Pointer(4096, tl.int32), None)


def test_a_tensor_without_memory_is_refused(ours):
    kernel, freed = ours(add_one()), torch.zeros(1 << 20)
    views = [
        freed,
        freed[1 << 18 :],
        torch.zeros(8, device="meta"),
        FakeTensorMode().from_tensor(torch.zeros(8)),
    ]
    for _ in range(3):
        kernel[(1,)](freed, None, 8)
    freed.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(tw.LaunchError, match="argument 'x'"):
            kernel[(1,)](view, None, 8)


def test_options_and_annotations(ours):
    @triton.jit
    def kernel(out, x: float):
        tl.static_assert(x.dtype == tl.float32)
        tl.store(out, x * x)

    for value in (1, 2**20, 2**20, 0.5):
        ours(kernel)[(1,)](out := torch.zeros(1), value, extern_libs={"libdevice": "/opt/libdevice.bc"})
        assert out == value * value


def test_errors_are_tritons_too(ours):
    @triton.jit
    def kernel(x, N: tl.constexpr):
        tl.static_assert(N > 0, "N must be positive")
        tl.store(x, tl.program_id(N))

    with pytest.raises(triton.CompilationError, match="N must be positive") as caught:
        ours(kernel)[(1,)](torch.zeros(1), 0)
    assert isinstance(caught.value, tw.CompileError) and "static_assert" in caught.value.text
    assert pickle.loads(pickle.dumps(caught.value)).line == caught.value.line


def test_errors_take_tritons_class_and_words_where_it_refuses_too():
    kernel, x = add_one(), torch.zeros(8)
    with tw.intercept_triton():
        with pytest.raises(triton.TritonError) as caught:
            kernel[(1,)](x, None, 0)
        assert "arange's end argument must be greater" in str(caught.value.__cause__)
        for kind, args, options in [
            (TypeError, [x], {}),
            (KeyError, [x, None, 8], {"unknown": 1}),
            (OverflowError, [x, 2**64, 8], {}),
            (AssertionError, [x, None, 8], {"num_warps": 3}),
        ]:
            with pytest.raises(kind) as caught:
                kernel[(1,)](*args, **options)
            assert isinstance(caught.value, tw.LaunchError)


def test_assembly_comes_from_tritons_compiler(ours):
    with tw.target("cpu"):
        handle = ours(add_one())[(1,)](torch.zeros(1024), None, 1024)
    assert (
        "ld.global.v4" in handle.asm["ptx"]
        and "tt.store" in handle.asm["ttir"]
        and handle.runs_on == "hardware"
    )


def test_handles_and_what_was_compiled_ahead():
    from triton.backends.compiler import GPUTarget

    source = triton.compiler.ASTSource(
        add_one(), {"x": "*fp32", "optional": "i32", "BLOCK": "constexpr"}, {"BLOCK": 8}
    )
    ahead, x = triton.compile(source, GPUTarget("cuda", 80, 32)), torch.zeros(8)
    with tw.target("cpu"), tw.intercept_triton():
        ahead[(1, 1, 1)](x, 5, 8)
        handles = tuned(2, 4).warmup(torch.float32, None, grid=(1,))
        handles[1][(2, 1, 1)](x, None, 4, stream=0)
    assert x.sum() == 16 and len(handles) == 2


def test_a_warm_up_runs_no_trial(ours):
    theirs = triton.heuristics({"optional": lambda given: None})(tuned(2, 4, reset_to_zero=["x"]))
    with tw.target("cpu"):
        for x in (torch.float32, ones := torch.ones(8)):
            assert ours(theirs).warmup(x, grid=grid).runs_on == "hardware"
    assert ones.sum() == 8


def test_tritons_wrappers_over_our_kernel(ours):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (2, 4)], key=[])(tw.jit(add_one()))
    ours(kernel)[grid](x := torch.zeros(8), None)
    assert x.sum() == 8


def test_a_launch_that_is_recorded_is_not_tuned(ours):
    kernel, seen = ours(tuned(2, 4, reset_to_zero=["x"])), []
    with context.recording(lambda kernel, grid, args, kwargs: seen.append((args[0], kwargs["BLOCK"]))):
        kernel[grid]("a symbol", None)
    assert seen == [("a symbol", 2)]


@pytest.mark.parametrize("choice", ["fastest", "first"])
def test_configurations_that_do_not_compile_or_are_listed_twice(ours, choice):
    @triton.jit
    def kernel(x, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 8)
        tl.store(x + tl.arange(0, BLOCK), 1)

    def launch(*blocks):
        return ours(triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], [])(kernel))[(1,)](
            torch.zeros(8)
        )

    with trials.tuning_by(trials.Policy(choice)):
        assert launch(8, 4, 4).constants["BLOCK"] == 4
        with pytest.raises(tw.CompileError, match="static_assert" if ours is tw.jit else "arange"):
            launch(8, 0)


def test_tritons_environment_sets_options(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    kernel, x = add_one(), torch.zeros(4)
    with tw.intercept_triton():
        assert kernel[(1,)](x, None, 4).options == {"enable_fp_fusion": False}
        assert kernel[(1,)](x, None, 4, enable_fp_fusion=True).options == {"enable_fp_fusion": True}
