"""Gives new tokens their KV slots, from a list of free pages that the caller keeps."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir import types
from tilewright.ops.arrays import (
    ArrayT,
    check_apart,
    check_indices,
    empty,
    holds_host_data,
    integer,
    is_recording,
    layout_of,
    one_device,
    to_host,
)
from tilewright.ops.kv import kernels
from tilewright.runtime.sizes import cdiv

# The requests that one program scans, and the slots that it writes.
_GROUP = {"cpu": 64, "cuda": 256}
_PIECE = {"cpu": 256, "cuda": 1024}
_DECODE_BLOCK = 256
LARGEST_PAGE = 1 << 28


class OutOfPages(Error, ValueError):
    """More pages are needed than are free. Nothing has changed."""


class Requests:
    """The checked vectors that describe a batch, the last of them being `last_loc`."""

    def __init__(self, **vectors: Any) -> None:
        self.vectors, self.arrays = vectors, tuple(vectors.values())
        layouts = {name: layout_of(name, x) for name, x in vectors.items()}
        self.first = next(iter(layouts.values()))
        self.batch = self.first.shape[0] if len(self.first.shape) == 1 else None
        self.steps = tuple(check_indices(name, layout, self.batch) for name, layout in layouts.items())
        self.device = one_device(**layouts)

    def __len__(self) -> int:
        return self.batch or 0


def extend_needs(prefix_lens: Any, seq_lens: Any, page_size: int) -> tuple[int, int]:
    """The tokens and the pages that host lengths ask for."""
    before, after = prefix_lens.astype(np.int64), seq_lens.astype(np.int64)
    if (wrong := np.flatnonzero((before < 0) | (after < before))).size:
        b = wrong[0]
        raise ValueError(
            f"request {b} cannot grow from {before[b]} tokens (prefix_lens) to {after[b]} (seq_lens)"
        )
    return int((after - before).sum()), int((-before // page_size - -after // page_size).sum())


def decode_needs(seq_lens: Any, page_size: int) -> int:
    if (wrong := np.flatnonzero(seq_lens < 0)).size:
        raise ValueError(f"seq_lens[{wrong[0]}] is {seq_lens[wrong[0]]}, which is negative")
    return int(np.count_nonzero((seq_lens > 0) & ((seq_lens - 1) % page_size == 0)))


def launch_extend(
    requests: Requests, free_pages: Any, out: Any, page_size: int, cursor: Any = None, owned: Any = None
) -> None:
    kind, batch = requests.device.partition(":")[0], len(requests)
    groups, sizes = cdiv(batch, _GROUP[kind]), (page_size, _GROUP[kind], _PIECE[kind])
    starts = empty((3 * groups + 1,), types.i32 if len(out) < 1 << 30 else types.i64, requests.device)
    batch_arguments = (requests.arrays, requests.steps, batch, starts)
    # A single group needs no scan. The empty launch still compiles it, ahead of the first large batch.
    kernels.scan_groups[(int(groups > 1 or cursor is not None),)](
        *batch_arguments, cursor, len(free_pages), *sizes
    )
    pieces, halvings = min(batch + len(out) // _PIECE[kind], len(out)), max(groups - 1, 0).bit_length()
    kernels.extend_slots[(pieces if batch else 0,)](
        *batch_arguments, halvings, free_pages, len(free_pages), owned, out, len(out), *sizes, num_warps=2
    )


def launch_decode(
    requests: Requests, free_pages: Any, out: Any, page_size: int, cursor: Any = None, owned: Any = None
) -> None:
    kernels.decode_slots[(1,)](
        requests.arrays,
        requests.steps,
        len(requests),
        free_pages,
        len(free_pages),
        cursor,
        owned,
        out,
        page_size,
        _DECODE_BLOCK,
    )


def _check_buffers(requests: Requests, free_pages: Any, out: Any) -> None:
    layouts = {
        "free_pages": layout_of("free_pages", free_pages),
        "out_indices": layout_of("out_indices", out),
    }
    one_device(seq_lens=requests.first, **layouts)
    for name, layout in layouts.items():
        if check_indices(name, layout) != 1:
            raise ValueError(f"{name} must be contiguous")
    check_apart("out_indices", out, requests.vectors | {"free_pages": free_pages})


def _check_room(tokens: int, pages: int, free_pages: Any, out: Any, page_size: int) -> None:
    if tokens > len(out):
        raise ValueError(f"out_indices has room for {len(out)} slots, but there are {tokens} new tokens")
    if pages > len(free_pages):
        raise OutOfPages(f"{pages} pages are needed, but free_pages has {len(free_pages)}")
    if pages:
        used, limit = to_host(free_pages[:pages]), layout_of("out_indices", out).dtype.highest
        if used.min() < 0 or (int(used.max()) + 1) * page_size - 1 > limit:
            raise ValueError(
                f"the slots of the pages {used.min()} to {used.max()} do not fit in out_indices' dtype"
            )


def _check_last_slots(last_loc: Any, out: Any) -> None:
    if last_loc.itemsize > out.itemsize and (slot := to_host(last_loc).max(initial=0)) > types.i32.highest:
        raise ValueError(f"last_loc holds {slot}, which does not fit in out_indices' dtype")


def alloc_extend(
    prefix_lens: Any,
    seq_lens: Any,
    last_loc: Any,
    free_pages: Any,
    out_indices: ArrayT,
    page_size: int,
    validate: bool = False,
) -> ArrayT:
    """Fills and returns `out_indices`: for each request, the rest of its open page and then new pages."""
    requests, page_size = (
        Requests(prefix_lens=prefix_lens, seq_lens=seq_lens, last_loc=last_loc),
        integer("page_size", page_size, most=LARGEST_PAGE),
    )
    _check_buffers(requests, free_pages, out_indices)
    if holds_host_data(requests.first) or (validate and not is_recording()):
        needs = extend_needs(to_host(prefix_lens), to_host(seq_lens), page_size)
        _check_room(*needs, free_pages, out_indices, page_size)
        _check_last_slots(last_loc, out_indices)
    launch_extend(requests, free_pages, out_indices, page_size)
    return out_indices


def alloc_decode(
    seq_lens: Any, last_loc: Any, free_pages: Any, out_indices: ArrayT, page_size: int, validate: bool = False
) -> ArrayT:
    """Gives each request one slot. `seq_lens` counts the new token; a length of 0 is padding and gets slot 0."""
    requests, page_size = (
        Requests(seq_lens=seq_lens, last_loc=last_loc),
        integer("page_size", page_size, most=LARGEST_PAGE),
    )
    _check_buffers(requests, free_pages, out_indices)
    checked = holds_host_data(requests.first) or (validate and not is_recording())
    pages = decode_needs(to_host(seq_lens), page_size) if checked else 0
    _check_room(len(requests), pages, free_pages, out_indices, page_size)
    if checked:
        _check_last_slots(last_loc, out_indices)
    launch_decode(requests, free_pages, out_indices, page_size)
    return out_indices
