"""A built kernel, the module that holds kernels, and the handles that workloads call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.builder import reach
from tilewright.builder.checking import tile_and_memref
from tilewright.builder.declarations import (
    KernelSignature,
    MemrefDecl,
    ScalarDecl,
    ScheduleHints,
    Statement,
    TileDecl,
    walk,
)
from tilewright.builder.frame import Frame
from tilewright.builder.lowering import Lowering
from tilewright.builder.task_kernel import CompiledTaskKernel, TaskKernel
from tilewright.callsite import calling_line
from tilewright.errors import BindingError, BuildError, SourceLine
from tilewright.ir import Function, ScalarType
from tilewright.workloads.view_kernel import Operand, Transfers


@dataclass(frozen=True, eq=False)
class NPUFunction(TaskKernel):
    """An immutable, checked kernel. `lower()` gives its IR."""

    name: str
    tiles: tuple[TileDecl, ...]
    scalars: tuple[ScalarDecl, ...]
    memrefs: tuple[MemrefDecl, ...]
    ops: tuple[Statement, ...]
    schedule: ScheduleHints
    kernel_id: int = -1  # assigned by a module
    loc: SourceLine | None = field(default=None, repr=False)

    @property
    def signature(self) -> KernelSignature:
        """The names that a task must bind."""
        return KernelSignature(
            params=[s.name for s in self.scalars],
            inputs=[m.name for m in self.memrefs if m.is_input],
            outputs=[m.name for m in self.memrefs if m.is_output],
        )

    @functools.cached_property
    def _tiles(self) -> dict[str, TileDecl]:
        return {tile.name: tile for tile in self.tiles}

    @functools.cached_property
    def operands(self) -> Sequence[Operand]:
        transfers = [s for s in walk(self.ops) if s.kind in ("load", "store")]
        in_rows = {  # the memrefs of which more than a first column is used
            memref
            for s, (tile, memref) in zip(transfers, map(tile_and_memref, transfers))
            if self._tiles[tile].cols > 1 or s.attrs["col"].terms or s.attrs["col"].constant
        }
        return [
            Operand(m.name, m.dtype.element, m.shape, m.is_input, m.is_output, m.name not in in_rows)
            for m in self.memrefs
            if m.is_input or m.is_output
        ]

    @functools.cached_property
    def scalar_types(self) -> Mapping[str, ScalarType]:
        return {s.name: s.dtype.element for s in self.scalars if s.immediate is None}

    @functools.cached_property
    def branching_scalars(self) -> frozenset[str]:
        return frozenset(reach.control_names(self.ops).intersection(self.scalar_types))

    @functools.cached_property
    def steering_scalars(self) -> frozenset[str]:
        return self.branching_scalars | reach.names_in(self.ops, "row", "col").intersection(self.scalar_types)

    def accesses(self, scalars: Mapping[str, Any], tasks: int) -> Iterable[Transfers]:
        return reach.accesses(self.ops, self._tiles, scalars, tasks)

    def bind_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[TaskKernel, dict[str, Any]]:
        for scalar in self.scalars:
            if scalar.immediate is not None and scalar.name in kwargs:
                problem = (
                    f"'{scalar.name}' of '{self.name}' is fixed at {scalar.immediate} and takes no binding"
                )
                raise BindingError(problem, calling_line())
        unused = [m.name for m in self.memrefs if not (m.is_input or m.is_output)]
        bound = self.match_names([*(m.name for m in self.memrefs), *self.scalar_types], args, kwargs, unused)
        return self, {name: value for name, value in bound.items() if name not in unused}

    def _emit(self, frame: Frame) -> Function:
        lowering = Lowering(frame, self._tiles, self.scalars, self.ops, self.schedule)
        return lowering.function(self.memrefs, self.loc)


@dataclass(frozen=True)
class KernelHandle:
    """Names a module's kernel. It is called as the kernel is."""

    kernel_id: int
    name: str
    signature: KernelSignature
    module: NPUModule

    @property
    def function(self) -> NPUFunction:
        return self.module.functions[self.name]

    def __getitem__(self, coordinates: Any) -> Callable[..., Any]:
        return self.function[coordinates]

    def __call__(self, /, *args: Any, **bindings: Any) -> Any:
        return self.function(*args, **bindings)

    def task(self, /, *args: Any, **bindings: Any) -> Any:
        """The workload that is just this task."""
        return self.function.task(*args, **bindings)


class UnknownKernel(BuildError, KeyError):
    pass


class NPUModule:
    """A named set of kernels."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.functions: dict[str, NPUFunction] = {}

    def register(self, func: NPUFunction) -> KernelHandle:
        """Stores a copy of `func` that has the next kernel id."""
        if not isinstance(func, NPUFunction):
            raise BuildError(
                f"register() takes what build() returns, not a {type(func).__name__}", calling_line()
            )
        if func.name in self.functions:
            raise BuildError(f"the module '{self.name}' already has a kernel '{func.name}'", calling_line())
        self.functions[func.name] = replace(func, kernel_id=len(self.functions))
        return self.kernel(func.name)

    def kernel(self, name: str) -> KernelHandle:
        """A handle on the module's kernel of this name."""
        func = _look_up(self.name, self.functions, name)
        return KernelHandle(func.kernel_id, name, func.signature, self)

    def compile(self, target: str, **options: Any) -> CompiledModule:
        """Compiles each of the module's kernels for a target."""
        kernels = {name: func.compile(target, **options) for name, func in self.functions.items()}
        return CompiledModule(self.name, target, kernels)


class CompiledModule(Mapping[str, CompiledTaskKernel]):
    """A module's kernels for one target, by name."""

    def __init__(self, name: str, target: str, kernels: Mapping[str, CompiledTaskKernel]) -> None:
        self.name, self.target, self._kernels = name, target, kernels

    def __getitem__(self, name: str) -> CompiledTaskKernel:
        return _look_up(self.name, self._kernels, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)


def _look_up(module: str, kernels: Mapping[str, Any], name: str) -> Any:
    if name not in kernels:
        known = ", ".join(kernels) or "none"
        raise UnknownKernel(f"the module '{module}' has no kernel {name!r} (it has: {known})", calling_line())
    return kernels[name]
