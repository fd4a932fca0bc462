"""How the ops read, check and allocate their arrays, which are NumPy's or torch's."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilewright import footprints
from tilewright.backends import get_backend
from tilewright.ir import ScalarType, types
from tilewright.runtime import arguments, context, native

Shape = tuple[int, ...]
ArrayT = TypeVar("ArrayT", bound=Any)  # an op gives NumPy's arrays for NumPy's, and torch's for torch's

FP8_CACHES = (types.fp8e4nv, types.fp8e5)
_KNOWN_LAYOUTS = 4096
_OVERLAP_EFFORT = 100_000  # steps of the exact search, after which views count as overlapping


@dataclass(frozen=True, eq=False)
class Layout:
    """All of an array but its address. Equal ones are usually one object, so checks on them cache well."""

    shape: Shape
    strides: Shape  # in elements
    dtype: ScalarType
    device: str
    is_torch: bool

    @functools.cached_property
    def footprint(self) -> footprints.Footprint | None:
        """Its bytes, if its first element were at address 0; None if it is empty."""
        offsets = footprints.byte_offsets(self.shape, self.strides, self.dtype.itemsize)
        return None if offsets is None else footprints.Footprint.of(0, offsets)

    @functools.cached_property
    def is_contiguous(self) -> bool:
        step = 1
        for extent, stride in zip(self.shape[::-1], self.strides[::-1]):
            if extent > 1 and stride != step:
                return 0 in self.shape
            step *= extent
        return True

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements are one. If they are, they differ along some first axis."""
        if self.is_contiguous:
            return False
        for axis, (extent, stride) in enumerate(zip(self.shape, self.strides)):
            rest, strides = self.shape[axis + 1 :], self.strides[axis:]
            first = Layout((1, *rest), strides, self.dtype, self.device, self.is_torch)
            others = Layout((extent - 1, *rest), strides, self.dtype, self.device, self.is_torch)
            if overlap(first, 0, others, stride * self.dtype.itemsize):
                return True
        return False


_by_key: dict[bytes | None, Layout] = {}  # asking torch for the same four attributes takes five times as long


def layout_of(name: str, x: Any) -> Layout:
    if layout := _by_key.get(key := native.layout_key(x)):
        return layout
    if isinstance(x, np.ndarray):
        if not x.flags.aligned:
            raise ValueError(f"the address and strides of {name} must be multiples of {x.itemsize} bytes")
        layout = _layout(x.shape, x.strides, x.dtype, None)
    elif (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        if not (x.is_cpu or x.is_cuda) or x.layout is not torch.strided:
            raise ValueError(f"{name} must be dense and on a CPU or GPU, not {x.layout} on '{x.device}'")
        if type(x) is not torch.Tensor:
            arguments.describe_argument(name, x)  # it may have no memory
        layout = _layout(x.shape, x.stride(), x.dtype, x.device)
    elif hasattr(x, "scratch_view"):
        if not is_recording() or not (view := x.scratch_view()):
            raise TypeError(
                f"{name} is a tw.Tensor, but an op takes the array itself; or in a workload, a scratch"
            )
        return _scratch_layout(view.shape, view.strides, view.dtype, view.device, x.storage.is_torch)
    else:
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not a {type(x).__name__}")
    if layout is None:
        raise TypeError(f"{name} has the unsupported dtype {x.dtype}")
    if len(_by_key) >= _KNOWN_LAYOUTS:
        _by_key.clear()
    if key:
        _by_key[key] = layout
    return layout


@functools.lru_cache(maxsize=_KNOWN_LAYOUTS)
def _layout(shape: Shape, strides: Shape, dtype: Any, torch_device: Any) -> Layout | None:
    scalar = scalar_type(dtype)
    if scalar is None:
        return None
    if torch_device is None:
        return Layout(shape, tuple(stride // scalar.itemsize for stride in strides), scalar, "cpu", False)
    return Layout(tuple(shape), strides, scalar, str(torch_device), True)


_scratch_layout = functools.lru_cache(maxsize=_KNOWN_LAYOUTS)(Layout)


def scalar_type(dtype: Any) -> ScalarType | None:
    """Reads a dtype of torch, NumPy or the language, or its name."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    return types.scalar_type_named(name.removeprefix("torch."))


def address_of(x: Any) -> int:
    if isinstance(x, np.ndarray):
        return x.__array_interface__["data"][0]
    return x.data_ptr() if hasattr(x, "data_ptr") else x.scratch_view().address


def overlap(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Whether two views may share a byte. Interleaved ones, such as the halves of each row, do not."""
    ours, theirs = a.footprint, b.footprint
    return bool(
        ours
        and theirs
        and footprints.overlap(ours, theirs, b_address - a_address, _OVERLAP_EFFORT) is not False
    )


def check_output(name: str, out: Any, layout: Layout) -> None:
    """For each array that an op is about to write."""
    if layout.overlaps_itself:
        raise ValueError(
            f"{name} overlaps itself: its shape is {layout.shape} and its strides {layout.strides}"
        )
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if hasattr(out, "requires_grad"):
        torch = sys.modules["torch"]
        torch.autograd.graph.increment_version(out)  # a backward pass that saved it must notice
        if out.requires_grad and torch.is_grad_enabled():
            if (whole := out if out._base is None else out._base).grad_fn:
                whole.register_hook(functools.partial(_refuse_gradient, name))


def _refuse_gradient(name: str, grad: Any) -> None:
    raise RuntimeError(f"tw.ops overwrote {name}, so no gradient can pass it; use torch.ops.tilewright")


def one_device(**layouts: Layout | None) -> str:
    device = arguments.one_device((name, layout.device) for name, layout in layouts.items() if layout)
    assert device is not None
    return device


def integer(name: str, value: Any, least: int = 1, most: int = types.i32.highest) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(
            f"{name} must be {f'at least {least}' if number < least else f'at most {most}'}, not {number}"
        )
    return number


def positive(name: str, value: Any) -> float:
    """A scale, by which a kernel may multiply and divide in float32."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 1e-18 <= value <= 1e18:
        raise ValueError(f"{name} must be from 1e-18 to 1e18, not {value}")
    return float(value)


def empty(shape: Shape, dtype: ScalarType, device: str, is_torch: bool = False) -> Any:
    """A torch tensor if asked for, or off the host; else a NumPy array."""
    if device == "cpu" and not is_torch:
        return np.empty(shape, dtype.numpy)
    torch, torch_dtype, torch_device = _in_torch(dtype, device)
    return torch.empty(size=shape, dtype=torch_dtype, device=torch_device)


def temporary(shape: Shape, dtype: ScalarType, device: str) -> Any:
    """For use between an op's launches. In a workload, those of all calls share their memory."""
    if not is_recording() or 0 in shape:
        return empty(shape, dtype, device)
    from tilewright.workloads.scratches import scratch

    return scratch(shape, dtype.array_name, device)


@functools.cache
def _in_torch(dtype: ScalarType, device: str) -> tuple[Any, Any, Any]:
    import torch

    return torch, getattr(torch, dtype.array_name), torch.device(device)


def to_host(x: Any) -> np.ndarray[Any, Any]:
    """An integer array as NumPy's. For one on a GPU this copies and waits."""
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def compute_units(device: str) -> int:
    """The threads or multiprocessors that a launch on this device's arrays would have."""
    return get_backend(context.choose_target(device)).compute_units(device)


def is_recording() -> bool:
    """Whether launches are being recorded for later, so that arrays don't hold their data yet."""
    return context.recorder.get() is not None


def check_floats(**layouts: Layout) -> ScalarType:
    """The one floating-point dtype that these arrays have."""
    (first, dtype), *rest = ((name, layout.dtype) for name, layout in layouts.items())
    if dtype not in (types.fp16, types.bf16, types.fp32, types.fp64):
        raise TypeError(f"{first} must be float16, bfloat16, float32 or float64, not {dtype.long_name}")
    for name, other in rest:
        if other is not dtype:
            raise TypeError(f"{name} is {other.long_name}, but {first} is {dtype.long_name}")
    return dtype


def check_indices(name: str, layout: Layout, length: int | None = None) -> int:
    """Checks a vector of int32 or int64, and returns its stride."""
    if layout.dtype not in (types.i32, types.i64):
        raise TypeError(f"{name} must be int32 or int64, not {layout.dtype.long_name}")
    if len(layout.shape) != 1 or length not in (None, layout.shape[0]):
        wanted = "one-dimensional" if length is None else f"of shape ({length},)"
        raise ValueError(f"{name} must be {wanted}, not of shape {layout.shape}")
    return layout.strides[0] if layout.shape[0] > 1 else 1


def check_apart(name: str, out: Any, inputs: Mapping[str, Any], in_place: bool = False) -> None:
    """Refuses an output that overlaps itself or an input. With `in_place`, it may be that very input."""
    layout, address = layout_of(name, out), address_of(out)
    check_output(name, out, layout)
    for other_name, other in inputs.items():
        theirs, there = layout_of(other_name, other), address_of(other)
        if not (in_place and there == address and _same_lanes(layout, theirs)) and overlap(
            layout, address, theirs, there
        ):
            raise ValueError(f"{name} {'partly ' * in_place}overlaps {other_name}")


@functools.lru_cache(maxsize=1024)
def _same_lanes(a: Layout, b: Layout) -> bool:
    steps = [[(n, stride) for n, stride in zip(x.shape[::-1], x.strides[::-1]) if n != 1] for x in (a, b)]
    aligned = all(n == m for n, m in zip(a.shape[::-1], b.shape[::-1]))
    return aligned and steps[0] == steps[1] and a.dtype.itemsize == b.dtype.itemsize


def holds_host_data(layout: Layout) -> bool:
    """Whether an array's values can be checked now, and for free."""
    return layout.device == "cpu" and not is_recording()
