"""Lets native CPU code report what otherwise only the interpreter does: warnings, and assertions under `debug`.

Each becomes a store to one more array, which is looked at after the launch. That costs the native launch path,
so it is on only while tests or a script run under the stand-ins.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright.language as tl
from tilewright.analysis.facts import Facts
from tilewright.backends.base import Argument, Executable, Grid
from tilewright.buffers import describe
from tilewright.errors import KernelFault, warn
from tilewright.ir import Block, Function, Op, PointerType, Rewriter, TileType, Value, types
from tilewright.language.context import building
from tilewright.language.tensor import Tensor
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify
from tilewright.runtime.compiler import compile_function
from tilewright.targets import ChipTarget, GpuTarget, Target

is_on = False


def applies_to(target: Target) -> bool:
    return is_on and not target.debugs and not isinstance(target, GpuTarget | ChipTarget)


def unwatched(function: Function) -> Function:
    """Without its warnings, which no compiler takes."""
    if not any(op.name == "warn" for op in function.walk()):
        return function
    return run_passes(_Alarms([]).run(function), simplify)


def watched(function: Function, target: str, options: Mapping[str, Any]) -> Executable | None:
    """None if nothing in it can go off."""
    facts = Facts(function)

    def may_go_off(op: Op) -> bool:
        if op.name == "warn":
            return facts.ranges[op.operands[1]].low < 0
        return op.name == "assert" and bool(options.get("debug"))

    alarms = list(filter(may_go_off, _statements(function.body)))
    return _Watched(function, alarms, target, options) if alarms else None


def _statements(block: Block) -> Iterator[Op]:
    """Without the combining functions of reductions and scans, which cannot store."""
    for op in block.ops:
        yield op
        for region in op.regions if op.traits.control else ():
            yield from _statements(region)


class _Alarms(Rewriter):
    """An alarm has two slots: whether it went off, and the number that a warning names."""

    def __init__(self, alarms: Sequence[Op]) -> None:
        super().__init__()
        self.numbers = {op: number for number, op in enumerate(alarms)}
        self.slots = Value(TileType(PointerType(types.i64)), "tilewright_alarms")

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.numbers:
            return [] if op.name == "warn" else self.copy(op, operands)
        condition, *values = map(Tensor, operands)
        if op.name == "assert":
            condition = tl.max(tl.ravel(~condition).to(tl.int32)) != 0 if condition.shape else ~condition
        for k, value in enumerate([1, *values]):
            tl.store(Tensor(self.slots) + (2 * self.numbers[op] + k), value, mask=condition)
        return []


class _Watched(Executable):
    def __init__(
        self, function: Function, alarms: Sequence[Op], target: str, options: Mapping[str, Any]
    ) -> None:
        with building(rewriter := _Alarms(alarms)):
            body = rewriter.run(function).body
        body.params.append(rewriter.slots)
        self.inner = compile_function(run_passes(replace(function, body=body), simplify), target, options)
        self.function, self.alarms = function, alarms
        self.source, self.runs_on = self.inner.source, self.inner.runs_on

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        slots = np.zeros((len(self.alarms), 2), np.int64)
        self.inner.launch(grid, [*arguments, describe(slots)])
        for op, (went_off, number) in zip(self.alarms, slots):
            if went_off and op.name == "assert":
                raise KernelFault(f"the assertion '{op.attrs['message']}' failed", op.loc)
            if went_off:
                warn(op.attrs["message"].format(number), op.loc)

    def files(self) -> dict[str, str]:
        return self.inner.files()
