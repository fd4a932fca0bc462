"""From IR to a memory report."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, replace

from tilewright.ir import Block, Function
from tilewright.onchip.report import MemoryReport, VendorEstimate
from tilewright.passes import run_passes
from tilewright.passes.carried import carry_offsets
from tilewright.passes.simplify import simplify
from tilewright.targets import ChipTarget


@dataclass(frozen=True)
class Planned:
    function: Function  # as it was given
    body: Block  # its steps, on storages that have addresses
    report: MemoryReport


def with_plain_offsets(function: Function) -> Function:
    carries = any(op.traits.loop and op.results for op in function.walk())
    return run_passes(function, carry_offsets, simplify) if carries else function


def capacities(function: Function, target: ChipTarget) -> dict[str, int]:
    capacity, budget = dict(target.memory), function.attrs.get("sram_budget_kb")
    if budget:
        capacity[target.vector_space] = min(capacity[target.vector_space], int(budget * 1024))
    return capacity


def plan_function(function: Function, target: ChipTarget, multibuffer: bool = False) -> Planned:
    """Legalises, lowers and places a function as it is written, whether or not it then fits."""
    return pkgutil.resolve_name(target.planner)(function, target, multibuffer)


def estimate_vendor(function: Function, target: ChipTarget, multibuffer: bool) -> VendorEstimate | None:
    if not target.vendor_model:
        return None
    return pkgutil.resolve_name(target.vendor_model)(with_plain_offsets(function), target, multibuffer)


def with_vendor_estimate(planned: Planned, target: ChipTarget, multibuffer: bool) -> MemoryReport:
    return replace(planned.report, vendor=estimate_vendor(planned.function, target, multibuffer))


def analyze_function(function: Function, target: ChipTarget, multibuffer: bool = False) -> MemoryReport:
    return with_vendor_estimate(plan_function(function, target, multibuffer), target, multibuffer)
