"""The instruction sets that C is generated for."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import LaunchError


@dataclass(frozen=True)
class Isa:
    name: str
    family: str  # which names its part of the headers
    register_bytes: int
    registers: int
    flags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # as /proc/cpuinfo spells them
    dots: tuple[str, ...] = ()  # the headers' `dot_` steps that it has instructions for

    @property
    def lanes(self) -> int:
        """Of 32 bits, in a register."""
        return self.register_bytes // 4

    @property
    def foresees_rows(self) -> bool:
        """Whether asking for the next program's rows only costs time, as on Zen 5. On Zen 3 it pays."""
        return self.family == "avx512"


# Without these, GCC copies a vector through memory in halves, which a whole load then has to wait for.
_WHOLE_MOVES = ("-mtune=skylake-avx512", "-mprefer-vector-width=512")


def _x86(name: str, *extensions: str) -> Isa:
    family = name.partition("_")[0]
    wide = family == "avx512"
    features = ("avx2", "fma", "f16c", "bmi2", *("avx512f", "avx512vl", "avx512bw", "avx512dq") * wide)
    flags = (*(f"-m{feature}" for feature in features), _WHOLE_MOVES[wide])
    dots = ("i16", *("bf16" if "bf16" in extension else "u8_i8" for extension in extensions))
    return Isa(name, family, 64 if wide else 32, 32 if wide else 16, flags, (*features, *extensions), dots)


ISAS = {
    isa.name: isa
    for isa in (
        _x86("avx512_bf16", "avx512_vnni", "avx512_bf16"),
        _x86("avx512_vnni", "avx512_vnni"),
        _x86("avx512"),
        _x86("avx2_vnni", "avx_vnni"),
        _x86("avx2"),
        Isa("neon_dot", "neon", 16, 32, ("-march=armv8.2-a+dotprod",), ("asimd", "asimddp"), ("i8",)),
        Isa("neon", "neon", 16, 32, (), ("asimd",)),
        Isa("portable", "portable", 16, 16),
    )
}


@functools.cache
def supported_isas() -> list[Isa]:
    """What this machine runs, best first."""
    # Every 64-bit Arm has NEON, and Apple's, which call themselves arm64, have the dot products.
    features = {"aarch64": {"asimd"}, "arm64": {"asimd", "asimddp"}}.get(platform.machine(), set())
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        features |= set(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())
    return [isa for isa in ISAS.values() if features.issuperset(isa.features)]


def chosen_isa() -> Isa:
    """The best one, unless TILEWRIGHT_CPU_ISA names another that this machine runs."""
    usable = {isa.name: isa for isa in supported_isas()}
    name = os.environ.get("TILEWRIGHT_CPU_ISA") or next(iter(usable))
    if name not in usable:
        raise LaunchError(f"TILEWRIGHT_CPU_ISA is {name!r}, but this CPU runs only {', '.join(usable)}")
    return usable[name]
