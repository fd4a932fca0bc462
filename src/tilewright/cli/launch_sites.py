"""Reads a kernel's arguments from the code that launches it, without running that code."""

from __future__ import annotations

import ast
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend import adopt
from tilewright.ir import ScalarType
from tilewright.ir.types import scalar_type_named
from tilewright.runtime import sizes
from tilewright.runtime.loader import KernelFile

# Gives a value for a name or an expression that only a run could tell, and may be told the likeliest.
Unknown = Callable[..., Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, int, float, bool, abs, round)},
    **{function.__name__: function for function in (math.ceil, math.floor, math.sqrt, math.log2, math.gcd)},
    **{"cdiv": sizes.cdiv, "next_power_of_2": sizes.next_power_of_2},
}


@dataclass(frozen=True)
class Site:
    """`kernel[grid](...)`, and the function that it stands in."""

    file: KernelFile
    call: ast.Call
    scope: ast.FunctionDef | None

    def arguments(self, parameters: Sequence[str]) -> dict[str, ast.expr]:
        starred = (k for k, x in enumerate(self.call.args) if isinstance(x, ast.Starred))
        placed = zip(parameters, self.call.args[: next(starred, None)])
        return dict(placed) | {k.arg: k.value for k in self.call.keywords if k.arg in parameters and k.arg}

    def value(self, node: ast.expr, unknown: Unknown, name: str = "") -> Any:
        """Works out numbers, flags and dtypes. `name` is what the code calls the value, if anything."""
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._named(node, unknown)
            case ast.Attribute(value=ast.Name("tl" | "torch")) if scalar_type_named(node.attr):
                return scalar_type_named(node.attr)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(None)]):
                return unknown(f"{ast.unparse(node.left)} is not None") == isinstance(node.ops[0], ast.IsNot)
            case ast.IfExp():
                return self.value(node.body if self.value(node.test, unknown) else node.orelse, unknown, name)
            case ast.Call(func=ast.Attribute(value=number, attr="bit_length"), args=[]):
                if isinstance(whole := self.value(number, unknown), int):
                    return whole.bit_length()
            case ast.Call(keywords=[]) if function := _FUNCTIONS.get(
                ast.unparse(node.func).rpartition(".")[2]
            ):
                with contextlib.suppress(ArithmeticError, TypeError, ValueError, CompileError):
                    inner = name if len(node.args) == 1 else ""
                    return function(*(self.value(x, unknown, inner) for x in node.args))
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.Tuple():
                with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                    return self._operation(node, unknown)
        return unknown(name or ast.unparse(node))

    def element_type(self, node: ast.expr) -> ScalarType | None:
        """Of a tensor that is made or converted with a dtype that the code spells out."""
        while isinstance(node, ast.Name) and (assigned := self._assigned(node)):
            node = assigned
        if not isinstance(node, ast.Call):
            return None
        given = [*(k.value for k in node.keywords if k.arg == "dtype"), *node.args[-1:]]
        names = (x.attr for x in given if isinstance(x, ast.Attribute) and ast.unparse(x.value) == "torch")
        return next(filter(None, map(scalar_type_named, names)), None)

    def _operation(self, node: ast.expr, unknown: Unknown) -> Any:
        values: dict[str, Any] = {}

        def held(part: Any) -> Any:
            if not isinstance(part, ast.expr):
                return [held(x) for x in part] if isinstance(part, list) else part
            values[key := f"_{len(values)}"] = self.value(part, unknown)
            return ast.Name(key, ast.Load())

        flat = copy.copy(node)
        vars(flat).update({field: held(part) for field, part in ast.iter_fields(node)})
        return eval(compile(ast.fix_missing_locations(ast.Expression(flat)), "", "eval"), values)

    def _assigned(self, name: ast.Name) -> ast.expr | None:
        """The last value that the function gives a name before this use."""
        found = []
        for node in ast.walk(self.scope) if self.scope else ():
            if isinstance(node, ast.Assign | ast.AnnAssign) and (node.end_lineno or 0) < name.lineno:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    found += [(node.lineno, value) for value in _parts(target, node.value, name.id)]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def _named(self, node: ast.Name, unknown: Unknown) -> Any:
        if assigned := self._assigned(node):
            return self.value(assigned, unknown, node.id)
        if self.scope and node.id in (defaults := _defaults(self.scope.args)):
            default = defaults[node.id]
            is_given = default is not None and ast.unparse(default) != "None"
            return unknown(
                node.id, *([self.value(default, unknown, node.id)] if default and is_given else [])
            )
        if self.file.is_plain_constant(node.id):
            with contextlib.suppress(KeyError, CompileError):
                if isinstance(
                    value := adopt(self.file.global_value(node.id)), int | float | str | ScalarType
                ):
                    return value
        return unknown(node.id)


def _parts(target: ast.expr, value: ast.expr | None, name: str) -> Iterator[ast.expr]:
    if isinstance(target, ast.Name) and target.id == name and value:
        yield value
    elif isinstance(target, ast.Tuple) and value:
        whole = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
        for k, part in enumerate(target.elts):
            unpacked = ast.copy_location(ast.Subscript(value, ast.Constant(k), ast.Load()), value)
            yield from _parts(
                part, value.elts[k] if isinstance(value, ast.Tuple) and whole else unpacked, name
            )


def _defaults(args: ast.arguments) -> dict[str, ast.expr | None]:
    placed = [*args.posonlyargs, *args.args]
    values = [*[None] * (len(placed) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return {arg.arg: value for arg, value in zip([*placed, *args.kwonlyargs], values)}


def sites_in(file: KernelFile) -> dict[str, Site]:
    """The first launch of each kernel that a file launches."""
    found: dict[str, Site] = {}
    pending: list[tuple[ast.AST, ast.FunctionDef | None]] = [(s, None) for s in reversed(file.statements)]
    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
            found.setdefault(ast.unparse(node.func.value).rpartition(".")[2], Site(file, node, scope))
        scope = node if isinstance(node, ast.FunctionDef) else scope
        pending += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]
    return found
