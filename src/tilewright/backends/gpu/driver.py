"""Loads a compiled kernel into the CUDA driver, and launches it with no Python on the way."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from tilewright.backends.base import Grid, NativeEntry
from tilewright.backends.gpu.devices import RESERVED_SHARED_BYTES, Gpu
from tilewright.backends.gpu.program import Program
from tilewright.backends.gpu.tensor_maps import Number
from tilewright.errors import LaunchError
from tilewright.ir import types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.toolchain import load_library

AskPython = ctypes.CFUNCTYPE(c_int, POINTER(c_int64), POINTER(c_int32), c_int)

_CALLS = (
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)
_DEFAULT_SHARED_BYTES = 48 << 10
# The driver's own numbers. A map needs its type only to pad with NaN.
_MAX_DYNAMIC_SHARED_BYTES, _SHARED_CARVEOUT = 8, 9
_COOPERATIVE, _CLUSTER, _DEPENDENT = 2, 4, 6
_MAP_TYPES = {types.fp16: 6, types.fp32: 7, types.fp64: 8, types.bf16: 9}
_MAP_BITS = {8: 0, 16: 1, 32: 2, 64: 4}


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int32), ("unused", c_int32), ("value", c_int32 * 16))


class _Kernel(ctypes.Structure):
    """launch.c's Kernel."""

    _fields_ = (
        ("calls", c_void_p * (len(_CALLS) + 1)),
        ("ask_python", AskPython),
        *((name, c_void_p) for name in ("otherwise", "function", "context")),
        ("is_fp32", c_char_p),
        ("table", POINTER(c_int64)),
        ("attributes", POINTER(_Attribute)),
        *((f"{name}_count", c_int32) for name in ("attribute", "requirement", "map", "slot", "param")),
        *((name, c_int32) for name in ("device", "threads", "shared_bytes", "cluster", "resident")),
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

    def load(self, binary: Any, device: int, shared_percent: int = 100) -> tuple[c_void_p, c_void_p]:
        """The kernel's handle and its context. It stays loaded, because a captured graph may hold it."""
        handle, context, module, function = c_int(), c_void_p(), c_void_p(), c_void_p()
        self._call("cuDeviceGet", byref(handle), device)
        self._call("cuDevicePrimaryCtxRetain", byref(context), handle)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call("cuModuleLoadData", byref(module), binary.asm["cubin"])
            self._call("cuModuleGetFunction", byref(function), module, binary.metadata.name.encode())
            if binary.metadata.shared > _DEFAULT_SHARED_BYTES:
                self._call("cuFuncSetAttribute", function, _SHARED_CARVEOUT, shared_percent)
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


def parameter_count(program: Program, binary: Any) -> int | None:
    """How many parameters the machine code takes, or None if it needs more than launch.c gives.

    This reads the PTX, so that it holds for any Triton that keeps the kernel's own parameters first.
    """
    metadata, dtypes = binary.metadata._asdict(), [p.dtype for p in program.function.params]
    needs_scratch = any(value for name, value in metadata.items() if name.endswith("scratch_size"))
    entry = re.search(r"\.entry\s+\w+\(([^)]*)\)", binary.asm.get("ptx", ""))
    if entry is None or needs_scratch or any(map(is_narrow_float, dtypes)):
        return None
    widths = [int(bits) for bits in re.findall(r"\.param\s+(?:\.align \d+ )?\.[a-z](\d+)", entry[1])]
    expected = [8 * dtype.itemsize for dtype in dtypes]
    for tensor_map in program.maps:  # its bytes, its shape and its strides
        expected += [8, *[32] * len(tensor_map.box), *[64] * len(tensor_map.box)]
    fits = widths == expected + [64] * (len(widths) - len(expected))
    return len(widths) if fits and len(metadata.get("tensordesc_meta") or ()) == len(program.maps) else None


def _table(program: Program, binary: Any) -> list[int]:
    """What launch.c reads to check a launch and to make its maps, whose axes the driver lists from the fastest."""
    places = {p.name: k for k, p in enumerate(program.function.params)}

    def words(*numbers: Number) -> Iterator[int]:
        for number in numbers:
            yield from (number.plus, number.modulus, len(number.terms))
            for coefficient, names in number.terms:
                yield from (coefficient, len(names), *(places[name] for name in names))

    table = [word for number, *limits in program.requirements for word in (*words(number), *limits)]
    for own, built in zip(program.maps, binary.metadata.tensordesc_meta if program.maps else ()):
        dtype = _MAP_TYPES.get(own.dtype, _MAP_BITS[own.dtype.bits])
        table += [len(own.box), dtype, built["swizzle"], own.pads_with_nan, *built["block_size"][::-1]]
        table += words(own.base, *own.extents[::-1], *own.strides[::-1])
    return table


def _attributes(metadata: Any) -> list[_Attribute]:
    wanted = [
        (_COOPERATIVE, (1,), metadata.launch_cooperative_grid),
        (_DEPENDENT, (1,), metadata.launch_pdl),
        (_CLUSTER, (metadata.num_ctas, 1, 1), metadata.num_ctas > 1),
    ]
    return [_Attribute(kind, 0, value) for kind, value, is_wanted in wanted if is_wanted]


class LoadedKernel:
    """One binary on one device.

    `ask_python` is called in its place for a grid over the target's limit, and for a launch that it declines.
    """

    def __init__(
        self,
        driver: Driver,
        program: Program,
        binary: Any,
        gpu: Gpu,
        ask_python: Callable[[Any, Any, int], int],
        residents: int | None = None,
    ) -> None:
        """With `residents`, shared memory is set aside for so many programs, and the rest is left to L1."""
        self.driver, metadata = driver, binary.metadata
        wanted = (residents or 0) * (metadata.shared + RESERVED_SHARED_BYTES)
        percent = min(-(-100 * wanted // (gpu.shared_bytes + RESERVED_SHARED_BYTES)) or 100, 100)
        params = program.function.params[: -3 if program.resident else None]
        table, attributes = _table(program, binary), _attributes(metadata)
        self._kernel = _Kernel(
            tuple(driver.calls),
            AskPython(ask_python),
            None,
            *driver.load(binary, gpu.index, percent),
            bytes(p.dtype is types.fp32 for p in params),
            (c_int64 * len(table))(*table),
            (_Attribute * len(attributes))(*attributes),
            *(len(attributes), len(program.requirements), len(program.maps), len(params)),
            parameter_count(program, binary),
            gpu.index,
            32 * metadata.num_warps,
            metadata.shared,
            metadata.num_ctas,
            program.resident * gpu.compute_units,
            program.target.max_grid,
        )
        self.entry = NativeEntry(_address(driver.run), ctypes.addressof(self._kernel))

    def run(self, slots: bytes, grid: Grid) -> int:
        return self.driver.run(byref(self._kernel), slots, (c_int32 * 3)(*grid))

    def decline_to(self, other: LoadedKernel) -> None:
        self._kernel.otherwise = other.entry.context
