"""Builder kernels, tile-style kernels and workloads from a file. Only running the file makes them."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import CompileError, Error
from tilewright.ir import Function
from tilewright.runtime.loader import KernelFile, bound_names, is_tile_style


@dataclass(frozen=True)
class Built:
    """Stands where a `Request` does. It declares its own types."""

    file: KernelFile
    name: str
    value: Any
    signature: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    def lower(self, target: str | None = None) -> Function:
        if not hasattr(self.value, "lower"):
            raise CompileError(f"'{self.name}' is a workload; pass FILE:KERNEL with one of its kernels")
        return self.value.lower()

    def files(self, target: str) -> dict[str, str]:
        compiled = self.value.compile(target)
        return getattr(compiled, "executable", compiled).files()

    def source(self, target: str) -> str:
        if not hasattr(self.value, "lower"):
            raise CompileError(f"the workload '{self.name}' has several files; pass -o DIR")
        return self.value.compile(target).source


def built_from(file: KernelFile, name: str) -> list[Built]:
    """Runs the file as far as the statement that makes `name`, or without a name, its last builder kernel."""

    def makes_it(statement: ast.stmt) -> bool:
        if name:
            return name in bound_names(statement)
        if isinstance(statement, ast.FunctionDef):
            return is_tile_style(statement)
        return isinstance(statement, ast.Assign | ast.AnnAssign) and ".build()" in ast.unparse(statement)

    ends = [position for position, statement in enumerate(file.statements) if makes_it(statement)]
    if not ends or not re.search(
        r"\b(tilewright|pto|pto_wsp)\b", ast.unparse(ast.Module(file.statements, []))
    ):
        return []
    from tilewright.builder.function import KernelHandle
    from tilewright.builder.task_kernel import TaskKernel
    from tilewright.workloads import Workload

    names = _run(file, file.statements[: ends[-1] + 1])
    values = {
        key: v.function if isinstance(v, KernelHandle) else v for key, v in names.items() if name in ("", key)
    }
    kinds = (TaskKernel, Workload) if name else TaskKernel
    return list({id(v): Built(file, key, v) for key, v in values.items() if isinstance(v, kinds)}.values())


def _run(file: KernelFile, statements: list[ast.stmt]) -> dict[str, Any]:
    names = {"__name__": file.path.stem, "__file__": str(file.path)}
    sys.path.insert(0, str(file.path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(ast.Module(statements, []), str(file.path), "exec", dont_inherit=True), names)
    except Error:
        raise
    except Exception as error:  # the file's own code, which may raise anything
        raise CompileError(f"running {file.path} failed with {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(file.path.parent))
    return names
