"""Writes a run as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tilewright.workloads.batches import Batch
from tilewright.workloads.series import Shape, value_at


class Span(NamedTuple):
    """A stretch of time in which one worker ran one task, or part of its grid; on a GPU, one launch."""

    batch: Batch
    position: int
    worker: int
    stream: int
    start_us: float
    end_us: float
    tasks: int = 1


def _named_tasks(spans: Iterable[Span], by_stream: bool) -> Iterator[tuple[Span, Batch, Shape, int]]:
    """With how many tasks each stands for. A loop that has become one task is listed whole once, and not on a GPU."""
    listed: set[tuple[Batch, Batch]] = set()
    for span in spans:
        for call in span.batch.calls:
            indices = span.batch.indices_in(call, span.position)
            if call.shape == span.batch.shape:
                yield span, call, next(indices), span.tasks
            elif by_stream or (span.batch, call) in listed:
                yield span, call, next(indices), call.count
            else:
                listed.add((span.batch, call))
                yield from ((span, call, index, 1) for index in indices)


def chrome_trace(name: str, spans: Iterable[Span], by_stream: bool) -> dict[str, Any]:
    events, tracks = [], set()
    for span, call, index, count in _named_tasks(sorted(spans, key=lambda span: span.start_us), by_stream):
        site = call.site
        task = site.describe(site.scope_at(index), value_at(site.ids, index), {})
        track = span.stream if by_stream else span.worker
        tracks.add(track)
        details = {"id": task.id, "params": task.params, "worker": span.worker, "stream": span.stream}
        details |= {"tasks": count, "loops": task.bindings, "line": str(site.call.loc)}
        details |= {"fused": span.batch.title} if span.batch.members else {}
        timing = {"ts": span.start_us, "dur": span.end_us - span.start_us}
        events.append(
            {"name": task.kernel, "cat": "task", "ph": "X", "pid": 0, "tid": track, **timing, "args": details}
        )
    titles = [("process_name", 0, name)]
    titles += [
        ("thread_name", track, f"{'stream' if by_stream else 'worker'} {track}") for track in sorted(tracks)
    ]
    headers = [
        {"name": kind, "ph": "M", "pid": 0, "tid": tid, "args": {"name": text}} for kind, tid, text in titles
    ]
    return {"traceEvents": headers + events, "displayTimeUnit": "ns"}
