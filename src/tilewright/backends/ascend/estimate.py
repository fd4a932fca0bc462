"""Estimates the Unified Buffer that Triton-Ascend's compiler needs for a kernel."""

from __future__ import annotations

from tilewright.backends.ascend.vendor_steps import vendor_steps
from tilewright.ir import Function
from tilewright.onchip.liveness import Liveness
from tilewright.onchip.plan import describe_storage
from tilewright.onchip.report import BufferReport, VendorEstimate, live_at_peak
from tilewright.targets import ChipTarget


def estimate(function: Function, target: ChipTarget, multibuffer: bool) -> VendorEstimate:
    """On overflow the compiler tries again without code motion, and then single-buffered as well."""
    capacity, at_peak = target.memory[target.vector_space], _live_at_peak(function, target, True, multibuffer)
    need = last = sum(buffer.bytes for buffer in at_peak)
    turned_off: tuple[str, ...] = ()
    for feature, doubles in [("code-motion", multibuffer), *[("auto-multi-buffer", False)] * multibuffer]:
        if last > capacity:
            last = sum(buffer.bytes for buffer in _live_at_peak(function, target, False, doubles))
            turned_off += (feature,)
    return VendorEstimate(need, last <= capacity, turned_off, tuple(at_peak))


def _live_at_peak(
    function: Function, target: ChipTarget, code_motion: bool, multibuffer: bool
) -> list[BufferReport]:
    liveness = Liveness(vendor_steps(function, target, code_motion))
    liveness.coalesce()
    is_mixed = any(op.name == "dot" for op in function.walk())
    for storage, life in liveness.lives.items():
        if (
            multibuffer
            and not is_mixed
            and life.moved_by
            and any(loop.op.name == "for" for loop in life.loops)
        ):
            storage.copies = 2
    return live_at_peak([describe_storage(storage, life) for storage, life in liveness.lives.items()])
