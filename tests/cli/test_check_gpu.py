import json

import pytest

from tilewright.cli import main

pytest.importorskip("triton")

KERNELS = """
import a_whole_server
import triton
import triton.language as tl
from triton.language.extra import libdevice
import helpers
from helpers import twice

SCALE, WIDTH = 2, tl.constexpr(16)
x = a_whole_server.start()

@triton.jit
def good(x, n: tl.int32, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    ROWS: tl.constexpr = 2
    at = tl.arange(0, BLOCK)[None, :] + tl.arange(0, ROWS)[:, None] * tl.arange(0, WIDTH).shape[0]
    tl.store(x + at, libdevice.tanh(helpers.twice(twice(tl.load(x + at, mask=at < n))).to(DTYPE)))

@triton.jit
def scaled(x):
    tl.store(x, SCALE)

@triton.jit
def product(x, M: tl.constexpr, K: tl.constexpr):
    m, k = tl.arange(0, M), tl.arange(0, K)
    a, b = tl.load(x + m[:, None] * K + k[None, :]), tl.load(x + k[:, None] * M + m[None, :])
    tl.store(x + m[:, None] * M + m[None, :], tl.softmax(tl.dot(a, b), 1))
"""
HELPERS = "import triton\n\n@triton.jit\ndef twice(x):\n    return x + x\n"


@pytest.fixture
def check(tmp_path, capsys):
    (tmp_path / "kernels.py").write_text(KERNELS), (tmp_path / "helpers.py").write_text(HELPERS)
    (tmp_path / "ours.py").write_text(KERNELS.replace("triton", "tilewright"))

    def run(kernel, options, target="cuda"):
        code = main(
            ["check", str(tmp_path / kernel), "--target", target, "--sig", "x=*fp16", *options.split()]
        )
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_90"), ("rocm", "gfx950")])
def test_a_kernel_with_helpers_compiles(check, target, arch):
    code, output = check("kernels.py:good", "--const BLOCK=64,DTYPE=fp64 --json", target)
    assert code == 0 and json.loads(output).items() >= {"verdict": "compiles", "arch": arch}.items(), output


@pytest.mark.parametrize(
    ("kernel", "options", "words"),
    [
        ("good", "--const BLOCK=96", "must be a power of 2\n    at `at = tl.arange"),
        ("good", "--const BLOCK=64,ROWS=3", "must be a power of 2"),
        ("good", "--const BLOCK=64,WIDTH=3", "must be a power of 2"),
        ("good", "--const BLOCK=64 --num-warps 64", "2,048 threads"),
        ("scaled", "", "global variable SCALE"),
        ("product", "--const M=8,K=8", "K >= 16"),
        ("product", "--const M=64,K=1024", "262,144 bytes of shared memory"),
    ],
)
def test_what_triton_refuses(check, kernel, options, words):
    code, output = check(f"kernels.py:{kernel}", options)
    assert code == 1 and words in output, output


def test_our_own_kernels_go_through_our_back_end(check):
    assert check("ours.py:product", "--const M=8,K=8")[0] == 0
    assert "262144 bytes" in check("ours.py:product", "--const M=64,K=1024")[1].replace(",", "")


def test_bad_input(check):
    assert check("kernels.py:good", "")[0] == 2 and check("kernels.py:scaled", "--vendor")[0] == 2
