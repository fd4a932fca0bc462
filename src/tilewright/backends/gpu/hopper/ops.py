"""Shared memory, barriers and asynchronous products: what a specialised kernel has beyond the tile IR.

The producer and each group of consumers run functions of their own. They meet in rings: the producer fills a ring's
stages in turn, and each stage has one barrier that says "full" and one that says "empty".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import SourceLine
from tilewright.ir import Op, ScalarType, TileType, types
from tilewright.ir.traits import define

GLUON_RELEASE = "3.6"  # Gluon is experimental, and changes between releases
GROUP_WARPS = 4  # that one matrix instruction spans
GROUP_ROWS = 64  # that it computes
SWIZZLE_BYTES, SWIZZLE_ROWS = 128, 8


class NotSpecialized(Exception):
    """Why a kernel keeps to plain Triton."""

    def __init__(self, reason: str, source: SourceLine | None) -> None:
        super().__init__(reason)
        self.source = source


@dataclass(frozen=True)
class Tile:
    """Copies of a tile in shared memory: one for each stage, or for each group.

    A matrix lies as strips of `width` columns, one strip after another.
    """

    name: str
    dtype: ScalarType
    shape: tuple[int, ...]
    copies: int = 1

    @property
    def width(self) -> int:
        return min(self.shape[-1], SWIZZLE_BYTES // self.dtype.itemsize)

    @property
    def bytes(self) -> int:
        """Of one copy."""
        return TileType(self.dtype, self.shape).size * self.dtype.itemsize


class Face(NamedTuple):
    """A tile as an op sees it."""

    tile: Tile
    transposed: bool = False
    shares: int = 1  # the groups among which its first axis, as seen, is divided
    abreast: int = 1  # and those among which its last is

    @property
    def shape(self) -> tuple[int, ...]:
        first, *rest = self.tile.shape[:: -1 if self.transposed else 1]
        *rest, last = first // self.shares, *rest
        return (*rest, last // self.abreast)


class Barrier(NamedTuple):
    """One mbarrier for each stage. A phase ends once `arrivals` have come, and the bytes that they announced."""

    name: str
    stages: int
    arrivals: int


class Ring(NamedTuple):
    full: Barrier
    empty: Barrier


# `slot` is an i32 that picks a tile's copy, and `piece` one that counts runs of `rows` rows through its strips.


@define("group")  # group(): which group of consumers this is
@define("opaque_number")  # opaque_number() {value}: a constant that LLVM does not see
def _number(op: Op) -> list[TileType]:
    return [TileType(types.i32)]


@define("ring.next", ordered=True)
def _next(op: Op) -> list[TileType]:
    """ring.next() {barrier, is_open}: waits for the barrier's next stage, and gives its slot.

    With `is_open`, the first round needs no wait. `cursors.py` replaces this op.
    """
    return [TileType(types.i32)]


@define("barrier.wait", ordered=True)  # (slot, parity) {barrier}: until the phase of that parity has ended
@define("barrier.arrive", ordered=True)  # (slot) {barrier}: once for all the role's threads; not for slot -1
@define("barrier.expect", ordered=True)  # (slot) {barrier, bytes}: arrives, and announces a fetch
@define("barrier.await_copies", ordered=True)  # (slot) {barrier}: the phase also waits for this role's copies
@define("shared.fetch", ordered=True)  # (slot, piece, *coordinates) {tile, map, barrier}: by TMA
@define("shared.send", ordered=True)  # (slot, piece, *coordinates) {tile, map}: by TMA
@define("shared.drain", ordered=True)  # () {written}: until sends have read their tiles, or written them too
@define("shared.copy", ordered=True)  # (slot, pointers[, mask]) {face, vector}: by cp.async, with zeros
@define("shared.copy_piece", ordered=True)  # (slot, piece, pointers[, mask]) {tile, vector}
@define("shared.put", ordered=True)  # (slot, x) {face, part, parts}: one of x's equal runs of columns
@define("shared.patch", ordered=True)  # (slot, piece, x) {tile, column}: into a piece, from that column on
@define("shared.tell", ordered=True)  # (slot, x) {tile}: a scalar
@define("keep_rolled", ordered=True)  # (): asks ptxas not to unroll the loop that this begins
@define("shared.fence", ordered=True)  # (): lets TMA and the matrix units see what was put or patched
def _no_results(op: Op) -> list[TileType]:
    return []


@define("shared.read")
def _read(op: Op) -> list[TileType]:
    """shared.read(slot) {face}."""
    face = op.attrs["face"]
    return [TileType(face.tile.dtype, face.shape)]


@define("shared.hear")
def _hear(op: Op) -> list[TileType]:
    """shared.hear(slot) {tile}: the scalar that was told, or a vector's first lane."""
    return [TileType(op.attrs["tile"].dtype)]


@define("mma")
def _mma(op: Op) -> list[TileType]:
    """mma(acc, left, right) {left, right}: starts acc + left @ right, whose result needs an `mma.wait`.

    An operand with a face is a slot. With `chained`, acc is another product's result, not yet waited for.
    """
    return [op.operands[0].type]


@define("mma.left", lambda op, x: x)
def _left(op: Op) -> list[TileType]:
    """mma.left(x): x, in the registers where a product wants it."""
    return [op.operands[0].type]


@define("mma.wait", ordered=True)
def _wait(op: Op) -> list[TileType]:
    """mma.wait(*results, *lefts) {pending, results}: until only the last `pending` products are running."""
    return [x.type for x in op.operands[: op.attrs["results"]]]


@define("agreed", lambda op, x: x)
def _agreed(op: Op) -> list[TileType]:
    """agreed(x): a condition that all threads share, as ptxas must know to keep a branch's addresses uniform."""
    return [op.operands[0].type]


@define("relayout", lambda op, x: x)
def _relayout(op: Op) -> list[TileType]:
    """relayout(x): the products' layout becomes whichever is asked for."""
    return [op.operands[0].type]
