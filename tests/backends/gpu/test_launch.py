"""The native launch path: against a stand-in for the CUDA driver, and on a GPU."""

import ctypes
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import tilewright as tw
import tilewright.language as tl
from benchmarks.product_kernels import block_pointer_matmul
from tilewright.backends.gpu import executable
from tilewright.backends.gpu.devices import Gpu
from tilewright.backends.gpu.driver import Driver
from tilewright.backends.gpu.grids import split_grid, take_grid_as_arguments
from tilewright.buffers import describe
from tilewright.runtime.compiler import compile_function
from tilewright.targets import TARGETS
from tilewright.toolchain import load_library

FAKE_DRIVER = """
#include <stdint.h>
int64_t seen[8][16], launches, depth, status;
typedef struct { unsigned grid[3], threads[3], shared; void *stream; } Config;
int cuLaunchKernelEx(Config *config, void *f, void **params, void **extra) {
    int64_t *row = seen[launches++];
    for (int axis = 0; axis < 3; axis++) row[axis] = config->grid[axis];
    row[3] = config->threads[0], row[4] = (int64_t)config->stream, row[5] = depth;
    row[6] = *(int64_t *)params[0], row[7] = *(int32_t *)params[1], row[8] = *(int32_t *)params[2];
    row[9] = *(int32_t *)params[4];
    return status;
}
int cuCtxGetCurrent(void **context) { *context = 0; return 0; }
int cuCtxPushCurrent_v2(void *context) { depth++; return 0; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = seen; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "out of luck"; return 0; }
int cuTensorMapEncodeTiled() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuDeviceGet() { return 0; }
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction() { return 0; }
int current_stream(int device, void **stream) { *stream = (void *)(intptr_t)(700 + device); return 0; }
"""


@tw.jit
def mark(out, factor, offset):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.atomic_add(out + place, place * factor + offset)


def lowered():
    return mark.lower({"out": "*fp32", "factor": "fp32", "offset": "i32"})


@pytest.fixture
def fake(monkeypatch):
    library = load_library(FAKE_DRIVER, [])
    for name in ("launches", "status"):
        ctypes.c_int64.in_dll(library, name).value = 0
    monkeypatch.setattr(executable, "find_driver", lambda: Driver(library, library.current_stream))
    monkeypatch.setattr(executable, "find_gpu", lambda *_: Gpu(3, "fake", "sm_90", 32, 1, 1 << 16))
    return library


def launches(library):
    rows = np.ctypeslib.as_array((ctypes.c_int64 * 16 * 8).in_dll(library, "seen"))
    return rows[: ctypes.c_int64.in_dll(library, "launches").value, :10].tolist()


def run_natively(kernel, grid):
    entry = kernel.native_entry("cuda:3")
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(entry.run)
    return run(entry.context, struct.pack("qdq", 1 << 40, 1.0, -5), struct.pack("3i", *grid))


def test_the_driver_gets_the_arguments_the_stream_and_the_context(fake):
    kernel = executable.GpuExecutable(lowered(), TARGETS["cuda"], {"num_warps": 2})
    assert run_natively(kernel, (7, 2, 1)) == 0
    assert launches(fake) == [[7, 2, 1, 64, 703, 1, 1 << 40, 0x3F800000, -5, 0]]
    assert ctypes.c_int64.in_dll(fake, "depth").value == 0


def test_a_grid_over_the_limit_becomes_several_launches(fake):
    kernel = executable.GpuExecutable(lowered(), TARGETS["cuda"], {})
    assert run_natively(kernel, (1, 70000, 1)) == 0
    assert [(row[1], row[8], row[9]) for row in launches(fake)] == [(65535, -5, 0), (4465, -5, 65535)]


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 1, 70000)])
def test_a_driver_error_is_reported(fake, grid):
    kernel = executable.GpuExecutable(lowered(), TARGETS["cuda"], {})
    ctypes.c_int64.in_dll(fake, "status").value = 700
    assert str(kernel.failure(run_natively(kernel, grid))) == "launching mark failed: out of luck"


def test_a_stride_that_tma_cannot_take_goes_to_the_plain_variant(fake):
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys("MNK", "i32")
    function = tw.jit(block_pointer_matmul).lower(signature, {"BM": 64, "BN": 64, "BK": 32})
    kernel = executable.GpuExecutable(function, TARGETS["cuda"], {"num_warps": 2})
    entry = kernel.native_entry("cuda:3")
    run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(entry.run)
    for k in (64, 65, 65, 72):
        assert (
            run(entry.context, struct.pack("6q", *[1 << 40] * 3, 64, 64, k), struct.pack("3i", 9, 1, 1)) == 0
        )
    threads = 256 if "warp_specialize" in kernel.source else 64
    assert [row[3] for row in launches(fake)] == [threads, 64, 64, threads]
    assert kernel._plainer.program.maps == []


def test_every_program_of_a_folded_grid_runs_once():
    out, kernel = np.zeros(60, np.float32), compile_function(take_grid_as_arguments(lowered()), "cpu_sim", {})
    for part, place in split_grid((5, 4, 3), (2, 3, 3)):
        kernel.launch(part, [describe(out), 1.0, 1, *place])
    np.testing.assert_array_equal(out, np.arange(60) + 1)


def assert_marked(out):
    assert torch.equal(out, 2 * torch.arange(len(out), device="cuda") + 3.0)


@pytest.mark.gpu
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("grid", [(5, 4, 3), (2, 70000, 1), (1, 2, 66000)])
def test_grids_on_a_gpu(grid, native, monkeypatch):
    if not native:
        monkeypatch.setattr(executable, "find_driver", lambda: None)
    kernel, out = tw.jit(mark.fn), torch.empty(int(np.prod(grid)), device="cuda")
    for _ in range(2):  # the second launch is warm
        handle = kernel[grid](out.zero_(), 2.0, 3)
        assert_marked(out)
    assert (handle.executable.native_entry(str(out.device)) is not None) == native


@pytest.mark.gpu
def test_a_launch_follows_the_current_stream_into_a_graph():
    out, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tw.jit(mark.fn)[(8,)](out, 2.0, 3)
    assert not out.any()
    graph.replay()
    assert_marked(out)


@pytest.mark.gpu
def test_a_thread_that_never_touched_cuda_can_launch():
    out = torch.zeros(8, device="cuda")
    mark[(8,)](torch.zeros_like(out), 2.0, 3)
    thread = threading.Thread(target=mark[(8,)], args=(out, 2.0, 3))
    thread.start()
    thread.join()
    assert_marked(out)


def test_too_much_shared_memory_is_an_overflow(fake, monkeypatch):
    @tw.jit
    def transpose(x, out):
        i = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + i, tl.trans(tl.load(x + i)))

    small = replace(executable.find_gpu(), shared_bytes=256)
    monkeypatch.setattr(executable, "find_gpu", lambda *_: small)
    with pytest.raises(tw.MemoryOverflowError, match="shared memory"):
        executable.GpuExecutable(transpose.lower({"x": "*fp32", "out": "*fp32"}), TARGETS["cuda"], {})
