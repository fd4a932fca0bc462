"""Runs one step of a batch. A step of decode alone is one workload, recorded once for each batch size."""

from __future__ import annotations

import bisect
import itertools
from array import array
from typing import Any

import numpy as np
import torch

import tilewright as tw
from tilewright import ops
from tilewright.serving.kernels import list_pages, pick_best
from tilewright.serving.limits import Limits
from tilewright.serving.model import Model
from tilewright.serving.scheduler import Work


class _Tables:
    """A step's integers, in one buffer with a twin on the host, so that each way takes one copy."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        sizes = dict.fromkeys(("tokens", "positions", "places"), limits.max_step_tokens)
        by_request = ("before", "lengths", "last_loc", "last_rows", "qo_indptr", "kv_indptr", "picks")
        sizes |= dict.fromkeys(by_request, limits.max_batch + 1) | {"pages": limits.num_pages}
        # Aligned starts keep every view in one class of kernel variant.
        *starts, total = itertools.accumulate((-(-size // 16) * 16 for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts))
        self._host = torch.zeros(total, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        spans = {name: slice(start, start + sizes[name]) for name, start in self._starts.items()}
        self.host = {name: self._host.numpy()[span] for name, span in spans.items()}
        self.device = {name: self._device[span] for name, span in spans.items()}

    def upload(self, pages: int) -> None:
        if self._device is not self._host:
            end = self._starts["pages"] + pages
            self._device[:end].copy_(self._host[:end], non_blocking=True)

    def download(self, pages: int) -> None:
        """Waits for the step, and fetches `picks` and `pages`."""
        if self._device is not self._host:
            span = slice(self._starts["picks"], self._starts["pages"] + pages)
            self._host[span].copy_(self._device[span])


def _decode_sizes(max_batch: int) -> list[int]:
    sizes = {1, 2, 3, *(base << shift for base in (2, 3) for shift in range(1, max_batch.bit_length()))}
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


class Stepper:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self._limits, self._tables = model, limits, _Tables(limits, model.device)
        self.allocator = ops.PagedKVAllocator(limits.num_pages + 1, limits.page_size, model.device)
        own, batch = model.config, limits.max_batch
        heads = (own.heads, own.kv_heads, own.head_dim, limits.page_size, model.dtype, model.device)
        self._mixed_attention = ops.PagedAttention(*heads, max_batch=batch, max_tokens=limits.max_step_tokens)
        self._decode_attention = ops.PagedAttention(*heads, max_batch=batch, max_tokens=batch)
        self.decode_sizes = _decode_sizes(batch)
        self._programs: dict[int, Any] = {}

    def run(self, work: Work) -> list[int]:
        """Caches the tokens, and returns the likeliest one after each request's. Logits stay in the model."""
        tokens, host = sum(count for _, count in work), self._tables.host
        decodes = tokens == len(work)
        size = self.decode_sizes[bisect.bisect_left(self.decode_sizes, len(work))] if decodes else len(work)
        starts = self._describe(work, size - len(work))
        if decodes:
            self._decode_program(size).execute()
        else:
            self._extend(size)
        self._tables.download(starts[-1])
        for (request, count), start, end in zip(work, starts, starts[1:]):
            request.cached += count
            if end - start > len(request.pages):
                request.pages = array("i", host["pages"][start:end].tobytes())
        return host["picks"][: len(work)].tolist()

    def rehearse(self, size: int) -> None:
        """Runs a decode step of padding alone. The second run of a program captures its CUDA graph."""
        self._describe([], size)
        for _ in range(2):
            self._decode_program(size).execute()
        self._tables.download(0)

    def _describe(self, work: Work, padding: int) -> list[int]:
        """Fills the tables, leaving room for the pages that the step will open. Returns `kv_indptr`."""
        page_size, pages = self._limits.page_size, array("i")
        tokens: list[int] = []
        positions: list[int] = []
        places: list[int] = []
        rows, qo_indptr, kv_indptr = [], [0], [0]
        for request, count in work:
            before, after, start = request.cached, request.cached + count, len(pages)
            last_loc = request.pages[-1] * page_size + (before - 1) % page_size if before else -1
            tokens += request.tokens[before:after]
            positions += range(before, after)
            places += [-1 if at % page_size else start + at // page_size for at in range(before, after)]
            pages += request.pages
            pages.extend([0] * (-(-after // page_size) - len(request.pages)))
            rows.append((before, after, last_loc, len(tokens) - 1))
            qo_indptr.append(len(tokens))
            kv_indptr.append(len(pages))

        columns = dict(zip(("before", "lengths", "last_loc", "last_rows"), zip(*rows, *[(0,) * 4] * padding)))
        nothing = [0] * padding
        contents: dict[str, Any] = {
            **columns,
            "tokens": tokens + nothing,
            "positions": positions + nothing,
            "places": places + nothing,
            "qo_indptr": qo_indptr + qo_indptr[-1:] * padding,
            "kv_indptr": kv_indptr + kv_indptr[-1:] * padding,
            "pages": np.asarray(pages),
        }
        for name, values in contents.items():
            self._tables.host[name][: len(values)] = values
        self._tables.upload(len(pages))
        return kv_indptr

    def _extend(self, batch: int) -> None:
        """Any mix of prompt chunks and decoding requests, launched from Python."""
        device, host = self._tables.device, self._tables.host
        slots = self.allocator.alloc_extend(
            *(device[name][:batch] for name in ("before", "lengths", "last_loc")),
            *(host[name][:batch] for name in ("before", "lengths")),
        )
        self._forward(self._mixed_attention, slots, batch, device["last_rows"][:batch])

    def _decode_program(self, batch: int) -> Any:
        @tw.workload
        def decode_step() -> None:
            lengths, last_loc = (self._tables.device[name][:batch] for name in ("lengths", "last_loc"))
            self._forward(self._decode_attention, self.allocator.alloc_decode(lengths, last_loc), batch, None)

        if batch not in self._programs:
            tasks = decode_step()  # a GPU launches a graph soonest when it is one straight line
            self._programs[batch] = (
                tasks.streams(1) if self._model.device.type == "cuda" else tasks
            ).compile()
        return self._programs[batch]

    def _forward(
        self, attention: Any, slots: torch.Tensor, batch: int, last_rows: torch.Tensor | None
    ) -> None:
        model, table = self._model, self._tables.device
        tokens, positions, places = (table[name][: len(slots)] for name in ("tokens", "positions", "places"))
        list_pages(slots, places, table["pages"], self._limits.page_size)
        indptrs = table["qo_indptr"][: batch + 1], table["kv_indptr"][: batch + 1]
        attention.plan(*indptrs, table["pages"], table["lengths"][:batch], window=model.config.window)
        model.run_layers(tokens, positions, slots, attention)
        pick_best(model.run_head(batch, last_rows), table["picks"][:batch])
