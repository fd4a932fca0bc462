"""Compiles for Ascend, and runs the result on the simulator, or else its IR on the interpreter."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.analysis.footprint import footprint_of
from tilewright.analysis.hints import CHIP_HINTS, idle_hints
from tilewright.backends.ascend import host, simulator, toolchain
from tilewright.backends.ascend.dispatch import dispatch_files
from tilewright.backends.ascend.program import CORES, Program
from tilewright.backends.ascend.stages import idle_copies, idle_stages
from tilewright.backends.ascend.timeline import Timeline
from tilewright.backends.base import Argument, Availability, Backend, Executable, Grid, Options
from tilewright.backends.dispatch import Dispatch
from tilewright.backends.interpreter import InterpreterExecutable
from tilewright.errors import LaunchError
from tilewright.ir import Function
from tilewright.onchip.planning import with_vendor_estimate
from tilewright.onchip.retiling import Fitted, fit
from tilewright.targets import ChipTarget

_HINTS = ("num_stages", "overlap", "depth", "tag", "use_cube", *CHIP_HINTS)
_VERIFIED = (
    "never built by the vendor's compiler or run on a chip; "
    "values are checked on the simulator, and events by a hazard check"
)


def _obstacle(target: str, bf16: bool) -> str:
    """What keeps emitted code from running on the simulator."""
    if toolchain.include_folder() is None:
        return f"the simulator: run `tilewright setup {target}`"
    if toolchain.find_compiler(bf16) is None:
        return f"g++ {13 if bf16 else 12} or later{', for bf16' * bf16}: {toolchain.how_to_get_a_compiler()}"
    return ""


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class AscendExecutable(Executable):
    def __init__(self, fitted: Fitted, target: ChipTarget, multibuffer: bool) -> None:
        self.function, self.target, self._fitted = fitted.planned.function, target, fitted
        self.memory = with_vendor_estimate(fitted.planned, target, multibuffer)
        self.program = Program(fitted.planned, target)
        self.source = self.program.source()
        self._footprint = footprint_of(self.function)
        self.notes = [*self.memory.notes, *idle_hints(self.function, target.name, _HINTS)]
        self.notes += idle_stages(self.program, self.function, multibuffer)
        self.notes += idle_copies(self.function, self.memory)
        self._bf16 = "bfloat16_t" in self.source

    @property
    def _lacking(self) -> str:
        if None in self._footprint.read | self._footprint.written:
            return "a way to follow addresses made from integers into the simulator's process"
        return _obstacle(self.target.name, self._bf16)

    @property
    def runs_on(self) -> str:  # type: ignore[override]
        return "interpreter" if self._lacking else "simulator"

    @functools.cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.function.name, self.program.body)

    @functools.cached_property
    def cycles(self) -> int:  # type: ignore[override]
        """Of one program, modelled."""
        return self.timeline.cycles

    def _code(self) -> dict[str, str]:
        return {
            f"{self.program.name}.cpp": self.source,
            f"{self.program.name}_launch.cpp": host.launcher(self.program),
        }

    def files(self) -> dict[str, str]:
        trace = {f"{self.program.name}.modelled-trace.json": self.timeline.to_json()}
        return {
            **self._code(),
            "Makefile": host.makefile(self.program.name, {f"{self.program.name}_launch": self.program}),
            **trace,
        }

    def _built(self) -> Path:
        compiler, include = toolchain.find_compiler(self._bf16), toolchain.include_folder()
        assert compiler is not None and include is not None
        return toolchain.build(
            self._code() | {"simulator-main.cpp": simulator.main_source(self.program)}, compiler, include
        )

    @functools.cached_property
    def _interpreted(self) -> InterpreterExecutable:
        return InterpreterExecutable(self.function)

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        self._fitted.check(grid, arguments)
        if lacking := self._lacking:
            _warn_once(
                f"{self.target.name}: no NPU is used; the IR runs on the interpreter, for want of {lacking}"
            )
            self._interpreted.launch(grid, arguments)
        else:
            _warn_once(
                f"{self.target.name}: no NPU is used; the emitted code runs on PTO-ISA's CPU simulator"
            )
            simulator.run(self._built(), self.program, grid, arguments, self._footprint.written)


class AscendBackend(Backend):
    target: ChipTarget

    def compile(self, function: Function, options: Options) -> Executable:
        multibuffer = bool(options.get("multibuffer", False))
        function = replace(
            function, attrs=function.attrs | {"enable_fp_fusion": bool(options.get("enable_fp_fusion", True))}
        )
        fitted = fit(function, self.target, multibuffer, retile=options.get("fit", True))
        return AscendExecutable(fitted, self.target, multibuffer)

    def availability(self) -> Availability:
        try:
            missing = _obstacle(self.target.name, bf16=False)
        except LaunchError as error:
            missing = error.message
        if missing:
            return Availability("interpreter", _VERIFIED, missing)
        return Availability("simulator", _VERIFIED, _obstacle(self.target.name, bf16=True))

    def compute_units(self, device: str) -> int:
        return CORES

    def dispatch_files(self, dispatch: Dispatch) -> dict[str, str]:
        return dispatch_files(dispatch)

    def set_up(self) -> str:
        compiler = toolchain.find_compiler(bf16=True)
        found = (
            f"\n{compiler.command[0]} ({compiler.version}) builds kernels with bf16 too." if compiler else ""
        )
        return (
            f"PTO-ISA's headers are in {toolchain.fetch_headers()}.\n"
            "They are under Huawei's CANN Open Software License Agreement 2.0, which allows their use only "
            "to develop software for Huawei's AI processors." + found
        )
