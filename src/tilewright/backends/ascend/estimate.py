"""Estimates the Unified Buffer that Triton-Ascend's compiler needs for a kernel."""

from __future__ import annotations

from tilewright.backends.ascend.vendor_steps import vendor_steps
from tilewright.ir import Function
from tilewright.onchip.liveness import Liveness
from tilewright.onchip.plan import describe_storage
from tilewright.onchip.report import BufferReport, VendorEstimate, live_at_peak
from tilewright.targets import ChipTarget


def estimate(function: Function, target: ChipTarget, multibuffer: bool) -> VendorEstimate:
    """On overflow the compiler tries again without code motion, which saves little, then single-buffered."""
    capacity, at_peak = target.memory[target.vector_space], _live_at_peak(function, target, multibuffer)
    need = sum(buffer.bytes for buffer in at_peak)
    if need <= capacity:
        return VendorEstimate(need, True, (), tuple(at_peak))
    if not multibuffer:
        return VendorEstimate(need, False, ("code-motion",), tuple(at_peak))
    single = sum(buffer.bytes for buffer in _live_at_peak(function, target, False))
    return VendorEstimate(need, single <= capacity, ("code-motion", "auto-multi-buffer"), tuple(at_peak))


def _live_at_peak(function: Function, target: ChipTarget, multibuffer: bool) -> list[BufferReport]:
    liveness = Liveness(vendor_steps(function, target))
    liveness.coalesce()
    for storage, life in liveness.lives.items():
        if multibuffer and life.moved_by and any(loop.op.name == "for" for loop in life.loops):
            storage.copies = 2
    return live_at_peak([describe_storage(storage, life) for storage, life in liveness.lives.items()])
