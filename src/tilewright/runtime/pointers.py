"""Arguments that are no arrays, but have `data_ptr()` and `dtype`, which is all that Triton asks for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.buffers import Buffer, describe, is_array
from tilewright.errors import LaunchError
from tilewright.frontend import adopt
from tilewright.ir.types import ScalarType, scalar_type_named
from tilewright.runtime.context import usual_device


@dataclass(frozen=True)
class _Owner:
    pointer: Any
    base: Any = None  # the array that it points into, if it holds one


def is_pointer(value: Any) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "dtype") and not is_array(value)


def has_known_bounds(buffer: Buffer) -> bool:
    return not isinstance(buffer.owner, _Owner) or buffer.owner.base is not None


def describe_pointer(pointer: Any) -> Buffer:
    """It may reach all of the array that it holds, or else the rest of the pages that it points into."""
    address, dtype = int(pointer.data_ptr()), adopt(pointer.dtype)
    if not isinstance(dtype, ScalarType) and not (dtype := scalar_type_named(str(dtype).rpartition(".")[2])):
        raise LaunchError(f"pointers to {pointer.dtype} are not supported")
    if address % dtype.itemsize:
        raise LaunchError(f"its address must be a multiple of {dtype.itemsize} bytes")
    for array in filter(
        is_array, [getattr(pointer, "base", None), *getattr(pointer, "__dict__", {}).values()]
    ):
        held = describe(array)
        if held.storage[0] <= address <= held.storage[1]:
            end = held.extent[1] if address == held.address else held.storage[1]
            shape = ((end - address) // dtype.itemsize,)
            return replace(
                held, owner=_Owner(pointer, array), address=address, dtype=dtype, shape=shape, strides=(1,)
            )
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights = line.split()[:2]
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address < high and "r" in rights:
            shape = ((high - address) // dtype.itemsize,)
            return Buffer(_Owner(pointer), address, dtype, shape, (1,), readonly="w" not in rights)
    device = usual_device()
    if address and device == "cpu":
        raise LaunchError(f"its data_ptr() is {address:#x}, where this process has no memory")
    return Buffer(_Owner(pointer), address, dtype, (int(address != 0),), (1,), device)


def buffers_in(values: Iterable[Any]) -> Iterator[Buffer]:
    """Of arrays and pointers, also within tuples and host descriptors."""
    for value in values:
        if is_array(value) or is_pointer(value):
            yield describe(value) if is_array(value) else describe_pointer(value)
        elif isinstance(value, tuple):
            yield from buffers_in(value)
        elif hasattr(value, "block_shape"):
            yield from buffers_in([value.base])
