"""Guesses a kernel's types and constants, for a command line that the user only has to correct."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Mapping
from typing import Any

from tilewright.runtime.kernel import Kernel

_INDEX_NAME = re.compile(r"indptr|indices|index|(^|_)(ids?|idx|lens?|locs?|slots?|pages?)(_|$)")


def suggested_options(
    kernel: Kernel, definition: ast.FunctionDef, signature: Mapping[str, str], constants: Mapping[str, Any]
) -> str:
    pointers, indices = pointer_names(definition)
    types, values, tuned = {}, dict(constants), _first_configuration(definition)
    conditions = {
        n.id
        for node in ast.walk(definition)
        if isinstance(node, ast.If | ast.IfExp)
        for n in _flags(node.test)
    }
    sizes = sum("BLOCK" in name.upper() for name in kernel.source.constexpr_names)
    for name, parameter in kernel.parameters.parameters.items():
        if name in values or (name not in signature and parameter.default is not parameter.empty):
            continue
        if name in kernel.source.constexpr_names:
            usual = (
                1024 if sizes == 1 and "BLOCK" in name.upper() else "fp32" if "type" in name.lower() else 16
            )
            values[name] = tuned.get(name, False if name in conditions else usual)
        elif name in pointers or name.lower().endswith("ptr"):
            types[name] = signature.get(
                name, "*i64" if name in indices or _INDEX_NAME.search(name) else "*fp32"
            )
        else:
            is_float = re.search(r"scale|eps|alpha|beta|threshold|cap$", name)
            types[name] = signature.get(name, "fp32" if is_float else "i32")
    listed = {"--sig": types, "--const": values}
    pairs = {
        option: ",".join(f"{k}={v}" for k, v in items.items()) for option, items in listed.items() if items
    }
    return " ".join(f"{option} {shlex.quote(text)}" for option, text in pairs.items())


def _flags(test: ast.expr) -> list[ast.Name]:
    if isinstance(test, ast.BoolOp):
        return [name for value in test.values for name in _flags(value)]
    if isinstance(test, ast.UnaryOp):
        return _flags(test.operand)
    return [test] if isinstance(test, ast.Name) else []


def _base(expression: ast.expr) -> str | None:
    while isinstance(expression, ast.BinOp | ast.Subscript):
        expression = expression.left if isinstance(expression, ast.BinOp) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None


def _accesses(node: ast.AST) -> list[ast.expr]:
    calls = (n for n in ast.walk(node) if isinstance(n, ast.Call) and n.args)
    return [
        c.args[0] for c in calls if re.search(r"(load|store|atomic_\w+|make_block_ptr)$", ast.unparse(c.func))
    ]


def pointer_names(definition: ast.FunctionDef) -> tuple[set[str | None], set[str | None]]:
    """The names that addresses start from, and those through which the kernel loads parts of addresses."""
    assignments = [
        (target.id, node.value)
        for node in ast.walk(definition)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    ]
    pointers = {_base(address) for address in _accesses(definition)}
    ranges = [n.iter for n in ast.walk(definition) if isinstance(n, ast.For)]
    offsets = {
        n.id for e in (*_accesses(definition), *ranges) for n in ast.walk(e) if isinstance(n, ast.Name)
    }
    indices: set[str | None] = set()
    for _ in assignments:
        for name, value in assignments:
            if name in pointers:
                pointers.add(_base(value))
            if name in offsets:
                offsets.update(n.id for n in ast.walk(value) if isinstance(n, ast.Name))
                indices.update(map(_base, _accesses(value)))
    return pointers, indices


def _first_configuration(definition: ast.FunctionDef) -> dict[Any, Any]:
    for node in (n for decorator in definition.decorator_list for n in ast.walk(decorator)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Config") and node.args:
            try:
                return dict(ast.literal_eval(node.args[0]))
            except (ValueError, TypeError):
                continue
    return {}
