"""What a pass may ask about an op, in place of comparing its name. `ops.py` gives the answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.ir.nodes import Op
    from tilewright.ir.types import TileType

    TypeRule = Callable[[Op], list[TileType]]

Meaning = Callable[..., Any]  # (op, *operand arrays) -> an array, or a tuple of them


@dataclass(frozen=True)
class OpDef:
    infer: TypeRule
    evaluate: Meaning | None = None  # None where the meaning needs a running program

    elementwise: bool = False  # lane i of the result depends on lane i of the operands alone
    moves: bool = False  # elementwise, but only picks or converts a lane: no arithmetic
    compares: bool = False
    commutative: bool = False
    layout: bool = False  # only repeats or rearranges the lanes of its one operand
    reduces: bool = False  # combines the lanes along `axis`, and drops that axis
    scans: bool = False
    asks_grid: bool = False

    control: bool = False  # runs its regions as statements, and carries values through them
    loop: bool = False

    reads: bool = False  # global memory, through its first operand
    writes: bool = False
    mask_at: int | None = None  # where an optional mask stands among the operands
    ordered: bool = False  # has another effect, so it is never dropped or moved

    @property
    def accesses(self) -> bool:
        return self.reads or self.writes

    @property
    def atomic(self) -> bool:
        return self.reads and self.writes

    @property
    def computes(self) -> bool:
        return self.elementwise and not self.moves


OPS: dict[str, OpDef] = {}
NO_TRAITS = OpDef(lambda op: [])  # of an instruction that only one back end knows


def define(name: str, evaluate: Meaning | None = None, **traits: Any) -> Callable[[TypeRule], TypeRule]:
    """Decorates an op's type rule. A back end names an op of its own with a prefix, as in `aie.step`."""

    def register(infer: TypeRule) -> TypeRule:
        OPS[name] = OpDef(infer, evaluate, **traits)
        return infer

    return register
