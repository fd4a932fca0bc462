"""Runs a plan on native threads, with no Python per task. scheduler.c does the work."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import itertools
import math
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.c.scalars import with_headers
from tilewright.backends.cpu import CpuExecutable
from tilewright.backends.cpu import threads as runtime
from tilewright.toolchain import load_library
from tilewright.workloads.batches import Batch
from tilewright.workloads.executors.base import Executor, call_host
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.regions import Region
from tilewright.workloads.series import Number, Series, base_of, bounds, steps_of, table_steps
from tilewright.workloads.timeline import Span

_HOST = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
_SHARE_NS = 1500  # less work than this is not worth handing to another thread
_FORK_NS, _HANDOFF_NS = 2000, 150  # what threads add to a run, and to each batch
_SPANS_PER_WORKER = 128  # of one batch, beyond one for each task: shares shrink geometrically


@functools.cache
def _run_graph() -> Any:
    source = with_headers(Path(__file__).with_name("scheduler.c").read_text(), runtime.HEADERS)
    library = load_library(source, ["-O2"])
    library.run_graph.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
    library.run_graph.restype = ctypes.c_int64
    return library.run_graph


class NativeExecutor(Executor):
    """Exclusive host tasks run on the calling thread, and cut the rest into stages."""

    def __init__(self, plan: BatchPlan) -> None:
        super().__init__(plan)
        executables = [e for e in plan.executables if isinstance(e, CpuExecutable)]
        arena_bytes = -(-max((e.arena_bytes for e in executables), default=0) // 64) * 64
        self._arenas = np.empty(plan.placement.workers * arena_bytes + 64, np.uint8)
        arenas = -(-self._arenas.ctypes.data // 64) * 64, arena_bytes
        self._stages: list[_Stage | Batch] = []
        for exclusive, group in itertools.groupby(enumerate(_exclusive(plan)), lambda pair: pair[1]):
            ids = [k for k, _ in group]
            if exclusive:
                self._stages += [plan.batches[k] for k in ids]
            else:
                self._stages.append(_Stage(plan, ids[0], ids[-1] + 1, arenas))

    def run(self, spans: list[Span] | None) -> None:
        began = 0 if spans is None else _now_ns()
        for stage in self._stages:
            if isinstance(stage, _Stage):
                stage.run(spans, began)
                continue
            for position in range(stage.count):
                start = _now_ns()
                call_host(stage, position)
                if spans is not None:
                    spans.append(
                        Span(stage, position, 0, 0, (start - began) / 1e3, (_now_ns() - began) / 1e3)
                    )


def _now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def _exclusive(plan: BatchPlan) -> Iterator[bool]:
    placed = plan.placement.worker_key or plan.placement.has_streams
    for batch, alone in zip(plan.batches, plan.runs_alone()):
        call = batch.host_call
        yield call is not None and (
            call.exclusive or (alone and not placed and (batch.serial or batch.count == 1))
        )


class _Stage:
    """Consecutive batches, laid out as scheduler.c's Graph."""

    def __init__(self, plan: BatchPlan, start: int, stop: int, arenas: tuple[int, int]) -> None:
        placement = plan.placement
        self.batches, self.workers = plan.batches[start:stop], placement.workers
        self.has_lanes = bool(placement.worker_key or placement.has_streams)
        self.has_host_tasks = any(batch.host_call for batch in self.batches)
        self._words: list[int] = []
        self._tables: list[Any] = []
        self._work_ns, self._share_count, self.window = 0.0, 0, plan.window
        successors: list[list[int]] = [[] for _ in self.batches]
        for k, batch in enumerate(self.batches):
            for earlier in batch.after:
                if earlier >= start:
                    successors[earlier - start].append(k)
        rows, issued = [], 0
        for batch, following in zip(self.batches, successors):
            waits = sum(earlier >= start for earlier in batch.after) + (0 < plan.window <= issued)
            rows.append([*self._describe(batch, issued), waits, len(following), self._store(following)])
            issued += batch.count

        self._context = contextvars.Context()
        self._errors: list[BaseException] = []
        self._host = _HOST(self._call_host) if self.has_host_tasks else None
        self._arrays = np.array(rows, np.int64), np.array(self._words, np.int64)
        self._words = []
        fields = [
            *(array.ctypes.data for array in self._arrays),
            len(rows),
            self._share_count,
            self.workers,
            placement.streams,
        ]
        fields += [
            placement.stream_divisor,
            plan.window,
            self.has_lanes,
            bool(placement.worker_key),
            placement.hashed,
        ]
        fields += [*arenas, ctypes.cast(self._host or 0, ctypes.c_void_p).value or 0]
        shared = runtime.runtime_library()
        fields += map(runtime.address_of, (shared.together, shared.run_programs, shared.look_up))
        self._graph = (ctypes.c_int64 * len(fields))(*fields)
        self._run_graph = _run_graph()
        # Without a schedule, work too small to repay the threads stays on the caller's.
        free = not (placement.schedule.policy or self.has_lanes or self.has_host_tasks)
        self._slow_runs = 0 if free and not self._repays_threads(self._work_ns) else 2

    def _repays_threads(self, work_ns: float) -> bool:
        return work_ns * (1 - 1 / self.workers) > _FORK_NS + _HANDOFF_NS * len(self.batches)

    def _store(self, words: Any) -> int:
        at = len(self._words)
        self._words += words
        return at

    def _describe(self, batch: Batch, issued: int) -> list[int]:
        """A Batch's fields, up to its edges."""
        bound, rank = batch.bound, len(batch.shape)
        executable = bound.executable
        assert isinstance(executable, CpuExecutable | None)
        floats = [p.dtype.is_floating() for p in bound.function.params] if bound.function else []
        values = [*(x.address if isinstance(x, Region) else x for x in bound.arguments), *bound.grid]
        slots, columns = [], []
        for k, (x, is_float) in enumerate(itertools.zip_longest(values, floats, fillvalue=False)):
            slots.append(0 if isinstance(x, Series) else _slot(x, is_float))
            if isinstance(x, Series):
                columns.append([k, is_float, *self._column(x, rank)])
        keys = [[0, 0, *self._column(key, rank)] for key in (batch.worker_key, batch.stream_key)]

        programs = max(math.prod(bounds(extent)[1] for extent in bound.grid), 1)
        unit_ns = max(executable.cost, 5) if executable else _SHARE_NS
        self._work_ns += batch.count * programs * unit_ns
        if self.has_lanes or programs * unit_ns <= _SHARE_NS or programs * batch.count >= 2**62:
            programs, unit_ns = 1, programs * unit_ns
        grain = max(
            math.ceil(_SHARE_NS / unit_ns), min(executable.entry.group, programs) if executable else 1
        )
        units = programs if batch.serial else programs * batch.count
        shares = 0 if self.window or units < 2 * grain else min(self.workers, units // grain)
        self._share_count += shares
        return [
            *(
                ctypes.addressof(executable.entry) if executable else 0,
                batch.count,
                programs,
                grain,
                batch.serial,
                issued,
            ),
            *(
                shares,
                self._share_count - shares,
                rank,
                self._store(batch.shape),
                len(slots),
                self._store(slots),
            ),
            *(len(columns), self._store(itertools.chain(*columns, *keys))),
        ]

    def _column(self, x: Number, rank: int) -> list[int]:
        if not isinstance(x, Series) or x.table is None:
            return [base_of(x), 0, *steps_of(x, rank), *(0,) * rank]
        self._tables.append(np.ascontiguousarray(x.table, np.int64))
        return [x.base, self._tables[-1].ctypes.data, *x.steps, *table_steps(x.table)]

    def _call_host(self, batch: int, position: int) -> int:
        try:
            self._context.copy().run(call_host, self.batches[batch], position)
        except BaseException as error:  # it cannot pass through C
            self._errors.append(error)
            return 1
        return 0

    def run(self, spans: list[Span] | None, began: int) -> None:
        if self.has_host_tasks:
            self._context = contextvars.copy_context()
        capacity = 0 if spans is None else sum(map(self._most_spans, self.batches))
        records = np.empty((capacity, 6), np.int64) if capacity else None
        threads, start = self.workers if self._slow_runs >= 2 else 1, time.perf_counter_ns()
        filled = self._run_graph(
            self._graph, threads, None if records is None else records.ctypes.data, capacity
        )
        if self._slow_runs < 2:  # costs are estimates, so time has the last word
            self._slow_runs = (
                self._slow_runs + 1 if self._repays_threads(time.perf_counter_ns() - start) else 0
            )
        if filled == -runtime.INTERRUPTED:
            self._errors = []
            runtime.raise_interruption()
        if self._errors:
            first, self._errors = self._errors[0], []
            raise first
        if filled < 0:
            raise MemoryError("there is no memory left to schedule the tasks")
        if spans is not None and records is not None:
            for batch, task, worker, stream, *times in records[:filled].tolist():
                spans.append(
                    Span(self.batches[batch], task, worker, stream, *((t - began) / 1e3 for t in times))
                )

    def _most_spans(self, batch: Batch) -> int:
        programs = max(math.prod(bounds(extent)[1] for extent in batch.bound.grid), 1)
        return batch.count * min(programs, 1 + _SPANS_PER_WORKER * self.workers)


def _slot(x: Any, is_float: bool) -> int:
    return struct.unpack("q", struct.pack("d", x))[0] if is_float else (int(x) + 2**63) % 2**64 - 2**63
