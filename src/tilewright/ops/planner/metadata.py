"""The work and reduce maps of persistent attention kernels, in the layout of AITER's planner."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends import get_target
from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.arrays import Layout, integer
from tilewright.ops.planner import kernels
from tilewright.ops.planner.batches import count_requests, read_batch
from tilewright.runtime import context

_INPUTS = ("seqlens_qo_indptr", "pages_kv_indptr", "context_lens")
_OUTPUTS = ("work_indptr", "work_info", "reduce_indptr", "reduce_final_map", "reduce_partial_map")
_NAMES = _INPUTS + _OUTPUTS
_ITEM_FIELDS = 8
_MOST_HEADS = 2**15 - 1  # two head numbers share one int32


def get_ps_metadata_info_v1(
    batch_size: int,
    num_head_k: int,
    max_qlen: int,
    qlen_granularity: int = 256,
    num_cus: int | None = None,
    framework: str = "torch",
    total_qlen: int | None = None,
) -> tuple[tuple[Any, Any], ...]:
    """The shape and dtype of each of the six buffers that `get_ps_metadata_v1` takes, in its order.

    `num_cus` defaults to the GPU's count if `framework` is "torch" and there is one, else to the CPU's.
    `total_qlen`, the most queries of a whole batch, makes the buffers smaller for a ragged one.
    """
    if framework not in ("torch", "numpy"):
        raise ValueError(f"framework must be 'torch' or 'numpy', not {framework!r}")
    library: Any = __import__(framework)
    batch, heads = integer("batch_size", batch_size, 0), integer("num_head_k", num_head_k)
    tiles_each = -(-integer("max_qlen", max_qlen, 0) // integer("qlen_granularity", qlen_granularity))
    if num_cus is None:
        usual = "cuda" if framework == "torch" and library.cuda.is_available() else "cpu"
        num_cus = arrays.compute_units(get_target(context.choose_target(usual)).device)
    units = integer("num_cus", num_cus)
    cuts = units // math.gcd(heads, units) - 1
    tiles, pieces, partials = (n * tiles_each for n in (batch, batch + cuts, min(batch + cuts, 2 * cuts)))
    if total_qlen is not None and tiles_each:
        tiles = min(tiles, batch + max(integer("total_qlen", total_qlen, 0) - batch, 0) // qlen_granularity)
        pieces = partials = tiles + cuts
    partials = max(partials, tiles + cuts) if tiles_each else 0  # with need_lse, every piece is one
    shapes = (units + 1, (pieces * heads, _ITEM_FIELDS), tiles + 1, (tiles, 2), partials)
    return (2, library.uint64), *((shape, library.int32) for shape in shapes)


def get_ps_metadata_v1(
    seqlens_qo_indptr: Any,
    pages_kv_indptr: Any,
    context_lens: Any,
    gqa_ratio: int,
    num_heads_k: int,
    work_metadata_ptrs: Any,
    work_indptr: Any,
    work_info: Any,
    reduce_indptr: Any,
    reduce_final_map: Any,
    reduce_partial_map: Any,
    qhead_granularity: int = 1,
    qlen_granularity: int = 256,
    kvlen_granularity: int = 16,
    block_size: int = 16,
    is_causal: bool = True,
    need_lse: bool = False,
    num_cus: int | None = None,
    validate: bool = False,
) -> None:
    """Fills the five int32 buffers with a plan that gives every compute unit an equal share of the keys.

    It runs where the outputs are, and never waits for a GPU unless `validate` asks it to check data there.
    `work_metadata_ptrs` is left as it is. With `need_lse`, a tile that is not split is reduced too.
    """
    inputs = (seqlens_qo_indptr, pages_kv_indptr, context_lens)
    outputs = (work_indptr, work_info, reduce_indptr, reduce_final_map, reduce_partial_map)
    layouts = tuple(map(arrays.layout_of, _NAMES, inputs + outputs))
    device = layouts[-1].device
    sizes = _check_sizes(
        layouts,
        arrays.compute_units(device) if num_cus is None else num_cus,
        *(gqa_ratio, num_heads_k, qhead_granularity, qlen_granularity, kvlen_granularity, block_size),
        bool(need_lse),
    )
    _check_apart(inputs + outputs, layouts)
    if qhead_granularity != gqa_ratio:
        warnings.warn(
            f"qhead_granularity is {qhead_granularity} but gqa_ratio is {gqa_ratio}, so the plan's "
            f"head ranges span {num_heads_k * qhead_granularity} query heads, not {num_heads_k * gqa_ratio}",
            stacklevel=2,
        )
    on_host = layouts[0].device == "cpu"
    if (on_host or validate) and not arrays.is_recording():
        found = read_batch(_INPUTS, inputs, sizes.page_size)
        if (tiles := int((-(-np.diff(found[0]) // sizes.tile_tokens)).sum())) > sizes.capacity:
            raise ValueError(
                f"the batch has {tiles} query tiles, but the buffers hold {sizes.capacity}; "
                "give get_ps_metadata_info_v1 the true batch_size and max_qlen"
            )
    if on_host and device != "cpu":
        inputs = _upload(inputs, device)

    width = max(sizes.capacity + 1, sizes.requests, kernels.TOTALS)
    table = arrays.empty((kernels.TABLE_ROWS, width), types.i64, device)
    kernels.number_pieces[(1,)](
        table, *inputs, width, sizes.capacity, sizes.requests, sizes.shares, sizes.tile_tokens,
        sizes.unit_keys, sizes.page_size, 1 if is_causal else 0, 0 if need_lse else 1, 512, num_warps=16,
    )  # fmt: skip
    kernels.write_metadata[(sizes.units,)](
        table, *outputs, width, *sizes.lengths, sizes.shares, sizes.cluster_heads, sizes.head_width,
        sizes.tile_tokens, sizes.unit_keys, sizes.unit_keys // sizes.page_size, 1 if need_lse else 0, 32,
    )  # fmt: skip


class _Sizes(NamedTuple):
    requests: int
    capacity: int  # the most tiles whose plan is sure to fit the buffers
    lengths: tuple[int, ...]  # in elements, of the outputs after work_indptr
    units: int
    shares: int  # compute units in one cluster
    cluster_heads: int
    head_width: int
    tile_tokens: int
    unit_keys: int
    page_size: int


@functools.lru_cache(maxsize=256, typed=True)
def _check_sizes(
    layouts: tuple[Layout, ...],
    num_cus: int,
    gqa_ratio: int,
    num_heads_k: int,
    qhead_granularity: int,
    qlen_granularity: int,
    kvlen_granularity: int,
    block_size: int,
    need_lse: bool,
) -> _Sizes:
    integer("gqa_ratio", gqa_ratio)
    units, heads = integer("num_cus", num_cus), integer("num_heads_k", num_heads_k)
    head_width = integer("qhead_granularity", qhead_granularity)
    tile_tokens, page_size = integer("qlen_granularity", qlen_granularity), integer("block_size", block_size)
    unit_keys = integer("kvlen_granularity", kvlen_granularity)
    if unit_keys & (unit_keys - 1):
        raise ValueError(f"kvlen_granularity must be a power of two, not {unit_keys}")
    if unit_keys % page_size:
        raise ValueError(f"block_size ({page_size}) must divide kvlen_granularity ({unit_keys})")
    if heads * head_width > _MOST_HEADS:
        raise ValueError(
            f"num_heads_k * qhead_granularity is {heads * head_width}; the most is {_MOST_HEADS}"
        )

    requests, outputs = count_requests(_INPUTS, layouts[:3]), dict(zip(_OUTPUTS, layouts[3:]))
    arrays.one_device(**outputs)
    if arrays.one_device(**dict(zip(_INPUTS, layouts))) != "cpu":
        arrays.one_device(**dict(zip(_NAMES, layouts)))
    for (name, layout), row in zip(outputs.items(), [(), (_ITEM_FIELDS,), (), (2,), ()]):
        if layout.dtype is not types.i32:
            raise TypeError(f"{name} must be int32, not {layout.dtype.long_name}")
        if not layout.shape or layout.shape[1:] != row or not layout.is_contiguous:
            raise ValueError(
                f"{name} must be contiguous and of shape [{', '.join(map(str, ('n', *row)))}], "
                f"but its shape is {layout.shape} and its strides {layout.strides}"
            )
    rows = {name: layout.shape[0] for name, layout in outputs.items()}
    if rows["work_indptr"] != units + 1:
        raise ValueError(
            f"work_indptr has {rows['work_indptr']} entries, but {units} compute units need {units + 1}; "
            "give num_cus the same value here and in get_ps_metadata_info_v1"
        )
    clusters = math.gcd(heads, units)
    capacity = _tile_capacity(rows, requests, heads, units // clusters - 1, need_lse)
    lengths = tuple(math.prod(layout.shape) for layout in layouts[4:])
    return _Sizes(
        requests, capacity, lengths, units, units // clusters, heads // clusters, head_width, tile_tokens,
        unit_keys, page_size,
    )  # fmt: skip


def _tile_capacity(rows: dict[str, int], requests: int, heads: int, cuts: int, need_lse: bool) -> int:
    """Each cut between two shares adds at most one piece and two partials."""
    if rows["reduce_indptr"] == 1 and not any(rows[name] for name in ("work_info", *_OUTPUTS[3:])):
        return 0  # as sized for max_qlen=0
    partials = rows["reduce_partial_map"]
    holds = {
        "work_info": rows["work_info"] // heads - cuts,
        "reduce_indptr": rows["reduce_indptr"] - 1,
        "reduce_final_map": rows["reduce_final_map"],
        "reduce_partial_map": partials - cuts if need_lse or partials < 2 * cuts else types.i32.highest,
    }
    for name, tiles in holds.items():
        if tiles < requests:
            raise ValueError(
                f"{name} is too short: its {rows[name]} rows cannot hold a plan for {requests} requests; "
                "size it with get_ps_metadata_info_v1"
            )
    return min(holds.values())


def _check_apart(given: tuple[Any, ...], layouts: tuple[Layout, ...]) -> None:
    """All are contiguous, so in order of address each must start past the outputs before it."""
    last_output, last_any = (0, ""), (0, "")
    for start, k in sorted(zip(map(arrays.address_of, given), range(len(given)))):
        layout, is_output = layouts[k], k >= len(_INPUTS)
        if not layout.footprint or layout.device != layouts[-1].device:
            continue
        end, other = last_any if is_output else last_output
        if start < end:
            raise ValueError(f"{_NAMES[k]} overlaps {other}")
        last_any = max(last_any, (start + layout.footprint.high, _NAMES[k]))
        if is_output:
            arrays.check_output(_NAMES[k], given[k], layout)
            last_output = last_any


def _upload(inputs: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    """One copy, from memory of our own, so that the caller may reuse theirs at once."""
    import torch

    if arrays.is_recording() or torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"a graph or a workload would not see new lengths on the host; put the inputs on {device}"
        )
    packed = torch.from_numpy(np.concatenate([arrays.to_host(x) for x in inputs], dtype=np.int64))
    return packed.to(device, non_blocking=True).split([len(x) for x in inputs])
