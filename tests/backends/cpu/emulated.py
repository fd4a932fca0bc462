"""Builds kernels for 64-bit Arm with a cross compiler, and runs them under qemu.

`python -m tests.backends.cpu.emulated ISA FIRST COUNT` runs the fuzzer's kernels that way.
"""

import collections
import ctypes
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tilewright.backends.base import Executable
from tilewright.backends.c.scalars import with_headers
from tilewright.backends.cpu import FLAGS, CpuBackend
from tilewright.backends.cpu.isa import ISAS
from tilewright.backends.cpu.pipeline import to_c
from tilewright.backends.cpu.threads import HEADERS
from tilewright.buffers import Buffer

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(EMULATOR))


class Emulated(Executable):
    runs_on = "simulator"

    def __init__(self, function, isa, options):
        self.generated, self.folder = to_c(function, isa, options), tempfile.TemporaryDirectory()
        self.function, self.source, self.notes = function, self.generated.source, self.generated.notes
        self.program = Path(self.folder.name, "kernel")
        driver = Path(__file__).with_suffix(".c")
        command = [COMPILER, "-static", driver, "-xc", "-", "-o", self.program, *FLAGS, *isa.flags]
        subprocess.run(command, input=with_headers(self.source, HEADERS), text=True, check=True)

    def files(self):
        return {}

    def launch(self, grid, arguments):
        regions = []
        for low, high in sorted(x.storage for x in arguments if isinstance(x, Buffer)):
            if regions and low < regions[-1][1]:
                regions[-1][1] = max(regions[-1][1], high)
            else:
                regions.append([low, high])
        given = struct.pack("5q", *grid, self.generated.arena_bytes, len(regions))
        for low, high in regions:
            given += struct.pack("2q", low % 4096, high - low) + ctypes.string_at(low, high - low)
        given += struct.pack("q", len(arguments))
        for x, param in zip(arguments, self.function.params):
            if isinstance(x, Buffer):
                k = max(k for k, (low, _) in enumerate(regions) if low <= x.address)
                given += struct.pack("2q", k, x.address - regions[k][0])
            else:
                given += struct.pack("q" + {"float": "d", "uint": "Q"}.get(param.dtype.kind, "q"), -1, x)
        result = subprocess.run([EMULATOR, self.program], input=given, capture_output=True, check=True).stdout
        for low, high in regions:
            ctypes.memmove(low, result, high - low)
            result = result[high - low :]


def emulating(name):
    """While this lasts, the target `cpu` is an Arm."""
    return mock.patch.object(CpuBackend, "compile", lambda _, f, options: Emulated(f, ISAS[name], options))


if __name__ == "__main__":
    from tests.fuzz.differential import difference
    from tests.fuzz.generator import generate
    from tests.fuzz.modes import MODES

    first, count, outcomes = int(sys.argv[2]), int(sys.argv[3]), collections.Counter()
    with emulating(sys.argv[1]):
        for seed in range(first, first + count):
            if found := difference(generate(seed, MODES["cpu"].weights), MODES["cpu"]):
                print(f"{seed}: {found}", flush=True)
            outcomes["differ" if found else "agree"] += 1
    print(dict(outcomes))
    sys.exit(outcomes["differ"] > 0)
