"""Turns the calls in a workload's body into tasks, each of which is itself a workload."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.buffers import Buffer, is_array
from tilewright.callsite import calling_line
from tilewright.errors import BindingError, SourceLine, located
from tilewright.frontend.structures import mapped
from tilewright.runtime import context
from tilewright.runtime.arguments import OPTIONS, describe_argument, resolve_grid
from tilewright.workloads.definition import Workload
from tilewright.workloads.expressions import Expr, integer
from tilewright.workloads.nodes import Group, HostCall, LaunchCall, Node, TileCall, walk
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.tracing import current_trace, tracing
from tilewright.workloads.view_kernel import ViewKernel


def capture(body: Callable[[], Any], group: Group | None = None) -> Workload:
    """The workload of the tasks that `body` makes or returns. Inside another, it joins that one too."""
    group = group or Group()
    with tracing(group), context.recording(_record_launch):
        returned = body()
    if isinstance(returned, Workload) and returned.as_part() not in walk(group):
        if outer := current_trace():
            outer.withdraw(returned.node)
        group.body.append(returned.node)
    return _recorded(group)


def _recorded(node: Node) -> Workload:
    if trace := current_trace():
        trace.add(node)
    return Workload(node)


def checked_view(name: str, value: Any, verb: str = "be") -> Tensor | Buffer:
    if isinstance(value, Tensor):
        return value
    if not is_array(value):
        raise BindingError(f"'{name}' must {verb} an array or a Tensor, not a {type(value).__name__}")
    return describe_argument(name, value)


def record_task(
    kernel: ViewKernel, coordinates: Sequence[Any], bindings: Mapping[str, Any], loc: SourceLine
) -> Workload:
    """The views among the bindings are checked ones."""
    for name in kernel.scalar_types:
        if not isinstance(bindings[name], Expr):
            kernel.check_scalar(name, bindings[name])
    params = tuple(
        x if isinstance(x, numbers.Real) else integer(x, "a task's coordinate") for x in coordinates
    )
    return _recorded(TileCall(kernel.name, params, bindings, loc, kernel))


def _record_launch(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Workload:
    """A grid function is called now, as the variables that it closes over may change before the run."""
    loc = calling_line()
    with located(loc):
        values = kernel.named(tuple(args), kwargs)
        extents = grid(dict(values)) if callable(grid) else grid
        if isinstance(extents, tuple | list) and any(isinstance(extent, Expr) for extent in extents):
            resolve_grid([1 if isinstance(extent, Expr) else extent for extent in extents], values)
            extents = (*(n if isinstance(n, Expr) else int(n) for n in extents), 1, 1)[:3]
        else:
            extents = resolve_grid(extents, values)
        bindings = {name: describe_argument(name, x) if is_array(x) else x for name, x in values.items()}
        bindings |= {name: _with_views(x) for name, x in values.items() if isinstance(x, tuple)}
    options = {name: value for name, value in kwargs.items() if name in OPTIONS and name not in values}
    return _recorded(LaunchCall(kernel.name, (), bindings, loc, kernel, extents, options))


def _with_views(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """An op may hand its arrays over in a tuple, and a scratch Tensor may be one of them."""

    def view(x: Any) -> Any:
        return _with_views(x) if isinstance(x, tuple) else (isinstance(x, Tensor) and x.scratch_view()) or x

    return mapped(view, items)


def host_task(
    fn: Callable[..., Any],
    reads: Any = (),
    writes: Any = (),
    *,
    args: Iterable[Any] | None = None,
    name: str | None = None,
    exclusive: bool = False,
    capturable: bool = False,
) -> Any:
    """Calls foreign code as a task that touches only these views. Outside a workload, calls it at once.

    `fn` gets `args`, with Tensors as arrays and loop variables as integers. Without `args`, a function
    that needs arguments gets the views, reads first. An `exclusive` task runs alone on the calling
    thread, so that it can use every core. A `capturable` one only enqueues work on the current GPU
    stream, and joins the CUDA graph instead of being called again.
    """
    if not callable(fn):
        raise BindingError(f"host_task needs a function, not {fn!r}", calling_line())
    given = {
        f"{role}[{k}]": view
        for role, views in (("reads", reads), ("writes", writes))
        for k, view in enumerate(views if isinstance(views, list | tuple) else [views])
    }
    with located(loc := calling_line()):
        bindings = {role: checked_view(role, view) for role, view in given.items()}
    arguments = tuple(args if args is not None else given.values() if _needs_arguments(fn) else ())
    for x in (*bindings.values(), *arguments):
        if isinstance(x, Tensor) and x.storage.is_scratch:
            x.storage.allocate("cpu")
    if current_trace():
        name = name or getattr(fn, "__name__", "host_task")
        return _recorded(HostCall(name, (), bindings, loc, fn, arguments, capturable, exclusive))
    fn(*(x.data if isinstance(x, Tensor) else x for x in arguments))
    return None


def _needs_arguments(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        pass
    return False
