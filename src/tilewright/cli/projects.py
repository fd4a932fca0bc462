"""Finds the kernels of a folder, each with its recorded launches or else a guessed one."""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.cli.built import Built, built_from
from tilewright.cli.launch_sites import Site, sites_in
from tilewright.cli.requests import Request, completed, recorded
from tilewright.errors import CompileError, Error
from tilewright.runtime.loader import KernelFile, is_tile_style


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str  # empty for a file that cannot be read at all
    request: Request | Built | None = None
    basis: str = ""  # of its constants: "recorded", "source" or "guessed"
    problem: Error | None = None


def python_files(folder: Path) -> Iterator[Path]:
    """Without hidden folders and Python environments."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if f[0] != "." and not Path(parent, f, "pyvenv.cfg").exists())
        yield from (Path(parent, name) for name in sorted(names) if name.endswith(".py"))


class Project:
    def __init__(self, folder: Path) -> None:
        self.files: list[KernelFile] = []
        self.broken: list[Entry] = []
        others: dict[Path, bytes] = {}
        for path in filter(Path.is_file, python_files(folder)):
            try:
                text = path.read_bytes() if os.access(path, os.R_OK) else b"@jit"
                is_ours = b"@" in text and b"jit" in text and (b"tl." in text or b"triton" in text)
                if is_ours or text == b"@jit" or b"NPUFunctionBuilder" in text:
                    self.files.append(KernelFile(path))
                elif b"](" in text:
                    others[path] = text
            except CompileError as error:
                self.broken.append(Entry(path, "", problem=error))
        self._sites = {file: sites_in(file) for file in self.files}
        self._elsewhere = {name: site for sites in self._sites.values() for name, site in sites.items()}
        unlaunched = {name for file in self.files for name in file.kernel_names} - self._elsewhere.keys()
        for path, text in others.items():
            if any(f"{name}[".encode() in text for name in unlaunched):
                with contextlib.suppress(CompileError):
                    self._elsewhere = sites_in(KernelFile(path)) | self._elsewhere

    def site(self, file: KernelFile, name: str) -> Site | None:
        return self._sites[file].get(name) or self._elsewhere.get(name)

    def kernels(self) -> Iterator[tuple[KernelFile, str]]:
        """A jit function that nothing launches and another one names is a helper."""
        named = {
            node.id if isinstance(node, ast.Name) else node.attr
            for file in self.files
            for name, definition in file.definitions.items()
            for node in ast.walk(definition)
            if isinstance(node, ast.Name | ast.Attribute) and getattr(node, "id", None) != name
        }
        for file in self.files:
            for name, definition in file.definitions.items():
                is_launched = name in self._sites[file] or (
                    name in file.kernel_names and self.site(file, name)
                )
                if not is_tile_style(definition) and (is_launched or name in {*file.kernel_names} - named):
                    yield file, name

    def entries(
        self, launches: str | None, signature: Mapping[str, str], constants: Mapping[str, Any]
    ) -> Iterator[Entry]:
        """`signature` and `constants` hold for each kernel that has those names."""
        yield from self.broken
        for file, name in self.kernels():
            yield from self.entries_of(file, name, launches, signature, constants)
        for file in self.files:
            try:
                yield from (Entry(file.path, built.name, built, "source") for built in built_from(file, ""))
            except Error as error:
                yield Entry(file.path, "", problem=error)

    def entries_of(
        self,
        file: KernelFile,
        name: str,
        launches: str | None,
        signature: Mapping[str, str],
        constants: Mapping[str, Any],
    ) -> Iterator[Entry]:
        found = [r for r in recorded(launches, file, by_file=True) if r.name == name] if launches else []
        used = {n.id for n in ast.walk(file.definitions[name]) if isinstance(n, ast.Name)}
        for request in found or [Request(file, name, {}, {})]:
            own = {k: v for k, v in constants.items() if k in used or k in request.parameters}
            request = completed(request, signature, own)
            try:
                made = request.guess(self.site(file, name))
            except CompileError as error:
                yield Entry(file.path, name, problem=error)
                continue
            request = replace(request, signature=made.signature, constants=made.constants)
            yield Entry(
                file.path, name, request, "guessed" if made.guessed else "recorded" if found else "source"
            )
