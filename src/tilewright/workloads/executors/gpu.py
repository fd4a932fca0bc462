"""Runs a plan on GPU streams. The first run launches directly; later ones replay a CUDA graph."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.backends.gpu.devices import find_gpu
from tilewright.errors import LaunchError
from tilewright.runtime.compiler import side_by_side
from tilewright.workloads.executors.base import Executor
from tilewright.workloads.executors.overlapping import has_dependent_launch, overlap_launches
from tilewright.workloads.executors.streams import Step, steps_of
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.timeline import Span


class GpuExecutor(Executor):
    """A host task that cannot be captured is called at every run, between the graphs before and after it."""

    def __init__(self, plan: BatchPlan) -> None:
        super().__init__(plan)
        target: Any = plan.backend.target
        self._gpu = find_gpu(target, plan.device)
        steps = steps_of(plan)
        if plan.machine and has_dependent_launch(self._gpu.arch if self._gpu else target.arch):
            self.dependent_launches = overlap_launches(steps, plan)
        side_by_side(
            executable.build for executable in {step.record.executable for step in steps if step.record}
        )
        self.launches = sum(step.tasks > 0 for step in steps)
        self._segments = [list(group) for _, group in itertools.groupby(steps, lambda step: step.capturable)]
        self.is_capturable = all(step.capturable for step in steps)
        self._side_streams: dict[int, Any] = {}
        self._graphs: list[Any] | None = None
        self._events: tuple[Any, Any] | None = None  # around the last run

    def run(self, spans: list[Span] | None) -> None:
        if self._gpu is None:
            raise LaunchError(f"the target '{self.plan.target}' has no GPU here to run on")
        import torch

        with torch.cuda.device(self._gpu.index):
            if torch.cuda.is_current_stream_capturing():
                return self._join_capture(spans)
            if self._events and self._graphs is None and spans is None:
                self._graphs = [
                    self._capture(steps) if steps[0].capturable else None for steps in self._segments
                ]
            began, ended = self._events or (_timer(), _timer())
            stream = torch.cuda.current_stream(self._gpu.index)
            began.record(stream)
            marks: list[Any] | None = None if spans is None else []
            for steps, graph in itertools.zip_longest(self._segments, (spans is None and self._graphs) or ()):
                graph.replay() if graph else self._issue(steps, marks)
            ended.record(stream)
            self._events = began, ended
        if spans is not None:
            ended.synchronize()
            for step, *events in marks or ():
                start, end = (began.elapsed_time(event) * 1e3 for event in events)
                spans.append(Span(step.batch, step.position, 0, step.stream, start, end, step.tasks))

    def _join_capture(self, spans: list[Span] | None) -> None:
        if spans is not None or not self.is_capturable:
            raise LaunchError(
                "a traced run, or a host task without capturable=True, cannot join a CUDA graph"
            )
        for steps in self._segments:
            self._issue(steps, None)

    def _issue(self, steps: list[Step], marks: list[Any] | None) -> None:
        """Stream 0 is the current one. The others fork from it, and join it again at the end."""
        import torch

        current = torch.cuda.current_stream()
        streams = {k: self._side_stream(k) for k in {step.stream for step in steps if step.capturable} if k}
        awaited = {earlier for step in steps for earlier in step.waits}
        events: dict[Step, Any] = {}
        for side in streams.values():
            side.wait_stream(current)
        try:
            for step in steps:
                stream = streams.get(step.stream, current)
                torch.cuda.set_stream(stream)
                for earlier in step.waits:
                    if earlier in events:
                        stream.wait_event(events[earlier])
                timed = marks is not None and step.tasks
                start = stream.record_event(_timer()) if timed else None
                step.issue()
                if marks is not None and timed:
                    marks.append((step, start, stream.record_event(_timer())))
                if step in awaited:
                    events[step] = stream.record_event()
        finally:
            torch.cuda.set_stream(current)
            for side in streams.values():
                current.wait_stream(side)

    def _side_stream(self, number: int) -> Any:
        import torch

        if number not in self._side_streams:
            self._side_streams[number] = torch.cuda.Stream()
        return self._side_streams[number]

    def _capture(self, steps: list[Step]) -> Any:
        return _captured(lambda: self._issue(steps, None), steps, self._side_stream(0))

    def device_time_ms(self) -> float | None:
        if self._events is None:
            return None
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1]))

    def is_complete(self) -> bool:
        return self._events is None or bool(self._events[1].query())


def one_graph(executors: Sequence[GpuExecutor]) -> Any:
    """Of a run of each in turn. All must be capturable, on the current device, and have run before."""

    def issue() -> None:
        for executor in executors:
            executor.run(None)

    steps = [step for executor in executors for segment in executor._segments for step in segment]
    return _captured(issue, steps, executors[0]._side_stream(0))


def _captured(issue: Callable[[], None], steps: list[Step], stream: Any) -> Any:
    """The default stream cannot be captured, so `stream` is another."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), _own_workspaces(steps):
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            issue()
            graph.capture_end()
        except BaseException:
            if torch.cuda.is_current_stream_capturing():
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
            raise
    return graph


@contextlib.contextmanager
def _own_workspaces(steps: list[Step]) -> Iterator[None]:
    """Makes a host task's cuBLAS workspace part of the graph's own memory.

    torch.compile frees the shared ones when it captures, and a graph that used one would then write to freed memory.
    """
    import torch

    if not any(step.batch.host_call for step in steps):
        yield
        return
    torch.cuda.current_blas_handle()  # each thread has its own, which cannot be made during a capture
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _timer() -> Any:
    import torch

    return torch.cuda.Event(enable_timing=True)
