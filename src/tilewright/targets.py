"""What each target is, as data. Passes read these records and never test a target's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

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
    has_ptx: bool = False  # and all of NVIDIA's libdevice; elsewhere the front end translates both
    debugs: bool = False  # runs Python at run time: warnings, formatted text and breakpoints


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
    mispacks_short_integers: bool = False  # its assembler gets packed 16-bit arithmetic wrong
    options: tuple[str, ...] = ("num_warps", "num_stages", "enable_fp_fusion", "debug")


@dataclass(frozen=True)
class MatrixUnit:
    """A core of its own that multiplies matrices. It meets the vector core in global memory."""

    staging: str  # the space that operands are loaded into
    left: str
    right: str
    accumulator: str
    types: Mapping[str, str]  # the accumulator's type for each operand type
    box: int = 16  # extents are padded to multiples of this, and rows to the target's alignment
    max_extent: int = 4095


@dataclass(frozen=True, kw_only=True)
class ChipTarget(Target):
    """A core whose tiles live in on-chip memory that the compiler plans."""

    alignment: int = 32
    planner: str  # "module:function" that lowers a function and plans its memory
    vector_space: str  # where tiles live, but for the matrix unit's
    # The types that each vector instruction takes. What is not listed becomes a scalar loop.
    vector_ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    conversions: tuple[tuple[str, str], ...] = ()  # of the vector unit: (from, to)
    vector_bytes: int = 256  # that one instruction handles at a time
    spreads_columns: bool = False  # arithmetic with a column first spreads it into a block for each row
    matrix: MatrixUnit | None = None
    vendor_model: str = ""  # "module:function" that estimates what the vendor's compiler needs
    whole_pieces: bool = False  # a transfer cannot be partial, so an axis is only split by its divisors
    arch: str = ""


_FLOATS = ("fp32", "fp16")
_NUMBERS = (*_FLOATS, "i32")
_ASCEND_A2 = ChipTarget(
    name="ascend_npu",
    backend="tilewright.backends.ascend.backend:AscendBackend",
    description="Ascend A2 and A3 (910B, 910C), as PTO-ISA C++",
    arch="A2A3",
    max_grid=(65535, 1, 1),
    memory={"UB": 192 << 10, "L1": 512 << 10, "L0A": 64 << 10, "L0B": 64 << 10, "L0C": 128 << 10},
    vector_space="UB",
    planner="tilewright.backends.ascend.pipeline:plan",
    spreads_columns=True,
    vector_ops={
        **dict.fromkeys(("add", "sub", "mul", "max", "min"), _NUMBERS),
        **dict.fromkeys(("div", "exp", "log", "sqrt", "abs", "compare", "expand"), _FLOATS),
        **dict.fromkeys(("and", "or", "shl", "shr", "arange"), ("i32",)),
        "select": (*_NUMBERS, "bf16", "i16", "u16", "u32"),
        "reduce_rows": ("fp32", "i32"),
        "reduce_columns": ("fp32",),
    },
    conversions=(
        *(pair for t in ("fp16", "bf16", "i32", "i16") for pair in (("fp32", t), (t, "fp32"))),
        *(pair for t in ("i8", "u8") for pair in (("fp16", t), (t, "fp16"))),
        ("i32", "i64"),
        ("i64", "fp32"),
    ),
    matrix=MatrixUnit(
        "L1", "L0A", "L0B", "L0C", {"fp32": "fp32", "fp16": "fp32", "bf16": "fp32", "i8": "i32"}
    ),
    vendor_model="tilewright.backends.ascend.estimate:estimate",
)
_ASCEND_A5 = replace(
    _ASCEND_A2,
    name="ascend_a5",
    description="Ascend A5 (950), as PTO-ISA C++",
    arch="A5",
    spreads_columns=False,
    memory={**_ASCEND_A2.memory, "UB": 256 << 10, "L0C": 256 << 10},
    vector_ops={**_ASCEND_A2.vector_ops, "compare": _NUMBERS},
)

_AIE_NPU2 = ChipTarget(
    name="amd_aie",
    backend="tilewright.backends.aie.backend:AieBackend",
    description="AMD XDNA 2 (npu2), as an object-FIFO design and C++",
    arch="npu2",
    memory={"core": 64 << 10},
    vector_space="core",
    planner="tilewright.backends.aie.core:plan_core",
    whole_pieces=True,
)
_AIE_NPU1 = replace(
    _AIE_NPU2,
    name="amd_aie_npu1",
    description="AMD XDNA (npu1), as an object-FIFO design and C++",
    arch="npu1",
)

_RECORDS = (
    Target(
        "cpu_sim",
        "tilewright.backends.interpreter:InterpreterBackend",
        "the checking interpreter",
        debugs=True,
    ),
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
        has_ptx=True,
        mispacks_short_integers=True,
        options=(
            *GpuTarget.options,
            *("num_ctas", "maxnreg", "launch_cooperative_grid", "launch_pdl", "enable_reflect_ftz"),
            *("ptx_version", "ptx_options", "sanitize_overflow", "max_num_imprecise_acc_default"),
        ),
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
    _ASCEND_A2,
    _ASCEND_A5,
    _AIE_NPU2,
    _AIE_NPU1,
)

TARGETS: dict[str, Target] = {target.name: target for target in _RECORDS}
