"""Infers read-after-write, write-after-read and write-after-write edges from footprints."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence

from tilewright.footprints import Footprint
from tilewright.workloads.overlap import Budget, TooManyPairs, overlapping_pairs

Uses = Sequence[Sequence[tuple[Footprint, bool]]]  # for each step, its footprints and whether it writes them

_STRETCH = 64  # steps


def infer_edges(uses: Uses) -> list[set[int]]:
    """For each step, the earlier steps to wait for.

    Where most steps meet most others, only those of one stretch are compared, and each stretch follows the last.
    """
    with contextlib.suppress(TooManyPairs):
        return list(_exact_edges(uses, Budget(sum(map(len, uses)))))
    edges = []
    for start in range(0, len(uses), _STRETCH):
        _, *rest = _exact_edges(uses[start : start + _STRETCH], Budget(math.inf))
        edges.append(set(range(max(start - _STRETCH, 0), start)))
        edges += [{start + k for k in found} | ({start} if start else set()) for found in rest]
    return edges


def _exact_edges(uses: Uses, budget: Budget) -> Iterator[set[int]]:
    numbers: dict[Footprint, int] = {}
    steps = [[(numbers.setdefault(f, len(numbers)), writes) for f, writes in step] for step in uses]
    written = [False] * len(numbers)
    for step in steps:
        for k, writes in step:
            written[k] |= writes
    meets = [[k] for k in range(len(numbers))]
    for j, k in overlapping_pairs(list(numbers), written, budget):
        meets[j].append(k)
        meets[k].append(j)

    writer = [-1] * len(numbers)
    readers: list[list[int]] = [[] for _ in numbers]  # since the last write
    for now, step in enumerate(steps):
        edges: set[int] = set()
        for k, writes in step:
            # This footprint's last writer has waited for all that came before it.
            since = max(writer[k], 0)
            edges.update(writer[j] for j in meets[k] if writer[j] >= since)
            for j in meets[k] if writes else ():
                if readers[j] and readers[j][-1] >= since:
                    edges.update(readers[j][bisect.bisect_left(readers[j], since) :])
        for k, writes in step:
            if writes:
                writer[k], readers[k] = now, []
            else:
                readers[k].append(now)
        budget.spend(len(edges) + sum(len(meets[k]) for k, _ in step))
        yield edges


def pruned(edges: Sequence[set[int]], horizon: int = 4096) -> list[tuple[int, ...]]:
    """Drops the edges that others imply, as far as paths within the last `horizon` steps show."""
    mask = (1 << horizon) - 1
    ancestors: dict[int, int] = {}  # bit d: the step d + 1 before this one
    kept_edges = []
    for now, before in enumerate(edges):
        reached, kept = 0, []
        for step in sorted(before, reverse=True):
            distance = now - step - 1
            if distance >= horizon:
                kept.append(step)
            elif not reached >> distance & 1:
                kept.append(step)
                reached |= (ancestors[step] << 1 | 1) << distance
        ancestors[now] = reached & mask
        ancestors.pop(now - horizon, None)
        kept_edges.append(tuple(reversed(kept)))
    return kept_edges
