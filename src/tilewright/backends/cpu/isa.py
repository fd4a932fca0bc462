"""The instruction sets that C is generated for."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import LaunchError


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # of 32 bits, in a vector register
    registers: int
    features: tuple[str, ...] = ()  # as both /proc/cpuinfo and the compiler's -m flags spell them

    @property
    def flags(self) -> list[str]:
        return [f"-m{feature}" for feature in self.features] + ["-mprefer-vector-width=512"] * (
            self.lanes == 16
        )


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
ISAS = {
    "avx512": Isa("avx512", 16, 32, (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
    "avx2": Isa("avx2", 8, 16, _AVX2),
    "portable": Isa("portable", 4, 16),
}


@functools.cache
def supported_isas() -> list[Isa]:
    """What this machine runs, best first."""
    features: set[str] = set()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        features = set(next((line for line in lines if line.startswith("flags")), "").split())
    return [isa for isa in ISAS.values() if features.issuperset(isa.features)]


def chosen_isa() -> Isa:
    """The best one, unless TILEWRIGHT_CPU_ISA names another that this machine runs."""
    usable = {isa.name: isa for isa in supported_isas()}
    name = os.environ.get("TILEWRIGHT_CPU_ISA") or next(iter(usable))
    if name not in usable:
        raise LaunchError(f"TILEWRIGHT_CPU_ISA is {name!r}, but this CPU runs only {', '.join(usable)}")
    return usable[name]
