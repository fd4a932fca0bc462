"""Tile sizes and launch settings for each kind of device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.backends import get_target
from tilewright.ir import ScalarType
from tilewright.runtime import context
from tilewright.runtime.sizes import next_power_of_2
from tilewright.targets import GpuTarget


@dataclass(frozen=True)
class Tiling:
    """How one kind of rows, decode or prefill, is worked through."""

    rows: int
    keys: int  # in one block
    programs: int  # for each compute unit
    overhead: int  # what it costs to start and end an item, in blocks
    margin: int  # the fewest blocks worth a partial result
    peel: bool  # whether blocks that need no mask get a loop of their own
    merge: tuple[int, int]  # how many rows, and how many partials of each, are merged at once
    options: dict[str, Any] = field(default_factory=dict)
    settle: bool = False  # whether each block's product ends before the next begins, to save registers


@dataclass(frozen=True)
class Tilings:
    decode: Tiling
    prefill: Tiling
    most_decode_rows: int  # a request with more rows than this is prefill
    merge_programs: int  # for each compute unit


def tilings_for(device: str, group: int, k_size: int, v_size: int, dtype: ScalarType) -> Tilings:
    target = get_target(context.choose_target(device))
    if not isinstance(target, GpuTarget):
        return _for_cpu(group)
    from tilewright.backends.gpu.devices import find_gpu

    gpu = find_gpu(target, device)
    sizes = next_power_of_2(k_size), next_power_of_2(v_size)
    return for_gpu(group, *sizes, dtype.itemsize, gpu.shared_bytes if gpu else 64 << 10)


def _for_cpu(group: int) -> Tilings:
    decode = Tiling(min(group, 16), 64, programs=2, overhead=1, margin=2, peel=True, merge=(1, 2))
    prefill = Tiling(96, 64, programs=2, overhead=1, margin=4, peel=True, merge=(16, 2))
    return Tilings(decode, prefill, most_decode_rows=max(group, 24), merge_programs=1)


def for_gpu(group: int, k_size: int, v_size: int, itemsize: int, shared_bytes: int) -> Tilings:
    """Takes padded head sizes."""
    decode_rows = min(max(next_power_of_2(group), 16), 64 if itemsize == 2 else 32)
    decode = Tiling(
        decode_rows, 64, 2, overhead=2, margin=2, peel=False, merge=(1, 32), options=_launch(4, 3)
    )
    if itemsize == 4:  # each product is three, on operands split in two
        decode = replace(decode, keys=32, options=_launch(4, 2))
        rows, keys, options = 64 if max(k_size, v_size) <= 128 else 32, 32, _launch(4, 2)
    elif max(k_size, v_size) > 128:
        rows, keys, options = 128, 64, _launch(8, 2)
    else:
        rows, keys, options = 256, 64, _launch(16, 3)
    prefill = Tiling(
        rows, keys, 1, overhead=3, margin=3, peel=True, merge=(8, 2), options=options, settle=rows == 256
    )

    def fitted(tiling: Tiling) -> Tiling:
        def needed() -> int:
            blocks = tiling.options["num_stages"] * tiling.keys * (k_size + v_size)
            return itemsize * (blocks + tiling.rows * k_size * (2 if itemsize == 4 else 1))

        while needed() > shared_bytes and max(tiling.rows, tiling.keys) > 16:
            warps, stages = tiling.options["num_warps"], tiling.options["num_stages"]
            if stages > 2:
                tiling = replace(tiling, options=_launch(warps, stages - 1))
            elif tiling.rows > 2 * tiling.keys or tiling.keys == 16:
                tiling = replace(tiling, rows=tiling.rows // 2, options=_launch(max(warps // 2, 4), stages))
            else:
                tiling = replace(tiling, keys=tiling.keys // 2)
        return replace(tiling, programs=max(1, min(tiling.programs, shared_bytes * 5 // (4 * needed()))))

    return Tilings(fitted(decode), fitted(prefill), max(decode_rows, group), merge_programs=4)


def _launch(warps: int, stages: int) -> dict[str, Any]:
    return {"num_warps": warps, "num_stages": stages}
