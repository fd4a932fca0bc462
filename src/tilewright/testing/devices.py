"""Keeps all tensors in the CPU's memory, and remembers which of them the program believes to be on a GPU."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils._device
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
# What torch and tilewright get for CUDA. It equals every other CPU device, so only `is` tells it from the host.
GPU = torch.device("cpu")

_Tensor: Any = torch.Tensor
_MARK = "_tilewright_on_gpu"
_PINNED = "_tilewright_pinned"
_JUNK = 0x7B  # as each byte of a number, it makes a large finite one

_READERS = ["size", "stride", "dim", "numel", "data_ptr", "is_contiguous", "element_size", "untyped_storage"]
_UNPLACED = {
    getattr(_Tensor, name) for name in (*_READERS, "item", "is_floating_point", "__len__", "__hash__")
}
_UNPLACED |= {
    getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "requires_grad")
}
_ON_A_GPU = {_Tensor.device.__get__: CUDA, _Tensor.is_cuda.__get__: True, _Tensor.is_cpu.__get__: False}
_ON_A_GPU[_Tensor.get_device] = 0
_NOT_ON_A_CPU = re.compile("not implemented for '(Half|BFloat16)'|\"trace\" not implemented for 'Bool'")
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_UNINITIALIZED = (torch.empty, torch.empty_like, torch.empty_strided, _Tensor.new_empty)


class _Call(threading.local):
    on_gpu = False  # whether the innermost call into torch works there; what its C++ makes is then there too


_call = _Call()


def names_a_gpu(device: Any) -> bool:
    is_cuda = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "npu"))
    return is_cuda or device is GPU or type(device) is int


def _memory(tensor: Any) -> Any:
    """What carries the mark: the storage, which views share."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return torch._C.TensorBase.untyped_storage(tensor) if torch._C._has_storage(tensor) else tensor


def place(values: Any, on_gpu: bool) -> bool | None:
    """Puts there the tensors that have no place yet. Returns whether any is on the GPU, or None if there are none."""
    if isinstance(values, torch.Tensor):
        return bool(vars(_memory(values)).setdefault(_MARK, on_gpu))
    found = None
    if isinstance(values, tuple | list):
        for value in values:
            if isinstance(value, torch.Tensor | tuple | list) and (there := place(value, on_gpu)) is not None:
                found = found or there
    return found


def is_on_gpu(values: Any) -> bool:
    """For the arguments of an op that torch is dispatching."""
    with torch._C.DisableTorchFunction():
        there = place(values, _call.on_gpu)
    return _call.on_gpu if there is None else there


def is_out_of_reach(array: Any) -> bool:
    """Whether the program left it on the host, and did not pin it."""
    if not isinstance(array, torch.Tensor):
        return isinstance(array, np.ndarray)
    with torch._C.DisableTorchFunction():
        marks = vars(_memory(array))
    return marks.get(_MARK) is False and _PINNED not in marks


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own use of torch, which must reach none of the program's GPU kernels."""
    previous, _call.on_gpu = _call.on_gpu, False
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        _call.on_gpu = previous


def _our_entry() -> Any:
    """If tilewright's own code is calling torch, the frame through which it was entered."""
    entry, frame = None, sys._getframe(1)
    while frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back  # type: ignore[assignment]
    while frame and str(frame.f_globals.get("__name__")).startswith("tilewright."):
        entry, frame = frame, frame.f_back  # type: ignore[assignment]
    return entry


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """A tensor is copied just where it would be, since kernels work in place on what they are given."""

    def __init__(self, fills_empty: bool = False) -> None:
        super().__init__()
        self.fills_empty = fills_empty  # with junk, so that a stale result cannot pass for a written one

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch leaves a mode for the length of a call, also while that calls back into Python."""

        @functools.wraps(function)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            if self in torch.overrides._get_current_function_mode_stack():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return in_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNPLACED:
            return func(*args, **kwargs or {})
        if func in _ON_A_GPU:
            truth = func(*args)
            if not is_on_gpu(args) or args[0].is_meta:
                return truth
            if _our_entry():
                return GPU if isinstance(truth, torch.device) else truth
            return _ON_A_GPU[func]
        if func is torch.device:
            return CUDA if args and type(args[0]) is int else func(*args, **kwargs or {})
        if func is _Tensor.is_pinned:
            return _PINNED in vars(_memory(args[0]))
        kwargs = dict(kwargs or {})
        if func is _Tensor.pin_memory:
            func, args, kwargs = _Tensor.clone, args[:1], {"pin_memory": True}
        elif func is _Tensor.cuda or func is _Tensor.cpu:
            func, args, kwargs = _Tensor.to, (args[0], GPU if func is _Tensor.cuda else "cpu"), {}
        elif func is _Tensor.type and len(args) + len(kwargs) == 1:
            return func(*args).replace("torch.", "torch.cuda." if is_on_gpu(args) else "torch.")
        elif func is _Tensor.type and len(args) > 1 and (named := _of_typed_tensor(args[1])):
            func, args, kwargs = _Tensor.to, (args[0], *named), {}
        pins = kwargs.pop("pin_memory", False)
        result = self._placed(func, args, kwargs)
        if pins:
            vars(_memory(result))[_PINNED] = True
        return result

    def _placed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer = _call.on_gpu
        with torch._C.DisableTorchFunction():
            given = place((args, tuple(kwargs.values())) if kwargs else args, outer)
            if func in _FROM_DATA and not (args and isinstance(args[0], torch.Tensor)):
                given = None
            wanted, args = _destination(func, args, kwargs)
            if wanted is False and func is torch.empty and (entry := _our_entry()):  # an op's output
                wanted = bool(place(list(entry.f_locals.values()), outer))
            moves = wanted is not None and (
                func in _FROM_DATA or func is _Tensor.to or func is _Tensor.type_as
            )
            moves = moves and wanted != bool(
                args and isinstance(args[0], torch.Tensor) and place(args[0], outer)
            )
        on_gpu = bool(given if wanted is None else wanted)
        _call.on_gpu = on_gpu and not moves
        try:
            result: Any = func(*args, **kwargs)
        except NotImplementedError as error:
            if (
                not on_gpu
                or not _NOT_ON_A_CPU.search(str(error))
                or func.__name__.endswith("_")
                or "out" in kwargs
            ):
                raise
            result = _widened(func, args, kwargs)
        finally:
            _call.on_gpu = outer
        if not issubclass(type(result), torch.Tensor | tuple | list):
            return result
        with unobserved():
            if moves and not result.is_meta:
                result = _moved(result, func is not torch.tensor and _may_share(result, args), on_gpu)
            if self.fills_empty and func in _UNINITIALIZED and not (result.is_meta or result.is_sparse):
                result.untyped_storage().fill_(1 if result.dtype is torch.bool else _JUNK)
            place(result, on_gpu)
        return result


def _of_typed_tensor(kind: Any) -> tuple[Any, torch.dtype] | None:
    """The device and the dtype of `torch.cuda.HalfTensor` and its kin, given as classes or by name."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    if not (match := re.fullmatch(r"torch\.(cuda\.)?(\w+Tensor)", name)):
        return None
    return GPU if match[1] else "cpu", getattr(torch, match[2]).dtype


def _destination(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[bool | None, Any]:
    """Whether a call asks for the GPU or the host, if for either, and its arguments with the CPU for the GPU."""
    device = kwargs.get("device")
    if device is None and len(args) > 1 and (func is _Tensor.to or func is _Tensor.type_as):
        if isinstance(args[1], torch.Tensor):
            return place(args[1], _call.on_gpu), args
        if names_a_gpu(args[1]):
            return True, (args[0], GPU, *args[2:])
        return (False if isinstance(args[1], str | torch.device) else None), args
    if func is torch._C._nn._parse_to:  # it only reads a device, which then comes back here
        return None, args
    if device is None and (default := torch.utils._device.CURRENT_DEVICE) is not None:
        device = default if func in torch.utils._device._device_constructors() else None
    if names_a_gpu(device):
        kwargs["device"] = GPU
        return True, args
    return (None if device is None else False), args


def _widened(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an op that torch has for these dtypes on a GPU, but not on a CPU."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    short = next((x.dtype for x in tensors if x.dtype in (torch.float16, torch.bfloat16)), None)
    narrow, wide = (short, torch.float32) if short else (torch.bool, torch.int64)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.to(wide) if x.dtype == narrow else x, (args, kwargs)
    )
    result = func(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda x: x.to(short) if short and x.dtype == wide else x, result)


def _may_share(result: Any, args: Any) -> bool:
    return not args or not isinstance(args[0], torch.Tensor) or _memory(result) is _memory(args[0])


def _moved(tensor: Any, is_shared: bool, to_gpu: bool) -> Any:
    """Its gradient makes the opposite move."""
    tensor = tensor.clone() if is_shared else tensor
    vars(_memory(tensor))[_MARK] = to_gpu
    if tensor.grad_fn:
        tensor.grad_fn.register_hook(functools.partial(_moved_back, not to_gpu))
    return tensor


def _moved_back(to_gpu: bool, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    with unobserved():
        return tuple(x if x is None else _moved(x, True, to_gpu) for x in gradients)


def sending(reduce: Callable[[Any], tuple[Any, ...]]) -> Callable[[Any], tuple[Any, ...]]:
    """A tensor that goes to another process stays on its side."""
    return lambda tensor: (_received, (is_on_gpu(tensor), *reduce(tensor)))


def _received(on_gpu: bool, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    with unobserved():
        tensor = rebuild(*arguments)
        vars(_memory(tensor))[_MARK] = on_gpu
    return tensor


def storage_location(storage: Any) -> str | None:
    return str(CUDA) if vars(storage).get(_MARK) else None


def restored_storage(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    vars(storage)[_MARK] = True
    return storage
