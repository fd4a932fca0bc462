import json
import shlex

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import main

OPS = """\
import torch_npu
from server.triton_utils import HAS_TRITON, tl, triton
from server.sampling import helper_of_the_server

WIDE = 1 << 16

if HAS_TRITON:

    @triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
    @triton.jit
    def scale(x, bias, rows, n, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        at = x + tl.load(rows + tl.program_id(0)) * n + i
        y = tl.load(at, mask=i < n) * 2
        if HAS_BIAS:
            y += tl.load(bias + i, mask=i < n)
        tl.store(at, y, mask=i < n)


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


@triton.jit
def precise(x_ptr):
    tl.store(x_ptr, tl.load(x_ptr).to(tl.float64) / 3)


@triton.jit
def sample(x_ptr):
    helper_of_the_server(x_ptr)


def run(x, rows, n=-1):
    scale[(1,)](x, None, rows, n, BLOCK=1 << max(n, 0).bit_length() if n < 0 else triton.next_power_of_2(n))
    fill[(1,)](x, BLOCK=WIDE)
"""


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/kernels.py").write_text(OPS)
    monkeypatch.chdir(tmp_path)

    def run(line):
        code = main(["check", *shlex.split(line)])
        return code, "".join(capsys.readouterr())

    return run


def test_one_table_in_which_no_kernel_stops_the_rest(check, tmp_path):
    (tmp_path / "broken.py").write_text("@triton.jit\ndef kernel(:\n")
    code, text = check(". --json")
    assert code == 1 and [(r["kernel"], r["verdict"], r["basis"]) for r in json.loads(text)] == [
        ("", "unread", ""),
        ("scale", "fits", "guessed"),
        ("fill", "overflows", "source"),
        ("precise", "refused", "source"),
        ("sample", "unread", "source"),
    ]
    assert json.loads(text)[1]["signature"] == {"x": "*fp32", "bias": "*fp32", "rows": "*i32", "n": "i32"}
    text = check(".")[1]
    assert (
        "--const BLOCK=65536" in text and "no float64" in text and "no module named 'server.sampling'" in text
    )


def test_the_exit_status(check, tmp_path):
    path = tmp_path / "ops/kernels.py"
    path.write_text(OPS.replace(".to(tl.float64)", ""))
    assert check(". --const BLOCK=64")[0] == 2
    path.write_text(path.read_text().replace("helper_of_the_server(x_ptr)", "pass"))
    assert check(". --const BLOCK=64")[0] == 0
    assert check(". --const BLOK=64") == (2, "tilewright check: no kernel in . has 'BLOK'\n")
    path.unlink()
    assert "has no kernel" in check(".")[1]


@pytest.mark.parametrize("body", [".to(tl.float64) /", " %"])
def test_what_the_target_refuses_never_fits(check, tmp_path, body):
    (tmp_path / "k.py").write_text(OPS.replace(".to(tl.float64) /", body))
    code, text = check("k.py:precise --sig x_ptr=*fp32")
    assert code == 1 and text.startswith("precise is refused on ascend_npu") and "k.py:27" in text


def test_loaded_kernels_launch_with_their_heuristics(check):
    kernels = tw.load_kernels("ops/kernels.py")
    x = np.ones((2, 3), np.float32)
    with tw.target("cpu_sim"):
        kernels["scale"][(1,)](x, np.arange(3, dtype=np.float32), np.array([1]), 3, BLOCK=4)
    assert x.tolist() == [[1, 1, 1], [2, 3, 4]]
