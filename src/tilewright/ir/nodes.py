"""Values, operations, blocks and functions. `ops.py` says what each operation means."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import SourceLine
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

    def __repr__(self) -> str:
        return f"<%{self.name or (self.op.name if self.op else 'param')}: {self.type}>"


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
    while op := value.made_by("broadcast", "reshape", "permute"):
        value = op.operands[0]
    return op.attrs["value"] if (op := value.made_by("const")) else None


def splat_source(value: Value) -> Value | None:
    """The scalar that fills `value`, or None if its lanes may differ."""
    while value.shape and (op := value.made_by("broadcast", "reshape", "permute")):
        value = op.operands[0]
    return None if value.shape else value


def mask_of(op: Op) -> Value | None:
    """The mask of a load, store or atomic."""
    position = {"load": 1, "store": 2, "atomic": 2}.get(op.name)
    return op.operands[position] if position is not None and position < len(op.operands) else None
