"""The kernels of LLM serving, written in the tile language. They take NumPy arrays or torch tensors."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

# Each module is imported when one of its names is first used.
_MODULES: dict[str, tuple[str, ...]] = {
    "pointwise": ("elementwise",),
    "activations": ("swiglu", "silu_and_mul"),
    "descriptors": ("Status", "StatusError", "SwiGLUDescriptor", "TensorDescriptor"),
    "norms": ("rms_norm", "add_rms_norm", "softmax"),
    "dense.linear": ("linear",),
    "dense.quantized": ("QuantizedWeight", "quantize"),
    "experts.moe": ("moe",),
    "rotary": ("rope",),
    "kv.writing": ("write_kv",),
    "kv.slots": ("alloc_extend", "alloc_decode", "OutOfPages"),
    "kv.allocator": ("PagedKVAllocator",),
    "planner.metadata": ("get_ps_metadata_info_v1", "get_ps_metadata_v1"),
    "attention.paged": ("PagedAttention", "paged_attention"),
    "attention.states": ("merge_states",),
    "attention.sharded": ("sharded_attention",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = [
    "OutOfPages", "PagedAttention", "PagedKVAllocator", "QuantizedWeight", "Status", "StatusError",
    "SwiGLUDescriptor", "TensorDescriptor", "add_rms_norm", "alloc_decode", "alloc_extend", "elementwise",
    "get_ps_metadata_info_v1", "get_ps_metadata_v1", "linear", "merge_states", "moe", "paged_attention", "quantize",
    "rms_norm", "rope", "sharded_attention", "silu_and_mul", "softmax", "swiglu", "write_kv",
]  # fmt: skip

if TYPE_CHECKING:  # what `__getattr__` gives, spelled out for editors
    from tilewright.ops.activations import silu_and_mul, swiglu
    from tilewright.ops.attention.paged import PagedAttention, paged_attention
    from tilewright.ops.attention.sharded import sharded_attention
    from tilewright.ops.attention.states import merge_states
    from tilewright.ops.dense.linear import linear
    from tilewright.ops.dense.quantized import QuantizedWeight, quantize
    from tilewright.ops.descriptors import Status, StatusError, SwiGLUDescriptor, TensorDescriptor
    from tilewright.ops.experts.moe import moe
    from tilewright.ops.kv.allocator import PagedKVAllocator
    from tilewright.ops.kv.slots import OutOfPages, alloc_decode, alloc_extend
    from tilewright.ops.kv.writing import write_kv
    from tilewright.ops.norms import add_rms_norm, rms_norm, softmax
    from tilewright.ops.planner.metadata import get_ps_metadata_info_v1, get_ps_metadata_v1
    from tilewright.ops.pointwise import elementwise
    from tilewright.ops.rotary import rope
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tilewright.ops' has no attribute '{name}'")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__


if sys.modules.get("torch"):
    importlib.import_module(f"{__name__}.torch_ops")
