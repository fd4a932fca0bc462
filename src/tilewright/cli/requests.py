"""Reads `FILE[:KERNEL]`, `--sig`, `--const` and `--launches` into the kernels that they name."""

from __future__ import annotations

import argparse
import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tilewright.cli.built import Built, built_from
from tilewright.cli.launch_sites import Site, sites_in
from tilewright.cli.suggestions import Guess, guess
from tilewright.errors import CompileError
from tilewright.ir import Function
from tilewright.ir.types import parse_type, scalar_type_named
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.loader import KernelFile, is_tile_style, local_constexprs


@dataclass(frozen=True)
class Request:
    """One kernel of a file, with its types and constants."""

    file: KernelFile
    name: str
    signature: Mapping[str, str]
    constants: Mapping[str, Any]  # for parameters, for constexprs in the kernel's body, and for globals
    options: Mapping[str, Any] = field(default_factory=dict)  # of a recorded launch

    @property
    def parameters(self) -> list[str]:
        return [
            arg.arg for arg in ast.walk(self.file.definitions[self.name].args) if isinstance(arg, ast.arg)
        ]

    @property
    def constexprs(self) -> dict[str, Any]:
        return {name: value for name, value in self.constants.items() if name in self.parameters}

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: value for name, value in self.constants.items() if name not in self.parameters}

    def kernel(self) -> Kernel:
        """Compile it with `signature` and `constexprs`. Raises if these leave a parameter open."""
        kernel = self.file.kernel(self.name, self.overrides)
        given = {
            *self.signature.keys() - kernel.source.constexpr_names,
            *self.constants,
            *kernel.source.declared_types,
        }
        missing = [
            n for n, p in kernel.parameters.parameters.items() if n not in given and p.default is p.empty
        ]
        if missing:
            options = self.guess(sites_in(self.file).get(self.name)).options
            raise CompileError(
                f"{self.name} needs a type or value for {', '.join(missing)}. Correct these guesses and pass them, "
                f"or record real launches with tw.intercept_triton(record=...) for --launches:\n  {options}"
            )
        return kernel

    def guess(self, site: Site | None, **more: Any) -> Guess:
        kernel, definition = self.file.kernel(self.name, self.overrides), self.file.definitions[self.name]
        return guess(kernel, definition, site, self.signature, self.constants, **more)

    def lower(self, target: str | None = None) -> Function:
        return self.kernel().lower(self.signature, self.constexprs, target)

    def unlike_triton(self) -> list[str]:
        """The lines whose values here are not the installed Triton's."""
        kernel = self.kernel()
        try:
            return [
                str(note)
                for note in kernel._lower(kernel._declared(self.signature, self.constexprs)).unlike_triton
            ]
        except CompileError:  # then there are no values to differ
            return []

    def source(self, target: str) -> str:
        return self.kernel().compile(target, self.signature, self.constexprs).source

    def files(self, target: str) -> dict[str, str]:
        return self.kernel().compile(target, self.signature, self.constexprs).executable.files()

    def with_constant(self, name: str, value: Any) -> Request:
        return replace(self, constants={**self.constants, name: value})


def add_kernel_arguments(parser: argparse.ArgumentParser, or_folder: bool = False) -> None:
    parser.add_argument(
        "kernel",
        metavar="FILE[:KERNEL]" + "|FOLDER" * or_folder,
        help="a Python file, and the name of a kernel in it" + "; or a project's folder" * or_folder,
    )
    parser.add_argument(
        "--sig", action="append", default=[], metavar="NAME=TYPE,...", help="such as x_ptr=*fp32,n=i32"
    )
    parser.add_argument(
        "--const", action="append", default=[], metavar="NAME=VALUE,...", help="such as BLOCK=8192"
    )
    parser.add_argument("--launches", metavar="F.json", help="what tw.intercept_triton(record=...) wrote")


def one_request(args: argparse.Namespace) -> Request | Built:
    first, *others = requests_from(args)
    if others:
        names = ", ".join(dict.fromkeys(request.name for request in (first, *others)))
        raise CompileError(
            f"this takes one kernel, but got {len(others) + 1} ({names}); pass FILE:KERNEL, --sig and --const"
        )
    return first


def requests_from(args: argparse.Namespace, by_options: bool = False) -> Sequence[Request | Built]:
    """With `by_options`, recorded launches that differ only in their options are kept apart."""
    path, _, name = args.kernel.rpartition(":")
    if not path or not name.isidentifier() or Path(args.kernel).exists():
        path, name = args.kernel.removesuffix(":"), ""
    file = KernelFile(path)
    takes_pointers = [key for key, definition in file.definitions.items() if not is_tile_style(definition)]
    if (name not in takes_pointers if name else not takes_pointers) and (built := built_from(file, name)):
        if args.sig or args.const or args.launches:
            raise CompileError(
                f"'{built[0].name}' declares its own types; pass no --sig, --const or --launches"
            )
        return built
    if name:
        file.kernel(name)
    elif not file.definitions:
        raise CompileError(f"{path} has no kernel; pass a file with a @triton.jit or @tw.jit function")
    signature, constants = given_options(args)
    if args.launches:
        found = [r for r in recorded(args.launches, file, by_options) if name in ("", r.name)]
        if not found:
            raise CompileError(
                f"{args.launches} has no launch of {name or f'a kernel in {path}'}; pass --sig and --const"
            )
    else:
        found = [
            Request(file, each, {}, {})
            for each in (
                [name] if name else [n for n in file.kernel_names if n in takes_pointers] or takes_pointers
            )
        ]
    _check_names(found, signature, constants)
    return [completed(request, signature, constants) for request in found]


def given_options(args: argparse.Namespace) -> tuple[dict[str, str], dict[str, Any]]:
    types, values = _pairs(args.sig, "--sig", "x_ptr=*fp32"), _pairs(args.const, "--const", "BLOCK=1024")
    return {k: str(parse_type(v)) for k, v in types.items()}, {
        k: parse_constant(v) for k, v in values.items()
    }


def completed(request: Request, signature: Mapping[str, str], constants: Mapping[str, Any]) -> Request:
    types = {name: dtype for name, dtype in signature.items() if name in request.parameters}
    recorded = {name: value for name, value in request.constants.items() if name not in types}
    return replace(request, signature={**request.signature, **types}, constants={**recorded, **constants})


def _check_names(requests: list[Request], signature: Mapping[str, str], constants: Mapping[str, Any]) -> None:
    parameters = dict.fromkeys(name for request in requests for name in request.parameters)
    definitions = requests[0].file.definitions
    used = {node.id for d in definitions.values() for node in ast.walk(d) if isinstance(node, ast.Name)}
    local = [name for request in requests for name in local_constexprs(definitions[request.name])]
    for option, names, known in (
        ("--sig", signature, parameters),
        ("--const", constants, {*parameters, *used}),
    ):
        if unknown := [name for name in names if name not in known]:
            offer = ", ".join([*parameters, *local] if option == "--const" else parameters)
            raise CompileError(
                f"{option} names '{unknown[0]}', which the kernel does not have; pass one of {offer}"
            )


def _pairs(texts: list[str], option: str, example: str) -> dict[str, str]:
    pairs = {}
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|\([^)]*\)|\[[^\]]*\]|[^,])+""", ",".join(texts)):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name.isidentifier() and equals and value):
            raise CompileError(f"cannot read '{item.strip()}'; pass pairs, as in {option} {example}")
        pairs[name] = value
    return pairs


def parse_constant(text: str) -> Any:
    """A Python literal, a dtype by any of its names, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # all that literal_eval raises
        words = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": -float("inf")}
        return words[text] if text in words else _dtype_or_text(text)


def _dtype_or_text(value: Any) -> Any:
    if isinstance(value, str):
        return scalar_type_named(re.sub(r"^(tl|triton\.language|torch)\.", "", value)) or value
    return tuple(map(_dtype_or_text, value)) if isinstance(value, list) else value


def recorded(path: str, file: KernelFile, by_options: bool = False, by_file: bool = False) -> list[Request]:
    """With `by_file`, a launch must come from a file of the same name, as a project may repeat a kernel's."""
    try:
        launches = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        found = [
            Request(
                file,
                launch["kernel"],
                dict(launch["signature"]),
                {k: _dtype_or_text(v) for k, v in launch["constexprs"].items()},
                dict(launch.get("options", {})),
            )
            for launch in launches
            if launch["kernel"] in file.definitions
            and (not by_file or Path(launch.get("file", file.path)).name == file.path.name)
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CompileError(
            f"cannot read launches from {path} ({error}); pass the file that tw.intercept_triton(record=...) wrote"
        ) from None
    return list(
        {
            repr((r.name, r.signature, r.constants, r.options if by_options else None)): r for r in found
        }.values()
    )
