"""Lets a debugger stop before each statement of a function that has a `breakpoint()`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright.frontend.source import KernelSource
from tilewright.frontend.structures import flatten, mapped
from tilewright.ir import OpBuilder
from tilewright.language.tensor import Tensor


def is_breakpoint(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("breakpoint") | ast.Attribute(ast.Name("pdb"), "set_trace"))):
            return True
    return False


class _Variables:
    """Makes a frame's variables of the operands of its `stop`."""

    def __init__(self, source: KernelSource, variables: Mapping[str, Any]) -> None:
        self.globals = source.fn.__globals__
        self.forms = {name: value for name, value in variables.items() if name.isidentifier()}

    def __call__(self, operands: Sequence[Any]) -> dict[str, Any]:
        leaves = iter(operands)
        return {name: _filled(form, leaves) for name, form in self.forms.items()}

    def __repr__(self) -> str:
        return f"({', '.join(self.forms)})"


def _filled(form: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(form, tuple):
        return mapped(lambda item: _filled(item, leaves), form)
    return next(leaves) if isinstance(form, Tensor) else form


def emit_stop(builder: OpBuilder, source: KernelSource, variables: Mapping[str, Any], node: ast.stmt) -> None:
    scope = _Variables(source, variables)
    hook = ast.unparse(node).partition("(")[0] if is_breakpoint(node) else ""
    builder.append("stop", flatten(tuple(scope.forms.values())), variables=scope, hook=hook)
