"""Lets code that was written for a GPU run on the CPU. docs/testing.md lists what is answered."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import inspect
import multiprocessing.reduction
import multiprocessing.spawn
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils._device
import triton
import triton.testing
from triton.backends.compiler import GPUTarget

from tilewright.backends import get_target
from tilewright.runtime import trials, watching
from tilewright.runtime.ascend_dialect import offering_ascend_dialect
from tilewright.runtime.interception import intercept_triton
from tilewright.testing import cuda_only, devices, generators, graphs, npu, streams
from tilewright.testing.accumulation import accumulate_in_float32
from tilewright.testing.cards import Card
from tilewright.testing.devices import CUDA, GPU, OnTheCpu, names_a_gpu
from tilewright.testing.dispatch import registering

_MEMORY_BYTES, _MULTIPROCESSORS, _REGISTERS, _WARP = 16 << 30, 8, 65536, 32

Patch = Callable[..., None]  # (holder, **attributes)


@contextlib.contextmanager
def pretend_to_have(card: Card, target: str, fills_empty: bool = False) -> Iterator[None]:
    """For the whole process, whose kernels run on `target`."""
    is_npu = card.backend == "npu"
    mode = (npu.OnTheCpu if is_npu else OnTheCpu)(fills_empty)
    with contextlib.ExitStack() as stack:

        def patch(holder: Any, **attributes: Any) -> None:
            for name, value in attributes.items():
                # torch.compile takes stock of torch's functions, and objects to one that has two names.
                value = _twin(value) if inspect.isroutine(value) and inspect.ismodule(holder) else value
                stack.enter_context(mock.patch.object(holder, name, value, create=True))

        # Or torch.compile would generate code for the GPU.
        stack.enter_context(mock.patch.dict(os.environ, TILEWRIGHT_TARGET=target, TORCHDYNAMO_DISABLE="1"))
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        accumulate_in_float32(library)
        cuda_only.provide(library)
        seeding = generators.draw_from(generators.GpuGenerator(), library)
        patch(torch.cuda, **seeding)
        patch(torch.cuda.random, **seeding)
        patch(torch, Generator=generators.Generator)
        patch(watching, is_on=True)
        patch(torch.library.Library, impl=registering(mode))
        _answer_for_torch(patch, card)
        _answer_for_triton(patch, card)
        _map_devices(patch, mode)
        _reach_spawned_processes(patch, stack, _Inheritance(card, target, fills_empty))
        if is_npu:
            npu.answer(patch, stack, card)
        if is_npu or getattr(get_target(target), "vendor_model", False):
            stack.enter_context(offering_ascend_dialect())
        with mode:
            yield


def _twin(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _answering(**answers: Any) -> dict[str, Callable[..., Any]]:
    def function(answer: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: answer

    return {name: function(answer) for name, answer in answers.items()}


class _AnyDevice(contextlib.nullcontext[None]):
    """A class, since such names also stand in annotations and in `isinstance`."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.idx = 0


def _answer_for_torch(patch: Patch, card: Card) -> None:
    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=_MULTIPROCESSORS,
        total_memory=_MEMORY_BYTES,
        warp_size=_WARP,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=_REGISTERS,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + 1024,
        L2_cache_size=40 << 20,
        gcnArchName=card.name,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=0),
    )
    usage = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    common = _answering(
        **dict.fromkeys(
            ["synchronize", "empty_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"]
        ),
        **dict.fromkeys(usage, 0),
        is_available=True,
        device_count=1,
        memory_stats=collections.defaultdict(int),
    )
    common |= {"current_stream": streams.current_stream, "set_stream": streams.set_stream}
    only_cuda = _answering(
        **dict.fromkeys(["set_device", "init", "ipc_collect", "reset_max_memory_allocated", "_sleep"]),
        **dict.fromkeys(["set_per_process_memory_fraction", "set_sync_debug_mode"]),
        get_arch_list=[f"sm_{card.arch}"],
        memory_summary="",
        cudart=SimpleNamespace(**_answering(cudaProfilerStart=0, cudaProfilerStop=0)),
        **dict.fromkeys(["is_bf16_supported", "is_tf32_supported", "is_initialized"], True),
        current_device=0,
        default_stream=streams.DEFAULT_STREAM,
        graph_pool_handle=(0, 1),
        get_device_name=card.name,
        get_device_capability=card.capability,
        get_device_properties=properties,
        mem_get_info=(_MEMORY_BYTES, _MEMORY_BYTES),
    )
    patch(
        torch.cuda,
        **common,
        **only_cuda,
        **dict.fromkeys(("device", "device_of", "_DeviceGuard"), _AnyDevice),
    )
    answers = common | only_cuda
    patch(torch.cuda.memory, **{name: answers[name] for name in answers.keys() & torch.cuda.memory.__all__})
    for module in (torch.cuda, torch.cuda.streams):
        patch(module, Stream=streams.Stream, ExternalStream=streams.Stream, Event=streams.Event)
    patch(torch.cuda, stream=streams.using)
    patch(torch.cuda.profiler, **_answering(start=None, stop=None))
    patch(torch._C, **_answering(_cuda_getCurrentRawStream=0))
    patch(
        torch.cuda,
        CUDAGraph=graphs.Graph,
        graph=graphs.capturing,
        is_current_stream_capturing=graphs.is_capturing,
    )
    patch(torch.Tensor, **_answering(record_stream=None))
    patch(torch.cuda.nvtx, **_answering(range_push=0, range_pop=0, range_start=0, range_end=None, mark=0))
    only_accelerator = _answering(
        current_accelerator=torch.device("cuda"),
        current_device_index=0,
        set_device_index=None,
        get_memory_info=(_MEMORY_BYTES, _MEMORY_BYTES),
    )
    patch(torch.accelerator, **common, **only_accelerator, device_index=_AnyDevice)
    module_of, use_math = torch.get_device_module, torch._C._set_sdp_use_math
    patch(torch, get_device_module=lambda device=None: module_of(device or "cuda"))
    # The plain attention stands in for that of cuDNN and others.
    patch(torch._C, _set_sdp_use_math=lambda _: use_math(True))
    patch(torch.version, cuda=(torch.version.cuda or "12.8") if card.backend == "cuda" else None)


def _answer_for_triton(patch: Patch, card: Card) -> None:
    properties = {
        "multiprocessor_count": _MULTIPROCESSORS,
        "max_shared_mem": card.shared_bytes,
        "max_num_regs": _REGISTERS,
        "warpSize": _WARP,
        "sm_clock_rate": 1_400_000,
        "mem_clock_rate": 1_200_000,
        "mem_bus_width": 5120,
    }
    driver = SimpleNamespace(
        **_answering(
            get_current_target=GPUTarget(card.backend, card.arch, _WARP),
            get_device_capability=card.capability,
            get_current_device=0,
            set_current_device=None,
            get_current_stream=0,
            get_active_torch_device=CUDA,
            get_device_interface=torch.cuda,
            get_benchmarker=streams.do_bench,
            get_empty_cache_for_benchmark=None,
            clear_cache=None,
            is_active=True,
        ),
        utils=SimpleNamespace(**_answering(get_device_properties=properties)),
    )
    patch(triton.runtime.driver, _active=driver, _default=driver)
    patch(triton.testing, do_bench=streams.do_bench, do_bench_cudagraph=streams.do_bench_cudagraph)


def _map_devices(patch: Patch, mode: OnTheCpu) -> None:
    """The ways around the mode: backward passes, other threads, the default device, autocast and saved files."""
    start, default_device = threading.Thread.start, torch.utils._device.DeviceContext.__init__

    def start_in_mode(thread: Any) -> None:
        thread.run = mode.around(thread.run)
        start(thread)

    def set_default_device(context: Any, device: Any) -> None:
        default_device(context, device)
        context.device = GPU if names_a_gpu(device) else context.device

    def for_the_cpu_too(setter: Callable[..., None]) -> Callable[..., None]:
        def set_both(*args: Any) -> None:
            setter(*args)
            if args[0] in ("cuda", "npu"):
                setter("cpu", *args[1:])

        return set_both

    push = torch._C._autograd._push_saved_tensors_default_hooks
    patch(torch._C._autograd, _push_saved_tensors_default_hooks=lambda *hooks: push(*map(mode.around, hooks)))
    patch(threading.Thread, start=start_in_mode)
    patch(torch.autograd, _engine_run_backward=mode.around(torch.autograd._engine_run_backward))
    patch(torch.utils._device.DeviceContext, __init__=set_default_device)
    patch(
        torch,
        **{
            name: for_the_cpu_too(getattr(torch, name))
            for name in ("set_autocast_enabled", "set_autocast_dtype")
        },
    )
    locations = [
        (0, devices.storage_location, devices.restored_storage),
        *torch.serialization._package_registry,
    ]
    patch(torch.serialization, _package_registry=locations)


_inherited = contextlib.ExitStack()  # in a spawned process, for all of its life


@dataclass(frozen=True)
class _Inheritance:
    """A spawned process unpickles this before it imports anything of the program's."""

    card: Card
    target: str
    fills_empty: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (trials.policy.choice, self.card, self.target, self.fills_empty)


def _inherit(choice: Any, *settings: Any) -> None:
    for manager in (intercept_triton(), trials.tuning_by(trials.Policy(choice)), pretend_to_have(*settings)):
        _inherited.enter_context(manager)
    atexit.register(_inherited.close)


def _reach_spawned_processes(patch: Patch, stack: contextlib.ExitStack, inheritance: _Inheritance) -> None:
    prepare, pickler = multiprocessing.spawn.get_preparation_data, multiprocessing.reduction.ForkingPickler
    reducers = pickler._extra_reducers  # type: ignore[attr-defined]
    patch(
        multiprocessing.spawn, get_preparation_data=lambda name: prepare(name) | {"tilewright": inheritance}
    )
    stack.enter_context(mock.patch.dict(reducers, {torch.Tensor: devices.sending(reducers[torch.Tensor])}))
