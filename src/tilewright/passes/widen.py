"""Computes offsets and their masks in 64 bits, for arguments of 2**31 elements or more.

The widening stops at loads, at bit operations and at casts that the user wrote.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.flow import feeding
from tilewright.ir import Block, Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.rewriter import region_params

_ARITHMETIC = {"add", "sub", "mul", "quot", "rem", "min", "max", "abs", "select", "reduce", "scan"}
_ADDRESSING = ("addptr", "view", "view_mask")


def widen_offsets(function: Function) -> Function:
    return _Widener(_feeding_offsets(function)).run(function)


def _is_arithmetic(op: Op) -> bool:
    if op.traits.compares or op.name in ("and", "or", "xor"):
        return op.result.dtype.is_bool()
    is_bitwise = op.attrs.get("kind") in ("and", "or", "xor")
    return (
        (op.name in _ARITHMETIC and not is_bitwise)
        or op.traits.layout
        or op.name == "hint"
        or "promoted" in op.attrs
    )


def _feeding_offsets(function: Function) -> set[Value]:
    roots: list[Value] = []
    for op in function.walk():
        # A branch or a loop's test around an access guards it just as a mask does.
        roots += op.steering if op.traits.control else op.operands if op.name in _ADDRESSING else []
        roots += filter(None, [op.mask])

    def through(op: Op) -> list[Value]:
        return list(filter(_can_widen, op.operands)) if _is_arithmetic(op) else []

    return feeding(function.body, filter(_can_widen, roots), through)


def _can_widen(value: Value) -> bool:
    return value.dtype in (types.i1, types.i32, types.i64)


class _Widener(Rewriter):
    """A widened value stands for its original; other uses get its low 32 bits."""

    def __init__(self, found: set[Value]) -> None:
        super().__init__()
        self.found = found

    def _fitted(self, new: Value, old: Value, wide: bool) -> Value:
        return self.cast(new, types.i64 if wide and old.dtype is types.i32 else old.dtype)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.control:
            return self._control(op, operands)
        wide = op.name == "addptr" or (_is_arithmetic(op) and op.result in self.found)
        operands = [self._fitted(new, old, wide) for new, old in zip(operands, op.operands)]
        return operands if wide and "promoted" in op.attrs else self.copy(op, operands)

    def _control(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        slots = [result in self.found for result in op.results]
        wanted = [False] if op.name == "if" else [True] * (len(operands) - len(slots)) + slots
        operands = list(map(self._fitted, operands, op.operands, wanted))

        def copied(block: Block, params: list[TileType]) -> Block:
            wide = [False] if op.name == "while" and block is op.regions[0] else slots
            return self.region(
                params, lambda *v: list(map(self._fitted, self.inline(block, v), block.yields, wide))
            )

        regions = [copied(block, region_params(op, operands)) for block in op.regions]
        self.loc = op.loc
        return self.append(op.name, operands, regions, **op.attrs).results
