"""SwiGLU for callers that check a layout once and then run it many times, with status codes."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.buffers import is_torch_tensor
from tilewright.errors import Error
from tilewright.ir import types
from tilewright.ops.activations import swiglu
from tilewright.ops.arrays import Layout, Shape, scalar_type

_NAMES = ("out", "up", "gate")


class Status(enum.IntEnum):
    """Why a descriptor refused its tensors."""

    SUCCESS = 0
    INTERNAL_ERROR = 1
    NOT_IMPLEMENTED = 2
    BAD_PARAM = 3
    NULL_POINTER = 4
    DEVICE_TYPE_NOT_SUPPORTED = 5
    DEVICE_NOT_FOUND = 6
    DEVICE_NOT_INITIALIZED = 7
    DEVICE_ARCHITECTURE_NOT_SUPPORTED = 8
    BAD_TENSOR_DTYPE = 10
    BAD_TENSOR_SHAPE = 11
    BAD_TENSOR_STRIDES = 12
    INSUFFICIENT_WORKSPACE = 13


class StatusError(Error, ValueError):
    """A descriptor's refusal, with its code in `status`."""

    def __init__(self, message: str, status: Status = Status.INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.status = status

    def __str__(self) -> str:
        return f"{self.status.name}: {self.message}"


def _require(condition: Any, status: Status, message: str) -> None:
    if not condition:
        raise StatusError(message, status)


@dataclass(frozen=True)
class TensorDescriptor:
    """A tensor without its data. Strides count elements; None means row-major."""

    shape: Shape
    strides: Any
    dtype: Any
    device: str = "cpu"

    def __post_init__(self) -> None:
        shape = tuple(self.shape)
        dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        strides = tuple(dense if self.strides is None else self.strides)
        _require(all(n >= 0 for n in shape), Status.BAD_TENSOR_SHAPE, f"the shape {shape} is negative")
        _require(len(strides) == len(shape), Status.BAD_TENSOR_STRIDES, f"{shape} needs {len(shape)} strides")
        dtype, device = scalar_type(self.dtype) or str(self.dtype), str(self.device)
        vars(self).update(shape=shape, strides=strides, dtype=dtype, device=device)

    @classmethod
    def of(cls, x: Any) -> TensorDescriptor:
        """Describes a NumPy array or a torch tensor."""
        _require(x is not None, Status.NULL_POINTER, "a tensor is None")
        if isinstance(x, np.ndarray):
            return cls(x.shape, [stride // x.itemsize for stride in x.strides], x.dtype)
        _require(
            is_torch_tensor(x), Status.BAD_PARAM, f"expected an array or a tensor, not a {type(x).__name__}"
        )
        return cls(x.shape, x.stride(), x.dtype, x.device)


def _operands(out: Any, inputs: Any) -> list[Any]:
    _require(inputs is not None, Status.NULL_POINTER, "inputs is None")
    _require(
        isinstance(inputs, Sequence) and len(inputs) == 2, Status.BAD_PARAM, "the inputs must be [up, gate]"
    )
    for name, operand in zip(_NAMES, (out, *inputs)):
        _require(operand is not None, Status.NULL_POINTER, f"{name} is None")
    return [out, *inputs]


def _check_alike(name: str, given: TensorDescriptor, wanted: TensorDescriptor) -> None:
    same_device = given.device == wanted.device or given.device.partition(":")[0] == wanted.device
    _require(same_device, Status.BAD_PARAM, f"{name} is on {given.device}, not on {wanted.device}")
    _require(
        given.dtype is wanted.dtype, Status.BAD_TENSOR_DTYPE, f"{name} is {given.dtype}, not {wanted.dtype}"
    )
    _require(
        given.shape == wanted.shape,
        Status.BAD_TENSOR_SHAPE,
        f"{name} has the shape {given.shape}, not {wanted.shape}",
    )


@dataclass(frozen=True)
class SwiGLUDescriptor:
    """Immutable, so any number of threads may call `calculate` at once."""

    _tensors: tuple[TensorDescriptor, ...]

    @classmethod
    def create(cls, out: TensorDescriptor, inputs: Sequence[TensorDescriptor]) -> SwiGLUDescriptor:
        """`inputs` is [up, gate]. Shapes don't broadcast here, but an input's strides may be 0."""
        tensors = _operands(out, inputs)
        _require(
            all(isinstance(t, TensorDescriptor) for t in tensors),
            Status.BAD_PARAM,
            "expected TensorDescriptors",
        )
        known = out.device.partition(":")[0] in ("cpu", "cuda")
        _require(known, Status.DEVICE_TYPE_NOT_SUPPORTED, f"there is no back end for {out.device}")
        is_float = out.dtype in (types.fp16, types.bf16, types.fp32, types.fp64)
        _require(is_float, Status.BAD_TENSOR_DTYPE, f"out must be fp16, bf16, fp32 or fp64, not {out.dtype}")
        for name, tensor in zip(_NAMES, tensors):
            _check_alike(name, tensor, out)
        overlapping = Layout(out.shape, out.strides, out.dtype, out.device, False).overlaps_itself
        _require(
            not overlapping, Status.BAD_TENSOR_STRIDES, f"out overlaps itself, with the strides {out.strides}"
        )
        return cls(tuple(tensors))

    @property
    def workspace_size(self) -> int:
        """In bytes. The layout travels in the launch itself, so calls may share one workspace."""
        out = self._tensors[0]
        return 0 if out.device == "cpu" else 48 * len(out.shape) + 24

    def calculate(self, workspace: Any, out: Any, inputs: Sequence[Any], stream: Any = None) -> Status:
        """`stream` is a torch stream or a raw handle; by default, the current one."""
        size = getattr(workspace, "nbytes", len(workspace) if isinstance(workspace, bytes | bytearray) else 0)
        _require(
            size >= self.workspace_size,
            Status.INSUFFICIENT_WORKSPACE,
            f"{self.workspace_size} bytes are needed, not {size}",
        )
        for name, x, wanted in zip(_NAMES, _operands(out, inputs), self._tensors):
            given = TensorDescriptor.of(x)
            _check_alike(name, given, wanted)
            agree = 0 in given.shape or all(
                n == 1 or a == b for n, a, b in zip(given.shape, given.strides, wanted.strides)
            )
            _require(
                agree,
                Status.BAD_TENSOR_STRIDES,
                f"{name} has the strides {given.strides}, not {wanted.strides}",
            )
        try:
            with self._on(stream, out):
                swiglu(inputs[0], inputs[1], out)
        except (TypeError, ValueError) as error:
            raise StatusError(str(error), Status.BAD_PARAM) from error
        except Error as error:
            raise StatusError(str(error), Status.INTERNAL_ERROR) from error
        return Status.SUCCESS

    def _on(self, stream: Any, out: Any) -> Any:
        if stream is None or self._tensors[0].device == "cpu":
            return contextlib.nullcontext()
        import torch

        if isinstance(stream, int):
            stream = (
                torch.cuda.ExternalStream(stream, out.device)
                if stream
                else torch.cuda.default_stream(out.device)
            )
        if not isinstance(stream, torch.cuda.Stream) or stream.device != out.device:
            raise TypeError(f"stream must be a CUDA stream on {out.device}, not {stream!r}")
        return torch.cuda.stream(stream)
