"""Maps torch's GPU to the CPU, and remembers which tensors the test believes to be on it."""

from __future__ import annotations

import weakref
from typing import Any

import torch

# The GPU is this very object. It equals every other CPU device, so only `is` tells it from the host.
GPU = torch.device("cpu")

_Tensor: Any = torch.Tensor
_MAY_ALIAS = (torch.as_tensor, torch.asarray)


def names_a_gpu(device: Any) -> bool:
    is_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_cuda or device is GPU or type(device) is int


def _storages(values: Any) -> list[Any]:
    if isinstance(values, tuple | list):
        return [storage for value in values for storage in _storages(value)]
    is_plain = type(values) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(values)
    try:
        return [values.untyped_storage()] if is_plain else []
    except NotImplementedError:  # a wrapper of torch.func's
        return []


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """A tensor is copied just where it would be, since kernels work in place on what they are given."""

    def __init__(self) -> None:
        super().__init__()
        self.on_gpu: weakref.WeakSet[Any] = weakref.WeakSet()  # storages

    def _is_on_gpu(self, values: Any) -> bool:
        return any(storage in self.on_gpu for storage in _storages(values))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if func in (_Tensor.cpu, _Tensor.pin_memory):
            return args[0].clone()
        if func == _Tensor.device.__get__ and self._is_on_gpu(args):
            return GPU
        if func is _Tensor.cuda:
            func, args, kwargs = _Tensor.to, (args[0], GPU), {}
        if func is torch._C._nn._parse_to and names_a_gpu(args[0] if args else kwargs.get("device")):
            kwargs.pop("device", None)
            return GPU, *func(GPU, *args[1:], **kwargs)[1:]
        is_positional = func is _Tensor.to and len(args) > 1 and "device" not in kwargs
        device = args[1] if is_positional else kwargs.get("device")
        to_gpu, to_host = names_a_gpu(device), isinstance(device, str) and device == "cpu"
        if to_gpu and is_positional:
            args = (args[0], GPU, *args[2:])
        elif to_gpu:
            kwargs["device"] = GPU
        result, was_on_gpu = func(*args, **kwargs), self._is_on_gpu(args)
        if (to_host if was_on_gpu else to_gpu) and args and (result is args[0] or func in _MAY_ALIAS):
            result = result.clone()
        if to_gpu:
            self.on_gpu.update(_storages(result))
        elif was_on_gpu and not to_host:  # but a host tensor that is written in place stays there
            self.on_gpu.update(set(_storages(result)) - set(_storages(args)))
        return result
