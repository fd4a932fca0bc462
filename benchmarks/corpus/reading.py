"""Finds the kernels of unpacked wheels, and what each one uses."""

from __future__ import annotations

import ast
import inspect
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.errors import Error
from tilewright.frontend import KernelSource
from tilewright.frontend.expressions import SYNTAX
from tilewright.frontend.foreign import Unsupported
from tilewright.frontend.scope import Outside
from tilewright.language.blocks import BlockPointer, TensorDescriptor
from tilewright.language.tensor import is_method
from tilewright.runtime.loader import KernelFile

LEFT_OUT = ("tlx", "inline_asm_elementwise", "dot_scaled")  # on purpose


@dataclass
class Survey:
    """What a kernel and its helpers name, in every branch: even in one that a constexpr turns off."""

    file: str
    name: str
    calls: set[str] = field(default_factory=set)
    lacking: set[str] = field(default_factory=set)

    @property
    def is_left_out(self) -> bool:
        return any(word in name.split(".") for name in self.calls | self.lacking for word in LEFT_OUT)


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])


def surveys(folder: Path) -> Iterator[Survey]:
    """One for each kernel that writes memory. Identical definitions count once, and Gluon's not at all."""
    seen = set()
    for path in sorted(folder.rglob("*.py")):
        if "triton" not in (text := path.read_text(errors="replace")) or "jit" not in text:
            continue
        file = KernelFile(path)
        for name in file.kernel_names:
            definition = file.definitions[name]
            body = "".join(map(ast.dump, definition.body))
            if body in seen or not any("triton" in ast.unparse(d) for d in definition.decorator_list):
                continue
            seen.add(body)
            survey = Survey(str(path.relative_to(folder)), name)
            try:
                _scan(file.kernel(name).source, survey, set())
            except Error:
                survey.calls.add("store")
                survey.lacking.add("a default value that cannot be worked out from the file")
            if any("store" in call or "atomic_" in call for call in survey.calls):
                yield survey


def _scan(source: KernelSource, survey: Survey, visited: set[KernelSource]) -> None:
    visited.add(source)
    local = {*source.fn.__code__.co_varnames, *source.fn.__code__.co_cellvars}
    nodes = [node for statement in source.tree.body for node in ast.walk(statement)]
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.stmt | ast.expr) and type(node) not in SYNTAX:
            survey.lacking.add(f"the construct {type(node).__name__}")
        if isinstance(node, ast.Name | ast.Attribute):
            value = _resolved(node, source, local, survey)
            if isinstance(value, KernelSource) and value not in visited:
                _scan(value, survey, visited)
        elif isinstance(node, ast.Call):
            _scan_call(node, _resolved(node.func, source, local, survey), survey)


def _scan_call(call: ast.Call, function: Any, survey: Survey) -> None:
    survey.calls.add(ast.unparse(call.func).rpartition(".")[2])
    if function is None and isinstance(call.func, ast.Attribute):
        name = call.func.attr
        is_known = is_method(name) or name.startswith(("is_", "get_int_"))
        if not is_known and not any(hasattr(kind, name) for kind in (BlockPointer, TensorDescriptor, str)):
            survey.lacking.add(f"the method .{name}")
    elif inspect.isfunction(function) and function.__module__.startswith("tilewright.language"):
        for keyword in call.keywords:
            if keyword.arg not in inspect.signature(function).parameters:
                survey.lacking.add(f"{function.__name__}({keyword.arg}=)")


def _resolved(node: ast.expr, source: KernelSource, local: set[str], survey: Survey) -> Any:
    """What a dotted name stands for, as the front end looks it up; None for a run-time value."""
    value = None
    try:
        if isinstance(node, ast.Name) and node.id not in local:
            value = Outside().name(source, node.id)
        elif isinstance(node, ast.Attribute):
            holder = _resolved(node.value, source, local, survey)
            is_module = isinstance(holder, ModuleType | Unsupported) or type(holder).__name__ in (
                "_SourceModule",
                "SimpleNamespace",
            )
            value = Outside().attribute(holder, node.attr) if is_module else None
    except (Error, AttributeError):
        left_out = {*ast.unparse(node).split(".")} & {*LEFT_OUT}
        survey.lacking.add(left_out.pop() if left_out else "a name that cannot be worked out from the file")
    if isinstance(value, Unsupported):
        survey.lacking.add(value.name)
    return value
