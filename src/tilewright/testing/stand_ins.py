"""Lets test code that was written for a GPU run on the CPU. docs/testing.md lists what is answered."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.utils._device
import triton
import triton.compiler.errors
import triton.testing
from triton.backends.compiler import GPUTarget

from tilewright.errors import CompileError
from tilewright.testing.devices import GPU, OnTheCpu, names_a_gpu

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
_STREAM = SimpleNamespace(cuda_stream=0, device=GPU, synchronize=lambda: None, query=lambda: True)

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
    get_active_torch_device=lambda: GPU,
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
    mode, generator = OnTheCpu(), torch.Generator
    backward, default_device = (
        torch.autograd.function.BackwardCFunction.apply,
        torch.utils._device.DeviceContext.__init__,
    )

    register_kernel = torch.library.CustomOpDef.register_kernel

    def backward_in_mode(self: Any, *args: Any) -> Any:
        with mode:  # torch leaves the mode for the length of a call, and `backward()` is one call
            return backward(self, *args)

    def register_in_mode(self: Any, device_types: Any, fn: Any = None, /) -> Any:
        """A custom op's body runs inside one call too. One that is only for the GPU becomes the CPU's."""
        if fn is None:
            return functools.partial(register_in_mode, self, device_types)

        @functools.wraps(fn)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return fn(*args, **kwargs)

        is_gpus = device_types in ("cuda", ["cuda"], ("cuda",))
        register_kernel(self, "cpu" if is_gpus else device_types, in_mode)
        return fn

    class AnyGenerator(type(generator)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, generator)

    class Generator(generator, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = None) -> Any:
            return generator.__new__(cls)

    for name, answer in _ANSWERS.items():
        patch.setattr(torch.cuda, name, _answering(answer))
    for name, what in _NEEDS_A_GPU.items():
        patch.setattr(torch.cuda, name, _skipping(f"CUDA {what}"))
    for name in ("do_bench", "do_bench_cudagraph"):
        patch.setattr(triton.testing, name, _skipping("GPU timers"))
    for name in ("device", "device_of", "_DeviceGuard", "stream"):
        patch.setattr(torch.cuda, name, _AnyDevice)
    for name in ("range_push", "range_pop", "mark"):
        patch.setattr(torch.cuda.nvtx, name, _answering(0))
    for module in (triton, triton.compiler, triton.compiler.errors):
        patch.setattr(module, "CompilationError", CompileError)
    patch.setattr(triton.compiler.errors, "CompileTimeAssertionFailure", CompileError)
    patch.setattr(torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state())
    patch.setattr(torch.cuda, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
    patch.setattr(torch.accelerator, "synchronize", _answering(None))
    patch.setattr(torch.library.CustomOpDef, "register_kernel", register_in_mode)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch.Tensor, "is_cuda", property(lambda self: True), raising=False)
    patch.setenv("TORCHDYNAMO_DISABLE", "1")  # or torch.compile would generate code for the GPU
    patch.setattr(torch.autograd.function.BackwardCFunction, "apply", backward_in_mode)
    patch.setattr(
        torch.utils._device.DeviceContext,
        "__init__",
        lambda self, device: default_device(self, GPU if names_a_gpu(device) else device),
    )
    patch.setattr(triton.runtime.driver, "_active", _DRIVER)
    with mode:
        yield
