"""Runs emitted code on PTO-ISA's CPU simulator, in a child process that gets a copy of the arguments' memory."""

from __future__ import annotations

import mmap
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.ascend import host
from tilewright.backends.ascend.program import GRID, Program
from tilewright.backends.ascend.regions import Region, region_of, regions_of
from tilewright.backends.base import Argument, Grid
from tilewright.backends.c.scalars import c_type
from tilewright.buffers import Buffer
from tilewright.errors import KernelFault, LaunchError
from tilewright.onchip.steps import round_up

_DEFAULT_TIMEOUT_SECONDS = 600


def main_source(program: Program) -> str:
    kinds = ["uint8_t *" if p.dtype.is_ptr() else c_type(p.dtype) for p in program.params]
    kinds += [*["int32_t"] * len(GRID), "uint8_t *"]
    slots = ", ".join(f"tw::sim::from_slot<{kind}>(slots[{k}])" for k, kind in enumerate(kinds))
    return (
        f'#include "{program.name}_launch.cpp"\n\nint main(int argc, char **argv) {{\n'
        f"    auto slots = tw::sim::read_slots(argc, argv);\n    launch_{program.name}({slots}, nullptr);\n}}\n"
    )


def run(
    executable: Path,
    program: Program,
    grid: Grid,
    arguments: Sequence[Argument],
    written: Collection[str | None],
) -> None:
    """If the child fails, the arguments are left as they were."""
    regions = regions_of([a for a in arguments if isinstance(a, Buffer)])
    guards = [0]
    for region in regions:  # each ends at a page that cannot be touched
        guards.append(guards[-1] + mmap.PAGESIZE + round_up(region.high - region.low + 8, mmap.PAGESIZE))
        region.start = guards[-1] - (region.high - region.low) - (-region.high % 8 if region.high % 2 else 0)
    workspace = guards[-1] + mmap.PAGESIZE

    def word(argument: Argument, dtype: Any) -> str:
        if isinstance(argument, Buffer):
            region = region_of(argument, regions)
            return f"@{region.start + argument.address - region.low}"
        return str(host.slot_bits(argument, dtype))

    words = [word(argument, param.dtype) for param, argument in zip(program.params, arguments)]
    outputs = [
        region_of(a, regions)
        for p, a in zip(program.params, arguments)
        if p.name in written and isinstance(a, Buffer)
    ]
    with tempfile.NamedTemporaryFile(prefix="tilewright-") as file:
        image = np.memmap(file, np.uint8, "w+", shape=workspace + host.workspace_bytes(program) + 1)
        image[workspace:] = 0xFF

        def copy_of(region: Region) -> Any:
            return image[region.start : region.start + region.high - region.low]

        for region in regions:
            copy_of(region)[:] = region.memory
        before = [(region, np.array(copy_of(region))) for region in regions if region in outputs]
        _run_child(
            [
                str(executable),
                file.name,
                *words,
                *map(str, grid),
                f"@{workspace}",
                *(f"!{g}" for g in guards),
            ],
            program,
        )
        for region, old in before:  # other tasks may be writing other parts of the same array
            changed = np.flatnonzero(copy_of(region) != old)
            region.memory[changed] = copy_of(region)[changed]


def _timeout() -> float:
    setting = os.environ.get("TILEWRIGHT_SIMULATOR_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS
    try:
        return float(setting)
    except ValueError:
        raise LaunchError(
            f"TILEWRIGHT_SIMULATOR_TIMEOUT must be a number of seconds, not {setting!r}"
        ) from None


def _run_child(command: list[str], program: Program) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_timeout())
    except subprocess.TimeoutExpired as error:
        raise KernelFault(
            f"{program.name} did not finish on the Ascend simulator within {error.timeout:g} s; "
            "if it is only slow, raise TILEWRIGHT_SIMULATOR_TIMEOUT"
        ) from None
    except OSError as error:
        raise LaunchError(f"cannot start the Ascend simulator: {error}") from None
    print(result.stdout, end="")
    if reported := re.search(r"^tilewright:(\d+):(.*)", result.stderr, re.MULTILINE):
        loc = next((op.loc for op in program.body.walk() if op.loc and op.loc.line == int(reported[1])), None)
        raise KernelFault(f"{program.name} stopped on the Ascend simulator: {reported[2]}", loc)
    if result.returncode:
        cause = (
            signal.strsignal(-result.returncode)
            if result.returncode < 0
            else f"exit code {result.returncode}"
        )
        detail = (
            result.stderr[-1000:].strip() or "to find an access out of bounds, run it on the target cpu_sim"
        )
        raise KernelFault(f"{program.name} crashed the Ascend simulator ({cause}); {detail}")
