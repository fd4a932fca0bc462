"""The tree that this thread is building, while a workload's body runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.callsite import calling_line
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.nodes import Block, Node

_thread = threading.local()


class Trace:
    def __init__(self, root: Block) -> None:
        self.open = [root]  # the blocks being filled, innermost last

    def add(self, node: Node) -> None:
        self.open[-1].body.append(node)

    def withdraw(self, node: Node) -> None:
        """Takes back a part that was recorded as it was made, and now goes inside another."""
        body = self.open[-1].body
        if node in body:
            body.remove(node)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.open.append(block)
        yield
        self.close(block)

    def close(self, block: Block) -> None:
        if self.open[-1] is not block:
            raise WorkloadError(
                "this loop was left before its end; its body is traced once, so break and return cannot "
                "skip iterations: use `with P.when(condition):`",
                getattr(self.open[-1], "loc", None),
            )
        self.open.pop()


def current_trace() -> Trace | None:
    return getattr(_thread, "trace", None)


def required_trace(what: str) -> Trace:
    if trace := current_trace():
        return trace
    raise WorkloadError(f"{what} works only inside a function decorated with @workload", calling_line())


@contextmanager
def tracing(root: Block) -> Iterator[Trace]:
    """Makes this thread's calls go into `root`."""
    outer, trace = current_trace(), Trace(root)
    _thread.trace = trace
    try:
        yield trace
    finally:
        _thread.trace = outer
    trace.close(root)
