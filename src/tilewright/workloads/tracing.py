"""Records the tasks that a workload's body makes."""

from __future__ import annotations

import inspect
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tilewright.buffers import describe, is_array
from tilewright.builder.callsite import calling_line
from tilewright.builder.task_kernel import BindingError, TaskKernel
from tilewright.errors import LaunchError
from tilewright.runtime.context import recording
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import Expr, integer
from tilewright.workloads.launches import launch_call
from tilewright.workloads.nodes import Block, Group, HostCall, Node, TileCall, walk
from tilewright.workloads.tensors import Tensor

if TYPE_CHECKING:
    from tilewright.workloads.definition import Workload

_thread = threading.local()


class Trace:
    def __init__(self, root: Block) -> None:
        self.open = [root]  # the blocks being filled, innermost last

    def add(self, node: Node) -> Workload:
        from tilewright.workloads.definition import Workload

        self.open[-1].body.append(node)
        return Workload(node)

    def withdraw(self, node: Node) -> None:
        """Takes back a part that was recorded as it was made, and now goes inside another."""
        body = self.open[-1].body
        if node in body:
            body.remove(node)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.open.append(block)
        yield
        self.close(block)

    def close(self, block: Block) -> None:
        if self.open[-1] is not block:
            raise WorkloadError(
                "this loop was left before its end; its body is traced once, so break and return cannot "
                "skip iterations: use `with P.when(condition):`",
                getattr(self.open[-1], "loc", None),
            )
        self.open.pop()

    def add_task(
        self, kernel: TaskKernel, coordinates: Sequence[Any], bindings: Mapping[str, Any]
    ) -> Workload:
        loc, views = calling_line(), {}
        for operand in kernel.operands:
            views[operand.name] = _view(bindings[operand.name], f"'{operand.name}'")
        for name in kernel.scalar_types:
            if not isinstance(bindings[name], Expr):
                kernel.check_scalar(name, bindings[name], loc)
        params = tuple(
            x if isinstance(x, numbers.Real) else integer(x, "a task's coordinate") for x in coordinates
        )
        return self.add(TileCall(kernel.name, params, {**bindings, **views}, loc, kernel))

    def add_launch(self, kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Workload:
        return self.add(launch_call(kernel, grid, args, kwargs))


def _view(value: Any, what: str) -> Any:
    if isinstance(value, Tensor):
        return value
    if not is_array(value):
        raise BindingError(
            f"{what} must be an array or a Tensor, not a {type(value).__name__}", calling_line()
        )
    try:
        return describe(value)
    except LaunchError as error:
        raise BindingError(f"{what}: {error.message}", calling_line()) from None


def current_trace() -> Trace | None:
    return getattr(_thread, "trace", None)


def required_trace(what: str) -> Trace:
    if trace := current_trace():
        return trace
    raise WorkloadError(f"{what} works only inside a function decorated with @workload", calling_line())


def capture(body: Callable[[], Any], group: Group | None = None) -> Workload:
    """The workload of the tasks that `body` makes or returns. Inside another, it joins that one too."""
    from tilewright.workloads.definition import Workload

    group, outer = group or Group(), current_trace()
    trace = _thread.trace = Trace(group)
    try:
        with recording(trace.add_launch):
            returned = body()
    finally:
        _thread.trace = outer
    trace.close(group)
    if isinstance(returned, Workload) and returned.as_part() not in walk(group):
        if outer:
            outer.withdraw(returned.node)
        group.body.append(returned.node)
    return outer.add(group) if outer else Workload(group)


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
    bindings = {role: _view(view, role) for role, view in given.items()}
    arguments = tuple(args if args is not None else given.values() if _needs_arguments(fn) else ())
    if trace := current_trace():
        name = name or getattr(fn, "__name__", "host_task")
        return trace.add(HostCall(name, (), bindings, calling_line(), fn, arguments, capturable, exclusive))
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
