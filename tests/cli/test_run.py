import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import sys, torch, triton
from beside import fill

if __name__ == "__main__":
    x = torch.zeros(4, device=triton.runtime.driver.active.get_active_torch_device())
    assert triton.testing.do_bench(lambda: fill[(1,)](x), rep=1) > 0
    print(sys.argv[1:], x.device, x.tolist(), torch.cuda.get_device_capability())
    fill[(1,)](x[:2].clone())
"""
BESIDE = """
import triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 4), 1)
"""


def run(*arguments):
    command = [sys.executable, "-m", "tilewright", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT), (tmp_path / "beside.py").write_text(BESIDE)
    result = run("--target", "cpu_sim", "--device", "hopper", tmp_path / "script.py", "--target", "-h")
    assert result.stdout == "['--target', '-h'] cuda:0 [1.0, 1.0, 1.0, 1.0] (9, 0)\n", result.stderr
    assert "measured on the CPU" in result.stderr and "x[2] is out of bounds" in result.stderr
    assert result.returncode == 1 and "runpy" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"), [(["no.py"], "no file"), (["--target=cuda", "x.py"], "needs a GPU")]
)
def test_bad_input(arguments, words):
    result = run(*arguments)
    assert result.returncode == 2 and words in result.stderr
