"""`cpu`: generated C, with vector loops inside a program and threads across the grid."""

from __future__ import annotations

import ctypes
import os
import shlex
import struct
from collections.abc import Sequence
from pathlib import Path

from tilewright.analysis.hints import idle_hints
from tilewright.backends.base import Argument, Availability, Backend, Executable, Grid, NativeEntry, Options
from tilewright.backends.c.plan import estimate_nanoseconds
from tilewright.backends.c.scalars import header_text, with_headers
from tilewright.backends.cpu import threads
from tilewright.backends.cpu.emitter import HEADERS
from tilewright.backends.cpu.isa import Isa, chosen_isa
from tilewright.backends.cpu.pipeline import to_c
from tilewright.buffers import Buffer
from tilewright.errors import Error, LaunchError
from tilewright.ir import Function
from tilewright.toolchain import c_compiler, load_library

# Nothing is contracted, so a tile that is computed in two loops has the same bits in both.
_FLAGS = [
    "-O2",
    "-std=gnu11",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-w",
    "-lm",
]
_FOLDER = Path(__file__).parent
_SLOT_FORMATS = {"float": "d", "uint": "Q"}


class CpuExecutable(Executable):
    runs_on = "hardware"

    def __init__(self, function: Function, isa: Isa, options: Options) -> None:
        generated = to_c(function, isa, options)
        self.function, self.source, self.arena_bytes = (
            generated.function,
            generated.source,
            generated.arena_bytes,
        )
        self.notes = [*generated.notes, *idle_hints(function, "cpu", ())]
        self.cost = estimate_nanoseconds(self.function.body, isa.lanes)
        self.flags = [*_FLAGS, *isa.flags, *shlex.split(os.environ.get("TILEWRIGHT_CFLAGS", ""))]
        self.body = _address(load_library(with_headers(self.source, _FOLDER), self.flags).body)
        self._run = threads.runtime_library().run
        self._entry = threads.KernelEntry(self.body, self.arena_bytes, self.cost)
        self._slots = struct.Struct("".join(_SLOT_FORMATS.get(p.dtype.kind, "q") for p in function.params))

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        slots = self._slots.pack(*(a.address if isinstance(a, Buffer) else a for a in arguments))
        if code := self._run(ctypes.byref(self._entry), slots, struct.pack("3i", *grid)):
            raise self.failure(code)

    def native_entry(self, device: str) -> NativeEntry:
        return NativeEntry(_address(self._run), ctypes.addressof(self._entry))

    def failure(self, code: int) -> Error:
        return LaunchError(
            f"cannot allocate the {self.arena_bytes} bytes that the tiles of {self.function.name} need"
        )

    def files(self) -> dict[str, str]:
        usage = (
            f"// Build with: cc -c {' '.join(self.flags)}\n// Each thread's arena: {self.arena_bytes} bytes\n"
        )
        return {f"{self.function.name}.c": usage + self.source} | {
            name: header_text(name, _FOLDER) for name in HEADERS
        }


def _address(function: ctypes._CFuncPtr) -> int:  # type: ignore[name-defined]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class CpuBackend(Backend):
    def compile(self, function: Function, options: Options) -> Executable:
        return CpuExecutable(function, chosen_isa(), options)

    def availability(self) -> Availability:
        try:
            compiler = c_compiler()[0]
        except LaunchError:
            return Availability("unavailable", "no C compiler was found", "gcc or clang")
        return Availability(
            "hardware", f"{chosen_isa().name}, {threads.thread_count()} threads, built by {compiler}"
        )

    def compute_units(self, device: str) -> int:
        return threads.thread_count()
