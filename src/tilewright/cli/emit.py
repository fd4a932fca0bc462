"""`tilewright emit`: the code that a target generates for a kernel."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.cli.requests import add_kernel_arguments, one_request
from tilewright.errors import Error


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("emit", help="print a kernel's generated code, or write all its files")
    add_kernel_arguments(parser)
    parser.add_argument("--target", required=True, help="one of those that `tilewright targets` lists")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="write every file into this folder")


def run(args: argparse.Namespace) -> int:
    request = one_request(args)
    if args.output is None:
        print(request.source(args.target), end="")
        return 0
    files = request.files(args.target)
    for path in (args.output / name for name in files):
        if path.exists() and path.samefile(request.file.path):
            raise Error(f"that would overwrite the kernel's own source, {path}; choose another folder")
    try:
        _write_all(args.output, files)
    except OSError as error:
        raise Error(f"cannot write to {args.output}: {error.strerror}") from None
    print("\n".join(str(args.output / name) for name in files))
    return 0


def _write_all(folder: Path, files: Mapping[str, str]) -> None:
    """Nothing is replaced until everything has been written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for position, text in enumerate(files.values()):
            Path(staging, str(position)).write_text(text)
        for position, name in enumerate(files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(staging, str(position)), folder / name)
