"""What each target is, as data. Passes read these records and never test a target's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # "module:Class", imported on first use
    description: str
    device: str = "cpu"  # where its arguments live: "cpu" or "cuda"
    max_grid: tuple[int, int, int] = (_INT32_MAX,) * 3  # of one hardware launch; larger grids are folded
    memory: Mapping[str, int] = field(default_factory=dict)  # bytes in each on-chip space
    alignment: int = 64  # of an on-chip buffer, in bytes


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    backend: str = "tilewright.backends.gpu.backend:GpuBackend"
    device: str = "cuda"
    verified: str  # how far it has been tried
    triton_backend: str | None = None  # None where only the vendor's own Triton builds the source
    arch: str = ""  # what to compile for where there is no GPU
    warp_size: int = 64
    max_threads: int = 1024  # in one program
    has_tf32: bool = False
    options: tuple[str, ...] = ("num_warps", "num_stages", "enable_fp_fusion", "debug")


_RECORDS = (
    Target("cpu_sim", "tilewright.backends.interpreter:InterpreterBackend", "the checking interpreter"),
    Target("cpu", "tilewright.backends.cpu:CpuBackend", "generated C, with SIMD and threads"),
    GpuTarget(
        name="cuda",
        description="NVIDIA GPUs, through generated Triton",
        verified="tested on sm_90",
        triton_backend="cuda",
        arch="sm_90",
        max_grid=(_INT32_MAX, 65535, 65535),
        warp_size=32,
        has_tf32=True,
        options=(*GpuTarget.options, "num_ctas", "maxnreg"),
    ),
    GpuTarget(
        name="rocm",
        description="AMD GPUs, through generated Triton",
        verified="compiled for gfx950, never run",
        triton_backend="hip",
        arch="gfx950",
        max_grid=(2**32 // 1024 - 1, 65535, 65535),  # HIP counts an axis's threads in 32 bits
        options=(*GpuTarget.options, "waves_per_eu", "matrix_instr_nonkdim", "kpack"),
    ),
    GpuTarget(
        name="metax",
        description="MetaX GPUs, as Triton source",
        verified="never built; the warp size and the grid limits are assumed",
        max_grid=(_INT32_MAX, 65535, 65535),
        max_threads=256,
    ),
)

TARGETS: dict[str, Target] = {target.name: target for target in _RECORDS}
