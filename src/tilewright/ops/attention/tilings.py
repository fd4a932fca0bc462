"""Tile sizes and launch settings for each kind of device."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.backends import get_target
from tilewright.ir import ScalarType
from tilewright.runtime import context
from tilewright.runtime.sizes import next_power_of_2
from tilewright.targets import GpuTarget

_SMALLEST_TILE, _GROUP_ROWS = 16, 64  # that a GPU's matrix units take: from a warp, and from a group of them
_SEGMENT_KEYS, _SEGMENT_LANES = 2048, 32 << 10  # and the room for segments' results, for each compute unit


@dataclass(frozen=True)
class Tiling:
    """How one kind of rows, decode or prefill, is worked through."""

    rows: int
    keys: int  # in one block
    programs: int  # for each compute unit
    overhead: int  # what it costs to start and end an item, in the plan's units
    margin: int  # the fewest units worth a partial result
    peel: bool  # whether blocks that every row sees whole skip the mask
    # How many rows, and how many partials of each, are merged at once. A second pair is for many rows.
    merge: tuple[tuple[int, int], ...]
    warps: int = 4
    stages: int = 3
    specialized: bool = False  # whether it is sized for a warp-specialised kernel
    unit: int = 0  # the keys in which the plan counts, if they are not a block's
    segments: int = 0  # for each compute unit, how many there may be if each is to be a share
    slot_rows: int = 0  # of a partial result, if fewer than a tile's are ever live
    paired: bool = False  # whether FP8 values are read two at a time
    # A plan is made before its caches are known. These run the same plan on aligned FP8 caches, and on any others
    # that the tiling was not sized for.
    for_fp8: Tiling | None = None
    for_any: Tiling | None = None

    @property
    def unit_keys(self) -> int:
        return self.unit or self.keys

    @property
    def shares(self) -> int:
        """For each compute unit."""
        return max(self.programs, self.segments)

    def suited(self, is_fp8: bool, is_regular: bool) -> Tiling:
        """Regular arrays have aligned, contiguous rows, and values in the keys if the keys are long."""
        if is_regular and not is_fp8:
            return self
        return (self.for_fp8 if is_regular else None) or self.for_any or self


@dataclass(frozen=True)
class Tilings:
    decode: Tiling
    prefill: Tiling
    most_decode_rows: int  # a request with more rows than this is prefill
    merge_programs: int  # for each compute unit
    small_item: int = 8  # prefill is left uncut if a share holds this many of its dearest item
    spread: int = 1  # as how many the plan counts each KV head, whose programs then read its keys together


def tilings_for(
    device: str, group: int, k_size: int, v_size: int, dtype: ScalarType, is_invariant: bool
) -> Tilings:
    tilings = _fastest(device, group, k_size, v_size, dtype)
    if not is_invariant:
        return tilings
    if device == "cpu":  # a taller tile's product would take a short cut when few of its rows are live
        tilings = replace(tilings, prefill=replace(tilings.decode, rows=8), most_decode_rows=8)
    return invariant(tilings, v_size)


def invariant(tilings: Tilings, v_size: int) -> Tilings:
    """One kernel takes every row, a segment at a time, so that a row's sums always have one order."""
    merge = ((1, 16), (4, 4)) if v_size <= 256 else ((1, 8), (4, 2))
    prefill = replace(tilings.prefill, unit=_SEGMENT_KEYS, overhead=0, margin=1, segments=1, merge=merge)
    rows = min(next_power_of_2(tilings.most_decode_rows), prefill.rows)
    decode = replace(prefill, slot_rows=rows, segments=min(max(_SEGMENT_LANES // (rows * v_size), 2), 16))
    if (
        decode.specialized and decode.rows > _GROUP_ROWS >= rows
    ):  # each group of warps does the same by itself
        decode = replace(decode, rows=_GROUP_ROWS, warps=4, stages=3, for_any=decode)
    return replace(tilings, decode=decode, prefill=prefill, most_decode_rows=rows, small_item=0)


def _fastest(device: str, group: int, k_size: int, v_size: int, dtype: ScalarType) -> Tilings:
    target = get_target(context.choose_target(device))
    if not isinstance(target, GpuTarget):
        return _for_cpu(group)
    from tilewright.backends.gpu.choice import why_never_specialized
    from tilewright.backends.gpu.devices import find_gpu

    gpu = find_gpu(target, device)
    main = v_size if k_size > max(v_size, 256) else 0
    sizes = (main and next_power_of_2(main)) + next_power_of_2(k_size - main), next_power_of_2(v_size)
    plain = for_gpu(group, *sizes, dtype.itemsize, gpu.shared_bytes if gpu else 64 << 10)
    if gpu and not why_never_specialized(gpu.arch) and dtype.itemsize == 2:
        return for_hopper(plain, group, k_size, v_size)
    return plain


def for_hopper(plain: Tilings, group: int, k_size: int, v_size: int) -> Tilings:
    if (k_size, v_size) == (576, 512):
        return _for_latent_attention(plain, group)
    if max(k_size, v_size) > 256:
        return plain
    keys = 128 if max(k_size, v_size) <= 128 else 64
    prefill = replace(plain.prefill, rows=128, keys=keys, overhead=2, margin=2, stages=2, specialized=True)
    return replace(plain, prefill=replace(prefill, programs=1, warps=8))


def _for_latent_attention(plain: Tilings, group: int) -> Tilings:
    """The queries and two blocks of keys fill shared memory."""
    modest = replace(plain.prefill, rows=_GROUP_ROWS, keys=32, stages=2, warps=8)
    both = replace(modest, keys=64, programs=1, overhead=4, margin=3, specialized=True, for_any=modest)
    spread = group // both.rows if group % both.rows == 0 else 1
    return Tilings(both, both, max(both.rows, group // spread), 2 * plain.merge_programs, spread=spread)


def _for_cpu(group: int) -> Tilings:
    decode = Tiling(min(group, 16), 64, programs=2, overhead=1, margin=2, peel=True, merge=((1, 2),))
    prefill = Tiling(96, 64, programs=2, overhead=1, margin=4, peel=True, merge=((16, 2),))
    return Tilings(decode, prefill, most_decode_rows=max(group, 4 * decode.rows), merge_programs=1)


def for_gpu(group: int, k_size: int, v_size: int, itemsize: int, shared_bytes: int) -> Tilings:
    """Takes padded head sizes. The settings for 16-bit heads of 128 were tuned on an H200."""
    rows = min(max(next_power_of_2(group), _SMALLEST_TILE), 128 // itemsize)
    decode = Tiling(rows, 64, programs=2, overhead=2, margin=2, peel=False, merge=((1, 64), (4, 8)))
    prefill = Tiling(128, 64, programs=1, overhead=4, margin=3, peel=True, merge=((4, 8), (32, 1)), warps=8)
    large = max(k_size, v_size) > 128
    if itemsize == 4:  # each product is three, on operands split in two
        decode = replace(decode, keys=32, stages=2)
        prefill = replace(prefill, rows=32 if large else 64, keys=32, warps=4, stages=2)
    elif max(k_size, v_size) <= 64:  # a block takes a third as long as a merge
        decode = replace(decode, margin=3, stages=4)
    elif large:
        prefill = replace(prefill, stages=2)
    if large:
        decode = replace(decode, merge=((1, 32), (4, 8)))
    if v_size > 256:  # the sums of 64 rows fill eight warps' registers
        merge = ((1, 16), (4, 4))
        decode = replace(decode, keys=32, stages=2, warps=8 if rows > _SMALLEST_TILE else 4, merge=merge)
        prefill = replace(prefill, rows=min(prefill.rows, 64), keys=32, warps=8, merge=merge)
    decode, prefill = (_fitted(t, k_size, v_size, itemsize, shared_bytes) for t in (decode, prefill))
    if decode.keys == 64 and decode.rows == _SMALLEST_TILE and not large:  # FP8 gets blocks of as many bytes
        decode = replace(decode, for_fp8=replace(decode, keys=128, peel=True, paired=v_size >= 32))
    return Tilings(decode, prefill, most_decode_rows=max(rows, group), merge_programs=4)


def _fitted(tiling: Tiling, k_size: int, v_size: int, itemsize: int, shared_bytes: int) -> Tiling:
    """Shrinks until a cautious estimate of its shared memory fits."""
    copies_of_q = 2 if itemsize == 4 else 1
    needed = itemsize * (tiling.stages * tiling.keys * (k_size + v_size) + copies_of_q * tiling.rows * k_size)
    if needed <= shared_bytes or max(tiling.rows, tiling.keys) == _SMALLEST_TILE:
        return replace(tiling, programs=max(1, min(tiling.programs, shared_bytes * 5 // (4 * needed))))
    if tiling.stages > 2:
        tiling = replace(tiling, stages=tiling.stages - 1)
    elif tiling.rows > 2 * tiling.keys or tiling.keys == _SMALLEST_TILE:
        tiling = replace(tiling, rows=tiling.rows // 2, warps=4)
    else:
        tiling = replace(tiling, keys=tiling.keys // 2)
    return _fitted(tiling, k_size, v_size, itemsize, shared_bytes)
