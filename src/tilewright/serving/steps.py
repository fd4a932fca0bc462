"""Runs the steps of a batch as workloads, each recorded once for a class of sizes."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tilewright as tw
from tilewright import ops
from tilewright.serving.kernels import PADDING, list_pages
from tilewright.serving.limits import Limits
from tilewright.serving.model import Model
from tilewright.serving.sampling import SETTINGS, pick_tokens, settings_of
from tilewright.serving.scheduler import Work
from tilewright.serving.tables import Tables
from tilewright.workloads.replay import Replay

# Makes a program's tasks, and may return what makes those of a second.
Step = Callable[..., Callable[[], None] | None]

_ROOM = 16  # in a request's list, for the pages of steps that run ahead; the GPU idles when that is used up
_KINDS_OF_LAYER = 3  # that fusion tells apart: the first, the last and the others
_BY_TOKEN = ("tokens", "positions", "places")
_CHUNK_COLUMNS = tuple(f"chunk_{name}" for name in _BY_TOKEN)
# A step that runs ahead keeps the columns from "tokens" on, which the last one has left.
_BY_REQUEST = (
    *("before", "last_rows", *SETTINGS, "positions", "places", "lengths"),
    *("tokens", "last_loc", "qo_indptr", "kv_indptr"),
)


def _sizes_up_to(most: int, steps: Sequence[int]) -> list[int]:
    """`steps` divide each doubling."""
    sizes = {1, 2, 3, *(step << shift for step in steps for shift in range(most.bit_length()))}
    return [*sorted(size for size in sizes if size < most), most]


def _padded(count: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)]


@dataclass
class Flight:
    """A step that was launched. Once it has landed, the requests know their pages."""

    work: Work
    starts: list[int]  # of each request's list of pages
    results: dict[str, Any]
    done: Any  # a GPU's event
    picks: list[int] | None = None

    def land(self, page_size: int) -> list[int]:
        """The token after each request's."""
        if self.picks is None:
            if self.done:
                self.done.synchronize()
            for (request, count), start in zip(self.work, self.starts):
                request.cached += count
                if (held := -(-request.cached // page_size)) > len(request.pages):
                    request.pages = array("i", self.results["pages"][start : start + held].tobytes())
            self.picks = self.results["tokens"][: len(self.work)].tolist()
        return self.picks


class Stepper:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self._limits, device, batch = model, limits, model.device, limits.max_batch
        self._on_gpu = device.type == "cuda"
        sizes = dict.fromkeys(_CHUNK_COLUMNS, limits.max_step_tokens)
        sizes |= dict.fromkeys(_BY_REQUEST, batch + 1)
        # Requests may share pages.
        sizes["pages"] = batch * (tw.cdiv(limits.longest(model.config), limits.page_size) + _ROOM)
        self._tables = Tables(sizes, device, SETTINGS)
        self.allocator = ops.PagedKVAllocator(limits.num_pages + 1, limits.page_size, device)
        own = model.config
        heads = (own.heads, own.kv_heads, own.head_dim, limits.page_size, model.dtype, device)
        self._mixed_attention = ops.PagedAttention(*heads, max_batch=batch, max_tokens=limits.max_step_tokens)
        self._decode_attention = ops.PagedAttention(*heads, max_batch=batch, max_tokens=batch)
        self._batch_sizes = _sizes_up_to(batch, (4, 6))
        # Padding costs a CPU as much as tokens do.
        self._chunk_sizes = _sizes_up_to(limits.max_step_tokens, (4, 6) if self._on_gpu else (4, 5, 6, 7))
        self._replays: dict[tuple[str, int], Replay] = {}

    def launch(self, work: Work) -> Flight:
        """Caches the tokens, and picks the one after each request's. Logits stay in the model."""
        tokens, size = sum(count for _, count in work), _padded(len(work), self._batch_sizes)
        if tokens == len(work):
            starts = self._describe(work, size)
            self._run(self._decode, size)
        else:
            rows = _padded(tokens, self._chunk_sizes)
            starts = self._describe(work, self._limits.max_batch, rows)
            self._run(self._extend, rows)
            self._run(self._conclude, size)
        return self._flight(work, starts)

    def launch_after(self, last: Flight) -> Flight | None:
        """The next decode step of the same requests, from the tokens and pages that `last` is about to give them."""
        page_size, size = self._limits.page_size, _padded(len(last.work), self._batch_sizes)
        rows = []
        for (request, count), start, end in zip(last.work, last.starts, last.starts[1:]):
            page, place = divmod(position := len(request.tokens), page_size)
            if count > 1 or start + page >= end:
                return None
            rows.append(
                (*settings_of(request, position + 1), position, -1 if place else start + page, position + 1)
            )
        rows += [(0,) * len(rows[0])] * (size - len(rows))
        self._tables.upload(dict(zip((*SETTINGS, "positions", "places", "lengths"), zip(*rows))))
        self._run(self._decode, size)
        return self._flight(last.work, last.starts)

    def _flight(self, work: Work, starts: list[int]) -> Flight:
        results = self._tables.download("tokens", "pages", starts[-1])
        done = torch.cuda.current_stream(self._model.device.index).record_event() if self._on_gpu else None
        return Flight(work, starts, results, done)

    def _describe(self, work: Work, size: int, chunk_rows: int = 0) -> list[int]:
        """Fills the tables, with room for the pages that this step opens, and for more. Returns `kv_indptr`."""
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
            had, held, own_places = tw.cdiv(before, page_size), tw.cdiv(after, page_size), [-1] * count
            own_places[had * page_size - before :: page_size] = range(start + had, start + held)
            places += own_places
            pages += request.pages
            pages += array("i", [0]) * (held + _ROOM - len(request.pages))
            rows.append((*settings_of(request, after), after, last_loc, before, len(tokens) - 1))
            qo_indptr.append(len(tokens))
            kv_indptr.append(len(pages))

        padding, nothing = size - len(work), [0] * ((chunk_rows or size) - len(tokens))
        by_token = (tokens + nothing, positions + nothing, places + [PADDING.value] * len(nothing))
        contents: dict[str, Any] = dict(zip(_CHUNK_COLUMNS if chunk_rows else _BY_TOKEN, by_token))
        names, zeros = (*SETTINGS, "lengths", "last_loc", "before", "last_rows"), (0,) * padding
        contents |= dict.fromkeys(names, zeros) | {name: own + zeros for name, own in zip(names, zip(*rows))}
        contents["qo_indptr"] = qo_indptr + qo_indptr[-1:] * padding
        contents["kv_indptr"] = kv_indptr + kv_indptr[-1:] * padding
        self._tables.upload(contents | {"pages": pages})
        return kv_indptr

    def _decode(self, batch: int, layers: Any = None) -> Callable[[], None]:
        """The layers are a program of their own. In it the plan is constant, so attention reads it before it waits."""
        table = {name: column[:batch] for name, column in self._tables.device.items()}
        slots = self.allocator.alloc_decode(table["lengths"], table["last_loc"])
        list_pages(
            slots, table["places"], self._tables.device["pages"], self._limits.page_size, table["last_loc"]
        )
        self._plan(self._decode_attention, batch)

        def rest() -> None:
            self._model.run_layers(table["tokens"], table["positions"], slots, self._decode_attention, layers)
            pick_tokens(self._model.run_head(batch), table, table["tokens"])

        return rest

    def _extend(self, rows: int, layers: Any = None) -> None:
        """Any mix of prompt chunks and decoding requests."""
        table, batch = self._tables.device, self._limits.max_batch
        tokens, positions, places = (table[name][:rows] for name in _CHUNK_COLUMNS)
        most = [0] * batch, [rows] + [0] * (batch - 1)  # these lengths only size the result
        before, lengths, last_loc = (table[name][:batch] for name in ("before", "lengths", "last_loc"))
        slots = self.allocator.alloc_extend(before, lengths, last_loc, *most)
        list_pages(slots, places, table["pages"], self._limits.page_size)
        self._plan(self._mixed_attention, batch)
        self._model.run_layers(tokens, positions, slots, self._mixed_attention, layers)

    def _conclude(self, batch: int, layers: Any = None) -> None:
        logits = self._model.run_head(batch, self._tables.device["last_rows"][:batch])
        pick_tokens(logits, self._tables.device, self._tables.device["tokens"][:batch])

    def _plan(self, attention: ops.PagedAttention, batch: int) -> None:
        table = self._tables.device
        indptrs = table["qo_indptr"][: batch + 1], table["kv_indptr"][: batch + 1]
        attention.plan(*indptrs, table["pages"], table["lengths"][:batch], window=self._model.config.window)

    def _run(self, step: Step, size: int) -> None:
        self._compiled(step, size).run()

    def _compiled(self, step: Step, size: int) -> Replay:
        if (step.__name__, size) not in self._replays:
            self._replays[step.__name__, size] = self._compile(step, size)
        return self._replays[step.__name__, size]

    def _compile(self, step: Step, size: int, layers: Any = None) -> Replay:
        rest: list[Any] = []
        parts = [tw.workload(lambda: rest.append(step(size, layers)))()]
        parts += [tw.workload(more)() for more in rest if more]
        if self._on_gpu:  # it launches a graph soonest when that is one straight line
            return Replay([part.named(step.__name__).streams(1).compile() for part in parts])
        # A CPU starts a task in under a microsecond, so fusion would only add to the time of loading.
        return Replay([part.named(step.__name__).compile(fuse=False) for part in parts])

    def _every_step(self) -> list[tuple[Step, int]]:
        steps = [(step, size) for step in (self._decode, self._conclude) for size in self._batch_sizes]
        return [*steps, *((self._extend, rows) for rows in self._chunk_sizes[1:])]

    def _rehearse(self, replay: Replay) -> None:
        """On padding alone."""
        self._describe([], self._limits.max_batch, self._limits.max_step_tokens)
        self._describe([], self._limits.max_batch)
        replay.run()
        self._flight([], [0]).land(1)

    def compile_kernels(self) -> None:
        """All that any step needs. A GPU builds a kernel when it first runs, so there they run too."""
        for step, size in self._every_step():
            replay = self._compile(
                step, size, self._model.sample_of_layers(_KINDS_OF_LAYER if self._on_gpu else 1)
            )
            if self._on_gpu:
                self._rehearse(replay)

    def warm_up(self) -> None:
        """The second run of a step captures its CUDA graph."""
        for step, size in self._every_step():
            replay = self._compiled(step, size)
            for _ in range(2 * self._on_gpu):
                self._rehearse(replay)
