"""Runs a plan: on native threads, on GPU streams, or one launch after another."""

from __future__ import annotations

from tilewright.workloads.executors.base import Executor
from tilewright.workloads.plan import BatchPlan


def executor_for(plan: BatchPlan) -> Executor:
    if plan.backend.target.device == "cuda":
        from tilewright.workloads.executors.gpu import GpuExecutor

        return GpuExecutor(plan)
    from tilewright.backends.cpu import CpuBackend
    from tilewright.workloads.executors.native import NativeExecutor
    from tilewright.workloads.executors.serial import SerialExecutor

    return NativeExecutor(plan) if isinstance(plan.backend, CpuBackend) else SerialExecutor(plan)
