"""Values that depend on the installed Triton, and what Triton's own objects mean inside a kernel."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as our_tl

triton = pytest.importorskip("triton")
tl = triton.language


@tw.jit
def our_zeros(x):
    return -x + our_tl.full((), -0.0, our_tl.float32)


@triton.jit
def zeros(x_ptr, out):
    x = tl.load(x_ptr)
    tl.store(out, -x)
    tl.store(out + 1, x * 0 - 0.0 * -1)
    tl.store(out + 2, tl.full((), -0.0, tl.float32))
    tl.store(out + 3, our_zeros(x))


def test_a_new_version_compiles_anew_and_each_helper_keeps_its_own_language(monkeypatch):
    kernel, out, signs = tw.jit(zeros), np.ones(4, np.float32), []
    for version in ("3.7.0", "3.8.0", "3.9.0", "3.6.0"):
        monkeypatch.setattr(triton, "__version__", version)
        for _ in range(2):  # the second launch is native
            kernel[(1,)](np.zeros(1, np.float32), out)
        signs.append(np.signbit(out).astype(int).tolist())
    assert signs == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]


@triton.jit
def softmax(x, AXIS: tl.constexpr):
    at = x + tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)
    tl.store(at, tl.softmax(tl.load(at), AXIS))


@pytest.mark.parametrize(
    ("version", "axis", "is_unlike"), [("3.6.0", 1, True), ("3.6.0", 0, False), ("3.9.0", -1, False)]
)
def test_softmax_is_right_and_says_when_tritons_is_not(monkeypatch, device, version, axis, is_unlike):
    monkeypatch.setattr(triton, "__version__", version)
    x = torch.tensor([[0.0, 0], [5, 5]], device=device)
    expected = x.softmax(axis)
    compiled = tw.jit(softmax)[(1,)](x, axis)
    torch.testing.assert_close(x, expected)
    assert ["tl.softmax" in str(note) for note in compiled.unlike_triton] == [True] * is_unlike


SIZES = {tl.float16: 2, tl.int32: 4}


@triton.constexpr_function
def wider(dtype):
    return tl.float32 if dtype == tl.float16 and dtype.name == "fp16" else dtype


@triton.constexpr_function
def element_of(x):
    return x.dtype if isinstance(x, tl.tensor_descriptor) else x.dtype.element_ty


@triton.jit
def questions(x, n, N: tl.constexpr):
    dtype: tl.constexpr = x.dtype.element_ty
    tl.static_assert(wider(dtype) == tl.float32 and SIZES[dtype] == 2 and dtype in SIZES)
    tl.static_assert(n.dtype.name == "int32" and f"{n.dtype} {x.dtype}" == "int32 pointer<fp16>")
    tl.static_assert(
        str(tl.int1) == "int1" and dtype.codegen_name() == "float16" and dtype.exponent_bias == 15
    )
    tl.static_assert(
        dtype.is_standard_floating() and not (dtype.is_fp8e4b8() or dtype.is_block() or x.dtype.is_fp16())
    )
    tl.static_assert(
        n.dtype.int_signedness == tl.dtype.SIGNEDNESS.SIGNED and dtype.kind() == tl.dtype.KIND.FLOATING
    )
    tl.static_assert(isinstance(x.dtype, tl.pointer_type) and not isinstance(n.dtype, tl.pointer_type))
    tl.static_assert(isinstance(N.type, tl.constexpr_type) and tl.zeros((4,), dtype).type.is_block())
    tl.static_assert(hasattr(tl, "gather") and not hasattr(tl, "rowsum") and getattr(tl, "nothing", 3) == 3)
    tl.static_assert(element_of(x) == element_of(tl.make_tensor_descriptor(x, [n], [1], [8])) == dtype)
    if 0 < (twice := 2 * n) < 9:
        tl.store(x + tl.arange(0, 4), tl.bitonic_merge(tl.load(x + tl.arange(0, 4))) + twice)


def test_dtypes_answer_as_tritons_do_and_its_own_jit_functions_run():
    x = np.array([1, 7, 5, 2], np.float16)
    tw.jit(questions)[(1,)](x, 3, 5)
    assert x.tolist() == [7, 8, 11, 13]


def test_edited_source_is_compiled_with_its_lines():
    @triton.jit
    def kernel(out):
        tl.store(out, PLACEHOLDER)  # noqa: F821

    out, original = np.zeros(1, np.int32), kernel.src
    with pytest.raises(tw.CompileError) as caught:
        tw.jit(kernel)[(1,)](out)
    assert caught.value.line == kernel.fn.__code__.co_firstlineno + 2
    for number in (5, 6):
        kernel._unsafe_update_src(original.replace("PLACEHOLDER", str(number)))
        tw.jit(kernel)[(1,)](out)
        assert out[0] == number


@pytest.mark.skipif(hasattr(tl, "unsqueeze"), reason="this Triton has it")
def test_a_function_of_a_later_triton_names_its_release():
    @triton.jit
    def kernel():
        tl.unsqueeze(tl.arange(0, 4), 0)

    with pytest.raises(tw.CompileError, match=r"tl\.unsqueeze needs Triton 3\.7, but 3\.6"):
        tw.jit(kernel).lower({})


@tl.core._aggregate
class Tally:
    count: tl.tensor
    index: tl.tensor
    STEP: tl.constexpr

    @triton.constexpr_function
    def __init__(self, count, index, STEP):
        self.count, self.index, self.STEP = count, index, tl.constexpr(STEP)

    @triton.jit
    def added(self, x):
        return Tally(self.count + x * self.STEP, self.index + 1, self.STEP)

    @triton.jit
    def __getitem__(self, k):
        return self.count + k


@tl.core.builtin
def doubled(n, _semantic=None):
    return tl.constexpr(n.value * 2)


def test_aggregates_and_python_that_extends_the_front_end():
    @triton.jit
    def kernel(out, n):
        tally = Tally(tl.arange(0, doubled(1)).to(tl.core.get_int_dtype(64, True)), n, 10)
        for i in range(n):
            if i != 2:
                tally = tally.added(i)
        tl.static_assert(tally.count.dtype == tl.dtype("int64"))
        tl.store(out + tl.arange(0, 2), tally[tally.index * 100])

    tw.jit(kernel)[(1,)](out := np.zeros(2, np.int32), 4)
    assert out.tolist() == [740, 741]


def test_a_step_in_a_plain_variable_counts_down_only_in_our_language():
    @triton.jit
    def theirs(out):
        size = 2
        for i in range(9, 0, -size):
            tl.store(out, i)

    @tw.jit
    def ours(out):
        size = 2
        for i in range(9, 0, -size):
            our_tl.store(out, i)
            if i == 3:
                break

    out = np.zeros(1, np.int32)
    with tw.target("cpu_sim"):
        with pytest.warns(UserWarning, match="no iteration"):
            tw.jit(theirs)[(1,)](out)
        assert out[0] == 0
        ours[(1,)](out)
        assert out[0] == 3
