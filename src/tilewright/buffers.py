"""Describes a NumPy array, a torch tensor or a DLPack exporter, without copying it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import dlpack
from tilewright.errors import LaunchError
from tilewright.ir.types import ScalarType, scalar_type_named

WIDE_SPAN = 1 << 31  # an argument that spans this many elements needs 64-bit offsets


@dataclass(frozen=True)
class Buffer:
    """An array as a kernel sees it: the address of its first element, and what lies around that."""

    owner: Any  # keeps the memory alive
    address: int
    dtype: ScalarType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str = "cpu"  # or "cuda:N", which is ROCm's spelling too
    readonly: bool = False

    @property
    def extent(self) -> tuple[int, int]:
        """The half-open range of addresses between the view's lowest and highest elements."""
        if 0 in self.shape:
            return self.address, self.address
        reach = [(n - 1) * stride * self.dtype.itemsize for n, stride in zip(self.shape, self.strides)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        return self.address + low, self.address + high + self.dtype.itemsize

    @property
    def is_wide(self) -> bool:
        low, high = self.extent
        return (high - low) // self.dtype.itemsize >= WIDE_SPAN

    @property
    def storage(self) -> tuple[int, int]:
        """The half-open range of addresses of the whole allocation that this is a view of."""
        if is_torch_tensor(self.owner):
            storage = self.owner.untyped_storage()
            return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        low, high = self.extent
        base = self.owner
        while base is not None:
            if isinstance(base, np.ndarray) or is_torch_tensor(base):
                bounds = (
                    _byte_bounds(base) if isinstance(base, np.ndarray) else _describe_tensor(base).storage
                )
                low, high = min(low, bounds[0]), max(high, bounds[1])
            base = getattr(base, "base", None)
        return low, high


def is_torch_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: Any) -> bool:
    return isinstance(x, Buffer) or hasattr(x, "__dlpack__")


def describe(x: Any) -> Buffer:
    """Raises LaunchError for an array that no kernel can take."""
    if isinstance(x, Buffer):
        return x
    if isinstance(x, np.ndarray):
        return _describe_ndarray(x)
    if is_torch_tensor(x):
        return _describe_tensor(x)
    view = dlpack.borrow(x)
    return Buffer(
        view, view.address, _dtype(view.dtype), view.shape, view.strides, view.device, view.readonly
    )


def _dtype(name: str) -> ScalarType:
    dtype = scalar_type_named(name)
    if dtype is None:
        raise LaunchError(f"arrays of {name} are not supported")
    return dtype


def _byte_bounds(x: np.ndarray[Any, Any]) -> tuple[int, int]:
    utilities: Any = getattr(np.lib, "array_utils", np)  # it moved in NumPy 2
    return utilities.byte_bounds(x)


def _describe_ndarray(x: np.ndarray[Any, Any]) -> Buffer:
    dtype = _dtype(x.dtype.name)
    if not x.dtype.isnative:
        raise LaunchError("the array's byte order is not this machine's")
    address = x.__array_interface__["data"][0]
    if x.size and any(n % x.itemsize for n in (address, *x.strides)):
        raise LaunchError(f"the array's address and strides must be multiples of {x.itemsize} bytes")
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return Buffer(x, address, dtype, x.shape, strides, readonly=not x.flags.writeable)


def _describe_tensor(x: Any) -> Buffer:
    if x.device.type not in ("cpu", "cuda") or str(x.layout) != "torch.strided":
        raise LaunchError(f"a {x.layout} tensor on the device '{x.device}' is not supported")
    dtype = _dtype(str(x.dtype).removeprefix("torch."))
    try:
        storage = x.untyped_storage()
        has_memory = storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:  # a subclass or a wrapper of torch.func's, which only stands for other tensors
        has_memory = False
    if not has_memory and x.numel():
        raise LaunchError(f"this {type(x).__name__} has no memory: it is fake, or a wrapper, or was freed")
    if x.is_neg():
        raise LaunchError("this view is negated lazily, so its memory has the other sign; call resolve_neg()")
    return Buffer(x, x.data_ptr(), dtype, tuple(x.shape), x.stride(), str(x.device))
