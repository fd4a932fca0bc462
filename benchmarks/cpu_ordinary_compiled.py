"""Ordinary kernels beside torch.compile, whose compiles take most of the time."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch._dynamo.exc import TorchDynamoException

from benchmarks.cpu_ordinary import beside, over_cases
from benchmarks.harness import Row
from benchmarks.ordinary.cases import Case


def _beside_compiled(work: str, case: Case) -> Row | None:
    """torch.compile allocates its result, as it does in a model."""
    torch.compiler.reset()
    plain = case.spellings[0]
    case.spellings = (torch.compile(lambda: plain(), dynamic=False),)
    try:
        case.spellings[0]()
    except TorchDynamoException:
        print(f"torch.compile cannot take {work}", file=sys.stderr)
        return None
    return beside(work, case, "torch.compile", None)


def run() -> Iterator[Row]:
    yield from over_cases(_beside_compiled, 1.1)
