"""`tilewright fit`: prints a kernel re-tiled to fit on-chip memory."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from tilewright.cli.check import add_target_arguments
from tilewright.cli.requests import add_kernel_arguments, one_request
from tilewright.errors import MemoryOverflowError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "fit",
        help="print a kernel re-tiled to fit on-chip memory",
        description="Prints the kernel as Triton that fits. Exits with 1 if it cannot, and 2 for bad input.",
    )
    add_kernel_arguments(parser)
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.memory import chip_target, retiled_source

    target, function = chip_target(args.target), one_request(args).lower(args.target)
    try:
        print(retiled_source(function, target, args.multibuffer), end="")
    except MemoryOverflowError as error:
        print(f"tilewright fit: {error}", file=sys.stderr)
        return 1
    return 0
