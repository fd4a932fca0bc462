"""The generated Triton compiles for each vendor, and means what the IR means."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.gpu.cases import CASES
from tests.fuzz.differential import difference
from tests.fuzz.modes import MODES
from tests.fuzz.program import Array, Program
from tests.ops.attention_cases import make_case
from tilewright.backends.gpu.pipeline import as_written
from tilewright.backends.gpu.printer import triton_module
from tilewright.ops.attention import paged, tilings
from tilewright.runtime.arguments import OPTIONS, specialize
from tilewright.runtime.context import recording

pytest.importorskip("triton")

VENDORS = pytest.mark.parametrize(("vendor", "assembly"), [("cuda", "ptx"), ("rocm", "amdgcn")])
SIGNATURE = {"x": "*fp32", "out": "*fp32", "n": "i32"}


def compile_launch(vendor, kernel, args, kwargs):
    """The variant that this launch would run, were its arrays on a GPU."""
    seen = specialize(kernel.named(args, kwargs), kernel.policy)
    seen.arguments.clear()
    return kernel.variant(seen, vendor, {name: kwargs[name] for name in kwargs.keys() & OPTIONS}).executable


@VENDORS
@pytest.mark.parametrize("name", CASES)
def test_compiles(name, vendor, assembly):
    case = CASES[name]
    files = compile_launch(vendor, case.kernel, case.arguments, case.options).files()
    assert case.kernel.name in files[f"{case.kernel.name}.{assembly}"]


@VENDORS
def test_attention_compiles_for_the_matrix_units(vendor, assembly, monkeypatch):
    monkeypatch.setattr(paged, "tilings_for", lambda *_: tilings.for_gpu(4, 128, 128, 2, 160 << 10))
    case, built = make_case([(40, 40)], heads=(8, 2), sizes=(96, 128), page=16, dtype=torch.bfloat16), []
    with recording(
        lambda kernel, grid, args, kwargs: built.append(compile_launch(vendor, kernel, args, kwargs))
    ):
        tw.ops.paged_attention(*case.layer, *case.batch)
    _, decode, prefill, _ = built
    for executable in (decode, prefill):
        assert ("mma" if vendor == "cuda" else "mfma") in executable.files()[f"attend.{assembly}"]
        assert executable.binary.metadata.shared <= 160 << 10


def test_triton_s_interpreter_agrees_with_cpu_sim():
    command = [sys.executable, "-m", "tests.backends.gpu.interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    expected = "".join(f"passed {name}\n" for name, case in CASES.items() if case.interpretable)
    assert done.stdout == expected, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_gpu_agrees_with_cpu_sim(name):
    CASES[name].check("cuda", "cuda")


@tw.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def test_the_source_reads_like_the_kernel():
    assert triton_module(as_written(scale.lower(SIGNATURE, {"BLOCK": 64}), pad=False)).text.endswith(
        "def scale(x, out, n):\n"
        "    i = tl.program_id(0) * 64 + tl.arange(0, 64)\n"
        "    v = i < n\n"
        "    v_1 = tl.load(x + i, mask=v, other=0.0)\n"
        "    tl.store(out + i, 2.0 * v_1, mask=v)\n"
    )


def test_aligned_arguments_give_vector_loads():
    x = torch.zeros(4096)
    ptx = [compile_launch("cuda", scale, (x, x, n, 1024), {}).files()["scale.ptx"] for n in (4096, 4095)]
    assert ["ld.global.v4" in text for text in ptx] == [True, False]


def test_short_integers_are_never_packed():
    case = CASES["short_integers_again"]  # int16
    assert "16x2" not in compile_launch("cuda", case.kernel, case.arguments, {}).binary.asm["ptx"]


@pytest.mark.gpu
def test_a_program_that_ptxas_got_wrong_when_its_integers_were_packed():
    body = """\
pid, row, column = tl.program_id(0), tl.arange(0, 33)[:, None], tl.arange(0, 7)[None, :]
v = tl.load(work + pid * 9224 + 1 + column + row % m * 14, mask=row >= column)
if pid == 1:
    v += v * v
flat = tl.arange(0, 231)
tl.store(copied + pid * 231 + flat, tl.reshape(v, (231,)), mask=flat + pid <= m)
at = pid * 231 + tl.arange(0, 7)[:, None] * 33 + tl.arange(0, 33)[None, :]
tl.store(summed + at, tl.cumsum(tl.trans(v), 0).to(tl.uint16))"""
    arrays = tuple(Array({name: 0}, "uint16", 3 * 9224) for name in ("work", "copied", "summed"))
    assert difference(Program(body, (3,), arrays, {"m": 40}), MODES["cuda"]) is None


def test_each_target_takes_its_own_options():
    def options(target):
        compiled = scale.compile(target, SIGNATURE, {"BLOCK": 64}, num_warps=32, waves_per_eu=2, maxnreg=64)
        return compiled.source.splitlines()[-1].removeprefix("LAUNCH_OPTIONS = ")

    assert options("cuda") == "{'num_warps': 32, 'maxnreg': 64}"
    assert options("rocm") == "{'num_warps': 16, 'waves_per_eu': 2}"
    assert options("metax") == "{'num_warps': 4}"
    with pytest.raises(tw.CompileError, match="power of two"):
        scale.compile("cuda", SIGNATURE, {"BLOCK": 64}, num_warps=3)


def test_metax_is_source_only():
    compiled = scale.compile("metax", SIGNATURE, {"BLOCK": 64})
    assert (compiled.runs_on, list(compiled.executable.files())) == ("source only", ["scale.py"])
    with pytest.raises(tw.LaunchError, match="only generates source"):
        compiled.executable.launch((1, 1, 1), [0, 0, 0])


def test_what_triton_refuses_is_blamed_on_the_user_s_line():
    @tw.jit
    def oddly_cached(x):
        value = tl.load(x, cache_modifier=".nonsense")
        tl.store(x, value + 1)

    with pytest.raises(tw.CompileError, match="nonsense") as caught:
        oddly_cached.compile("cuda", {"x": "*fp32"})
    assert "value = tl.load" in caught.value.text
