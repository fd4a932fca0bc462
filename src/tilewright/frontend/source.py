"""A jit function's text, syntax tree and parameters."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError, SourceLine, recursion_reported
from tilewright.ir import ScalarType
from tilewright.ir.types import scalar_type_named


class KernelSource:
    """The text is read when the function is decorated, so a later edit of its file cannot mislead."""

    def __init__(
        self, fn: Callable[..., Any], text: tuple[Sequence[str], int] | None = None, is_tritons: bool = False
    ) -> None:
        if not inspect.isfunction(fn) or fn.__name__ == "<lambda>":
            raise CompileError(f"only a function defined with `def` can be compiled, not {fn!r}")
        self.fn = fn
        self.is_tritons = is_tritons  # it was decorated with `triton.jit`
        self.name = fn.__name__
        self.file = fn.__code__.co_filename
        try:
            self.lines, self.first_line = text or inspect.getsourcelines(fn.__code__)
        except OSError:
            raise CompileError(f"cannot read the source of {self.name}; define it in a file") from None

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        indented = self.lines[0][:1].isspace()
        with recursion_reported(self.line(self.first_line)):
            node: Any = ast.parse("if 1:\n" * indented + "".join(self.lines)).body[0]
        definition = ast.increment_lineno(node.body[0] if indented else node, self.first_line - 1 - indented)
        if not isinstance(definition, ast.FunctionDef):
            raise CompileError(f"{self.name} must be a plain function", self.line(self.first_line))
        return definition

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @functools.cached_property
    def constexpr_names(self) -> frozenset[str]:
        """The parameters annotated as compile-time constants."""
        return frozenset(name for name, text in self._annotations.items() if "constexpr" in text)

    @functools.cached_property
    def const_names(self) -> frozenset[str]:
        """The pointers annotated as ones that are only read."""
        return frozenset(
            name for name, text in self._annotations.items() if re.search(r"\bconst(_pointer)?\b", text)
        )

    @property
    def is_lazy(self) -> bool:
        """Whether it was loaded without running its file. Its `triton` is then a stand-in made of our objects."""
        return type(self.fn.__globals__) is not dict

    @functools.cached_property
    def language(self) -> str | None:
        """The package whose language it is written in: "tilewright" or "triton". None if nothing tells."""
        if self.is_lazy:
            return "triton" if self.is_tritons else None
        visible = dict(self.fn.__globals__)
        for name, cell in zip(self.fn.__code__.co_freevars, self.fn.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is still empty
                visible[name] = cell.cell_contents
        named = (node for part in (self.tree.args, *self.tree.body) for node in ast.walk(part))
        used = [visible.get(node.id) for node in named if isinstance(node, ast.Name)]
        modules = {x.__name__ if inspect.ismodule(x) else str(getattr(x, "__module__", "")) for x in used}
        modules = {
            module for module in modules if ".cann" not in module
        }  # ours stands in for Triton-Ascend's
        for package in ("tilewright", "triton"):
            if any(module == package or module.startswith(f"{package}.language") for module in modules):
                return package
        return "triton" if self.is_tritons else None

    @functools.cached_property
    def declared_types(self) -> dict[str, ScalarType]:
        """The types of the parameters annotated like `n: tl.int64`."""
        words = {name: re.findall(r"[*\w]+", text)[-1:] for name, text in self._annotations.items()}
        found = {name: scalar_type_named(w[0]) for name, w in words.items() if w and w[0] != "bool"}
        return {
            name: dtype for name, dtype in found.items() if dtype and "pointer" not in self._annotations[name]
        }

    @property
    def _annotations(self) -> dict[str, str]:
        return {
            name: str(p.annotation)
            for name, p in self.signature.parameters.items()
            if p.annotation is not p.empty
        }

    def line(self, number: int, caller: SourceLine | None = None) -> SourceLine:
        return SourceLine(self.file, number, self.lines[number - self.first_line].strip(), self.name, caller)

    @property
    def loc(self) -> SourceLine:
        return self.line(self.tree.lineno)
