"""What builder kernels and tile-style kernels share: lowering, compiling, and being called."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.backends import get_target
from tilewright.builder.frame import Frame
from tilewright.builder.gpu_shaping import shaped_for_gpu
from tilewright.callsite import calling_line
from tilewright.errors import BindingError, located
from tilewright.ir import Function
from tilewright.ir import format_function as format_ir
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify
from tilewright.runtime.arguments import check_options
from tilewright.runtime.compiler import compile_function
from tilewright.runtime.context import target_for
from tilewright.targets import GpuTarget
from tilewright.workloads.recording import capture, checked_view, record_task
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.tracing import current_trace
from tilewright.workloads.view_kernel import CompiledVariant, Variant, ViewKernel


class TaskKernel(ViewKernel):
    """Is lowered from its own source, and is called by name or position."""

    @abstractmethod
    def _emit(self, frame: Frame) -> Function: ...

    @abstractmethod
    def bind_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[TaskKernel, dict[str, Any]]:
        """The kernel that a call runs, and the call's operands and scalars by name."""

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
        kernel, bindings = self.bind_names(args, kwargs)
        with located(loc := calling_line()):
            views = {o.name: checked_view(o.name, bindings[o.name], "be bound to") for o in kernel.operands}
            if current_trace():
                return record_task(kernel, coordinates, bindings | views, loc)
            buffers = {name: x.as_buffer() if isinstance(x, Tensor) else x for name, x in views.items()}
            variant, seen = kernel.specialize(bindings | buffers)
            scalars = {name: bindings[name] for name in kernel.steering_scalars}
            kernel.check_ranges({name: view.shape for name, view in buffers.items()}, scalars, 1, loc)
            target = target_for(target, seen.device)
        kernel.compiled(target, variant, options).executable.launch((1, 1, 1), seen.arguments)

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

    @property
    def notes(self) -> list[str]:
        """What runs slowly and why, and which hints had no effect, each with its source line."""
        return [str(note) for note in self.executable.notes]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel._dispatch(self.target, self.options, (), args, kwargs)
