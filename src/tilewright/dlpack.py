"""Reads the array behind a DLPack capsule."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

from tilewright.errors import LaunchError

_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DEVICES = {1: "cpu", 2: "cuda:{}", 3: "cpu", 10: "cuda:{}", 11: "cpu"}  # 3 and 11 are pinned host memory


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),  # bit 0: read-only; bit 1: a copy
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class BorrowedArray:
    capsule: Any  # left unconsumed, so that dropping it releases the array
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    readonly: bool


def capsule_pointer(capsule: Any) -> tuple[bytes, int]:
    """A capsule's name and the address that it holds."""
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name = get_name(capsule)
    return name, get_pointer(capsule, name)


def borrow(exporter: Any) -> BorrowedArray:
    try:
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0))
        except TypeError:  # an exporter from before DLPack 1.0
            capsule = exporter.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise LaunchError(f"{type(exporter).__name__} refused to share its memory: {error}") from error
    name, pointer = capsule_pointer(capsule)
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(pointer)
        if managed.version[0] != 1:  # the rest may then be laid out otherwise
            raise LaunchError(f"DLPack {managed.version[0]} is not supported, only version 1")
        tensor, readonly = managed.tensor, bool(managed.flags & 3)
    else:
        tensor, readonly = _Tensor.from_address(pointer), False
    if tensor.device_type not in _DEVICES:
        raise LaunchError(f"arrays on DLPack's device type {tensor.device_type} are not supported")
    if tensor.lanes != 1:
        raise LaunchError(f"DLPack arrays with {tensor.lanes} lanes in an element are not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim))
    return BorrowedArray(
        capsule,
        tensor.data + tensor.byte_offset,
        _KINDS.get(tensor.code, f"DLPack's type {tensor.code}").format(tensor.bits),
        shape,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense,
        _DEVICES[tensor.device_type].format(tensor.device_id),
        readonly,
    )
