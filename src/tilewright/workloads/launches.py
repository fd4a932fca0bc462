"""Records a pointer-style launch as a task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.buffers import describe, is_array
from tilewright.builder.callsite import calling_line
from tilewright.errors import LaunchError
from tilewright.runtime.arguments import OPTIONS, resolve_grid
from tilewright.workloads.expressions import Expr
from tilewright.workloads.nodes import LaunchCall
from tilewright.workloads.sites import located


def launch_call(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LaunchCall:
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
        bindings = {name: _described(name, value) for name, value in values.items()}
    options = {name: value for name, value in kwargs.items() if name in OPTIONS and name not in values}
    return LaunchCall(kernel.name, (), bindings, loc, kernel, extents, options)


def _described(name: str, value: Any) -> Any:
    try:
        return describe(value) if is_array(value) else value
    except LaunchError as error:
        raise LaunchError(f"argument '{name}': {error}") from None
