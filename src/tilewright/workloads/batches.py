"""The unit that a plan orders and an executor runs: the tasks of one call, or of several that were fused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.footprints import Footprint
from tilewright.workloads.binding import Bound
from tilewright.workloads.nodes import HostCall
from tilewright.workloads.series import Number, Selection, Shape
from tilewright.workloads.sites import Site


@dataclass(eq=False)
class Batch:
    """Tasks of one call. They are independent of each other, unless `serial`."""

    site: Site
    selection: Selection
    shape: Shape
    bound: Bound  # over `shape`, as the keys are
    worker_key: Number
    stream_key: Number
    serial: bool
    after: tuple[int, ...]  # the earlier batches to wait for
    count: int = field(init=False)
    members: Sequence[Batch] = ()  # that it was fused from, in program order
    steps: Sequence[str] = ()  # how
    refusals: Sequence[str] = ()  # why it was not fused with more

    def __post_init__(self) -> None:
        self.count = math.prod(self.shape)

    @property
    def host_call(self) -> HostCall | None:
        return self.site.call if self.count and isinstance(self.site.call, HostCall) else None

    @property
    def calls(self) -> Sequence[Batch]:
        return self.members or [self]

    @property
    def title(self) -> str:
        return " + ".join(batch.site.call.name for batch in self.calls)

    @property
    def footprints(self) -> list[tuple[Footprint, bool]]:
        return self.bound.footprints if self.count else []

    @property
    def read(self) -> list[Footprint]:
        return self.bound.read if self.count else []

    @staticmethod
    def join(site: Site, after: tuple[int, ...]) -> Batch:
        """It has no tasks, and only waits."""
        return Batch(site, (), (0,), Bound(), 0, 0, False, after)

    def indices(self) -> Iterator[Shape]:
        return map(self.index, range(self.count))

    def index(self, position: int) -> Shape:
        index = []
        for extent in reversed(self.shape):
            position, at = divmod(position, extent)
            index.append(at)
        return tuple(reversed(index))

    def indices_in(self, call: Batch, position: int) -> Iterator[Shape]:
        """Where the tasks of one of its calls that run at this position are in their site: one, or a whole loop."""
        return map(call.site_index, [self.index(position)] if call.shape == self.shape else call.indices())

    def site_index(self, index: Shape) -> Shape:
        if not isinstance(self.selection, tuple):
            return (int(self.selection[index[0]]),)
        free = iter(index)
        return tuple(next(free) if fixed is None else fixed for fixed in self.selection)
