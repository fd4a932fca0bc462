"""A compiled workload."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.backends import get_target
from tilewright.backends.base import is_deferring
from tilewright.backends.dispatch import Dispatch
from tilewright.backends.gpu.devices import find_gpu
from tilewright.callsite import calling_line
from tilewright.errors import CompileError, Error, LaunchError, located
from tilewright.runtime.arguments import check_options
from tilewright.runtime.context import target_for
from tilewright.workloads.dispatching import dispatch_of
from tilewright.workloads.executors import Executor, executor_for
from tilewright.workloads.explaining import explanation
from tilewright.workloads.expressions import Source, UnboundSymbol
from tilewright.workloads.limits import MOST_UNROLLED, check_count, refusing_deep_nests
from tilewright.workloads.nodes import Node
from tilewright.workloads.plan import BatchPlan
from tilewright.workloads.schedule import Schedule
from tilewright.workloads.sources import Sources
from tilewright.workloads.timeline import Span, chrome_trace
from tilewright.workloads.tracing import current_trace

_LEAST_REAL_FIRST = ("source only", "interpreter", "simulator", "hardware")
_running: ContextVar[tuple[Program, ...]] = ContextVar(
    "tilewright_programs", default=()
)  # host tasks inherit it


@dataclass(frozen=True)
class Stats:
    """Describes the last run; before any, the next."""

    task_count: int
    launches: int  # what fusion has left; on a GPU, a parallel loop over one kernel is one
    workers: int
    compile_time_ms: float
    execute_time_ms: float
    runs_on: str  # "hardware", "simulator" (the emitted code) or "interpreter" (the IR)
    total_cycles: int | None  # modelled, on targets that have a model; never measured


class Program:
    """A compiled workload. Execute it many times, and rebind its tensors and sizes in between."""

    def __init__(
        self,
        root: Node,
        name: str,
        schedule: Schedule,
        target: str | None,
        *,
        fuse: bool = True,
        require_hardware: bool = False,
        codegen_artifact_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        began = time.perf_counter()
        check_options(options)
        self.name = name
        self._root, self._schedule, self._options = root, schedule, options
        self._require_hardware, self._fuse = require_hardware, fuse
        self._sources = Sources(root)
        with located(calling_line()):
            self.target = target_for(target, self._sources.device())
        self._unfused: str | None = None  # why
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._last: Executor | None = None
        self._host_time_ms = 0.0
        try:
            self._prepared()
        except UnboundSymbol:
            self._compile_ahead()
        if codegen_artifact_dir is not None:
            self._write_files(Path(codegen_artifact_dir))
        self._compile_time_ms = (time.perf_counter() - began) * 1e3

    def _device(self) -> str:
        device = self._sources.device()
        target_for(self.target, device)  # a rebinding may have moved the arrays
        target: Any = get_target(self.target)
        if device is None and target.device == "cuda" and (gpu := find_gpu(target)):
            return f"cuda:{gpu.index}"
        return device or target.device

    def _executor_for(self, values: Mapping[Source, Any]) -> Executor:
        self._unfused = None if self._fuse else "fuse=False"
        token = is_deferring.set(True)
        try:
            if self._fuse:
                try:
                    return executor_for(self._plan(values, fuse=True))
                except CompileError as error:  # if a task's own kernel is at fault, it comes again
                    self._unfused = f"a fused kernel does not compile: {error.message.splitlines()[0]}"
            return executor_for(self._plan(values, fuse=False))
        finally:
            is_deferring.reset(token)

    def _plan(self, values: Mapping[Source, Any], fuse: bool) -> BatchPlan:
        with refusing_deep_nests(loc := calling_line()), located(loc):
            read, device = dict(values).__getitem__, self._device()
            return BatchPlan(self._root, read, self._schedule, self.target, device, self._options, fuse)

    def _prepared(self) -> Executor:
        if self._sources.refresh() or self._executor is None:
            self._executor = None
            with located(calling_line()):
                self._sources.allocate(self._device())
            executor = self._executor_for(self._sources.values)
            if self._require_hardware and (runs_on := _runs_on(executor.plan)) != "hardware":
                problem = f"the target '{self.target}' has no device here (it has: {runs_on})"
                raise LaunchError(f"{problem}, and require_hardware is set", calling_line())
            self._executor = executor
        return self._executor

    def _compile_ahead(self) -> None:
        """Compiles with stand-ins for the symbols. What is wrong shows once they have values."""
        with contextlib.suppress(Error):
            self._executor_for({s: 1 if x is None else x for s, x in self._sources.values.items()})

    def bind(self, changes: Mapping[Any, Any] | None = None, /, **named: Any) -> Program:
        """Changes this program's sizes, lengths, tensors and symbols, by name or by object."""
        checked = self._sources.checked({**(changes or {}), **named})
        self._refuse_reentry()
        with self._lock:
            self._sources.refresh()
            self._sources.values.update(checked)
            self._executor = None
        return self

    def set_axis_sizes(self, sizes: Mapping[Any, int]) -> None:
        """Resizes DenseDyn axes, as `bind` does."""
        self.bind(sizes)

    def set_symbol(self, name: str, value: Any) -> None:
        """Gives a Symbol a new value, as `bind` does."""
        self.bind({name: value})

    set_symbol_u64 = set_symbol_f32 = set_symbol_ptr = set_symbol

    def execute(self, trace: str | os.PathLike[str] | None = None) -> None:
        """Runs the tasks. On a GPU it enqueues them on the current stream; elsewhere it waits for them."""
        self._refuse_reentry()
        if current_trace():
            raise LaunchError(
                "a program cannot run inside a workload; call its workload there", calling_line()
            )
        if trace is not None and (Path(trace).is_dir() or not os.access(Path(trace).parent, os.W_OK)):
            raise LaunchError(f"cannot write the trace to {trace}", calling_line())
        spans: list[Span] | None = None if trace is None else []
        with self._lock:
            executor = self._last = self._prepared()
            if spans is not None and executor.launches > MOST_UNROLLED:
                check_count(executor.launches, MOST_UNROLLED, "a trace has each launch", calling_line())
            token, began = _running.set((*_running.get(), self)), time.perf_counter()
            try:
                executor.run(spans)
            finally:
                self._host_time_ms = (time.perf_counter() - began) * 1e3
                _running.reset(token)
        if trace is not None:
            by_stream = executor.plan.backend.target.device == "cuda"
            Path(trace).write_text(json.dumps(chrome_trace(self.name, spans or [], by_stream), default=str))

    def _refuse_reentry(self) -> None:
        if self in _running.get():
            raise LaunchError("a task cannot run or rebind the program that it belongs to", calling_line())

    def synchronize(self) -> None:
        """Waits for the last run, which only a GPU can still be busy with."""
        if self._last:
            self._last.device_time_ms()

    def is_complete(self) -> bool:
        return self._last is not None and not self._lock.locked() and self._last.is_complete()

    @property
    def stats(self) -> Stats:
        """Counts and times, of the last run if there was one."""
        executor = self._last or self._prepared()
        plan, device_time = executor.plan, executor.device_time_ms()
        return Stats(
            plan.task_count,
            executor.launches,
            plan.placement.workers,
            self._compile_time_ms,
            self._host_time_ms if device_time is None else device_time,
            _runs_on(plan),
            executor.cycles,
        )

    @property
    def dispatch(self) -> Dispatch:
        """The tasks, their workers and their order."""
        return dispatch_of(self._prepared().plan, self.name)

    def explain(self) -> str:
        """What was fused, and why the rest was not."""
        executor = self._prepared()
        return explanation(
            self.name, executor.plan, self._unfused, executor.launches, executor.dependent_launches
        )

    def files(self) -> dict[str, str]:
        """The generated sources by file name: the kernels', and the dispatch where the target emits one."""
        plan = self._prepared().plan
        files: dict[str, str] = {}
        for k, executable in enumerate(plan.executables):
            own = executable.files()
            clashes = any(files.get(name, text) != text for name, text in own.items())
            files.update({f"variant{k}/{name}" if clashes else name: text for name, text in own.items()})
        return files | plan.backend.dispatch_files(self.dispatch)

    def _write_files(self, folder: Path) -> None:
        for name, text in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def _runs_on(plan: BatchPlan) -> str:
    kinds = {executable.runs_on for executable in plan.executables}
    return min(kinds or {plan.backend.availability().runs_on}, key=_LEAST_REAL_FIRST.index)
