"""The stretches of host memory that a launch's arguments lie in."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.buffers import Buffer


@dataclass
class Region:
    low: int
    high: int
    start: int = 0  # of its copy

    @property
    def memory(self) -> Any:
        return np.ctypeslib.as_array((ctypes.c_uint8 * (self.high - self.low)).from_address(self.low))


def regions_of(buffers: Iterable[Buffer]) -> list[Region]:
    """In the order of their first use. Arguments that share memory share a region."""
    spans = list(dict.fromkeys(buffer.storage for buffer in buffers))
    merged: list[Region] = []
    for low, high in sorted(spans):
        if merged and low < merged[-1].high:
            merged[-1].high = max(merged[-1].high, high)
        else:
            merged.append(Region(low, high))
    return sorted(
        merged, key=lambda r: next(k for k, (low, high) in enumerate(spans) if r.low <= low <= high <= r.high)
    )


def region_of(buffer: Buffer, regions: Sequence[Region]) -> Region:
    low, high = buffer.storage
    return next(region for region in regions if region.low <= low and high <= region.high)
