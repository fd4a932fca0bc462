"""Numbers ops in program order, and says what encloses each."""

from __future__ import annotations

from tilewright.ir import Block, Op, Value


class Order:
    """Each op takes one position, and so does the end of each block, where it yields."""

    def __init__(self, body: Block) -> None:
        self.start: dict[Op, int] = {}
        self.end: dict[Op | Block, int] = {}  # the last position inside it
        self.block_of: dict[Op | Value, Block] = {}
        self._owner: dict[Block, Op] = {}
        self._loops: dict[Block, tuple[Op, ...]] = {}
        self._clock = 0
        self._number(body, ())

    def _number(self, block: Block, loops: tuple[Op, ...]) -> None:
        self._loops[block] = loops
        self.block_of.update(dict.fromkeys(block.params, block))
        for op in block.ops:
            self._clock += 1
            self.start[op] = self._clock
            self.block_of.update(dict.fromkeys([op, *op.results], block))
            runs_once = op.traits.control and not op.traits.loop
            for region in op.regions:
                self._owner[region] = op
                self._number(region, loops if runs_once else (*loops, op))
            self.end[op] = self._clock
        self._clock += 1
        self.end[block] = self._clock

    def owner(self, region: Block) -> Op:
        return self._owner[region]

    def parent(self, item: Op | Value) -> Op | None:
        return self._owner.get(self.block_of[item])

    def ancestors(self, item: Op | Value) -> list[Op]:
        """Innermost first."""
        found = []
        while parent := self.parent(item):
            found.append(item := parent)
        return found

    def loops(self, item: Op | Value | Block) -> tuple[Op, ...]:
        """The ops that may run this again and again, outermost first."""
        return self._loops[item if isinstance(item, Block) else self.block_of[item]]

    def may_follow(self, later: Op, earlier: Op) -> bool:
        """Whether `later` can run after `earlier` has, if only in another iteration."""
        outermost = self.loops(later)[:1]
        return self.start[earlier] < self.start[later] or bool(
            outermost and outermost == self.loops(earlier)[:1]
        )
