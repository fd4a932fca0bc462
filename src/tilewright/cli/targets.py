"""`tilewright targets`: what each target can do on this machine."""

from __future__ import annotations

import argparse
from typing import Any

from tilewright.backends import get_backend, target_names


def add_parser(subparsers: Any) -> None:
    subparsers.add_parser("targets", help="list the targets, how each runs here and what it is missing")


def run(args: argparse.Namespace) -> int:
    for name in target_names():
        backend = get_backend(name)
        here = backend.availability()
        print(f"{name:11} {here.runs_on:12} {backend.target.description}")
        for line in filter(None, (here.detail, here.missing and f"missing: {here.missing}")):
            print(f"{'':24} {line}")
    return 0
