"""What torch knows about this machine's GPUs."""

from __future__ import annotations

import functools
import importlib.util
from dataclasses import dataclass

from tilewright.targets import GpuTarget

RESERVED_SHARED_BYTES = 1 << 10  # by the driver, for each program


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    arch: str  # "sm_90", "gfx950"
    warp_size: int
    compute_units: int
    shared_bytes: int  # the most that one program can have


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def find_gpu(target: GpuTarget, device: str = "cuda") -> Gpu | None:
    """The GPU of this name, or the current one for "cuda", if `target` can run on it."""
    if target.triton_backend is None or not is_installed("torch"):
        return None
    import torch

    if not torch.cuda.is_available() or target.triton_backend != ("hip" if torch.version.hip else "cuda"):
        return None
    _, _, index = device.partition(":")
    return _describe(int(index) if index else torch.cuda.current_device())


@functools.cache
def _describe(index: int) -> Gpu:
    import torch

    found = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch, shared_bytes = found.gcnArchName.partition(":")[0], found.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{found.major}{found.minor}", found.shared_memory_per_block_optin
    return Gpu(index, found.name, arch, found.warp_size, found.multi_processor_count, shared_bytes)
