"""Values, operations, blocks and functions. `ops.py` says what each operation means."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.errors import SourceLine
from tilewright.ir.traits import NO_TRAITS, OPS, OpDef
from tilewright.ir.types import TileType


class Value:
    """An immutable SSA value: the result of `op`, or a block's parameter when `op` is None."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: TileType, name: str = "", op: Op | None = None) -> None:
        self.type = type
        self.name = name  # the user's name for it, if any; neither unique nor safe to emit as it is
        self.op = op

    @property
    def dtype(self) -> Any:
        """The element type: a ScalarType or a PointerType."""
        return self.type.element

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def made_by(self, *names: str) -> Op | None:
        """The defining op, if it has one of these names."""
        return self.op if self.op is not None and self.op.name in names else None

    @property
    def rearranged_by(self) -> Op | None:
        """The defining op, if it only repeats or rearranges lanes."""
        return self.op if self.op is not None and self.op.traits.layout else None

    def __repr__(self) -> str:
        return f"<%{self.name or (self.op.name if self.op else 'param')}: {self.type}>"


class Slot(NamedTuple):
    """One value that a `for`, `while` or `if` carries."""

    sources: list[Value]  # that flow into it: the first and the next, or each arm's
    names: list[Value]  # that hold it: the result, and then each region's parameter


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    loc: SourceLine | None = None
    results: list[Value] = field(default_factory=list)

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def traits(self) -> OpDef:
        return OPS.get(self.name, NO_TRAITS)

    @property
    def has_effects(self) -> bool:
        """Whether it matters even when nothing uses its results."""
        return any(op.traits.writes or op.traits.ordered or "tag" in op.attrs for op in self.walk())

    # The parts of a memory operation.

    @property
    def pointer(self) -> Value:
        return self.operands[0]

    @property
    def mask(self) -> Value | None:
        position = self.traits.mask_at
        return self.operands[position] if position is not None and position < len(self.operands) else None

    @property
    def other(self) -> Value | None:
        """What a load gives in its masked-off lanes."""
        return self.operands[2] if self.mask and not self.traits.writes else None

    # The parts of a loop or a branch.

    @property
    def bounds(self) -> list[Value]:
        """The start, stop and step of a `for`."""
        return self.operands[:3]

    @property
    def index(self) -> Value:
        return self.body.params[0]

    @property
    def body(self) -> Block:
        return self.regions[-1]

    @property
    def initial(self) -> list[Value]:
        """What a loop starts from."""
        return self.operands[len(self.operands) - len(self.results) :]

    @property
    def carried(self) -> list[Value]:
        """What a loop's body starts from."""
        return self.body.params[len(self.body.params) - len(self.results) :]

    @property
    def steering(self) -> list[Value]:
        """The values that decide which regions run, and how often."""
        return self.regions[0].yields if self.name == "while" else self.operands[:3]

    @property
    def counts_down(self) -> bool:
        return (constant_of(self.bounds[2]) or 0) < 0

    @property
    def trip_count(self) -> int | None:
        """Of a `for` with constant bounds."""
        bounds: list[Any] = [constant_of(bound) for bound in self.bounds] if self.name == "for" else [None]
        if None in bounds:
            return None
        start, stop, step = bounds
        return max(-((start - stop) // step), 0) if step else 0

    @property
    def slots(self) -> list[Slot]:
        if not self.traits.control:
            return []
        if not self.traits.loop:
            then, otherwise = self.regions
            return [Slot([a, b], [r]) for a, b, r in zip(then.yields, otherwise.yields, self.results)]
        return [
            Slot([first, last], [result, *(region.params[k - len(self.results)] for region in self.regions)])
            for k, (first, last, result) in enumerate(zip(self.initial, self.body.yields, self.results))
        ]

    def walk(self) -> Iterator[Op]:
        """This op, then every op nested in it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def __repr__(self) -> str:
        return f"<{self.name} at {self.loc}>"


@dataclass(eq=False)
class Block:
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those nested in it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False)
class Function:
    """One kernel variant. Its parameters are named scalars: numbers and pointers."""

    name: str
    body: Block
    # Parameters known to be multiples of 16: an integer's value, a pointer's address in bytes.
    aligned: frozenset[str] = frozenset()
    attrs: dict[str, Any] = field(default_factory=dict)
    loc: SourceLine | None = None

    @property
    def params(self) -> list[Value]:
        return self.body.params

    def walk(self) -> Iterator[Op]:
        return self.body.walk()


def constant_of(value: Value) -> Any:
    """The Python number that fills `value`, or None if it is not one constant."""
    while op := value.rearranged_by:
        value = op.operands[0]
    return op.attrs["value"] if (op := value.made_by("const")) else None


def splat_source(value: Value) -> Value | None:
    """The scalar that fills `value`, or None if its lanes may differ."""
    while value.shape and (op := value.rearranged_by):
        value = op.operands[0]
    return None if value.shape else value
