import json
import os
import shlex
import sys
import zipfile
from xml.etree import ElementTree

import pytest
import torch

import tilewright as tw
from tests.onchip.cases import kernel_from
from tilewright.backends.ascend import vendor
from tilewright.cli import main

SERVER_FILE = """\
import torch_npu
import triton
import triton.language as tl
from a_whole_server.platform import detect

from .maths import SCALE, squash

print("importing starts the server")
IS_SPECIAL = detect()
OFFSET = tl.constexpr(triton.next_power_of_2(3))


@triton.autotune(configs=[triton.Config({"BLOCK": 2048})], key=["n"])
@triton.jit
def scale(x_ptr, bias_ptr, out_ptr, n, BLOCK: tl.constexpr, MODE: tl.constexpr = "", OUT: tl.constexpr = tl.float32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = squash(tl.load(x_ptr + i, mask=i < n)) * SCALE + OFFSET
    if bias_ptr is not None:
        x += tl.load(bias_ptr + i, mask=i < n)
    if MODE == "special":
        if IS_SPECIAL:
            x = -x
    tl.store(out_ptr + i, x.to(OUT), mask=i < n)


@triton.jit
def fill(out_ptr):
    BLOCK: tl.constexpr = 4096
    tl.store(out_ptr + tl.arange(0, BLOCK), 1.0)


@triton.jit
def shift(x_ptr):
    i = tl.arange(0, 131072)
    tl.store(x_ptr + i + 1, tl.load(x_ptr + i))
"""
HELPERS = """\
import a_missing_package
import triton
import triton.language as tl

SCALE: tl.constexpr = 2.0


@triton.jit
def squash(x):
    return tl.exp(x)
"""
SIGNATURE = "--sig x_ptr=*fp32,bias_ptr=*float32,out_ptr=*fp32,n=i32"


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    (tmp_path / "kernels.py").write_bytes(b"\xef\xbb\xbf" + SERVER_FILE.replace("\n", "\r\n").encode())
    (tmp_path / "maths.py").write_text(HELPERS)
    monkeypatch.chdir(tmp_path)

    def run(line):
        code = main(shlex.split(line))
        out, err = capsys.readouterr()
        return code, out + err

    return run


def test_the_verdict_with_buffers_lines_and_the_largest_block(cli):
    code, text = cli(f"check kernels.py:scale {SIGNATURE} --const BLOCK=32768")
    assert code == 1 and text.startswith("scale overflows on ascend_npu") and "starts the server" not in text
    assert "131,072 B" in text and "kernels.py:19  x += tl.load(bias_ptr + i, mask=i < n)" in text
    assert "Largest block size that fits: BLOCK=16384." in text
    assert cli(f"check kernels.py:scale {SIGNATURE} --const BLOCK=32768 --target ascend_a5")[0] == 0
    assert "torch_npu" not in sys.modules


def test_constants_of_every_kind_with_json_and_a_plot(cli, tmp_path):
    constants = "bias_ptr=None,BLOCK=32768,MODE=special,IS_SPECIAL=True,OUT=tl.float32"
    code, text = cli(
        f"check kernels.py:scale --sig x_ptr=*fp32,out_ptr=*fp32,n=i32 --const {constants} --json --plot plan.svg"
    )
    report = json.loads(text)
    assert (
        code == 0 and report["vendor_fits"] and report["vendor_bytes"] == report["peak_bytes"]["UB"] == 131072
    )
    assert report["largest_block"] == {"BLOCK": 32768} and report["buffers"][0]["line"] == 17
    titles = ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}title")
    assert len(titles) == len(report["buffers"])


def test_a_local_constexpr_can_be_overridden(cli):
    assert "BLOCK=32768" in cli("check kernels.py:fill --sig out_ptr=*fp32")[1]
    assert cli("check kernels.py:fill --sig out_ptr=*fp32 --const BLOCK=65536")[0] == 1


def test_missing_types_give_a_line_that_works(cli):
    code, text = cli("check kernels.py:scale")
    assert code == 2 and "BLOCK=2048" in text
    assert cli(f"check kernels.py:scale {text.splitlines()[-1]}")[0] == 0


@pytest.mark.parametrize(
    "line, advice",
    [
        ("check absent.py", "pass a Python file"),
        ("check broken.py", "does not parse"),
        ("check empty.py", "empty.py has no kernel; pass a file with"),
        ("check kernels.py:scales", "one of scale, fill, shift"),
        (f"check kernels.py:scale {SIGNATURE} --const BLOCK=64,MODE=special", "--const IS_SPECIAL=VALUE"),
        (f"check kernels.py:scale {SIGNATURE}", "--const BLOCK="),
        ("check kernels.py:fill --sig out_ptr=*fp33", "the types are"),
        ("check kernels.py:fill --sig out_ptr", "pass pairs"),
        ("check kernels.py:fill --sig out=*fp32", "pass one of out_ptr"),
        ("check kernels.py:fill --sig out_ptr=*fp32 --const BLOK=1", "pass one of out_ptr, BLOCK"),
        ("check kernels.py:fill --sig out_ptr=*fp32 --target cpu", "pass one of ascend_npu"),
        ("check kernels.py:fill --sig out_ptr=*fp32 --plot absent/plan.svg", "pass another --plot"),
        ("check kernels.py --launches maths.py", "intercept_triton"),
        ("fit kernels.py --sig out_ptr=*fp32", "pass FILE:KERNEL"),
    ],
)
def test_bad_input_says_what_to_pass(cli, tmp_path, line, advice):
    (tmp_path / "broken.py").write_text("def kernel(:\n")
    (tmp_path / "empty.py").touch()
    code, text = cli(line)
    assert code == 2 and advice in text and text.count("tilewright ") == 1


BUILT_FILE = """\
import numpy as np
from pto.rt.npu import *
from pto_wsp import *

builder = NPUFunctionBuilder("grow").tile("x", 256, 256, DType.F32).memref("X", DType.F32)
builder.load("x", "X").exp("x", "x").store("x", "X")
grow = builder.build()
X = Tensor(np.zeros((3, 256, 256), np.float32), (3, 256, 256), DType.F32)


@workload
def grow_all():
    for b in P(3):
        grow[b](X=X[b])


step = grow_all().dispatch(DispatchPolicy.round_robin(2))
raise SystemExit("the rest of the file does not run")
"""


def test_builder_kernels_and_workloads(cli, tmp_path):
    (tmp_path / "built.py").write_text(BUILT_FILE)
    code, text = cli("check built.py")
    assert code == 1 and "262,144 B  x  built.py:6" in text and "vendor" not in text
    assert cli("check built.py:grow --target ascend_a5")[0] == 0
    assert cli("check built.py:step")[0] == cli("check built.py:grow --sig X=*fp32")[0] == 2
    assert "TEXP(" in cli("emit built.py:grow --target ascend_npu")[1]
    assert cli("emit built.py:step --target ascend_npu -o out")[0] == 0
    assert "task 2 on core 0" in (tmp_path / "out/dispatch/dispatch.cpp").read_text()
    assert {"grow.cpp", "grow_launch.cpp", "Makefile"} <= {path.name for path in (tmp_path / "out").iterdir()}


def test_recorded_launches(cli, shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import ub_kernels

    x = torch.ones(100)
    with tw.target("cpu_sim"), tw.intercept_triton(record="launches.json"):
        ub_kernels.vector_add[(1,)](x, x, x.clone(), 100, BLOCK=32768)
        ub_kernels.row_cumsum[(1,)](x, x.clone(), 1, BLOCK=128)
    code, text = cli(f"check {ub_kernels.__file__} --launches launches.json --json")
    assert code == 1 and [(r["kernel"], r["verdict"]) for r in json.loads(text)] == [
        ("vector_add", "overflows"),
        ("row_cumsum", "fits"),
    ]
    assert cli(f"check {ub_kernels.__file__}:vector_add --launches launches.json --const BLOCK=1024")[0] == 0


def test_fit_prints_a_kernel_that_fits_or_says_why_not(cli, tmp_path):
    code, source = cli(f"fit kernels.py:scale {SIGNATURE} --const BLOCK=262144")
    kernel = kernel_from(source, tmp_path, "scale")
    assert code == 0 and kernel.arg_names == ["x_ptr", "bias_ptr", "out_ptr", "n"]
    assert cli(f"check {kernel.source.file} {SIGNATURE}")[0] == 0
    code, text = cli("fit kernels.py:shift --sig x_ptr=*fp32")
    assert code == 1 and "other offsets" in text


@pytest.mark.skipif(
    not vendor.is_installed(), reason="`tilewright check --vendor` installs the vendor's compiler"
)
def test_the_vendors_compiler_gets_a_standalone_module(cli):
    code, text = cli(f"check kernels.py:scale {SIGNATURE} --const BLOCK=32768 --vendor --json")
    assert code == 1 and json.loads(text)["vendor_compiler"]["need_bytes"] == 262144


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    if not (wheel := os.environ.get("TILEWRIGHT_SGLANG_WHEEL")):
        pytest.skip("TILEWRIGHT_SGLANG_WHEEL does not name the wheel of sglang 1.0.1")
    folder = tmp_path_factory.mktemp("sglang")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(
            folder, [name for name in archive.namelist() if name.endswith(".py") and "/kernels/" in name]
        )
    return folder / "sglang/kernels/ops"


def test_sglangs_allocator(cli, sglang):
    pointers = ",".join(
        f"{name}=*i64"
        for name in ("pre_lens_ptr", "seq_lens_ptr", "last_loc_ptr", "free_page_ptr", "out_indices")
    )
    line = (
        f"check {sglang}/memory/allocator.py:alloc_extend_kernel --sig {pointers} --json --const page_size=16"
    )
    code, text = cli(line)
    assert code == 0 and "auto-multi-buffer" in json.loads(text)["vendor_turned_off"]
    assert cli(f"{line},BLOCK_EXTEND=8192")[0] == 1


@pytest.mark.parametrize("name", ["_fwd_kernel_stage1", "_fwd_grouped_kernel_stage1", "_fwd_kernel_stage2"])
def test_sglangs_decode_attention(cli, sglang, name):
    line = f"check {sglang}/attention/decode_attention.py:{name}"
    code, text = cli(f"{line} {cli(line)[1].splitlines()[-1]}")
    assert code == 0 and "decode_attention.py:" in text
