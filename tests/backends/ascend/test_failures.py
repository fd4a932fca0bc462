import numpy as np
import pytest

import tilewright as tw
from tests.backends.ascend.test_builder_kernels import matmul_builder
from tests.onchip.cases import kernel_of, results
from tilewright.backends import get_backend
from tilewright.backends.ascend import toolchain

SIGNATURE = {"x_ptr": "*fp32", "n": "i32"}


def kernel_with(tmp_path, *lines):
    return kernel_of("x_ptr, n", ["i = tl.arange(0, 64)", *lines], tmp_path)


@pytest.mark.parametrize(
    "line, reason",
    [
        ("tl.store(x_ptr + i, tl.load(x_ptr + i).to(tl.float64) / 3)", "float64"),
        ("tl.store(x_ptr + i, tl.load(x_ptr + i) % 0.3)", "remainder"),
    ],
)
def test_what_the_target_cannot_do_names_its_line(tmp_path, line, reason):
    kernel = kernel_with(tmp_path, line)
    report = tw.analyze(kernel, signature=SIGNATURE)
    assert not report.fits and not report.vendor_fits and reason in report.refusal.message
    with pytest.raises(tw.CompileError, match=reason) as caught:
        kernel.compile("ascend_npu", SIGNATURE)
    assert caught.value.text == line


def test_a_crash_leaves_the_caller_and_its_arrays_alone(simulator, tmp_path):
    compiled = kernel_with(tmp_path, "tl.store(x_ptr + n + i, 1.0)").compile("ascend_npu", SIGNATURE)
    x = np.zeros(100, np.float32)
    with pytest.raises(tw.KernelFault, match="crashed the Ascend simulator"):
        compiled[(1,)](x, 37)
    assert not x.any()
    compiled[(1,)](x, 36)
    assert x.sum() == 64


def test_an_endless_kernel_is_stopped(simulator, tmp_path, monkeypatch):
    kernel = kernel_with(tmp_path, "while n > 0:", "    tl.store(x_ptr + i, 1.0)")
    monkeypatch.setenv("TILEWRIGHT_SIMULATOR_TIMEOUT", "0.3")
    with pytest.raises(tw.KernelFault, match="did not finish"):
        results(kernel, "ascend_npu", (1,), [np.zeros(64, np.float32), 2])


@pytest.mark.parametrize("signal", ["TW_SIGNAL_CORE(PIPE_FIX", "set_flag(PIPE_M, PIPE_FIX"])
def test_a_missing_signal_is_a_deadlock(simulator, tmp_path, signal):
    lines = [
        "at = i[:, None] * 64 + i[None, :]",
        "x = tl.load(x_ptr + at)",
        "tl.store(x_ptr + at, tl.dot(x, x) + x)",
    ]
    compiled = kernel_with(tmp_path, *lines).compile("ascend_npu", SIGNATURE)
    assert signal in compiled.source
    compiled.executable.source = compiled.source.replace(signal, f"// {signal}")
    with pytest.raises(tw.KernelFault, match="deadlock"):
        compiled[(1,)](np.zeros(4096, np.float32), 0)


def test_junk_shows_where_a_tile_is_read_before_it_is_written(simulator, tmp_path):
    compiled = kernel_with(tmp_path, "tl.store(x_ptr + i, 0.0)").compile("ascend_npu", SIGNATURE)
    compiled.executable.source = compiled.source.replace("TEXPANDS(", "// (")
    assert np.isnan(results(compiled, "ascend_npu", (1,), [np.zeros(64, np.float32), 0])[0]).all()


def test_rows_too_far_apart_for_the_cube_core(simulator):
    a, b, c = (
        np.zeros((32, 70000), np.float32),
        np.zeros((32, 64), np.float32),
        np.zeros((32, 64), np.float32),
    )
    with pytest.raises(tw.KernelFault, match="65535 elements apart") as caught:
        matmul_builder().build().compile("ascend_npu")(A=a, B=b, C=c, k=1)
    assert 'load("a", "A"' in caught.value.text


def test_without_the_simulator_the_interpreter_runs_and_says_so(tmp_path, monkeypatch, recwarn):
    monkeypatch.delenv("PTO_ISA_INCLUDE", raising=False)
    monkeypatch.setattr(toolchain, "tool_folder", lambda name: tmp_path / name)
    compiled = kernel_with(tmp_path, "tl.store(x_ptr + i, 1.0)").compile("ascend_a5", SIGNATURE)
    for _ in range(2):
        assert results(compiled, "ascend_a5", (1,), [np.zeros(64, np.float32), 0])[0].all()
    assert compiled.runs_on == "interpreter"
    assert ["tilewright setup ascend_a5" in str(warning.message) for warning in recwarn] == [True]
    assert "tilewright setup" in get_backend("ascend_a5").availability().missing
    monkeypatch.setenv("PTO_ISA_INCLUDE", str(tmp_path))
    with pytest.raises(tw.LaunchError, match="PTO_ISA_INCLUDE"):
        results(compiled, "ascend_a5", (1,), [np.zeros(64, np.float32), 0])
