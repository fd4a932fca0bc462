"""Compiles for AMD's AIE arrays, and runs the emitted files on the host model."""

from __future__ import annotations

import ctypes
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewright.analysis.footprint import footprint_of
from tilewright.analysis.hints import CHIP_HINTS, idle_hints
from tilewright.backends.aie.core import HEADERS, CoreProgram
from tilewright.backends.aie.design import COLUMNS, WORD, Design
from tilewright.backends.aie.resources import check_resources, describe_usage
from tilewright.backends.aie.schedule import CORES_PER_COLUMN, SequenceTooLong, Task, design_for
from tilewright.backends.aie.simulator import simulate
from tilewright.backends.aie.syntax import format_design, parse_design
from tilewright.backends.base import Argument, Availability, Backend, Executable, Grid, LaunchRecord, Options
from tilewright.backends.c.scalars import header_text, with_headers
from tilewright.backends.dispatch import Dispatch, PlacedTask, TaskGroup
from tilewright.buffers import Buffer
from tilewright.errors import LaunchError
from tilewright.ir import Function, Names
from tilewright.onchip.retiling import Fitted, fit
from tilewright.targets import ChipTarget
from tilewright.toolchain import c_compiler, load_library

_VERIFIED = "checked on a host model; never built with AMD's tools or run on a device"
_HOST_FLAGS = ["-std=c++17", "-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w"]
_FOLDER = Path(__file__).parent
_MAKEFILE = """\
# For mlir-aie of late 2026 and its Peano compiler. Untested: {verified}.
PEANO_INSTALL_DIR ?= /opt/llvm-aie

design.xclbin: design.mlir kernels.o
\taiecc.py --no-xchesscc --no-xbridge --peano $(PEANO_INSTALL_DIR) --aie-generate-xclbin --xclbin-name=$@ \\
\t\t--aie-generate-npu-insts --npu-insts-name=insts.bin design.mlir

kernels.o: kernels.cc {headers}
\t$(PEANO_INSTALL_DIR)/bin/clang++ --target={core}-none-unknown-elf -std=c++17 -O2 \\
\t\t-fwrapv -fno-strict-aliasing -ffp-contract=off -c $< -o $@
"""
_seeds = itertools.count()  # each run steps the cores in another order


@functools.cache
def _warn_once(target: str) -> None:
    warnings.warn(
        f"'{target}' runs its emitted design on a host model, not on a device", RuntimeWarning, stacklevel=2
    )


class AieExecutable(Executable):
    runs_on = "simulator"

    def __init__(self, fitted: Fitted, given: Function, target: ChipTarget, multibuffer: bool) -> None:
        self.function, self.memory, self._fitted = fitted.planned.function, fitted.planned.report, fitted
        self.notes = [
            *self.memory.notes,
            *idle_hints(given, target.name, ("num_stages", "depth", *CHIP_HINTS)),
        ]
        self.program = CoreProgram(self.function, target, multibuffer)
        self._sample = _sample_arguments(given)
        try:
            texts = {name: self._files[name] for name in ("design.mlir", "kernels.cc")}
        except SequenceTooLong:  # a launch's own scalars may still give a short one
            texts = {"kernels.cc": self.program.source}
        self.source = "\n".join(f"// {name}\n{text}" for name, text in texts.items())

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        return self.files_of(self.design([(0, LaunchRecord(self, (1, 1, 1), self._sample))], False)[0])

    def files(self) -> dict[str, str]:
        return self._files

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        self.run([(0, LaunchRecord(self, grid, tuple(arguments)))], serial=False)

    def design(
        self, launches: Iterable[tuple[int, LaunchRecord]], serial: bool
    ) -> tuple[Design, dict[str, int]]:
        """The programs of a grid go to the cores after their launch's own."""
        tasks = []
        for worker, record in launches:
            self._fitted.check(record.grid, record.arguments)
            ids = itertools.product(*map(range, record.grid))
            tasks += [
                Task(worker + k * (not serial), (x, y, z), record.grid, record.arguments)
                for k, (x, y, z) in enumerate(ids)
            ]
        design, addresses = design_for(self.program, tasks, serial)
        check_resources(design, self.function.loc)
        return design, addresses

    def files_of(self, design: Design) -> dict[str, str]:
        core = "aie2" if design.device == "npu1" else "aie2p"
        return {
            "design.mlir": format_design(design),
            "kernels.cc": self.program.source,
            **{name: header_text(name, _FOLDER) for name in HEADERS},
            "Makefile": _MAKEFILE.format(verified=_VERIFIED, headers=" ".join(HEADERS), core=core),
            "resources.txt": describe_usage(design),
        }

    def run(self, launches: Iterable[tuple[int, LaunchRecord]], serial: bool) -> None:
        design, addresses = self.design(launches, serial)
        _warn_once(self.program.target.name)
        simulate(parse_design(format_design(design)), self.library, addresses, next(_seeds))

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        return load_library(with_headers(self.program.source, _FOLDER), _HOST_FLAGS)


def _sample_arguments(function: Function) -> tuple[Argument, ...]:
    """A design is made for given tasks. Alone, a kernel gets one: on views as wide as its tiles, with scalars of 4."""
    footprint, numbers = footprint_of(function), dict[str, int]()
    for op in footprint.accesses:
        for operand in footprint.through(op):
            numbers.update(
                zip(function.attrs.get("strides", {}).get(operand, ()), (*op.pointer.shape[-1:], 1))
            )
    return tuple(
        Buffer(None, k << 40, p.dtype.element_ty, (), ()) if p.dtype.is_ptr() else numbers.get(p.name, WORD)
        for k, p in enumerate(function.params, 1)
    )


def _launches(tasks: Iterable[PlacedTask]) -> list[tuple[int, LaunchRecord]]:
    return [(task.worker, task.record) for task in tasks if task.record]


class AieBackend(Backend):
    target: ChipTarget

    def compile(self, function: Function, options: Options) -> Executable:
        multibuffer = bool(options.get("multibuffer"))
        fitted = fit(function, self.target, multibuffer, retile=options.get("fit", True))
        return AieExecutable(fitted, function, self.target, multibuffer)

    def availability(self) -> Availability:
        try:
            c_compiler()
        except LaunchError:
            return Availability("source only", _VERIFIED, "g++, for the host model")
        return Availability("simulator", _VERIFIED)

    def compute_units(self, device: str) -> int:
        return COLUMNS[self.target.arch] * CORES_PER_COLUMN

    def run_together(self, group: TaskGroup) -> bool:
        assert isinstance(group.executable, AieExecutable)
        group.executable.run(_launches(group.tasks()), group.serial)
        return True

    def dispatch_files(self, dispatch: Dispatch) -> dict[str, str]:
        """A folder for each call's design. They run one after another, in the order of their numbers."""
        files: dict[str, str] = {}
        for k, group in enumerate(dispatch.groups):
            if isinstance(group.executable, AieExecutable) and group.count:
                own = group.executable.files_of(
                    group.executable.design(_launches(group.tasks()), group.serial)[0]
                )
                files |= {f"{k}_{Names().fresh(group.name)}/{name}": text for name, text in own.items()}
        return files
