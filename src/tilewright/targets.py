"""What each target is, as data. Passes read these records and never test a target's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # "module:Class", imported on first use
    description: str
    device: str = "cpu"  # where its arguments live: "cpu" or "cuda"
    max_grid: tuple[int, int, int] = (_INT32_MAX,) * 3  # of one hardware launch; larger grids are folded
    memory: Mapping[str, int] = field(default_factory=dict)  # bytes in each on-chip space
    alignment: int = 64  # of an on-chip buffer, in bytes


_RECORDS = (
    Target("cpu_sim", "tilewright.backends.interpreter:InterpreterBackend", "the checking interpreter"),
    Target("cpu", "tilewright.backends.cpu:CpuBackend", "generated C, with SIMD and threads"),
)

TARGETS: dict[str, Target] = {target.name: target for target in _RECORDS}
