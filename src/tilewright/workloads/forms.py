"""The decorator that makes a workload, and its loops and branches as functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, overload

from tilewright.callsite import calling_line
from tilewright.workloads.axes import Axis, RowEntry
from tilewright.workloads.definition import Workload
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.loops import P
from tilewright.workloads.nodes import Group, Node
from tilewright.workloads.recording import capture
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.tracing import current_trace

Arguments = ParamSpec("Arguments")


@overload
def workload(
    fn: Callable[Arguments, Any], *, type_check: bool = True, fail_on_type_error: bool = True
) -> Callable[Arguments, Workload]: ...
@overload
def workload(
    *, type_check: bool = True, fail_on_type_error: bool = True
) -> Callable[[Callable[Arguments, Any]], Callable[Arguments, Workload]]: ...
def workload(
    fn: Callable[..., Any] | None = None, *, type_check: bool = True, fail_on_type_error: bool = True
) -> Any:
    """Calling the decorated function traces it once, and returns the Workload.

    The two options are accepted for compatibility: bindings are always checked, and a mismatch always raises.
    """
    if fn is None:
        return workload
    signature = inspect.signature(fn)

    @functools.wraps(fn)
    def traced(*args: Any, **kwargs: Any) -> Workload:
        bound, sources = signature.bind(*args, **kwargs), {}
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(value, Axis):
                bound.arguments[name] = value.tagged(name)
            if (
                source := value.storage
                if isinstance(value, Tensor)
                else isinstance(value, Axis) and value.source
            ):
                sources[name] = source
        return capture(lambda: fn(*bound.args, **bound.kwargs), Group(sources=sources)).named(fn.__name__)

    return traced


def _loop(nest: Any, fn: Callable[..., Any]) -> Workload:
    def body() -> None:
        for variable in nest():
            unpacks = isinstance(variable, RowEntry) and len(_required(fn)) == 2
            capture(functools.partial(fn, *(variable if unpacks else [variable])))

    return capture(body)


def _required(fn: Callable[..., Any]) -> list[str]:
    return [name for name, p in inspect.signature(fn).parameters.items() if p.default is p.empty]


def _variable_name(fn: Callable[..., Any]) -> str | None:
    return next(reversed(_required(fn)), None)


def parallel_for(axis: Any, fn: Callable[..., Any], *, independent: bool = False) -> Workload:
    """`for i in P(axis): fn(i)`"""
    return _loop(lambda: P(axis, names=[_variable_name(fn) or "i"], independent=independent), fn)


def for_each(axis: Any, fn: Callable[..., Any]) -> Workload:
    """`for i in P.seq(axis): fn(i)`"""
    return _loop(lambda: P.seq(axis, _variable_name(fn)), fn)


def select(sparse: Any, fn: Callable[..., Any]) -> Workload:
    """`for i in P.sel(sparse): fn(i)`"""
    return _loop(lambda: P.sel(sparse, _variable_name(fn)), fn)


def _parts(workloads: Sequence[Any]) -> list[Node]:
    for part in workloads:
        if not isinstance(part, Workload):
            raise WorkloadError(
                f"expected a workload, such as kernel.task(...), not {part!r}", calling_line()
            )
        if trace := current_trace():
            trace.withdraw(part.node)
    return [part.as_part() for part in workloads]


def combine(*workloads: Workload) -> Workload:
    """The parts may overlap in time, except where they share memory: there they keep this order."""
    return capture(lambda: None, Group(body=_parts(workloads)))


def sequential(*workloads: Workload) -> Workload:
    """Each part starts when the last has finished."""
    return capture(lambda: None, Group(ordered=True, body=_parts(workloads)))


def cond(condition: Any, then: Workload, otherwise: Workload) -> Workload:
    """The tasks of `then` where the condition is not 0, and those of `otherwise` where it is."""
    arms = _parts([then, otherwise])

    def body() -> None:
        with P.when(condition):
            capture(lambda: None, Group(body=arms[:1]))
        with P.otherwise():
            capture(lambda: None, Group(body=arms[1:]))

    return capture(body)


def task(
    kernel: Any, params: Sequence[Any] = (), resources: Mapping[str, Any] | Sequence[Any] = ()
) -> Workload:
    """`kernel[params](**resources)`"""
    if isinstance(kernel, str):
        raise WorkloadError(
            f"task needs the kernel itself, such as module.kernel({kernel!r})", calling_line()
        )
    call = kernel[tuple(params)]
    return capture(lambda: call(**resources) if isinstance(resources, Mapping) else call(*resources))
