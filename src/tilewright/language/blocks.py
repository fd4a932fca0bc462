"""Block pointers and tensor descriptors: blocks of a strided tensor, which become the IR's views."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language import memory
from tilewright.language.constants import static_ints
from tilewright.language.dtypes import BlockType
from tilewright.language.lanewise import repeat_while_any
from tilewright.language.math import where
from tilewright.language.releases import Change
from tilewright.language.shapes import arange
from tilewright.language.tensor import Tensor, binary, cast, constant, emit, lift, to_tensor


class BlockPointer(NamedTuple):
    base: Tensor
    shape: tuple[Tensor, ...]
    strides: tuple[Tensor, ...]
    offsets: tuple[Tensor, ...]
    block_shape: tuple[int, ...]
    order: tuple[int, ...]  # the axes from fastest to slowest, as a hint

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @property
    def type(self) -> Any:
        return self.base.dtype

    def advance(self, offsets: Sequence[Any]) -> BlockPointer:
        steps = _per_axis(offsets, self.block_shape, "offsets")
        return self._replace(offsets=tuple(at + step for at, step in zip(self.offsets, steps)))

    def load(self, *args: Any, **kwargs: Any) -> Tensor:
        return memory.load(self, *args, **kwargs)

    def store(self, value: Any, *args: Any, **kwargs: Any) -> None:
        memory.store(self, value, *args, **kwargs)

    def lanes(self, checked_axes: Sequence[int], descriptor: bool = False) -> tuple[Tensor, Tensor | None]:
        """The view, and the mask of its lanes that are in bounds along the checked axes."""
        block, axes = self.block_shape, tuple(sorted(set(checked_axes)))
        if not set(axes) <= set(range(len(block))):
            raise CompileError(
                f"boundary_check names axes of the block, from 0 to {len(block) - 1}, not {axes}"
            )
        shape, strides, offsets = ([lift(to_tensor(x), types.i64) for x in part] for part in self[1:4])
        pointers = emit(
            "view",
            self.base,
            *shape,
            *strides,
            *offsets,
            block=block,
            order=self.order,
            descriptor=descriptor,
        )
        return pointers, emit("view_mask", *shape, *offsets, block=block, axes=axes) if axes else None


def _per_axis(values: Any, block_shape: tuple[int, ...], what: str) -> tuple[Tensor, ...]:
    scalars = [to_tensor(v) for v in (values if isinstance(values, tuple | list) else [values])]
    if len(scalars) != len(block_shape) or any(x.shape or not x.dtype.is_int() for x in scalars):
        raise CompileError(f"the {what} must be {len(block_shape)} integer scalars")
    return tuple(lift(x, types.i64) for x in scalars)


def make_block_ptr(
    base: Tensor, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any = None
) -> BlockPointer:
    """Points at the block of `block_shape` that starts at `offsets` in a strided tensor. All count elements."""
    if memory.pointer_operand(base).shape:
        raise CompileError(f"the base must be one pointer, not {base!r}")
    block = static_ints([block_shape], "block_shape")
    return BlockPointer(
        base,
        _per_axis(shape, block, "shape"),
        _per_axis(strides, block, "strides"),
        _per_axis(offsets, block, "offsets"),
        block,
        () if order is None else static_ints([order], "order"),
    )


def advance(base: BlockPointer, offsets: Sequence[Any]) -> BlockPointer:
    """A new block pointer, moved by `offsets` elements along each axis."""
    return base.advance(offsets)


class TensorDescriptor(NamedTuple):
    """Reads and writes blocks of a tensor; lanes outside it read as padding and are not written."""

    origin: BlockPointer
    padding: str

    @property
    def dtype(self) -> Any:
        return self.origin.dtype.element_ty

    @property
    def shape(self) -> tuple[Tensor, ...]:
        if Change.TRITONS_OWN_TYPES.applies:
            return tuple(cast(extent, types.i32) for extent in self.origin.shape)
        return self.origin.shape

    @property
    def strides(self) -> tuple[Tensor, ...]:
        return self.origin.strides

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.origin.block_shape

    @property
    def block_type(self) -> BlockType:
        return BlockType(self.dtype, self.block_shape)

    @property
    def type(self) -> Any:
        return SimpleNamespace(block_type=self.block_type)

    def _lanes(self, offsets: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        return self.origin.advance(offsets).lanes(range(len(self.block_shape)), descriptor=True)

    def load(self, offsets: Sequence[Any]) -> Tensor:
        return memory.load(*self._lanes(offsets), other=memory.padding_value(self.padding))

    def store(self, offsets: Sequence[Any], value: Tensor) -> None:
        pointers, mask = self._lanes(offsets)
        memory.store(pointers, value, mask)

    def _rows(self, x_offsets: Tensor, y_offset: Any) -> tuple[Tensor, Tensor]:
        if len(self.block_shape) != 2 or self.block_shape[0] != 1:
            raise CompileError(f"gather and scatter need a block of one row, not {list(self.block_shape)}")
        if len(to_tensor(x_offsets).shape) != 1 or not x_offsets.dtype.is_int():
            raise CompileError(f"the rows must be a one-dimensional tile of integers, not {x_offsets!r}")
        (first,), (height, width) = _per_axis(y_offset, (1,), "column"), self.origin.shape
        rows, columns = cast(x_offsets, types.i64)[:, None], (first + arange(0, self.block_shape[1]))[None, :]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return self.origin.base + rows * self.strides[0] + columns * self.strides[1], inside

    def gather(self, x_offsets: Tensor, y_offset: Any) -> Tensor:
        return memory.load(*self._rows(x_offsets, y_offset), other=memory.padding_value(self.padding))

    def scatter(self, value: Tensor, x_offsets: Tensor, y_offset: Any) -> None:
        pointers, mask = self._rows(x_offsets, y_offset)
        memory.store(pointers, value, mask)

    def _update(self, kind: str, offsets: Sequence[Any], value: Tensor) -> None:
        pointers, mask = self._lanes(offsets)
        if kind in ("max", "min") and self.dtype in (types.fp16, types.bf16):
            assert mask is not None
            return _update_by_swapping(kind, where(mask, pointers, self.origin.base), value, mask)
        memory.atomic(kind, pointers, value, mask, None, None)

    def atomic_add(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("add", offsets, value)

    def atomic_max(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("max", offsets, value)

    def atomic_min(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("min", offsets, value)

    def atomic_and(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("and", offsets, value)

    def atomic_or(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("or", offsets, value)

    def atomic_xor(self, offsets: Sequence[Any], value: Tensor) -> None:
        self._update("xor", offsets, value)


def _update_by_swapping(kind: str, pointers: Tensor, value: Tensor, mask: Tensor) -> None:
    """Triton has no max or min of 16-bit floats through pointers. A lane with nothing to do swaps like for like."""

    def bits(x: Tensor) -> Tensor:
        return cast(x, types.i16, bitcast=True)

    def attempt(guess: Tensor, pending: Tensor) -> list[Tensor]:
        wanted = where(pending, binary(kind, guess, cast(value, guess.dtype)), guess)
        found = memory.atomic_cas(pointers, guess, wanted)
        return [found, pending & (bits(found) != bits(guess))]

    repeat_while_any([constant(0, pointers.dtype.element_ty, pointers.shape), mask], attempt)


def make_tensor_descriptor(
    base: Tensor, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> TensorDescriptor:
    """Describes a strided tensor that is read and written in blocks, which are cut off at its edges."""
    return TensorDescriptor(
        make_block_ptr(base, shape, strides, [0] * len(shape), block_shape), padding_option
    )


def load_tensor_descriptor(desc: TensorDescriptor, offsets: Sequence[Any]) -> Tensor:
    """The block that starts at `offsets`, padded where it leaves the tensor."""
    return desc.load(offsets)


def store_tensor_descriptor(desc: TensorDescriptor, offsets: Sequence[Any], value: Tensor) -> None:
    """Writes the block that starts at `offsets`, as far as it lies in the tensor."""
    desc.store(offsets, value)
