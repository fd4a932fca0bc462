"""Tensors whose contents need not outlive a run. They get memory only where a program needs it."""

from __future__ import annotations

import bisect
import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.buffers import Buffer, describe
from tilewright.callsite import calling_line
from tilewright.errors import BindingError
from tilewright.ir import ScalarType, types
from tilewright.workloads.axes import checked_size
from tilewright.workloads.binding import Bound
from tilewright.workloads.dtypes import DType
from tilewright.workloads.regions import Region
from tilewright.workloads.tensors import Storage, Tensor

_MOST_BYTES = 1 << 40
_nowhere = itertools.count(1 << 60, _MOST_BYTES)  # addresses that no memory has
_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # those in memory, by address


def scratch(shape: Sequence[int] | int, dtype: Any, device: Any = "cpu") -> Tensor:
    """A Tensor for a workload's intermediate results. Fusion may leave it unwritten, and it may share memory.

    `dtype` is a `DType`, or a dtype of NumPy, torch or the language. Asking for `.data` gives it memory of its own.
    """
    extents = tuple(map(checked_size, shape if isinstance(shape, Iterable) else [shape]))
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    element = (
        dtype.element if isinstance(dtype, DType) else types.scalar_type_named(name.removeprefix("torch."))
    )
    if element is None:
        raise BindingError(f"scratch takes no dtype {dtype!r}", calling_line())
    if math.prod(extents) * element.itemsize >= _MOST_BYTES:
        raise BindingError(
            f"a scratch tensor holds less than 2**40 bytes, but its shape is {extents}", calling_line()
        )
    tensor = Tensor(None, extents, DType.U8)
    tensor.storage = ScratchStorage(extents, element, _device_named(str(device)), name.startswith("torch."))
    return tensor


def _device_named(name: str) -> str:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise BindingError(f"scratch is on 'cpu' or 'cuda', not on {name!r}", calling_line())
    if kind == "cpu" or index:
        return name if kind == "cuda" else kind
    import torch

    if not torch.cuda.is_available():
        raise BindingError("scratch on 'cuda' needs a GPU, but torch finds none", calling_line())
    return f"cuda:{torch.cuda.current_device()}"


def _zeros(shape: Sequence[int], dtype: ScalarType, device: str, is_torch: bool = False) -> Any:
    if device == "cpu" and not is_torch:
        return np.zeros(shape, dtype.numpy)
    import torch

    return torch.zeros(tuple(shape), dtype=getattr(torch, dtype.array_name), device=device)


class ScratchStorage(Storage):
    """Until it is given memory, its array has a made-up address, and this object for its owner."""

    is_scratch = True

    def __init__(self, shape: tuple[int, ...], dtype: ScalarType, device: str, is_torch: bool) -> None:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.address, self.is_torch = next(_nowhere), is_torch or device != "cpu"
        self.nbytes, self.device = math.prod(shape) * dtype.itemsize, device
        self.memory: Buffer | None = None
        super().__init__(Buffer(self, self.address, dtype, shape, strides, device), shape, dtype)
        self._check_array, self.check = self.check, self._check_change

    def _check_change(self, array: Any) -> Any:
        if self.is_viewed:
            problem = "an op has taken this scratch tensor as an array, so it cannot be rebound"
            raise BindingError(f"{problem}; record the workload again with the new one", calling_line())
        return self._check_array(array)

    def allocate(self, device: str) -> None:
        if self.value.owner is self:
            is_viewed, self.is_viewed = self.is_viewed, False  # views follow it into its own memory
            self.set(_zeros(self.shape, self.dtype, self.device, self.is_torch))
            self.memory, self.is_viewed = self.value, is_viewed
            _arrays[self.value.address] = self.value.owner


class Scratch(NamedTuple):
    """One scratch tensor, as a plan sees it."""

    address: int
    nbytes: int
    device: str
    has_memory: bool


class Scratches:
    """Finds the scratch tensor that a view is of."""

    def __init__(self) -> None:
        self._arrays = dict(_arrays)
        self._addresses = sorted(self._arrays)

    def of(self, region: Region | None) -> Scratch | None:
        if region is None:
            return None
        array = region.array
        if isinstance(own := array.owner, ScratchStorage):
            return Scratch(own.address, own.nbytes, own.device, False)
        if at := bisect.bisect(self._addresses, array.address):
            address = self._addresses[at - 1]
            if array.extent[1] <= address + (nbytes := self._arrays[address].nbytes):
                return Scratch(address, nbytes, array.device, True)
        return None

    def memory(self, scratch: Scratch, nbytes: int) -> Buffer:
        return describe(
            self._arrays[scratch.address]
            if scratch.has_memory
            else _zeros([nbytes], types.u8, scratch.device)
        )


def moved(bound: Bound, place: Any) -> Bound:
    """`place(region)` is None, or the address that the region counts from and the array that takes its place."""

    def move(x: Any) -> Any:
        if not isinstance(x, Region) or not (found := place(x)):
            return x
        shift = found[1].address - found[0]
        array = replace(x.array, owner=found[1].owner, address=x.array.address + shift)
        return Region(array, x.address + shift, x.shape, x.strides)

    if not any(place(use.region) for use in bound.accesses if use.region) and not any(
        isinstance(x, Region) and place(x) for x in bound.arguments
    ):
        return bound
    accesses = [replace(use, region=move(use.region)) for use in bound.accesses]
    return replace(bound, accesses=accesses, arguments=[*map(move, bound.arguments)])


def own_memory(region: Region) -> tuple[int, Buffer] | None:
    """For a view that was taken before its scratch tensor was given memory."""
    own = region.array.owner
    return (own.address, own.memory) if isinstance(own, ScratchStorage) and own.memory else None
