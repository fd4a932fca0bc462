"""The `tilewright` command. Each module in `_COMMANDS` has `add_parser(subparsers)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tilewright import __version__
from tilewright.errors import Error

_COMMANDS = (
    "demo",
    "run",
    "targets",
    "emit",
    "check",
    "fit",
    "setup",
    "generate",
    "serve",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewright", description="Tile kernels for LLM serving.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: importlib.import_module(f"tilewright.cli.{name}") for name in _COMMANDS}
    for command in commands.values():
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return commands[args.command].run(args)
    except Error as error:
        print(f"tilewright {args.command}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
