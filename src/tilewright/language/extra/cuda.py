"""NVIDIA's extras."""

from tilewright.ir import types
from tilewright.language.context import builder, setting
from tilewright.language.extra import libdevice
from tilewright.language.ptx import inline_asm_elementwise
from tilewright.language.tensor import Tensor

__all__ = [
    "gdc_launch_dependents",
    "gdc_wait",
    "globaltimer",
    "libdevice",
    "num_threads",
    "num_warps",
    "smid",
]


def gdc_wait() -> None:
    """Waits until the launch before this one has ended. With `launch_pdl=True` on sm_90, it may not have."""
    _if_launches_overlap("launch.wait")


def gdc_launch_dependents() -> None:
    """Lets the next launch start, if that has `launch_pdl=True`, once every program has come here."""
    _if_launches_overlap("launch.dependents")


def _if_launches_overlap(name: str) -> None:
    if setting().has_ptx:
        builder().append(name, [])


def num_warps() -> int:
    """The launch's `num_warps`, on any target."""
    return int(setting().options.get("num_warps") or 4)


def num_threads() -> int:
    """The threads of `num_warps` warps, which have 32 each off a GPU."""
    return num_warps() * int(getattr(setting().target, "warp_size", 32))


def smid() -> Tensor:
    """The multiprocessor that runs this program. Only on NVIDIA's GPUs."""
    return inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], types.i32, is_pure=True, pack=1)


def globaltimer() -> Tensor:
    """A clock in nanoseconds. Only on NVIDIA's GPUs."""
    return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], types.i64, is_pure=False, pack=1)
