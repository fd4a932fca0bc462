"""`cpu`: generated C, with vector loops inside a program and threads across the grid."""

from __future__ import annotations

import ctypes
import os
import shlex
import struct
from collections.abc import Sequence

from tilewright.analysis.hints import idle_hints
from tilewright.backends.base import Argument, Availability, Backend, Executable, Grid, NativeEntry, Options
from tilewright.backends.c.scalars import header_text, headers_of, with_headers
from tilewright.backends.cpu import threads
from tilewright.backends.cpu.isa import Isa, chosen_isa
from tilewright.backends.cpu.lines import held_on_their_lines, without_paths
from tilewright.backends.cpu.pipeline import to_c
from tilewright.buffers import Buffer
from tilewright.errors import Error, LaunchError
from tilewright.ir import Function
from tilewright.toolchain import c_compiler, load_library

# Nothing is contracted, so a tile that is computed in two loops has the same bits in both.
FLAGS = [
    "-O2",
    "-std=gnu11",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-w",
    "-g1",
    "-lm",
]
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
        self.cost = generated.cost
        self.flags = [*FLAGS, *isa.flags, *shlex.split(os.environ.get("TILEWRIGHT_CFLAGS", ""))]
        source = with_headers(held_on_their_lines(self.source), threads.HEADERS)
        library = load_library(source, self.flags, identity=without_paths(source))
        threads.share_locks(library)
        self.body, self._run = threads.address_of(library.body), threads.runtime_library().run
        has_known_cost = all(op.trip_count is not None for op in self.function.walk() if op.traits.loop)
        self.entry = threads.KernelEntry(
            self.body, self.cost, self.arena_bytes, generated.group, has_known_cost, generated.contends
        )
        self._slots = struct.Struct("".join(_SLOT_FORMATS.get(p.dtype.kind, "q") for p in function.params))

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        slots = self._slots.pack(*(a.address if isinstance(a, Buffer) else a for a in arguments))
        if code := self._run(ctypes.byref(self.entry), slots, struct.pack("3i", *grid)):
            raise self.failure(code)

    def native_entry(self, device: str) -> NativeEntry:
        return NativeEntry(threads.address_of(self._run), ctypes.addressof(self.entry))

    def failure(self, code: int) -> Error:
        if code == threads.INTERRUPTED:
            threads.raise_interruption()
        return LaunchError(
            f"cannot allocate the {self.arena_bytes} bytes that the tiles of {self.function.name} need"
        )

    def files(self) -> dict[str, str]:
        usage = (
            f"// Build with: cc -c {' '.join(self.flags)}\n// Each thread's arena: {self.arena_bytes} bytes\n"
        )
        return {f"{self.function.name}.c": usage + self.source} | {
            name: header_text(name, threads.HEADERS) for name in headers_of(self.source)
        }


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
