"""Loads a compiled kernel into the CUDA driver, and launches it with no Python on the way."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from tilewright.backends.base import Grid, NativeEntry
from tilewright.errors import LaunchError
from tilewright.ir import ElementType, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.toolchain import load_library

FoldedLaunch = ctypes.CFUNCTYPE(c_int, POINTER(c_int64), POINTER(c_int32))

_CALLS = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED = 8, 1  # the driver's own numbers


class _Kernel(ctypes.Structure):
    """launch.c's Kernel."""

    _fields_ = (
        ("calls", c_void_p * (len(_CALLS) + 1)),
        ("launch_folded", FoldedLaunch),
        *((name, c_void_p) for name in ("function", "context")),
        ("is_fp32", c_char_p),
        *((name, c_int32) for name in ("slot_count", "param_count", "device", "threads", "shared_bytes")),
        ("max_grid", c_int32 * 3),
    )


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Driver:
    def __init__(self, cuda: ctypes.CDLL, current_stream: Any) -> None:
        self.cuda = cuda
        self.calls = [*(_address(getattr(cuda, name)) for name in _CALLS), _address(current_stream)]
        self.run = load_library(Path(__file__).with_name("launch.c").read_text(), ["-O2"]).run

    def explain(self, code: int) -> str:
        text = c_char_p()
        self.cuda.cuGetErrorString(code, byref(text))
        return text.value.decode() if text.value else f"error {code}"

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self.cuda, name)(*arguments):
            raise LaunchError(f"the CUDA driver's {name} failed: {self.explain(code)}")

    def load(self, binary: Any, device: int) -> tuple[c_void_p, c_void_p]:
        """The kernel's handle and its context. It stays loaded, because a captured graph may hold it."""
        handle, context, module, function = c_int(), c_void_p(), c_void_p(), c_void_p()
        self._call("cuDeviceGet", byref(handle), device)
        self._call("cuDevicePrimaryCtxRetain", byref(context), handle)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call("cuModuleLoadData", byref(module), binary.asm["cubin"])
            self._call("cuModuleGetFunction", byref(function), module, binary.metadata.name.encode())
            if binary.metadata.shared > _DEFAULT_SHARED_BYTES:
                self._call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
                self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.metadata.shared)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))
        return function, context


@functools.cache
def find_driver() -> Driver | None:
    """None where the driver, or torch's C call for the current stream, is not to be had."""
    import torch

    try:
        torch_cuda = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
        return Driver(ctypes.CDLL("libcuda.so.1"), torch_cuda.aoti_torch_get_current_cuda_stream)
    except (OSError, AttributeError):
        return None


def plain_parameter_count(binary: Any, dtypes: Sequence[ElementType]) -> int | None:
    """How many parameters the machine code takes, or None if it needs more than a plain launch.

    This reads the PTX, so that it holds for any Triton that keeps the kernel's own parameters first.
    """
    metadata = binary.metadata._asdict()
    needs = [value for name, value in metadata.items() if name.endswith("scratch_size")]
    needs += [metadata.get(name) for name in ("launch_cooperative_grid", "launch_pdl", "tensordesc_meta")]
    entry = re.search(r"\.entry\s+\w+\(([^)]*)\)", binary.asm.get("ptx", ""))
    if entry is None or any(needs) or metadata.get("num_ctas") != 1 or any(map(is_narrow_float, dtypes)):
        return None
    widths = [int(bits) for bits in re.findall(r"\.param\s+\.[a-z](\d+)", entry[1])]
    expected = [8 * dtype.itemsize for dtype in dtypes]
    return len(widths) if widths == expected + [64] * (len(widths) - len(expected)) else None


class LoadedKernel:
    """One binary on one device. `launch_folded` is called in its place for a grid over `max_grid`."""

    def __init__(
        self,
        driver: Driver,
        binary: Any,
        dtypes: Sequence[ElementType],
        device: int,
        max_grid: Grid,
        launch_folded: Callable[[Any, Any], int],
    ) -> None:
        self.driver = driver
        self._kernel = _Kernel(
            tuple(driver.calls),
            FoldedLaunch(launch_folded),
            *driver.load(binary, device),
            bytes(dtype is types.fp32 for dtype in dtypes),
            len(dtypes),
            plain_parameter_count(binary, dtypes),
            device,
            32 * binary.metadata.num_warps,
            binary.metadata.shared,
            max_grid,
        )
        self.entry = NativeEntry(_address(driver.run), ctypes.addressof(self._kernel))

    def run(self, slots: bytes, grid: Grid) -> int:
        return self.driver.run(byref(self._kernel), slots, (c_int32 * 3)(*grid))
