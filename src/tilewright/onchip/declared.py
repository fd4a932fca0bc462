"""The memory of a builder kernel whose tiles all stay where they were declared."""

from __future__ import annotations

from typing import Any

from tilewright.analysis.lanes import origin
from tilewright.ir import Function, Op, Value, constant_of
from tilewright.onchip.plan import plan_memory
from tilewright.onchip.planning import capacities
from tilewright.onchip.report import MemoryReport
from tilewright.onchip.steps import Ref
from tilewright.onchip.tracing import Tracer
from tilewright.targets import ChipTarget


def plan_as_declared(function: Function, target: ChipTarget, multibuffer: bool) -> MemoryReport:
    tracer = _DeclaredTracer(function, target)
    tracer.trace(function.body)
    capacity = capacities(function, target)
    return plan_memory(function.name, tracer.block, target.name, capacity, target.alignment, multibuffer)


class _DeclaredTracer(Tracer):
    def __init__(self, function: Function, target: ChipTarget) -> None:
        super().__init__(target.vector_space, target.alignment)
        self.tiles: dict[str, dict[str, Any]] = function.attrs.get("tiles", {})

    def allocate(self, value: Value, nbytes: int | None = None, name: str = "", kind: str = "tile") -> Ref:
        ref = super().allocate(value, nbytes, name, kind)
        if placement := self.tiles.get(ref.storage.name):
            ref.storage.space, ref.storage.copies = placement["space"], placement["depth"]
        return ref

    def ref(self, value: Value) -> Ref:
        if value in self.refs:
            return self.refs[value]
        filled = self.allocate(value)
        self.step("fill", filled)
        return filled

    def visit(self, op: Op) -> None:
        # Addresses and constants take no room, and a repeated row or column no more than its own.
        stored = (x if x in self.refs else origin(x)[0] for x in op.operands)
        sources = [self.refs[x] for x in stored if x in self.refs]
        if op.name == "store":
            self.step("store", None, *(sources or [self.ref(op.operands[1])]))
        elif op.name in ("broadcast", "reshape") and not op.result.name:
            return
        elif op.name == "reshape" and sources and sources[0].storage.name.startswith("("):
            self.refs[op.result] = sources[0]
            sources[0].storage.name = op.result.name
        elif op.name == "load" or (sources and op.results):
            self.refs[op.result] = dst = self.allocate(op.result)
            if op.name == "reduce":
                half = self.allocate(
                    op.result, sources[0].storage.nbytes // 2, "(reduction scratch)", "scratch"
                )
                self.step(op.name, dst, *sources, scratch=[half])
            elif op.name == "dot":
                accumulates = constant_of(op.operands[2]) is None
                self.step("accumulate", dst, *sources[-1:] * accumulates, in_place=True)
                self.step(op.name, dst, *sources[: len(sources) - accumulates])
            else:
                self.step(op.name, dst, *sources, in_place=op.traits.elementwise)
