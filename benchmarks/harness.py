"""Timing for every benchmark: the contenders take turns, and their medians are compared."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Contenders = Mapping[str, Callable[[], object]]

_SAMPLE_SECONDS = 0.002  # shorter calls are timed in batches


@dataclass(frozen=True)
class Row:
    """One figure. It meets its target if `value` is at least `at_least` and at most `at_most`."""

    work: str
    measure: str  # what `value` is, such as "x torch eager" or "ms"
    value: float
    at_least: float | None = None
    at_most: float | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)  # the medians behind it

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (float("inf") if self.at_most is None else self.at_most)


def speedup(work: str, seconds: Mapping[str, float], peer: str, at_least: float | None = None) -> Row:
    """How many times faster the contender "tilewright" is than `peer`."""
    pair = {name: seconds[name] for name in ("tilewright", peer)}
    return Row(work, f"x {peer}", seconds[peer] / seconds["tilewright"], at_least, seconds=pair)


def geometric_mean(work: str, rows: Sequence[Row], at_least: float | None = None) -> Row:
    return Row(work, rows[0].measure, statistics.geometric_mean(row.value for row in rows), at_least)


def wall_times(
    contenders: Contenders, rounds: int = 31, sync: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Median seconds for a call. On a GPU, pass `torch.cuda.synchronize` as `sync`."""

    def sample(call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        sync()
        return (time.perf_counter() - start) / repeats

    for call in contenders.values():
        sample(call, 2)
    repeats = {name: max(1, round(_SAMPLE_SECONDS / sample(call, 3))) for name, call in contenders.items()}
    return _medians(contenders, rounds, lambda name: sample(contenders[name], repeats[name]))


def kernel_times(contenders: Contenders, rounds: int = 15, calls: int = 10) -> dict[str, float]:
    """Median GPU seconds for a call, from replays of a CUDA graph of `calls` of them."""
    import torch

    graphs = {}
    for name, call in contenders.items():
        for _ in range(3):
            call()
        torch.cuda.synchronize()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for _ in range(calls):
                call()
        graphs[name].replay()

    def sample(name: str) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graphs[name].replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    return _medians(contenders, rounds, sample)


def _medians(contenders: Contenders, rounds: int, sample: Callable[[str], float]) -> dict[str, float]:
    """Every other round runs backwards, so that no contender always inherits the same one's caches."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(sample(name))
    return {name: statistics.median(times) for name, times in samples.items()}
