"""Estimates the Unified Buffer that Triton-Ascend's compiler needs for a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.ascend.vendor_steps import vendor_steps
from tilewright.ir import Function
from tilewright.onchip.liveness import Liveness
from tilewright.onchip.plan import describe_storage
from tilewright.onchip.report import BufferReport, VendorEstimate, live_at_peak
from tilewright.targets import ChipTarget


def estimate(function: Function, target: ChipTarget, multibuffer: bool) -> VendorEstimate:
    """On overflow the compiler tries again without code motion, and then single-buffered as well."""
    capacity = target.memory[target.vector_space]
    doubles = multibuffer and not any(op.name == "dot" for op in function.walk())
    at_peak = tuple(_live_at_peak(_liveness(function, target, code_motion=True), doubles))
    if (need := _total(at_peak)) <= capacity:
        return VendorEstimate(need, True, (), at_peak)
    retry = _liveness(function, target, code_motion=False)
    if (fits := _total(_live_at_peak(retry, doubles)) <= capacity) or not multibuffer:
        return VendorEstimate(need, fits, ("code-motion",), at_peak)
    fits = _total(_live_at_peak(retry, False)) <= capacity
    return VendorEstimate(need, fits, ("code-motion", "auto-multi-buffer"), at_peak)


def _liveness(function: Function, target: ChipTarget, code_motion: bool) -> Liveness:
    liveness = Liveness(vendor_steps(function, target, code_motion))
    liveness.coalesce()
    return liveness


def _total(buffers: Sequence[BufferReport]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _live_at_peak(liveness: Liveness, doubles: bool) -> list[BufferReport]:
    for storage, life in liveness.lives.items():
        is_doubled = doubles and life.moved_by and any(loop.op.name == "for" for loop in life.loops)
        storage.copies = 2 if is_doubled else 1
    return live_at_peak([describe_storage(storage, life) for storage, life in liveness.lives.items()])
