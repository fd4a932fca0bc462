"""Tries a kernel's configurations, for our autotuner and for Triton's. No trial leaves a trace in memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.analysis.footprint import footprint_of
from tilewright.backends import get_target
from tilewright.backends.base import LaunchRecord
from tilewright.buffers import Buffer, is_torch_tensor
from tilewright.errors import CompileError, KernelFault, LaunchError, warn
from tilewright.notes import Note
from tilewright.runtime import context
from tilewright.runtime.kernel import CompiledKernel
from tilewright.runtime.pointers import buffers_in, has_known_bounds
from tilewright.tolerances import differing

_TIMING_SECONDS = 0.02  # for each configuration
_SLACK = {
    "fp64": 1e4,
    "fp32": 200,
    "fp16": 10,
}  # tiles change the order of sums, and what is rounded on the way

Run = Callable[[CompiledKernel, LaunchRecord], None]
Attempt = Callable[[Any, Run], None]  # calls a configuration's hooks, and between them hands its launch over


@dataclass(frozen=True)
class Policy:
    """How the whole process tunes. "all" takes the first too, once it has seen that all agree."""

    choice: Literal["fastest", "first", "all"] = "fastest"
    drops: Callable[[CompiledKernel], bool] = lambda compiled: False  # as the device under test would
    note: Callable[[Note], None] | None = None  # is told where Triton's own tuning would change a result


policy = Policy()


@contextlib.contextmanager
def tuning_by(new: Policy) -> Iterator[None]:
    global policy
    previous, policy = policy, new
    try:
        yield
    finally:
        policy = previous


class Contest:
    """Scores the configurations of one launch, in their order. The lowest score wins."""

    def __init__(self) -> None:
        self.is_decided = False
        self.failure: CompileError | None = None
        self._tried: set[str] = set()
        self._scored: list[dict[str, Any]] = []
        self._scores: list[float] = []
        self._times: list[float] = []

    def score(self, config: Any, attempt: Attempt) -> float:
        """Its median time. An untimed one gets 0 and ends the contest; one that is dropped gets infinity."""
        if (chosen := config.all_kwargs()) not in self._scored:  # Triton keeps the last score of equal ones
            self._scores.append(self._new_score(config, attempt))
            self._scored.append(chosen)
        return self._scores[self._scored.index(chosen)]

    def _new_score(self, config: Any, attempt: Attempt) -> float:
        if self.is_decided or repr(config.kwargs) in self._tried:
            return math.inf
        self._times, deadline = [], math.inf
        try:
            while len(self._times) < 3 or (len(self._times) < 50 and time.perf_counter() < deadline):
                attempt(config, functools.partial(self._run, config))
                if self.is_decided or not self._times:
                    return 0.0 if self.is_decided else math.inf
                deadline = min(deadline, time.perf_counter() + _TIMING_SECONDS)
        except CompileError as error:
            self.failure = self.failure or error
            return math.inf
        return statistics.median(self._times)

    def _run(self, config: Any, compiled: CompiledKernel, record: LaunchRecord) -> None:
        if policy.drops(compiled):
            return
        written = written_by(compiled, record)
        is_timed = policy.choice == "fastest" and compiled.runs_on == "hardware"
        if not is_timed or written is None or context.recorder.get():
            self.is_decided = True
            return
        on_gpu = get_target(compiled.target).device == "cuda"
        if not on_gpu:  # warps and stages mean nothing here
            self._tried.add(repr(config.kwargs))
        undo = [snapshot(buffer) for buffer in written.values()]
        try:
            self._times.append(_gpu_seconds(record) if on_gpu else _host_seconds(record))
        finally:
            for restore in undo:
                restore()


def compare_all(configs: Sequence[Any], attempt: Attempt, arguments: Mapping[str, Any]) -> None:
    """Runs each configuration on the same memory, and raises if one leaves another result than the first."""
    undo = _snapshots(arguments)
    first: list[tuple[Any, dict[str, Any]]] = []

    def run(config: Any, compiled: CompiledKernel, record: LaunchRecord) -> None:
        if policy.drops(compiled):
            return
        if (written := written_by(compiled, record)) is None:
            problem = "writes memory that could not be restored, so its configurations are not compared"
            return warn(f"{compiled.name} {problem}", compiled.kernel.source.loc)
        before = {name: _contents(buffer) for name, buffer in written.items()}
        record.run()
        results = {name: _contents(buffer) for name, buffer in written.items()}
        if not first:
            return first.append((config, results))
        for name in written.keys() & first[0][1].keys():
            ours, theirs, buffer = results[name], first[0][1][name], written[name]
            slack = _SLACK.get(buffer.dtype.name, 2)
            if len(wrong := np.flatnonzero(differing(ours, theirs, before[name], slack))):
                at = wrong[0] - (buffer.address - buffer.storage[0]) // buffer.dtype.itemsize
                raise KernelFault(
                    f"the configurations of {compiled.name} leave different results: {name}[{at}] is "
                    f"{theirs[wrong[0]]} with ({first[0][0]}), but {ours[wrong[0]]} with ({config}); "
                    f"{len(wrong):,} of {len(ours):,} elements differ",
                    compiled.kernel.source.loc,
                    index=int(at),
                )

    for config in configs:
        try:
            attempt(config, functools.partial(run, config))
        except CompileError as error:
            if getattr(error, "tritons_words", ""):  # Triton's tuning would stop here; ours only drops it
                raise
        finally:
            for restore in undo:
                restore()


def note_unrestored(config: Any, attempt: Attempt, arguments: Mapping[str, Any]) -> None:
    """Triton's trials put back only what they are told to. This runs two, and sees whether the second differs."""
    undo = _snapshots(arguments)
    first: dict[str, Any] = {}

    def run(compiled: CompiledKernel, record: LaunchRecord) -> None:
        written = written_by(compiled, record) or {}
        if not (updated := sorted(written.keys() & footprint_of(compiled.function).read)):
            return
        record.run()
        for name in updated:
            result, slack = _contents(written[name]), _SLACK.get(written[name].dtype.name, 2)
            if differing(result, first.setdefault(name, result), result, slack).any() and policy.note:
                problem = f"Triton's autotuner would update '{name}' once for each trial of {compiled.name}"
                policy.note(
                    Note(f"{problem}; name it in restore_value or reset_to_zero", compiled.kernel.source.loc)
                )

    try:
        attempt(config, run)
        if first:
            attempt(config, run)
    finally:
        for restore in undo:
            restore()


def _snapshots(arguments: Mapping[str, Any]) -> list[Callable[[], Any]]:
    return [snapshot(x) for x in buffers_in(arguments.values()) if has_known_bounds(x) and not x.readonly]


def written_by(compiled: CompiledKernel, record: LaunchRecord) -> dict[str, Buffer] | None:
    """None if it cannot be put back, like what is written through a table of pointers."""
    given = zip((p.name for p in record.executable.function.params), record.arguments)
    found = {name: a for name, a in given if isinstance(a, Buffer) and name in compiled.written}
    return found if None not in compiled.written and all(map(has_known_bounds, found.values())) else None


def _tensor_storage(buffer: Buffer) -> Any:
    holder: Any = buffer.owner if is_torch_tensor(buffer.owner) else getattr(buffer.owner, "base", None)
    if is_torch_tensor(holder):
        return holder.untyped_storage()
    raise LaunchError("tuning on a GPU needs torch tensors, to restore what its trial runs write")


def _contents(buffer: Buffer) -> Any:
    """A copy of an argument's whole storage, as a kernel may reach beyond the view that it is given."""
    low, high = buffer.storage
    copy = None if buffer.device == "cpu" else _tensor_storage(buffer).cpu()
    raw = ctypes.string_at(low if copy is None else copy.data_ptr(), high - low)
    size = buffer.dtype.itemsize
    skipped = (buffer.address - low) % size
    return np.frombuffer(raw, buffer.dtype.numpy, (len(raw) - skipped) // size, skipped)


def snapshot(buffer: Buffer) -> Callable[[], Any]:
    if buffer.device != "cpu":
        storage = _tensor_storage(buffer)
        return functools.partial(storage.copy_, storage.clone())
    low, high = buffer.storage
    return functools.partial(ctypes.memmove, low, ctypes.string_at(low, high - low), high - low)


def _host_seconds(record: LaunchRecord) -> float:
    start = time.perf_counter()
    record.run()
    return time.perf_counter() - start


def _gpu_seconds(record: LaunchRecord) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(next((a.device for a in record.arguments if isinstance(a, Buffer)), None)):
        torch.cuda._sleep(200_000)  # keeps the queue busy, so the host's launch time is not measured
        start.record()
        record.run()
        end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
