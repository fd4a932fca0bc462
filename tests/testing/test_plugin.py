"""Runs pytest on a project that was written for a GPU."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

pytest.importorskip("triton")

PROJECT = """
import pytest, torch, triton
import triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

@triton.autotune([triton.Config({}, num_warps=2), triton.Config({}, num_warps=4)], key=["n"])
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda and x.device == DEVICE
        with torch.cuda.device(x.device):
            double[(1,)](out := x.clone(), x.numel(), BLOCK=128)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return torch.full(gradient.shape, 2.0, device="cuda") * gradient

@pytest.mark.parametrize("block", [128, 131072])
def test_in_place(block):
    host = torch.randn(100)
    x = host.cuda()
    assert x.to("cuda:0") is x
    double[(1,)](x, 100, BLOCK=block)
    torch.cuda.synchronize()
    torch.testing.assert_close(x.cpu(), 2 * host)

def test_autograd():
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4).to("cuda")
    x = torch.randn(3, 4, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
    Double.apply(layer(x)).sum().backward()
    torch.optim.Adam(layer.cuda().parameters()).step()
    with torch.device("cuda"):
        torch.testing.assert_close(layer.bias.grad, torch.full((4,), 6.0))
    assert torch.cuda.get_device_properties(0).multi_processor_count > 0
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"

def test_copies_are_made_where_a_gpu_would_make_them():
    def doubled(x):
        double[(1,)](x, 3, BLOCK=128)

    host = torch.ones(3)
    for moved in (host.to(DEVICE), torch.as_tensor(host.numpy(), device="cuda"), host.to(host.cuda().device)):
        doubled(moved)
    derived = torch.zeros(3, device="cuda") + 1
    saved = derived.to("cpu")
    for same in (derived.cuda(), derived.to(derived.device), derived.to(DEVICE)):
        doubled(same)
    assert (host.sum(), saved.sum(), derived.sum()) == (3, 3, 24)

    @torch.library.custom_op("project::twos", mutates_args=(), device_types="cuda")
    def twos(x: torch.Tensor) -> torch.Tensor:
        doubled(out := torch.ones(3, device="cuda"))
        return out

    with torch.random.fork_rng(), torch.cuda.nvtx.range("twos"), torch.cuda.stream(torch.cuda.current_stream()):
        assert twos(derived).sum() == 6 and isinstance(torch.default_generator, torch.Generator)
    assert torch.compile(lambda x: x + 1, fullgraph=True)(derived).sum() == 27
    assert torch.overrides.get_testing_overrides()
    with pytest.raises(triton.CompilationError):
        double[(1,)](derived, 3, BLOCK=2**21)

def test_out_of_bounds():
    double[(1,)](torch.zeros(100, device="cuda"), 101, BLOCK=128)

def test_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        raise AssertionError

def test_graph():
    torch.cuda.CUDAGraph()
"""


def run_pytest(folder, *options):
    (folder / "test_project.py").write_text(PROJECT)
    installed = entry_points(group="pytest11", name="tilewright")
    plugin = [] if installed else ["-p", "tilewright.testing.plugin"]
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    command = [sys.executable, "-m", "pytest", "-rs", *plugin, *options]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    return result.stdout + result.stderr


def test_on_the_cpu_with_a_check(tmp_path):
    output = run_pytest(tmp_path, "--tilewright=cpu", "--tilewright-check=ascend_npu", "-k", "not bounds")
    assert "4 passed, 2 skipped" in output, output
    assert "no CUDA streams" in output and "no CUDA graphs" in output
    assert "double(*fp32, BLOCK=131072)\n    overflows" in output and "1 of 2 kernel variants fit" in output


def test_the_interpreter_finds_a_fault(tmp_path):
    output = run_pytest(tmp_path, "--tilewright=cpu_sim")
    assert "1 failed, 4 passed, 2 skipped" in output and "x[100] is out of bounds" in output, output


def test_an_unknown_target(tmp_path):
    assert "has no on-chip memory to plan" in run_pytest(tmp_path, "--tilewright-check=cpu")
