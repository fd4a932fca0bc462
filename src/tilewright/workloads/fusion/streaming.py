"""Fits a fused kernel to a GPU's memory, if all that it does is to stream through large arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.runtime.sizes import next_power_of_2
from tilewright.workloads.batches import Batch

_LEAST_BYTES = 128 << 20  # stored; several times the cache, so that no reader would find much of them there
_WARP_BYTES = 32 * 16  # that one instruction moves
_FEWEST_WARPS, _MOST_WARPS = 4, 16


def fit_to_stream(batch: Batch) -> None:
    """Each thread takes one vector of each array, and its stores leave the cache first. The author's choices stay."""
    bound = batch.bound
    assert bound.function is not None
    programs = batch.count * math.prod(extent if isinstance(extent, int) else 1 for extent in bound.grid)
    if (tile_bytes := _stored_bytes(bound.function)) * programs >= _LEAST_BYTES:
        warps = min(max(next_power_of_2(tile_bytes // _WARP_BYTES), _FEWEST_WARPS), _MOST_WARPS)
        is_chosen = any(
            call.bound.options.get(name) for call in batch.calls for name in ("num_warps", "maxnreg")
        )
        options = bound.options if is_chosen else {**bound.options, "num_warps": warps}
        batch.bound = replace(bound, function=_with_streaming_stores(bound.function), options=options)


@functools.lru_cache(maxsize=1024)
def _stored_bytes(function: Function) -> int:
    """In its largest tile; or 0 for a kernel that does more. Among many warps, two reductions are slow."""
    is_busy = any(op.traits.loop or op.name in ("dot", "ptx") for op in function.walk())
    if is_busy or sum(op.traits.reduces or op.name == "scan" for op in function.walk()) > 1:
        return 0
    stored = (op.operands[1] for op in function.walk() if op.name == "store")
    return max((x.type.size * x.dtype.itemsize for x in stored), default=0)


@functools.lru_cache(maxsize=1024)
@as_pass
def _with_streaming_stores(b: Rewriter, op: Op, operands: list[Value]) -> Sequence[Value]:
    if op.name == "store" and "cache_modifier" not in op.attrs:
        op = replace(op, attrs={"eviction_policy": "evict_first", **op.attrs})
    return b.copy(op, operands)
