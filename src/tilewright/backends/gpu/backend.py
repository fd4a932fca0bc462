"""The back end behind the GPU targets."""

from __future__ import annotations

from tilewright.backends.base import Availability, Backend, Executable, Options
from tilewright.backends.gpu.devices import find_gpu, is_installed
from tilewright.backends.gpu.executable import GpuExecutable
from tilewright.backends.gpu.roundings import has_rounded_ops
from tilewright.ir import Function
from tilewright.targets import GpuTarget


class GpuBackend(Backend):
    target: GpuTarget

    def compile(self, function: Function, options: Options) -> Executable:
        if not self.target.has_ptx and has_rounded_ops(function):  # nothing finer keeps them apart there
            options = {**options, "enable_fp_fusion": False}
        return GpuExecutable(function, self.target, options)

    def availability(self) -> Availability:
        target = self.target
        if target.triton_backend is None:
            return Availability("source only", target.verified, "the vendor's Triton, to build the source")
        if not is_installed("triton") or not is_installed("torch"):
            return Availability("source only", target.verified, "pip install triton")
        if gpu := find_gpu(target):
            return Availability("hardware", f"{gpu.name} ({gpu.arch}); {target.verified}")
        detail = f"compiles for {target.arch} here; {target.verified}"
        return Availability("source only", detail, "a GPU, and a torch built for it")

    def compute_units(self, device: str) -> int:
        gpu = find_gpu(self.target, device)
        return gpu.compute_units if gpu else 1
