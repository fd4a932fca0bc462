"""Prints one core's share of a lowered program as C++."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tilewright.backends.ascend.instructions import Instructions
from tilewright.backends.ascend.pipes import PIPES, Event, core_of
from tilewright.backends.c import scalars
from tilewright.backends.c.loops import loop_header
from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.errors import SourceLine
from tilewright.ir import Block, Op, Value, constant_of
from tilewright.onchip.steps import Step, needed_steps, steps_in


def print_core(body: Block, core: str, names: dict[Value, str]) -> str:
    """`core` is "cube", "vector", or "idle" for a second vector core, which only passes the flags on."""
    printer = _Printer(body, core, names)
    printer.block(body)
    printer.code.line("pipe_barrier(PIPE_ALL);")
    return printer.code.text


def _belongs(op: Op, core: str) -> bool:
    if isinstance(op, Event):
        own = core_of(op.target if op.name == "await" else op.source)
        return own == core or (core == "idle" and own == "vector" and op.crosses_cores)
    if isinstance(op, Step):
        return core_of(op.unit) == core and (
            op.dst is not None or bool(op.writes) or op.name in ("wait", "print")
        )
    return False


class _Printer:
    def __init__(self, body: Block, core: str, names: dict[Value, str]) -> None:
        self.code, self.texts = Writer(), dict(names)
        self.needed = needed_steps(body, lambda op: _belongs(op, core), through_storage=False)
        self.copy_of: dict[Op, str] = {}
        self.instructions = Instructions(self.code, self.texts.__getitem__, self.copy_of)
        self.loc: SourceLine | None = None

    def block(self, block: Block) -> None:
        for op in (op for op in block.ops if op in self.needed):
            if op.name == "const":
                self.texts[op.result] = _literal(op.result)
            elif isinstance(op, Event):
                self._event(op)
            else:
                self._locate(op.loc)
                self._operation(op)

    def _locate(self, loc: SourceLine | None) -> None:
        if loc is not None and loc != self.loc:
            self.code.comment(f"{os.path.basename(loc.file)}:{loc.line}: {loc.text}")
        self.loc = loc

    def _operation(self, op: Op) -> None:
        if op.name == "wait":
            return
        if op.regions:
            if "note" in op.attrs:
                self.code.comment(op.attrs["note"])
            getattr(self, f"_{op.name}")(op)
        elif isinstance(op, Step) and not op.results:
            self.code.line(f"{self.instructions.write(op)};")
        else:
            text = self.instructions.write(op) if isinstance(op, Step) else self._expression(op)
            self.texts[op.result] = self.code.declare(c_type(op.result.dtype), op.result.name, text)

    def _expression(self, op: Op) -> str:
        if op.name == "num_programs":
            return f"grid_{'xyz'[op.attrs['axis']]}"
        if op.name == "program_id":
            return ("program % grid_x", "program / grid_x % grid_y", "program / grid_x / grid_y")[
                op.attrs["axis"]
            ]
        # The bounds of integer types are compared in float32, which rounds them up to powers of two.
        return scalars.expression(op, [self.texts[x] for x in op.operands]).replace("(double)", "(float)")

    def _event(self, event: Event) -> None:
        source, target = (f"PIPE_{PIPES[unit]}" for unit in (event.source, event.target))
        id = f"{event.id} + {self.copy_of[event.rotating_loop]}" if event.rotating_loop else str(event.id)
        if event.name == "fence":
            self.code.line(f"pipe_barrier({source});")
        elif event.crosses_cores:
            self.code.line(
                f"TW_SIGNAL_CORE({source}, {id});" if event.name == "set" else f"TW_AWAIT_CORE({id});"
            )
        else:
            id = f"event_t({id})" if event.rotating_loop else f"EVENT_ID{id}"
            self.code.line(f"{'set' if event.name == 'set' else 'wait'}_flag({source}, {target}, {id});")

    def _variables(self, op: Op, initial: Sequence[Value | None]) -> dict[int, str]:
        """One for each result of a loop or branch that this core needs."""
        variables = {}
        for slot, (result, start) in enumerate(zip(op.results, initial)):
            if result in self.needed:
                variables[slot] = self.code.declare(
                    c_type(result.dtype), result.name, self.texts[start] if start else None
                )
                for name in (result, *(r.params[slot - len(op.results)] for r in op.regions if r.params)):
                    self.texts[name] = variables[slot]
        return variables

    def _region(self, block: Block, variables: dict[int, str]) -> None:
        self.block(block)
        moves = {
            name: block.yields[slot]
            for slot, name in variables.items()
            if self.texts[block.yields[slot]] != name
        }
        texts = [
            self.code.declare(c_type(x.dtype), "next", self.texts[x])
            if self.texts[x] in moves
            else self.texts[x]
            for x in moves.values()
        ]
        for name, text in zip(moves, texts):
            self.code.line(f"{name} = {text};")

    def _loop(self, op: Op, header: str, variables: dict[int, str]) -> None:
        if "depth" in op.attrs:
            self.copy_of[op] = self.code.declare("int", "copy", "0")
        if op.attrs.get("alone") or not op.attrs.get("programs"):
            self.instructions.has_stored |= any(step.writes for step in steps_in(op))
        with self.code.block(header):
            self._region(op.body, variables)
            if copy := self.copy_of.get(op):
                self.code.line(f"{copy} = ({copy} + 1) % {op.attrs['depth']};")

    def _for(self, op: Op) -> None:
        variables = self._variables(op, op.initial)
        bounds = [self.texts[bound] for bound in op.bounds]
        header, self.texts[op.index] = loop_header(
            self.code, op, bounds, "program" * op.attrs.get("programs", False)
        )
        self._loop(op, header, variables)

    def _while(self, op: Op) -> None:
        variables = self._variables(op, op.operands)
        self._loop(op, f"while ({variables[0]})", variables)

    def _if(self, op: Op) -> None:
        variables = self._variables(op, [None] * len(op.results))
        for header, arm in zip((f"if ({self.texts[op.operands[0]]})", "else"), op.regions):
            if header != "else" or variables or any(inner in self.needed for inner in arm.ops):
                with self.code.block(header):
                    self._region(arm, variables)


def _literal(constant: Value) -> str:
    text = scalars.literal(constant_of(constant), constant.dtype)
    return re.sub(r"^\(\(int32_t\)(\d+)\)$|^\((\d[\d.e+-]*f)\)$", lambda m: m[1] or m[2], text)
