"""Runs pytest on a project that was written for a GPU."""

import os
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from packaging.version import Version

triton = pytest.importorskip("triton")

PROJECT = Path(__file__).with_name("project")


def run_pytest(file, *options):
    installed = entry_points(group="pytest11", name="tilewright")
    plugin = [] if installed else ["-p", "tilewright.testing.plugin"]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", "--noconftest"]
    command += ["--rootdir=.", "--tb=short", *plugin, *options, f"{file}_cases.py"]
    environment = os.environ | {"PYTHONPATH": paths, "COLUMNS": "200"}
    result = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    return result.stdout + result.stderr


def failed(output):
    return set(re.findall(r"^FAILED \S+::test_(\S+)", output, re.MULTILINE))


def test_the_stand_in_behaves_as_a_gpu():
    output = run_pytest("device", "--tilewright=cpu")
    assert " 15 passed" in output and not failed(output), output
    idle = output.partition("tests that launched no kernel")[2]
    assert set(re.findall(r"::test_(\w+)", idle)) == {
        "generators",
        "short_floats_accumulate_in_float32",
        "what_a_cpu_lacks",
        "a_spawned_process",
    }


@pytest.mark.gpu
def test_a_gpu_behaves_so_too():
    output = run_pytest("device")
    assert " 15 passed" in output and not failed(output), output


def test_an_npu_check_and_the_interpreter():
    options = ["--tilewright=cpu_sim", "--tilewright-check=ascend_npu", "--tilewright-device=generic"]
    output = run_pytest("check", *options, "-k", "block or bounds or idle or generic")
    assert failed(output) == {"out_of_bounds"} and "x[100] is out of bounds" in output, output
    assert "BLOCK=131072, num_warps=2, num_stages=3)\n    overflows" in output
    assert "check_cases.py::test_idle\n1 of 5 tests passed with no kernel launched" in output


def test_a_project_for_an_npu():
    output = run_pytest("npu", "--tilewright-device=npu")
    assert " 4 passed" in output and failed(output) == {"a_vendor_operator"}, output
    assert "has no torch_npu.npu_rms_norm" in output and "BLOCK=65536)\n    overflows" in output
    assert "1 of 2 kernel variants fit" in output


def test_what_tritons_compiler_refuses():
    options = [
        "--tilewright=cpu",
        "--tilewright-check=cuda",
        "--tilewright-strict",
        "--tilewright-device=hopper",
    ]
    output = run_pytest("check", *options, "-k", "not (bounds or generic or 131072)")
    assert failed(output) == {"block[96_0]", "block[96_1]", "global", "dot[8-8]", "dot[64-1024]", "const"}, (
        output
    )
    summary = output.partition("tilewright check: cuda")[2]
    for words in ("must be a power of 2", "at `at = tl.program_id", "global variable SCALE", "K >= 16"):
        assert words in summary
    assert "needs 262,144 bytes of shared memory, of 232,448" in summary and "KernelWarning" in output
    assert ("warning: " in summary and "softmax" in summary) == (Version(triton.__version__) < Version("3.9"))


def test_what_would_go_wrong_in_a_launch():
    options = ["--tilewright=cpu", "--tilewright-check=cuda", "--tilewright-device=hopper"]
    output = run_pytest("launch", *options, "--tilewright-strict")
    expected = {"negative_step", "assertion", "tall_grid", "another_vendors_option", "no_allocator"}
    assert failed(output) == expected and " 5 passed" in output, output
    for words in ("its step is -2", "'five' failed", "70,000 programs", "'waves_per_eu'", "set_allocator"):
        assert words in output
    assert re.findall(r"^warning: .* '(\w+)' ", output, re.MULTILINE) == ["out", "x"], output


def test_every_configuration_and_another_vendor():
    options = ["--tilewright-autotune=all", "--tilewright=cpu", "--tilewright-check=rocm"]
    output = run_pytest("check", *options, "-k", "fill or global")
    assert failed(output) == {"fill[50]", "fill_with_a_broken_configuration"}, output
    assert "out[32] is 0.0 with (BLOCK: 64" in output and "global variable SCALE" in output


def test_an_unknown_target():
    assert "has no on-chip memory to plan" in run_pytest("check", "--tilewright-check=cpu")


def test_the_entry_point_is_light_and_suits_an_old_pluggy():
    code = "import sys, tilewright.testing.plugin; assert not {'torch', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    folder = Path(__file__).parents[2] / "src/tilewright/testing"
    assert not [path for path in folder.glob("*.py") if re.search(r"\bwrapper=", path.read_text())]
