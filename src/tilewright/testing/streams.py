"""Streams, events and timers for a device on which everything has happened by the time its call returns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton.testing

from tilewright.runtime.compiler import cache_info
from tilewright.testing.devices import CUDA

_handles = itertools.count()


class Event:
    device = CUDA

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        _say_what_is_timed()
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class Stream:
    device, device_index, priority = CUDA, 0, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = self.stream_id = next(_handles)
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Stream:
        self._entered.enter_context(using(self))
        return self

    def __exit__(self, *_: Any) -> None:
        self._entered.close()

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self, other: Any = None) -> None:
        pass

    wait_stream = wait_event = synchronize


DEFAULT_STREAM = Stream()


class _Current(threading.local):
    stream = DEFAULT_STREAM


current = _Current()


def current_stream(device: Any = None) -> Stream:
    return current.stream


def set_stream(stream: Stream | None) -> None:
    current.stream = stream or current.stream


@contextlib.contextmanager
def using(stream: Stream | None) -> Iterator[None]:
    previous = current.stream
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


@functools.cache
def _say_what_is_timed() -> None:
    print("tilewright: these times were measured on the CPU, and say nothing about a GPU", file=sys.stderr)


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds, as Triton's gives them. That one makes at least eight calls, and here one can take minutes."""
    _say_what_is_timed()

    def milliseconds() -> float:
        for tensor in grad_to_none or ():
            tensor.grad = None
        start = time.perf_counter()
        fn()
        return 1000 * (time.perf_counter() - start)

    before, first = cache_info(), milliseconds()
    times = [first] if first > warmup + rep and cache_info() == before else []
    while not times or (sum(times) < rep and len(times) < 1000):
        times.append(milliseconds())
    return triton.testing._summarize_statistics(times, quantiles, return_mode)


def do_bench_cudagraph(fn: Callable[[], Any], rep: float = 20, *args: Any, **kwargs: Any) -> Any:
    return do_bench(fn, 0, rep, *args, **kwargs)
