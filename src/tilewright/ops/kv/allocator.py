"""A pool of KV pages whose free list lives on the device."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tilewright.ir import types
from tilewright.ops.arrays import (
    check_indices,
    empty,
    holds_host_data,
    integer,
    is_recording,
    layout_of,
    to_host,
)
from tilewright.ops.kv import kernels
from tilewright.ops.kv.slots import (
    LARGEST_PAGE,
    OutOfPages,
    Requests,
    decode_needs,
    extend_needs,
    launch_decode,
    launch_extend,
)
from tilewright.runtime.sizes import cdiv

_RELEASE_BLOCK = 256


class PagedKVAllocator:
    """Pages below `reserved_pages` are never handed out, so that padding rows can write to slot 0."""

    def __init__(self, num_pages: int, page_size: int, device: Any = "cpu", reserved_pages: int = 1) -> None:
        self.num_pages, self.page_size = (
            integer("num_pages", num_pages),
            integer("page_size", page_size, most=LARGEST_PAGE),
        )
        self.reserved_pages = integer("reserved_pages", reserved_pages, 0, self.num_pages)
        if str(device).partition(":")[0] not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
        self._device = "cpu" if str(device).startswith("cpu") else str(device)
        self._free = self._on_device(np.arange(self.num_pages, dtype=np.int32))
        self._cursor = self._on_device(np.array([self.reserved_pages], np.int64))  # `_free` starts here
        self._owned, self._named = (self._on_device(np.zeros(self.num_pages, np.int32)) for _ in range(2))
        self._device = layout_of("device", self._free).device
        self._surely_free = self.num_pages - self.reserved_pages  # `free` may have added to it unseen
        self._is_replayed = False  # once a call is in a graph, only the device knows the count

    @property
    def available_pages(self) -> int:
        """On a GPU this waits for the device."""
        self._surely_free = self.num_pages - int(self._cursor[0])
        return self._surely_free

    def alloc_extend(
        self,
        prefix_lens: Any,
        seq_lens: Any,
        last_loc: Any,
        prefix_lens_cpu: Any = None,
        seq_lens_cpu: Any = None,
        validate: bool = False,
    ) -> Any:
        """The slots of all new tokens, request after request. Host copies of the lengths save a wait."""
        requests = self._requests(prefix_lens=prefix_lens, seq_lens=seq_lens, last_loc=last_loc)
        deferred = self._is_deferred()
        if deferred and (prefix_lens_cpu is None or seq_lens_cpu is None):
            raise ValueError("in a graph or a workload, alloc_extend needs host lengths to size its result")
        before = _on_host("prefix_lens", prefix_lens, prefix_lens_cpu, validate)
        tokens, pages = extend_needs(
            before, _on_host("seq_lens", seq_lens, seq_lens_cpu, validate), self.page_size
        )
        if not deferred:
            self._check_room(pages)
        out = empty((tokens,), types.i64, self._device, requests.first.is_torch)
        launch_extend(requests, self._free, out, self.page_size, self._cursor, self._owned)
        self._surely_free -= pages
        return out

    def alloc_decode(
        self, seq_lens: Any, last_loc: Any, seq_lens_cpu: Any = None, validate: bool = False
    ) -> Any:
        """One slot for each request. In a graph nothing can raise: if pages run out, those that need one get -1."""
        requests, pages = self._requests(seq_lens=seq_lens, last_loc=last_loc), 0
        if not self._is_deferred():
            pages = decode_needs(_on_host("seq_lens", seq_lens, seq_lens_cpu, validate), self.page_size)
            self._check_room(pages)
        out = empty((len(requests),), types.i64, self._device, requests.first.is_torch)
        launch_decode(requests, self._free, out, self.page_size, self._cursor, self._owned)
        self._surely_free -= pages
        return out

    def share(self, slots: Any) -> None:
        """Gives one more owner to each page that these slots lie in. Slots are ignored as in `free`."""
        self._change_owners("slots", slots, self.page_size, 1)

    def free(self, slots: Any) -> None:
        """Takes one owner from each page that these slots lie in. A page with none left is free.

        Free or reserved pages and negative slots are ignored.
        """
        self._change_owners("slots", slots, self.page_size, -1)

    def free_pages(self, ids: Any) -> None:
        """The same, for pages by their ids."""
        self._change_owners("ids", ids, 1, -1)

    def _change_owners(self, name: str, numbers: Any, per_page: int, change: int) -> None:
        if isinstance(numbers, list | tuple | range):
            numbers = np.array(numbers, None if len(numbers) else np.int64)
        layout = layout_of(name, numbers)
        step, limit = check_indices(name, layout), self.num_pages * per_page
        if holds_host_data(layout) and (highest := to_host(numbers).max(initial=0)) >= limit:
            raise ValueError(f"{name} holds {highest}, but the pool has only {limit}")
        if layout.device != self._device:
            if layout.device != "cpu":
                raise ValueError(f"{name} is on {layout.device}, but the allocator is on {self._device}")
            numbers, step = self._on_device(to_host(numbers).copy()), 1
        grid, named = (
            (cdiv(len(numbers), _RELEASE_BLOCK),),
            (numbers, step, len(numbers), self.num_pages, self._named),
        )
        kernels.name_pages[grid](*named, per_page, _RELEASE_BLOCK)
        kernels.change_owners[grid](
            *named, self._free, self._cursor, self._owned, change, per_page, _RELEASE_BLOCK
        )

    def _on_device(self, array: Any) -> Any:
        if self._device == "cpu":
            return array
        import torch

        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _requests(self, **vectors: Any) -> Requests:
        requests = Requests(**vectors)
        if requests.device != self._device:
            raise ValueError(f"the lengths are on {requests.device}, but the allocator is on {self._device}")
        return requests

    def _is_deferred(self) -> bool:
        """Whether this call only records launches, which may then run any number of times."""
        deferred = is_recording() or (
            self._device != "cpu" and sys.modules["torch"].cuda.is_current_stream_capturing()
        )
        self._is_replayed |= deferred
        return deferred

    def _check_room(self, pages: int) -> None:
        if pages and (self._is_replayed or pages > self._surely_free) and pages > self.available_pages:
            raise OutOfPages(f"{pages} pages are needed, but only {self._surely_free} are free")


def _on_host(name: str, lengths: Any, copy: Any, validate: bool) -> Any:
    if copy is None:
        return to_host(lengths)
    given = np.asarray(copy)
    if given.shape != (len(lengths),) or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(f"{name}_cpu must be {len(lengths)} integers")
    is_comparable = holds_host_data(layout_of(name, lengths)) or (validate and not is_recording())
    if is_comparable and not np.array_equal(given, to_host(lengths)):
        raise ValueError(f"{name}_cpu differs from {name}")
    return given
