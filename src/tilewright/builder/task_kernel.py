"""What builder kernels and tile-style kernels share: they take two-dimensional views and are one task."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends import get_target
from tilewright.backends.base import Argument, Executable, LaunchRecord
from tilewright.buffers import Buffer, describe, is_array
from tilewright.builder.callsite import calling_line
from tilewright.builder.declarations import BuildError
from tilewright.builder.frame import Frame, Variant
from tilewright.builder.gpu_shaping import shaped_for_gpu
from tilewright.errors import LaunchError, SourceLine
from tilewright.ir import Function, ScalarType
from tilewright.ir import format_function as format_ir
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify
from tilewright.runtime.arguments import OPTIONS
from tilewright.runtime.compiler import compile_function
from tilewright.runtime.context import choose_target
from tilewright.targets import GpuTarget


class BindingError(LaunchError, ValueError):
    """A task's arguments don't match its kernel."""


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: ScalarType
    shape: tuple[int, ...] | None  # that the bound view must have, if declared
    reads: bool
    writes: bool
    column: bool = False  # whether a one-dimensional view stands for R×1 and not for 1×C


@dataclass(frozen=True)
class Access:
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


class TaskKernel(ABC):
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
    def _emit(self, frame: Frame) -> Function: ...

    @abstractmethod
    def bind_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[TaskKernel, dict[str, Any]]:
        """The kernel that a call runs, and the call's operands and scalars by name."""

    @property
    def steering_scalars(self) -> frozenset[str]:
        """The scalars that `accesses` depends on."""
        return frozenset()

    @property
    def branching_scalars(self) -> frozenset[str]:
        """Those of them that it depends on other than linearly."""
        return frozenset()

    def accesses(self, scalars: Mapping[str, Any], tasks: int) -> Iterable[Access]:
        """The loads and stores that declared shapes don't already keep in range."""
        return ()

    @functools.cached_property
    def _cache(self) -> dict[Any, Any]:
        return {}

    def lower(self, variant: Variant | None = None) -> Function:
        """The simplified IR; by default, for views whose columns are adjacent."""
        variant = variant or Variant()
        if variant not in self._cache:
            self._cache[variant] = run_passes(self._emit(Frame(self, variant)), simplify)
        return self._cache[variant]

    def compiled(self, target: str, variant: Variant, options: Mapping[str, Any]) -> CompiledVariant:
        key = (target, variant, *sorted(options.items()))
        if key not in self._cache:
            function, record = self.lower(variant), get_target(target)
            if isinstance(record, GpuTarget):
                function, options = shaped_for_gpu(function, record, options)
            self._cache[key] = CompiledVariant(compile_function(function, target, options), function, options)
        return self._cache[key]

    def compile(self, target: str, **options: Any) -> CompiledTaskKernel:
        """This kernel, bound to a target and its options."""
        check_options(options)
        return CompiledTaskKernel(self, target, options)

    def __getitem__(self, coordinates: Any) -> Callable[..., Any]:
        """`kernel[b, h](...)` is the task with these coordinates."""
        return functools.partial(
            self._call, coordinates if isinstance(coordinates, tuple) else (coordinates,)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Records a task inside a workload, and runs one outside."""
        return self._call((), *args, **kwargs)

    def task(self, /, *args: Any, **bindings: Any) -> Any:
        """The workload that is just this task."""
        from tilewright.workloads.tracing import capture

        return capture(lambda: self(*args, **bindings))

    def _call(self, coordinates: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(None, {}, coordinates, args, kwargs)

    def _dispatch(
        self,
        target: str | None,
        options: Mapping[str, Any],
        coordinates: tuple[Any, ...],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        from tilewright.workloads.tracing import current_trace

        kernel, bindings = self.bind_names(args, kwargs)
        if trace := current_trace():
            return trace.add_task(kernel, coordinates, bindings)
        loc = calling_line()
        views = {o.name: _view(bindings[o.name], o.name, loc) for o in kernel.operands}
        variant, arguments = kernel.arguments(views, bindings, loc)
        scalars = {name: bindings[name] for name in kernel.steering_scalars}
        kernel.check_ranges({name: view.shape for name, view in views.items()}, scalars, 1, loc)
        target = target_for(target, {view.device for view in views.values()}, loc)
        LaunchRecord(kernel.compiled(target, variant, options).executable, (1, 1, 1), arguments).run()

    def match_names(
        self,
        order: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        optional: Iterable[str] = (),
    ) -> dict[str, Any]:
        """Names positional arguments by `order`, and checks that none is missing or unknown."""
        bound = dict(zip(order, args))
        expected = f"'{self.name}' takes {', '.join(order) or 'nothing'}"
        if len(args) > len(order):
            raise BindingError(f"Too many bindings: {expected}", calling_line())
        for name in kwargs:
            if name in bound or (name not in order and name not in optional):
                problem = "Repeated" if name in bound else "Unknown"
                raise BindingError(f"{problem} binding '{name}': {expected}", calling_line())
        bound.update(kwargs)
        for name in order:
            if name not in bound and name not in optional:
                raise BindingError(f"Missing binding for '{name}': {expected}", calling_line())
        return bound

    def arguments(
        self, views: Mapping[str, Buffer], scalars: Mapping[str, Any], loc: SourceLine | None
    ) -> tuple[Variant, tuple[Argument, ...]]:
        """Checks one task's bindings, and gives its variant and that variant's arguments."""
        arguments: list[Argument] = []
        strided, aligned = set(), set()
        for operand in self.operands:
            view = views[operand.name]
            self.check_view(operand, view.dtype, view.shape, loc)
            if operand.writes and (
                view.readonly or any(n > 1 and not s for n, s in zip(view.shape, view.strides))
            ):
                problem = "is read-only" if view.readonly else "repeats its elements"
                raise BindingError(f"'{self.name}' writes '{operand.name}', but the view {problem}", loc)
            row_stride, col_stride = _matrix_strides(operand, view, loc)
            arguments += [view, row_stride] if col_stride == 1 else [view, row_stride, col_stride]
            if col_stride != 1:
                strided.add(operand.name)
            for name, number in (
                (operand.name, view.address),
                (self.stride_name(operand.name, "row"), row_stride),
            ):
                if number % 16 == 0:
                    aligned.add(name)
        arguments += [self.check_scalar(name, scalars[name], loc) for name in self.scalar_types]
        wide = any(view.is_wide for view in views.values())
        return Variant(frozenset(strided), frozenset(aligned), wide), tuple(arguments)

    def stride_name(self, operand: str, axis: str) -> str:
        name = f"{operand}_{axis}_stride"
        while name in self.scalar_types or any(name == other.name for other in self.operands):
            name += "_"
        return name

    def check_view(
        self, operand: Operand, dtype: ScalarType, shape: tuple[Any, ...], loc: SourceLine | None
    ) -> None:
        where = f"for '{operand.name}' of '{self.name}'"
        if dtype is not operand.dtype:
            raise BindingError(
                f"dtype mismatch {where}: it needs {operand.dtype}, but the view is {dtype}", loc
            )
        if operand.shape is not None and _long(shape) != _long(operand.shape):
            raise BindingError(
                f"shape mismatch {where}: it needs {operand.shape}, but the view is {shape}", loc
            )

    def check_scalar(self, name: str, value: Any, loc: SourceLine | None) -> int | float:
        dtype = self.scalar_types[name]
        if dtype.is_floating() and isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, numbers.Integral | np.bool_) and dtype.lowest <= int(value) <= dtype.highest:
            return int(value)
        raise BindingError(
            f"the scalar '{name}' of '{self.name}' must be a {dtype} number, not {value!r}", loc
        )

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
            limits = matrix_shape(operands[access.operand], shapes[access.operand])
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


def matrix_shape(operand: Operand, shape: tuple[Any, ...]) -> tuple[Any, Any]:
    """A view's rows and columns: its last axis is the columns, and the others run together."""
    shape = operand.shape or shape
    if not shape or _is_column(operand, len(shape)):
        return math.prod(shape), 1
    return math.prod(shape[:-1]), shape[-1]


def _matrix_strides(operand: Operand, view: Buffer, loc: SourceLine | None) -> tuple[int, int]:
    axes = list(zip(view.shape, view.strides))
    if len(axes) == 2 and operand.shape in (None, view.shape):
        return view.strides[0], view.strides[1] if view.shape[1] > 1 else 1
    _, cols = matrix_shape(operand, view.shape)
    axes = [(extent, stride) for extent, stride in axes if extent > 1]
    col_stride = axes.pop()[1] if cols > 1 and axes else 1
    if any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(axes)):
        raise BindingError(f"the rows of the view for '{operand.name}' are not evenly spaced", loc)
    return axes[-1][1] if axes else 0, col_stride


def _view(value: Any, name: str, loc: SourceLine | None) -> Buffer:
    if hasattr(value, "as_buffer"):
        return value.as_buffer()
    if not is_array(value):
        raise BindingError(f"'{name}' must be bound to an array, not to a {type(value).__name__}", loc)
    return describe(value)


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - OPTIONS):
        raise BuildError(
            f"unknown option '{unknown[0]}'; the options are {', '.join(sorted(OPTIONS))}", calling_line()
        )


def target_for(requested: str | None, devices: set[str], loc: SourceLine | None) -> str:
    """The target that runs tasks whose arrays are on these devices."""
    if len(devices) > 1:
        raise BindingError(f"the arrays are on different devices: {', '.join(sorted(devices))}", loc)
    device = next(iter(devices), "cpu")
    name = requested or choose_target(device)
    if get_target(name).device != device.partition(":")[0] and devices:
        raise BindingError(
            f"the target '{name}' needs arrays on '{get_target(name).device}', not '{device}'", loc
        )
    return name


class CompiledTaskKernel:
    """A kernel compiled for one target. Calling it runs one task."""

    def __init__(self, kernel: TaskKernel, target: str, options: Mapping[str, Any]) -> None:
        self.kernel, self.target, self.options = kernel, target, options
        usual = [name for o in kernel.operands for name in (o.name, kernel.stride_name(o.name, "row"))]
        self.executable = kernel.compiled(target, Variant(aligned=frozenset(usual)), options).executable
        self.source = self.executable.source
        self.memory = self.executable.memory
        self.runs_on = self.executable.runs_on

    @property
    def ir(self) -> str:
        return format_ir(self.executable.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel._dispatch(self.target, self.options, (), args, kwargs)
