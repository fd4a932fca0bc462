"""Types as kernels see them: Triton's names and questions, where they are not the IR's."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.ir import ElementType, PointerType, ScalarType, TileType, types


class BlockType(NamedTuple):
    """What `tile.type` gives."""

    element_ty: Any
    shape: tuple[int, ...]

    @property
    def scalar(self) -> Any:
        return self.element_ty

    @property
    def numel(self) -> int:
        return TileType(self.element_ty, self.shape).size

    @property
    def nbytes(self) -> int:
        return TileType(self.element_ty, self.shape).nbytes

    def is_block(self) -> bool:
        return True

    def is_ptr(self) -> bool:
        return False

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    def with_element_ty(self, element_ty: Any) -> BlockType:
        return BlockType(element_ty, self.shape)


@dataclass(frozen=True)
class ConstantType:
    """What a constant's `.type` gives."""

    value: Any


class Signedness(enum.Enum):
    SIGNED = 0
    UNSIGNED = 1


class Kind(enum.Enum):
    BOOLEAN = 0
    INTEGRAL = 1
    FLOATING = 2


def check_dtype(dtype: Any) -> Any:
    dtype = dtype.element_ty if isinstance(dtype, BlockType) else dtype
    if not isinstance(dtype, ScalarType | PointerType):
        raise CompileError(f"expected a dtype such as tl.float32, not {dtype!r}")
    return dtype


def name_of(dtype: ElementType) -> str:
    """Such as "int32", "fp16" or "pointer<bf16>"."""
    if isinstance(dtype, PointerType):
        return f"pointer<{name_of(dtype.element_ty)}>"
    return dtype.name if dtype.is_floating() else dtype.long_name


def spelled(value: Any) -> Any:
    """What to turn into text in place of a value."""
    return name_of(value) if isinstance(value, ScalarType | PointerType) else value


def _kind(dtype: ElementType) -> Kind:
    return Kind.BOOLEAN if dtype.is_bool() else Kind.INTEGRAL if dtype.is_int() else Kind.FLOATING


def _names_a_dtype(name: str) -> bool:
    return any(name == name_of(x) for x in vars(types).values() if isinstance(x, ScalarType))


# For each attribute of a dtype, how it follows from the dtype.
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "name": name_of,
    "kind": lambda dtype: lambda: _kind(dtype),
    "int_signedness": lambda dtype: Signedness.SIGNED if dtype.is_int_signed() else Signedness.UNSIGNED,
    "is_void": lambda dtype: lambda: False,
    "is_dtype": lambda dtype: _names_a_dtype,
    "KIND": lambda dtype: Kind,
    "SIGNEDNESS": lambda dtype: Signedness,
}
