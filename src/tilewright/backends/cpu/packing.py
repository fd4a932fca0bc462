"""Finds the products whose right operand is unpacked from 32-bit words, four neighbours along the shared axis each.

Quantised weights are stored so, and the instructions for bytes want them so: the words are multiplied as they are.
"""

from __future__ import annotations

from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import origin
from tilewright.ir import Op, Value, constant_of, types


def packed_words(dot: Op) -> Value | None:
    """`words`, if the operand is `(words[:, None, :] >> 8 * arange(4)[None, :, None]).to(int8).reshape(K, N)`."""
    right = dot.operands[1]
    reshape = right.made_by("reshape") if right.dtype is types.i8 and dot.result.dtype is types.i32 else None
    cast = reshape and reshape.operands[0].made_by("cast")
    shift = cast and cast.operands[0].made_by("shr")
    if not shift or len(right.shape) != 2 or shift.result.shape != (right.shape[0] // 4, 4, right.shape[1]):
        return None
    (words, axes), (counts, along) = map(origin, shift.operands)
    product = counts.made_by("mul")
    if words.dtype is not types.i32 or axes != (0, 2) or along != (1,) or not product:
        return None
    lanes, step = sorted(product.operands, key=lambda factor: constant_of(factor) is not None)
    arange = origin(lanes)[0].made_by("arange")
    is_bytes = arange and arange.attrs["start"] == 0 and constant_of(step) == 8
    return words if is_bytes and words.shape == shift.result.shape[::2] else None


def largest_byte(words: Value) -> int:
    """As an unsigned number: 255, unless the words were masked."""
    masks = [constant_of(x) for x in op.operands] if (op := words.made_by("and")) else []
    known = (int(mask).to_bytes(4, signed=True) for mask in masks if mask is not None)
    return min(map(max, known), default=255)


def never_unpacked(facts: Facts) -> set[Op]:
    """The reshapes that only such products read."""
    dots = [op for op in facts.order.start if op.name == "dot" and packed_words(op)]
    rights = [dot.operands[1] for dot in dots]
    return {right.op for right in rights if right.op and facts.uses.count(right) == rights.count(right)}
