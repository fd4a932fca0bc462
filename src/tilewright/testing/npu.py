"""Turns the stand-in GPU into an Ascend NPU: `torch_npu`, `torch.npu` and Triton-Ascend's driver."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilewright.testing import devices
from tilewright.testing.cards import Card
from tilewright.testing.generators import GpuGenerator

_CUBE_CORES, _VECTOR_CORES = 24, 48
_SOC_VERSION = 220  # the first of those that mean an A2
_AS_FOR_CUDA = """
    Event Stream current_device current_stream default_generators default_stream device device_count device_of
    empty_cache get_device_name get_rng_state get_rng_state_all graph graph_pool_handle init initial_seed
    is_available is_bf16_supported is_current_stream_capturing is_initialized manual_seed manual_seed_all
    max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved memory_stats
    reset_max_memory_allocated reset_peak_memory_stats seed seed_all set_device set_rng_state set_rng_state_all
    set_stream stream synchronize
""".split()  # noqa: SIM905


class OnTheCpu(devices.OnTheCpu):
    def __init__(self, fills_empty: bool = False) -> None:
        super().__init__(fills_empty)
        torch.utils.rename_privateuse1_backend("npu")  # torch cannot undo this
        self.device = torch.device("npu", 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.is_cuda.__get__ and not torch.cuda.is_available():
            return False
        result = super().__torch_function__(func, types, args, kwargs)
        return self.device if result is devices.CUDA else result


def _module(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    return module


def _lacking(name: str) -> Any:
    raise AttributeError(
        f"the stand-in NPU has no torch_npu.{name}: it lacks the vendor's operators and tools"
    )


def _to_npu(x: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return x.to(devices.CUDA)


def _autocast(enabled: bool = True, dtype: Any = torch.float16, cache_enabled: bool = True) -> Any:
    return torch.autocast("npu", dtype, enabled, cache_enabled)


def _forgiving(load_library: Callable[[str], None]) -> Callable[[str], None]:
    """A project's Triton kernels can be tested without the operators that it builds for a chip."""

    def load(path: str) -> None:
        try:
            load_library(path)
        except OSError:
            warnings.warn(f"the stand-in NPU goes on without {path} and its operators", stacklevel=2)

    return load


def answer(patch: Callable[..., None], stack: contextlib.ExitStack, card: Card) -> None:
    """Once the GPU's answers are in place."""
    device, nothing = torch.device("npu", 0), lambda *args, **kwargs: None
    properties = SimpleNamespace(
        name=card.name,
        total_memory=torch.cuda.mem_get_info()[1],
        cube_core_num=_CUBE_CORES,
        vector_core_num=_VECTOR_CORES,
        multi_processor_count=_VECTOR_CORES,
        L2_cache_size=192 << 20,
    )
    shared = {name: getattr(torch.cuda, name) for name in _AS_FOR_CUDA}
    npu = _module(
        "torch_npu.npu",
        **shared,
        NPUGraph=torch.cuda.CUDAGraph,
        utils=_module("torch_npu.npu.utils", **shared),
        matmul=SimpleNamespace(allow_hf32=False),
        conv=SimpleNamespace(allow_hf32=False),
        config=SimpleNamespace(allow_internal_format=False),
        amp=_module("torch_npu.npu.amp", autocast=_autocast),
        set_compile_mode=nothing,
        get_soc_version=lambda: _SOC_VERSION,
        get_device_properties=lambda device=None: properties,
        get_device_limit=lambda device=None: {"cube_core_num": _CUBE_CORES, "vector_core_num": _VECTOR_CORES},
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
        _lazy_init=nothing,
    )

    def contributed(name: str) -> ModuleType:
        """Importing `transfer_to_npu` makes code that was written for CUDA find the NPU."""
        if name != "transfer_to_npu":
            _lacking(f"contrib.{name}")
        patch(torch.cuda, is_available=npu.is_available, device_count=npu.device_count)
        return _module(f"torch_npu.contrib.{name}")

    modules = [
        _module("torch_npu", npu=npu, __version__=torch.__version__, __getattr__=_lacking),
        npu,
        npu.utils,
    ]
    contrib = _module("torch_npu.contrib", __getattr__=contributed)
    modules += [contrib, npu.amp]
    modules.append(_module("triton.runtime.libentry", libentry=lambda: lambda kernel: kernel))
    for name, module in [("torch.npu", npu), *((module.__name__, module) for module in modules)]:
        sys.modules[name] = module
        stack.callback(sys.modules.pop, name, None)
    patch(torch, npu=npu, get_device_module=lambda name=None: torch.cpu if str(name) == "cpu" else npu)
    patch(torch.Tensor, npu=_to_npu, is_npu=property(devices.is_on_gpu))
    patch(torch.nn.Module, npu=_to_npu)
    patch(torch.cuda, is_available=lambda: False, device_count=lambda: 0)
    patch(torch.accelerator, current_accelerator=lambda check_available=False: torch.device("npu"))
    stack.enter_context(mock.patch.object(torch.ops, "load_library", _forgiving(torch.ops.load_library)))
    for stand_in in (npu.Stream, npu.Event, GpuGenerator):
        patch(stand_in, device=device)
    patch(npu.Stream, npu_stream=property(lambda stream: stream.stream_id))

    driver = triton.runtime.driver.active
    counts = {"num_aicore": _CUBE_CORES, "num_vectorcore": _VECTOR_CORES, "max_shared_mem": card.shared_bytes}
    patch(
        driver,
        get_current_target=lambda: GPUTarget("npu", card.name, 0),
        get_active_torch_device=lambda: device,
        get_device_interface=lambda: npu,
    )
    patch(
        driver.utils,
        get_device_properties=lambda device=None: counts,
        get_aicore_num=lambda: _CUBE_CORES,
        get_aivector_core_num=lambda: _VECTOR_CORES,
        get_arch=lambda: card.name,
    )
