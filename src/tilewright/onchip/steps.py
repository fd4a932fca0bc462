"""A kernel at the level of buffers: scalar IR and control flow, with a `Step` for all work on tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tilewright.analysis.flow import needed
from tilewright.errors import SourceLine
from tilewright.ir import Block, ElementType, Op, Value

WORKSPACE = "workspace"  # a program's own stretch of global memory

VECTOR_UNITS = ("scalar", "vector", "load", "store")
MATRIX_UNITS = ("stage", "feed", "multiply", "drain")

Number = Value | int


@dataclass(eq=False)
class Storage:
    """Bytes that the plan must place."""

    name: str
    space: str
    nbytes: int  # of one copy
    loc: SourceLine | None = None
    kind: str = "tile"  # or "scratch"
    copies: int = 1
    merged: Storage | None = None  # the storage that it shares, as an in-place result does
    offset: int = 0
    rotating_loop: Op | None = None  # the loop whose iterations take the copies in turn

    @property
    def root(self) -> Storage:
        root = self
        while root.merged is not None:
            root = root.merged
        if self.merged is not None:
            self.merged = root
        return root


@dataclass(frozen=True)
class Ref:
    """A matrix within a storage."""

    storage: Storage
    dtype: ElementType
    rows: int
    cols: int
    pitch: int  # elements from one row to the next
    at: Number = 0  # the first element
    valid: tuple[Number, Number] | None = None  # the leading rows and columns that count, if not all do
    by_columns: bool = False

    @property
    def dense(self) -> bool:
        return self.rows == 1 or self.pitch == self.cols

    @property
    def flat(self) -> Ref:
        """One row that covers all of them, with their padding."""
        return replace(self, rows=1, cols=self.rows * self.pitch, pitch=self.rows * self.pitch)

    @property
    def numbers(self) -> list[Value]:
        return [n for n in (self.at, *(self.valid or ())) if isinstance(n, Value)]

    def viewed(self, dtype: ElementType) -> Ref:
        """The same bytes, as another type."""
        old, new = self.dtype.itemsize, dtype.itemsize
        return replace(self, dtype=dtype, cols=-(-self.cols * old // new), pitch=self.pitch * old // new)


@dataclass(eq=False, repr=False)
class Step(Op):
    """One instruction. Its operands and results are scalars.

    One that reaches global memory names the parameters that it may go through, in `reads` or `writes`.
    """

    unit: str = "vector"
    dst: Ref | None = None
    srcs: Sequence[Ref] = ()
    scratch: Sequence[Ref] = ()
    in_place: bool = False  # dst may be a source that is not used again
    reads: frozenset[str | None] = field(default_factory=frozenset)
    writes: frozenset[str | None] = field(default_factory=frozenset)

    @property
    def written(self) -> list[Ref]:
        return [self.dst, *self.scratch] if self.dst else list(self.scratch)

    @property
    def refs(self) -> list[Ref]:
        return [*self.written, *self.srcs]


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A tile is stored by rows of its last long axis; axes of extent 1 make no difference."""
    *outer, last = [extent for extent in shape if extent > 1] or [1]
    return math.prod(outer), last


def steps_in(scope: Block | Op) -> Iterator[Step]:
    return (op for op in scope.walk() if isinstance(op, Step))


def needed_steps(
    body: Block, is_root: Callable[[Op], bool], through_storage: bool
) -> set[Op | Value | Storage]:
    """The ops and scalars that the root ops depend on, and with `through_storage` the steps that feed them."""
    more: list[tuple[Step | Storage, Step | Storage | Value]] = []
    for step in steps_in(body):
        more += [(step, n) for ref in step.refs for n in ref.numbers]
        if through_storage:
            more += [(step, ref.storage) for ref in step.srcs]
            more += [(step.dst.storage, step)] if step.dst else []
    return needed(body, is_root, more)


def remove_dead_steps(body: Block) -> None:
    def matters(op: Op) -> bool:
        if isinstance(op, Step):
            return bool(op.writes) or op.name in ("wait", "print")
        return not op.regions and op.has_effects

    alive = needed_steps(body, matters, through_storage=True)
    keep_only(body, alive.__contains__)


def keep_only(block: Block, keep: Callable[[Op], bool]) -> None:
    block.ops = [op for op in block.ops if keep(op)]
    for op in block.ops:
        for region in op.regions:
            keep_only(region, keep)
