"""Takes kernels from a file without importing it: a statement runs only once a kernel needs its name."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import importlib
import os
import re
import sys
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from tilewright import language
from tilewright.errors import CompileError, SourceLine
from tilewright.frontend import KernelSource
from tilewright.frontend.foreign import Unsupported, as_tritons, counterpart_module, member
from tilewright.runtime import sizes, tuning
from tilewright.runtime.kernel import Kernel

_IMPORTED = {
    *sys.stdlib_module_names,
    "tilewright",
    "pto",
    "pto_wsp",
    "numpy",
    "ml_dtypes",
    "torch",
    "packaging",
}
_TRITON = SimpleNamespace(
    __version__="3.6.0",
    language=language,
    cdiv=sizes.cdiv,
    next_power_of_2=sizes.next_power_of_2,
    constexpr_function=lambda fn: fn,
    autotune=tuning.autotune,
    heuristics=tuning.heuristics,
    Config=tuning.Config,
)
_OTHER_JITS = ("numba.", "nb.", "jax.", "tilelang.", "cute.", "cuda.")
# Servers hand these on from a module of their own, which holds placeholders where it finds no accelerator.
_HANDED_ON = {
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "tldevice": "import triton.language.extra.libdevice as tldevice",
    "HAS_TRITON": "HAS_TRITON = True",
}


class UnresolvedName(CompileError):
    """A kernel needs a global whose value cannot be worked out from its file."""

    root_cause = ""


class KernelFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._module = _Module(self.path, {})
        self.statements = self._module.tree.body

    @functools.cached_property
    def definitions(self) -> dict[str, ast.FunctionDef]:
        """Of the jit functions, helpers included. One within a function or class counts if its name is free."""
        outer = [s for statement in self.statements for s in _leaves(statement)]
        found = {s.name: s for s in outer if isinstance(s, ast.FunctionDef) and _is_jit(s)}
        inner = {s.name: s for s in self._module.nested if isinstance(s, ast.FunctionDef)}
        return found | {name: s for name, s in inner.items() if name not in found}

    def is_plain_constant(self, name: str) -> bool:
        """Whether the file sets a global once, by an expression that calls nothing."""
        (first, *others) = self._module.binders.get(name) or [ast.Pass()]
        calls = (ast.unparse(n.func) for n in ast.walk(first) if isinstance(n, ast.Call))
        is_assigned = isinstance(first, ast.Assign | ast.AnnAssign) and not others
        return is_assigned and all(call.endswith("constexpr") for call in calls)

    def global_value(self, name: str) -> Any:
        """Raises KeyError if the file has no such name, and UnresolvedName if it cannot be worked out."""
        return self._module[name]

    def launchable(self, name: str) -> Kernel | tuning.Wrapper:
        """The kernel under its `autotune` and `heuristics`."""
        kernel: Any = self.kernel(name)
        for decorator in reversed(self.definitions[name].decorator_list):
            if _last_name(decorator) in ("autotune", "heuristics"):
                try:
                    kernel = self._module.evaluate(decorator)(kernel)
                except Exception as error:  # the file's own code, which may raise anything
                    cause = getattr(error, "root_cause", None) or error
                    warnings.warn(
                        f"{name} is loaded without its {_last_name(decorator)}: {cause}", stacklevel=3
                    )
        return kernel

    @functools.cached_property
    def kernel_names(self) -> list[str]:
        """The jit functions that are no helpers: they return nothing, and no other one calls them."""
        nodes = {name: list(ast.walk(definition)) for name, definition in self.definitions.items()}
        called = {n.id for name in nodes for n in nodes[name] if isinstance(n, ast.Name) and n.id != name}
        returning = {name for name in nodes for n in nodes[name] if isinstance(n, ast.Return) and n.value}
        return [name for name in nodes if name not in called | returning]

    def kernel(self, name: str, overrides: Mapping[str, Any] | None = None) -> Kernel:
        """`overrides` replace globals of the file, and constexprs that the kernel's body sets."""
        if name not in self.definitions:
            known = ", ".join(self.kernel_names or self.definitions)
            offer = f"pass FILE:KERNEL with one of {known}" if known else "it has no @triton.jit or @tw.jit"
            raise CompileError(f"{self.path} has no kernel '{name}'; {offer}")
        module = _Module(self.path, {}, self._module)
        kernel = module.define(self.definitions[name])
        local = local_constexprs(kernel.source.tree)
        for key, value in (overrides or {}).items():
            for statement in local.get(key, ()):
                statement.value = ast.copy_location(ast.Constant(value), statement)
            if key not in local:
                module[key] = value
        return kernel

    def triton_function(self, name: str, overrides: Mapping[str, Any]) -> Any:
        """The same kernel as one of Triton's own, for its compiler."""
        from triton.language import constexpr

        module, definition = _TritonModule(self.path, {}, self._module), copy.deepcopy(self.definitions[name])
        local = local_constexprs(definition)
        module.update(
            {key: constexpr(as_tritons(value)) for key, value in overrides.items() if key not in local}
        )
        function = module.define(definition)
        for key in local.keys() & overrides.keys():
            module[f"_{key}"] = constexpr(as_tritons(overrides[key]))
            for statement in local[key]:
                statement.value = ast.Name(f"_{key}")
            definition.decorator_list = []
            function._unsafe_update_src(ast.unparse(definition))
        return function


def load_kernels(path: str | os.PathLike[str]) -> dict[str, Kernel | tuning.Wrapper]:
    """The kernels of a Python file by name, without importing it, its server or Triton.

    One whose parameters cannot be worked out from the file is left out, with a warning.
    """
    file, kernels = KernelFile(path), {}
    for name in (name for name in file.kernel_names if not is_tile_style(file.definitions[name])):
        try:
            kernels[name] = file.launchable(name)
        except CompileError as error:
            warnings.warn(f"{name} is left out: {error.message}", stacklevel=2)
    return kernels


def is_tile_style(definition: ast.FunctionDef) -> bool:
    annotations = (ast.unparse(arg.annotation) for arg in definition.args.args if arg.annotation)
    return any(re.match(r"(\w+\.)?(In|Out|InOut)\[", text) for text in annotations)


def local_constexprs(definition: ast.FunctionDef) -> dict[str, list[ast.AnnAssign]]:
    found: dict[str, list[ast.AnnAssign]] = {}
    for node in ast.walk(definition):
        is_constexpr = isinstance(node, ast.AnnAssign) and "constexpr" in ast.unparse(node.annotation)
        if is_constexpr and isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            found.setdefault(node.target.id, []).append(node)
    return found


def _is_jit(definition: ast.FunctionDef) -> bool:
    return any(
        _last_name(d) in ("jit", "jit_kernel") and not ast.unparse(d).startswith(_OTHER_JITS)
        for d in definition.decorator_list
    )


def _last_name(decorator: ast.expr) -> str:
    return ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator).rpartition(".")[2]


def _leaves(statement: ast.stmt) -> Iterator[ast.stmt]:
    """The simple statements and definitions within a top-level statement."""
    if not isinstance(statement, ast.If | ast.Try):
        yield statement
        return
    handled = [s for handler in getattr(statement, "handlers", ()) for s in handler.body]
    for inner in (*handled, *statement.orelse, *statement.body):
        yield from _leaves(inner)


def _nested(node: ast.AST) -> Iterator[ast.stmt]:
    """The jit functions and the imports at any depth. Some files make their kernels in a function."""
    for child in (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.stmt | ast.ExceptHandler)):
        if isinstance(child, ast.Import | ast.ImportFrom) or (
            isinstance(child, ast.FunctionDef) and _is_jit(child)
        ):
            yield child
        else:
            yield from _nested(child)


def bound_names(statement: ast.stmt) -> set[str]:
    names: set[str] = set()
    for leaf in _leaves(statement):
        if isinstance(leaf, ast.FunctionDef | ast.ClassDef):
            names.add(leaf.name)
        elif isinstance(leaf, ast.Import | ast.ImportFrom):
            names.update(alias.asname or alias.name.partition(".")[0] for alias in leaf.names)
        elif isinstance(leaf, ast.Assign | ast.AnnAssign | ast.AugAssign):
            names.update(
                n.id for n in ast.walk(leaf) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
            )
    return names


def _handed_on(statement: ast.ImportFrom, name: str) -> str | None:
    original = next(a.name for a in statement.names if (a.asname or a.name) == name)
    is_ours = not statement.level and (statement.module or "").partition(".")[0] in _IMPORTED
    return original if original in _HANDED_ON and not is_ours else None


def _parse(path: Path) -> tuple[list[str], ast.Module]:
    try:
        with tokenize.open(path) as file:
            lines = file.readlines()
        return lines, ast.parse("".join(lines), str(path))
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}; pass a Python file") from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        loc = SourceLine(str(path), line, getattr(error, "text", "") or "") if line else None
        problem = getattr(error, "msg", error)
        raise CompileError(f"{path} does not parse ({problem}); pass a valid Python file", loc) from None


class _Module(dict[str, Any]):
    """A file's globals, each computed at its first use."""

    def __init__(self, path: Path, loaded: dict[Path, _Module], parsed: _Module | None = None) -> None:
        super().__init__(__name__=path.stem, __file__=str(path))
        self.path, self.loaded = path, loaded
        self.lines: list[str]
        self.tree: ast.Module
        self.lines, self.tree = (parsed.lines, parsed.tree) if parsed else _parse(path)
        self.nested: list[ast.stmt] = parsed.nested if parsed else list(_nested(self.tree))
        self.binders: dict[str, list[ast.stmt]] = parsed.binders if parsed else {}
        if parsed is None:
            for statement in self.tree.body:
                for name in bound_names(statement):
                    self.binders.setdefault(name, []).append(statement)
            for statement in self.nested:
                for name in bound_names(statement):
                    self.binders.setdefault(name, [statement])
        self.resolving: set[str] = set()
        loaded[path] = self

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or name in self.binders or self._starred(name) is not None

    def __missing__(self, name: str) -> Any:
        if name in self.resolving or name not in self:
            raise KeyError(name)
        self.resolving.add(name)
        try:
            self._run(name, self.binders.get(name, ()))
            return self[name] if name in self.binders else getattr(self._starred(name), name)
        except Exception as error:  # the file's own code, which may raise anything
            cause = getattr(error, "root_cause", None) or f"{type(error).__name__}: {error}"
            failure = UnresolvedName(
                f"cannot work out '{name}' from {self.path.name} ({cause}); "
                f"if it is a constant, pass --const {name}=VALUE"
            )
            failure.root_cause = cause
            raise failure from None
        finally:
            self.resolving.remove(name)

    def _starred(self, name: str) -> Any:
        """The module that `from ... import *` takes this name from."""
        for statement in self.binders.get("*", ()):
            if isinstance(statement, ast.ImportFrom) and "*" not in self.resolving:
                self.resolving.add("*")
                try:
                    module = self._import(statement.module or "", statement.level)
                    if hasattr(module, name):
                        return module
                except ImportError:
                    pass
                finally:
                    self.resolving.remove("*")
        return None

    def _run(self, name: str, statements: Sequence[ast.stmt]) -> None:
        for statement in (s for s in statements if name in bound_names(s)):
            if isinstance(statement, ast.If):
                self._run(name, self._arm(statement, name))
            elif isinstance(statement, ast.Try):
                try:
                    self._run(name, [*statement.body, *statement.orelse])
                except Exception:
                    if not any(name in bound_names(s) for h in statement.handlers for s in h.body):
                        raise
                    self._run(name, statement.handlers[0].body)
            elif isinstance(statement, ast.ImportFrom) and (original := _handed_on(statement, name)):
                (standard,) = ast.parse(_HANDED_ON[original]).body
                self[name] = self._imported(standard, original) if isinstance(standard, ast.Import) else True
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                self[name] = self._imported(statement, name)
            elif isinstance(statement, ast.FunctionDef) and _is_jit(statement):
                self[name] = self.define(statement)
            else:
                self._execute(statement, self)

    def _arm(self, statement: ast.If, name: str) -> Sequence[ast.stmt]:
        arms = [arm for arm in (statement.body, statement.orelse) if any(name in bound_names(s) for s in arm)]
        if len(arms) == 1 and not super().__contains__(name):  # the kernel cannot work on the other path
            return arms[0]
        return statement.body if self.evaluate(statement.test) else statement.orelse

    def evaluate(self, expression: ast.expr) -> Any:
        return eval(compile(ast.Expression(expression), str(self.path), "eval"), self)

    def _execute(self, statement: ast.stmt, into: dict[str, Any]) -> None:
        code = compile(
            ast.Module([statement], []), str(self.path), "exec", __future__.annotations.compiler_flag
        )
        exec(code, self, into)

    def as_imported(self) -> Any:
        return _SourceModule(self)

    def _function(self, definition: ast.FunctionDef) -> Any:
        bare = ast.FunctionDef(**{**vars(definition), "decorator_list": []})
        made = _Locals(self)
        self._execute(bare, made)
        return made[definition.name]

    def define(self, definition: ast.FunctionDef) -> Any:
        text = self.lines[definition.lineno - 1 : definition.end_lineno], definition.lineno
        is_tritons = any("triton" in ast.unparse(decorator) for decorator in definition.decorator_list)
        return Kernel(KernelSource(self._function(definition), text, is_tritons))

    def _imported(self, statement: ast.Import | ast.ImportFrom, name: str) -> Any:
        alias = next(a for a in statement.names if (a.asname or a.name.partition(".")[0]) == name)
        if isinstance(statement, ast.Import):
            return self._import(alias.name if alias.asname else name)
        parent = statement.module or ""
        if parent.partition(".")[0] == "triton" and not statement.level:
            if alias.name in ("language", "extra", "libdevice", "cuda", "hip"):
                return self._import(f"{parent}.{alias.name}")
            module = self._import(parent)
            return getattr(module, alias.name) if module is _TRITON else member(module, alias.name)
        try:
            return self._import(f"{parent}.{alias.name}".lstrip("."), statement.level)
        except ImportError:
            return getattr(self._import(parent, statement.level), alias.name)

    def _import(self, name: str, level: int = 0) -> Any:
        top = "" if level else name.partition(".")[0]
        if top == "triton":
            if name.endswith(".libdevice") and not {"cann", "ascend"} & {*name.split(".")}:
                return language.extra.libdevice
            is_language = name.startswith("triton.language")
            return counterpart_module(name) if is_language else _TRITON if name == top else Unsupported(name)
        if top in _IMPORTED:
            return importlib.import_module(name)
        roots = self.path.parents[level - 1 : level] if level else [*self.path.parents, *map(Path, sys.path)]
        for root in roots:
            if module := _source_module(root.joinpath(*name.split(".")), self):
                return module
        raise ImportError(f"no module named '{name}'")


class _TritonModule(_Module):
    """Imports Triton itself, and makes its jit functions."""

    def as_imported(self) -> Any:
        """Triton takes nothing but a plain module for one."""
        module = ModuleType(self.path.stem)
        vars(module)["__getattr__"] = _SourceModule(self).__getattr__
        return module

    def define(self, definition: ast.FunctionDef) -> Any:
        import triton

        function = self._function(definition)
        used = {node.id for s in definition.body for node in ast.walk(s) if isinstance(node, ast.Name)}
        for name in used - {*function.__code__.co_varnames, *function.__code__.co_cellvars}:
            with contextlib.suppress(
                KeyError
            ):  # Triton copies the globals, so it sees only those that are there
                self[name]
        return triton.JITFunction(function)

    def _imported(self, statement: ast.Import | ast.ImportFrom, name: str) -> Any:
        alias = next(a for a in statement.names if (a.asname or a.name.partition(".")[0]) == name)
        origin = (
            alias.name
            if isinstance(statement, ast.Import)
            else "." * statement.level + (statement.module or "")
        )
        if origin.partition(".")[0] != "triton":
            return super()._imported(statement, name)
        made: dict[str, Any] = {}
        self._execute(type(statement)(**{**vars(statement), "names": [alias]}), made)
        return made[name]


class _Locals(dict[str, Any]):
    """Takes a definition, while its defaults still see the lazy globals."""

    def __init__(self, module: _Module) -> None:
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


class _SourceModule:
    """Another file of the user's, as lazy as the first."""

    def __init__(self, module: _Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        module = self._module
        if name in module and name not in module.resolving:
            return module[name]
        if inner := _source_module(module.path.parent / name, module):
            return inner
        raise AttributeError(f"{module.path} has no '{name}'")


def _source_module(stem: Path, importer: _Module) -> Any:
    loaded = importer.loaded
    for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
        if path.is_file():
            return (loaded[path] if path in loaded else type(importer)(path, loaded)).as_imported()
    return None
