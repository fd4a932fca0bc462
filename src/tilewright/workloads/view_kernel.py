"""What a workload needs of a kernel that is one task over two-dimensional views, and the checks on a call."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.base import Executable
from tilewright.buffers import Buffer
from tilewright.errors import BindingError, SourceLine
from tilewright.ir import Function, PointerType, ScalarType, types
from tilewright.runtime.arguments import Specialization, check_writable, scalar_as


@dataclass(frozen=True)
class Variant:
    """What a compiled kernel assumes about its arguments. Sizes and row strides are not part of it."""

    strided: frozenset[str] = frozenset()  # operands whose columns are not adjacent
    aligned: frozenset[str] = frozenset()  # as in Function
    wide: bool = False


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: ScalarType
    shape: tuple[int, ...] | None  # that the bound view must have, if declared
    reads: bool
    writes: bool
    column: bool = False  # whether a one-dimensional view stands for R×1 and not for 1×C


@dataclass(frozen=True)
class Transfers:
    """The executions of one load or store: the task of each, and the corner that it starts at."""

    operand: str
    task: Any
    row: Any
    col: Any
    shape: tuple[int, int]
    loc: SourceLine | None


class CompiledVariant(NamedTuple):
    executable: Executable
    function: Function  # what it was compiled from, and with which options
    options: Mapping[str, Any]


class ViewKernel(ABC):
    """Its IR takes each operand's pointer, row stride and (if strided) column stride, then the scalars."""

    name: str

    @property
    @abstractmethod
    def operands(self) -> Sequence[Operand]: ...

    @property
    @abstractmethod
    def scalar_types(self) -> Mapping[str, ScalarType]:
        """The scalars that a task binds."""

    @abstractmethod
    def compiled(self, target: str, variant: Variant, options: Mapping[str, Any]) -> CompiledVariant: ...

    @property
    def steering_scalars(self) -> frozenset[str]:
        """The scalars that `accesses` depends on."""
        return frozenset()

    @property
    def branching_scalars(self) -> frozenset[str]:
        """Those of them that it depends on other than linearly."""
        return frozenset()

    def accesses(self, scalars: Mapping[str, Any], tasks: int) -> Iterable[Transfers]:
        """The loads and stores that declared shapes don't already keep in range."""
        return ()

    @functools.cached_property
    def _cache(self) -> dict[Any, Any]:
        return {}

    def specialize(self, values: Mapping[str, Any]) -> tuple[Variant, Specialization]:
        """Checks one task's views and scalars, and sorts them into classes as a launch's are."""
        seen, strided = Specialization(), set()
        for operand in self.operands:
            name, view = operand.name, values[operand.name]
            self.check_view(operand, view.dtype, view.shape)
            row_stride, col_stride = _matrix_strides(operand, view)
            seen.add(name, view, PointerType(view.dtype))
            seen.add(self.stride_name(name, "row"), row_stride, types.i64)
            if col_stride != 1:
                seen.add(self.stride_name(name, "col"), col_stride, types.i64, by_alignment=False)
                strided.add(name)
            if operand.writes:
                check_writable(self.name, name, view)
                if any(n > 1 and not stride for n, stride in zip(view.shape, view.strides)):
                    raise BindingError(f"'{self.name}' writes '{name}', but the view repeats its elements")
        for name, dtype in self.scalar_types.items():
            seen.add(name, self.check_scalar(name, values[name]), dtype, by_alignment=False)
        return Variant(frozenset(strided), frozenset(seen.aligned), seen.wide), seen

    def stride_name(self, operand: str, axis: str) -> str:
        name = f"{operand}_{axis}_stride"
        while name in self.scalar_types or any(name == other.name for other in self.operands):
            name += "_"
        return name

    def check_view(self, operand: Operand, dtype: ScalarType, shape: tuple[Any, ...]) -> None:
        where = f"for '{operand.name}' of '{self.name}'"
        if dtype is not operand.dtype:
            raise BindingError(f"dtype mismatch {where}: it needs {operand.dtype}, but the view is {dtype}")
        if operand.shape is not None and _long(shape) != _long(operand.shape):
            raise BindingError(f"shape mismatch {where}: it needs {operand.shape}, but the view is {shape}")

    def check_scalar(self, name: str, value: Any) -> int | float:
        dtype = self.scalar_types[name]
        if (number := scalar_as(dtype, value)) is None:
            raise BindingError(
                f"the scalar '{name}' of '{self.name}' must be a {dtype} number, not {value!r}"
            )
        return number

    def check_ranges(
        self,
        shapes: Mapping[str, tuple[Any, ...]],
        scalars: Mapping[str, Any],
        tasks: int,
        loc: SourceLine | None,
        label: Callable[[int], str] | None = None,
    ) -> None:
        """Raises if a task would leave a view. Extents and scalars are numbers, or arrays over the tasks."""
        key = (*shapes.values(), *scalars.items())
        plain = not any(isinstance(n, np.ndarray) for n in (*scalars.values(), *sum(shapes.values(), ())))
        if plain and self._cache.get("in range") == key:
            return
        operands = {operand.name: operand for operand in self.operands}
        for access in self.accesses(scalars, tasks):
            limits = _matrix_shape(operands[access.operand], shapes[access.operand])
            rows, cols = (np.broadcast_to(limit, tasks)[access.task] for limit in limits)
            row_end, col_end = access.row + access.shape[0], access.col + access.shape[1]
            outside = (access.row < 0) | (access.col < 0) | (row_end > rows) | (col_end > cols)
            if outside.any():
                k = int(outside.argmax())
                raise BindingError(
                    f"out of range: {label(int(access.task[k])) if label else repr(self.name)} reaches "
                    f"[{access.row[k]}:{row_end[k]}, {access.col[k]}:{col_end[k]}] of '{access.operand}', "
                    f"whose shape is {rows[k]}×{cols[k]}",
                    replace(access.loc, caller=loc) if access.loc else loc,
                )
        if plain:
            self._cache["in range"] = key


def _long(shape: Sequence[Any]) -> list[Any]:
    return [extent for extent in shape if not (isinstance(extent, int) and extent == 1)]


def _is_column(operand: Operand, rank: int) -> bool:
    return (
        operand.shape[-1:] == (1,) and len(operand.shape) > 1
        if operand.shape
        else operand.column and rank == 1
    )


def _matrix_shape(operand: Operand, shape: tuple[Any, ...]) -> tuple[Any, Any]:
    """A view's rows and columns: its last axis is the columns, and the others run together."""
    shape = operand.shape or shape
    if not shape or _is_column(operand, len(shape)):
        return math.prod(shape), 1
    return math.prod(shape[:-1]), shape[-1]


def _matrix_strides(operand: Operand, view: Buffer) -> tuple[int, int]:
    axes = list(zip(view.shape, view.strides))
    if len(axes) == 2 and operand.shape in (None, view.shape):
        return view.strides[0], view.strides[1] if view.shape[1] > 1 else 1
    _, cols = _matrix_shape(operand, view.shape)
    axes = [(extent, stride) for extent, stride in axes if extent > 1]
    col_stride = axes.pop()[1] if cols > 1 and axes else 1
    if any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(axes)):
        raise BindingError(f"the rows of the view for '{operand.name}' are not evenly spaced")
    return axes[-1][1] if axes else 0, col_stride
