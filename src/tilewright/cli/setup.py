"""`tilewright setup`: fetches a target's simulator."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright.backends import get_backend


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("setup", help="fetch a target's simulator into the cache")
    parser.add_argument("target", help="such as ascend_npu")


def run(args: argparse.Namespace) -> int:
    backend = get_backend(args.target)
    print(backend.set_up())
    availability = backend.availability()
    print(f"{args.target} runs on: {availability.runs_on}.")
    if availability.missing:
        print(f"Still missing: {availability.missing}")
    return 0
