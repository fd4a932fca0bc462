"""Runs programs in turn, many times over, for a caller that neither rebinds nor times them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.workloads.executors.gpu import GpuExecutor, one_graph
from tilewright.workloads.program import Program


class Replay:
    """On a GPU, later runs are one graph. A program's own graph and its two timing events would cost it 5 µs."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs
        self._to_capture: list[Any] = []
        self._graph: Any = None

    def run(self) -> None:
        if self._to_capture and not self._graph:
            self._graph = one_graph(self._to_capture)
        if self._graph:
            self._graph.replay()
            return
        for program in self._programs:
            program.execute()
        executors = [program._last for program in self._programs]
        if all(isinstance(executor, GpuExecutor) and executor.is_capturable for executor in executors):
            self._to_capture = executors
