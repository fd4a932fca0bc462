"""Shares a multiprocessor's warps and registers among programs, their consumers and their producers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.analysis.flow import feeding
from tilewright.analysis.lanes import long_axes
from tilewright.backends.gpu.hopper.ops import GROUP_ROWS, GROUP_WARPS
from tilewright.ir import Block, Op, Value

_GROUP_REGISTERS = 512  # for one thread of each group of warps, in all
_MOST_REGISTERS, _SPARE_REGISTERS = 232, 32  # of a consumer; and those that it needs beside its tiles


class Team(NamedTuple):
    groups: int  # of consumers, which share out the products' rows
    programs: int  # on one multiprocessor
    helpers: int  # groups of warps that the producers lie in
    abreast: int = 1  # groups of consumers that share out the columns instead

    @property
    def consumers(self) -> int:
        return self.groups * self.abreast

    @property
    def launch_registers(self) -> int:
        """What every thread starts with, before the producers give theirs up."""
        return min(_GROUP_REGISTERS // (8 * (self.consumers + self.helpers) * self.programs) * 8, 168)

    @property
    def producer_registers(self) -> int:
        spare = self.launch_registers * (self.consumers + self.helpers) - _MOST_REGISTERS * self.consumers
        return max(spare // self.helpers // 8 * 8, 40 if self.launch_registers >= 128 else 32)

    @property
    def consumer_registers(self) -> int:
        left = (
            self.launch_registers * (self.consumers + self.helpers) - self.producer_registers * self.helpers
        )
        return min(left // self.consumers // 8 * 8, _MOST_REGISTERS)

    def holds(self, tile_bytes: int) -> bool:
        """Whether its consumers can keep tiles of so many bytes in their registers, sharing out their rows."""
        return (
            tile_bytes // (4 * 32 * GROUP_WARPS * self.groups) + _SPARE_REGISTERS <= self.consumer_registers
        )


def teams_for(rows: int, columns: int, helpers: Sequence[int], can_halve: bool) -> Iterator[Team]:
    """The most consumers first: while some wait for the matrix units, others compute."""
    for groups, programs, abreast in (
        (4, 1, 1),
        (2, 1, 1),
        (1, 3, 1),
        (1, 2, 1),
        (1, 1, 1),
        *[(1, 1, 2)] * can_halve,
    ):
        if rows >= groups * GROUP_ROWS and (groups > 1 or rows == GROUP_ROWS):
            teams = (Team(groups, programs, count, abreast) for count in helpers)
            # ptxas holds each matrix instruction to the registers of the launch.
            yield from (team for team in teams if min(columns, 256) // 2 + 30 <= team.launch_registers)


def bytes_of(values: Sequence[Value]) -> int:
    return sum(v.type.size * v.dtype.itemsize for v in values)


def live_tiles(loop: Op) -> list[Value]:
    """The matrices that a loop carries, and the products that don't add to one of them."""
    carried = [v for v in loop.carried if len(long_axes(v.shape)) > 1]
    dots = [op for op in loop.walk() if op.name == "dot"]

    def is_fresh(dot: Op) -> bool:
        sources = feeding(Block(), dot.operands[2:], lambda op: op.operands if op.traits.elementwise else ())
        return not any(v in carried or v.op in dots for v in sources)

    return [*carried, *(dot.result for dot in dots if is_fresh(dot))]
