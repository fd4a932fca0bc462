"""Triton-Ascend's extensions, against NumPy."""

import sys

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.fuzz.differential import load
from tests.language.tiles import assert_equal, compiled_for, evaluate

X = np.random.default_rng(0).integers(-300, 300, (6, 8), np.int32)
ARRAYS = {"x": X, "n": np.array(2, np.int32), "f": np.float32([1, np.nan, 300.5, -2])}
HELPERS = "al = tl.extra.cann.extension"


def inserted(index, part):
    result = X.copy()
    result[index] = part
    return result


SLICES = {
    "al.extract_slice(x, (n, 1), (3, 4), (1, 2))": X[2:5, 1::2],
    "x.extract_slice([0, n], [6, 2], [1, 0])": X[:, [2, 2]],
    "al.insert_slice(x, -x[:2, :3], (n, 1), (2, 3), (2, 3))": inserted(np.s_[2:5:2, 1::3], -X[:2, :3]),
    "tl.insert_slice(x, x[5:], (n, 0), (1, 8), (1, 1))": inserted(2, X[5]),
    "al.get_element(x, (n, 7))": X[2, 7],
}
OTHERS = {
    "al.index_select_simd(x_ptr, 0, 5 - tl.arange(0, 2), (6, n * 4), (-1, 6), (-1, 4))": np.pad(
        X[[5, 4], 6:], ((0, 0), (0, 2))
    ),
    "x.to(tl.uint8, overflow_mode='saturate')": np.clip(X, 0, 255),
    "tl.cast(f[2:], tl.int8, overflow_mode='trunc')": np.int32([44, -2]),
    "tl.max(f, 0, propagate_nan=True)": np.float32("nan"),
    "tl.min(f, 0, True, propagate_nan=True)[1]": np.int32(1),
    "tl.load(x_ptr + tl.arange(0, 4), tl.arange(0, 4) < n, care_padding=False)[:2]": X[0, :2],
    "tl.extra.cann.libdevice.reciprocal(f.to(tl.float16)[3])": np.float16(-0.5),
}


def test_values(device):
    assert_equal(device, SLICES | OTHERS, HELPERS, **ARRAYS)


def test_slices_compile_for_ascend():
    assert compiled_for("ascend_npu", SLICES, HELPERS, **ARRAYS).source


@pytest.mark.parametrize(
    ("text", "message"),
    {
        "al.extract_slice(x, (4, 0), (3, 8), (1, 1))": "3 lanes from 4, 1 apart, do not fit in an axis of 6",
        "al.insert_slice(x, x, (0, 0), (3, 8), (1, 1))": r"holds i32\[3, 8\]",
        "al.get_element(x, (0,))": "for each axis",
        "x.to(tl.int8, overflow_mode='wrap')": "'trunc' or 'saturate'",
        "al.sync_block_all('all', 0)": "cannot wait for each other",
        "al.sub_vec_id()": "sub_vec_id is not supported",
    }.items(),
)
def test_refusals(text, message):
    with pytest.raises(tw.CompileError, match=message):
        evaluate("cpu", {text: X}, HELPERS, **ARRAYS)


KERNEL = """
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al
from triton.language.extra.ascend.libdevice import relu

@triton.jit
def fuzzed(p):
    x = tl.load(p + tl.arange(0, 4))
    for half in tl.parallel(0, 2, bind_sub_block=True):
        with al.scope(core_mode="vector"):
            part = relu(tl.exp2(al.extract_slice(x, (2 * half,), (2,), (1,))) - 2)
            al.compile_hint(part, "layout")
        tl.store(p + 2 * half + tl.arange(0, 2), part)
"""


def test_a_kernel_imports_the_dialect_from_triton_and_its_hints_get_notes():
    pytest.importorskip("triton")
    from tilewright.runtime.ascend_dialect import offering_ascend_dialect

    x = torch.arange(4, dtype=torch.half)
    with offering_ascend_dialect():
        notes = tw.jit(load(KERNEL))[(1,)](x, unit_flag=True).notes
    assert x.tolist() == [0, 0, 2, 6] and "triton.language.extra.cann" not in sys.modules
    idle = [note.partition(" ")[0] for note in notes if "vendor" in note]
    assert idle == ["unit_flag", "parallel", "scope", "compile_hint('layout')"]


def test_hf32_is_float32_in_the_dialect_alone():
    pytest.importorskip("triton")
    from tilewright.runtime.ascend_dialect import offering_ascend_dialect

    source = """
import triton
import triton.language as tl

@triton.jit
def fuzzed(p):
    at = p + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at), input_precision="hf32"))
"""
    x = torch.eye(16) * 2049
    with pytest.raises(tw.CompileError, match="not 'hf32'"):
        tw.jit(load(source))[(1,)](x)
    with offering_ascend_dialect():
        tw.jit(load(source))[(1,)](x)
    assert torch.equal(x, torch.eye(16) * 2049**2)
