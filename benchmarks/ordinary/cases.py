from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl

Spelling = Callable[[], torch.Tensor]


class Case:
    """`launch` fills `out`. The first spelling is the plain one, for torch.compile; eager's time is the best's.

    `within` is the largest error as a share of the largest result, or a function that judges the two results.
    """

    def __init__(
        self, launch: Callable[[], Any], out: torch.Tensor, *spellings: Spelling, within: Any = 0
    ) -> None:
        self.launch, self.out, self.spellings, self.within = launch, out, spellings, within

    def check(self, spelling: Spelling) -> None:
        self.launch()
        ours, theirs = self.out.double(), spelling().double().reshape(self.out.shape)
        if callable(self.within):
            assert self.within(ours, theirs)
        else:
            error = (ours - theirs).abs().max()
            assert error <= self.within * theirs.abs().max(), f"the results differ by {error}"


CASES: dict[str, Callable[[], Case]] = {}


def case(make: Callable[[], Case]) -> Callable[[], Case]:
    CASES[make.__name__] = make
    return make


@tw.jit
def block(size: tl.constexpr, axis: tl.constexpr = 0):
    return tl.program_id(axis) * size + tl.arange(0, size)


def flat(kernel: Any, out: torch.Tensor, *arguments: Any, count: int = 0) -> Callable[[], Any]:
    """Launches `kernel(out, count, *arguments)` with a program for each 1,024 elements."""
    count = count or out.numel()
    return lambda: kernel[(tw.cdiv(count, 1024),)](out, count, *arguments)


def twice(*shape: int, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
    """An output for each side."""
    return torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)
