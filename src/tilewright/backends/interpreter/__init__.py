"""`cpu_sim`: runs the IR one program at a time on NumPy. It is what the other back ends must agree with."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np

from tilewright.analysis.footprint import footprint_of
from tilewright.backends.base import Argument, Availability, Backend, Executable, Grid, Options
from tilewright.backends.interpreter.debugger import Debugger
from tilewright.backends.interpreter.memory import Memory
from tilewright.backends.interpreter.program import Program, scalar_values
from tilewright.buffers import Buffer
from tilewright.ir import Function, format_function


class InterpreterExecutable(Executable):
    runs_on = "interpreter"

    def __init__(self, function: Function) -> None:
        self.function = function
        self.source = format_function(function)
        self._footprint = footprint_of(function)

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        named = {p.name: a for p, a in zip(self.function.params, arguments) if isinstance(a, Buffer)}
        memory = Memory(self._footprint, named, grid)
        with np.errstate(all="ignore"), contextlib.closing(Debugger(self.function)) as debugger:
            values = scalar_values(self.function, arguments)
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                memory.begin_program()
                Program(memory, (x, y, z), grid, debugger).run(self.function.body, values)

    def files(self) -> dict[str, str]:
        return {f"{self.function.name}.ir": self.source}


class InterpreterBackend(Backend):
    def compile(self, function: Function, options: Options) -> Executable:
        return InterpreterExecutable(function)

    def availability(self) -> Availability:
        return Availability("interpreter", "checks bounds and races; slow")
