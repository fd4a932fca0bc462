"""Says which later batches may read what a batch leaves in a scratch tensor."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.analysis.spans import Spans, Unknown
from tilewright.workloads.batches import Batch
from tilewright.workloads.binding import ViewUse
from tilewright.workloads.fusion.geometry import launches_of, meet, move_together
from tilewright.workloads.fusion.launches import Launch, NotFused
from tilewright.workloads.regions import Region
from tilewright.workloads.scratches import Scratch, Scratches
from tilewright.workloads.series import value_at


class Liveness:
    """`batches` may change, if `note` is told of each new one."""

    def __init__(self, batches: Sequence[Batch | None]) -> None:
        self.batches, self.scratches = batches, Scratches()
        self._users: dict[Scratch, list[int]] = {}
        self._reads_anywhere = any(use.region is None for b in batches if b for use in b.bound.accesses)
        for k in range(len(batches)):
            self.note(k)

    def note(self, position: int) -> None:
        batch = self.batches[position]
        for use in batch.bound.accesses if batch else ():
            if scratch := self.scratches.of(use.region):
                users = self._users.setdefault(scratch, [])
                if users[(at := bisect.bisect_left(users, position)) : at + 1] != [position]:
                    users.insert(at, position)

    def is_scratch(self, use: ViewUse) -> bool:
        return not self._reads_anywhere and self.scratches.of(use.region) is not None

    def readers(self, use: ViewUse, shape: tuple[int, ...], after: int) -> Iterator[int]:
        """Of a scratch view, until it is overwritten."""
        scratch, footprint = self.scratches.of(use.region), use.footprint()
        assert scratch and use.region
        users = self._users.get(scratch, [])
        for at in range(bisect.bisect(users, after), len(users)):
            if batch := self.batches[users[at]]:
                if any(meet(footprint, theirs) for theirs in batch.read):
                    yield users[at]
                if batch.shape == shape and _overwrites(batch, use.region):
                    return


def _overwrites(batch: Batch, region: Region) -> bool:
    origin = (0,) * len(batch.shape)
    if batch.bound.function is None or (ours := region.footprint_at(origin)) is None:
        return False
    for use in batch.bound.accesses:
        if use.writes and use.region and meet(use.footprint(), region.footprint()):
            start = ours.low - value_at(use.region.address, origin)
            is_alike = move_together(region, use.region)
            with contextlib.suppress(NotFused):
                if is_alike and _writes_all(launches_of(batch)[0], use.name, start, ours.high - ours.low):
                    return True
    return False


@functools.lru_cache(maxsize=1024)
def _writes_all(launch: Launch, array: str, start: int, size: int) -> bool:
    """Whether it surely writes these bytes, which count from the array's address."""
    launch = launch.simplified()
    try:
        stored = [
            launch.bytes(op) for op in launch.accesses if op.name == "store" and launch.array(op) == array
        ]
    except Unknown:
        return False
    low = np.array([launch.places[array].address + start])
    sure = [spans for spans in stored if spans.exact]
    return bool(sure) and Spans.joined(sure).covers(Spans(low, low + size, low))
