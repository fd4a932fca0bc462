"""Lets test code that was written for a GPU run on the CPU. docs/testing.md lists what is answered."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.utils._device
import triton
import triton.testing
from triton.backends.compiler import GPUTarget

_CPU = torch.device("cpu")

# An Ampere card: new enough for bf16, and old enough that libraries take their portable paths.
_PROPERTIES = SimpleNamespace(
    name="tilewright CPU",
    major=8,
    minor=0,
    multi_processor_count=8,
    total_memory=16 << 30,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=163 << 10,
    shared_memory_per_multiprocessor=164 << 10,
    L2_cache_size=40 << 20,
)
_STREAM = SimpleNamespace(cuda_stream=0, device=_CPU, synchronize=lambda: None, query=lambda: True)

_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(["is_available", "is_bf16_supported"], True),
    **dict.fromkeys(["synchronize", "set_device", "empty_cache", "reset_peak_memory_stats", "init"], None),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], None),
    **dict.fromkeys(["current_device", "memory_allocated", "max_memory_allocated"], 0),
    **dict.fromkeys(["current_stream", "default_stream"], _STREAM),
    "is_current_stream_capturing": False,
    "device_count": 1,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "mem_get_info": (_PROPERTIES.total_memory,) * 2,
}
_NEEDS_A_GPU = {"Stream": "streams", "Event": "events", "CUDAGraph": "graphs", "graph": "graphs"}

_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 10 * _PROPERTIES.major, _PROPERTIES.warp_size),
    get_current_device=lambda: 0,
    set_current_device=lambda device: None,
    get_current_stream=lambda device=None: 0,
    get_active_torch_device=lambda: _CPU,
    get_device_interface=lambda: torch.cuda,
    utils=SimpleNamespace(
        get_device_properties=lambda device: {
            "multiprocessor_count": _PROPERTIES.multi_processor_count,
            "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "warpSize": _PROPERTIES.warp_size,
        }
    ),
)


def _names_a_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _OnTheCpu(torch.overrides.TorchFunctionMode):
    """A move between devices still copies, so a test's reference is safe from a kernel that works in place."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that were asked for on the GPU

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if func in (torch.Tensor.cpu, torch.Tensor.pin_memory):
            return args[0].clone()
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {}
        if func is torch.Tensor.to and len(args) > 1 and _names_a_gpu(args[1]):
            args = (args[0], _CPU, *args[2:])
        elif func is torch._C._nn._parse_to and args and _names_a_gpu(args[0]):
            return func(_CPU, *args[1:], **kwargs)
        elif _names_a_gpu(kwargs.get("device")):
            kwargs["device"] = _CPU
        else:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.layout is torch.strided:
            if func is torch.Tensor.to and result is args[0] and result.untyped_storage() not in self.moved:
                result = result.clone()
            self.moved.add(result.untyped_storage())
        return result


def _skipping(what: str) -> type:
    """A class, since such names also stand in annotations and in `isinstance`."""

    def skip(*args: Any, **kwargs: Any) -> None:
        pytest.skip(f"tilewright runs this on the CPU, which has no {what}", allow_module_level=True)

    return type("NeedsGpu", (), {"__new__": skip})


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class _AnyDevice(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


@contextlib.contextmanager
def pretend_to_have_a_gpu(patch: pytest.MonkeyPatch) -> Iterator[None]:
    mode, generator = _OnTheCpu(), torch.Generator
    backward, default_device = (
        torch.autograd.function.BackwardCFunction.apply,
        torch.utils._device.DeviceContext.__init__,
    )

    def backward_in_mode(self: Any, *args: Any) -> Any:
        with mode:  # torch leaves the mode for the length of a call, and `backward()` is one call
            return backward(self, *args)

    class Generator(generator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = None) -> Any:
            return generator.__new__(cls)

    for name, answer in _ANSWERS.items():
        patch.setattr(torch.cuda, name, _answering(answer))
    for name, what in _NEEDS_A_GPU.items():
        patch.setattr(torch.cuda, name, _skipping(f"CUDA {what}"))
    for name in ("do_bench", "do_bench_cudagraph"):
        patch.setattr(triton.testing, name, _skipping("GPU timers"))
    patch.setattr(torch.cuda, "device", _AnyDevice)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    patch.setattr(torch.autograd.function.BackwardCFunction, "apply", backward_in_mode)
    patch.setattr(
        torch.utils._device.DeviceContext,
        "__init__",
        lambda self, device: default_device(self, _CPU if _names_a_gpu(device) else device),
    )
    patch.setattr(triton.runtime.driver, "_active", _DRIVER)
    with mode:
        yield
