"""Writes Triton-Ascend's slices as gathers and selects, which every target has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import Function, Op, OpBuilder, Rewriter, Value, types
from tilewright.ir.rewriter import as_pass


def has_slices(function: Function) -> bool:
    return any(op.name in ("extract_slice", "insert_slice") for op in function.walk())


def along(b: OpBuilder, line: Value, axis: int, shape: Sequence[int]) -> Value:
    """A line of lanes, repeated along the other axes of this shape."""
    extents = [line.type.size if k == axis else 1 for k in range(len(shape))]
    return b.broadcast(b.reshape(line, extents), (*shape[:axis], line.type.size, *shape[axis + 1 :]))


def _taken(b: OpBuilder, x: Value, axis: int, line: Value) -> Value:
    return b.value("gather", x, along(b, line, axis, x.shape), axis=axis)


def extract_slice(
    b: OpBuilder, x: Value, *starts: Value, sizes: Sequence[int], steps: Sequence[int]
) -> Value:
    for axis, (start, count, step) in enumerate(zip(starts, sizes or [1] * len(starts), steps)):
        if count != x.shape[axis] or step != 1:
            x = _taken(b, x, axis, b.binary("add", b.binary("mul", b.arange(count), step), start))
    return b.reshape(x, sizes)


def insert_slice(b: OpBuilder, x: Value, part: Value, *starts: Value, steps: Sequence[int]) -> Value:
    inside = b.const(True, types.i1, x.shape)
    for axis, (start, count, step) in enumerate(zip(starts, part.shape, steps)):
        if count == x.shape[axis] and step == 1:
            continue
        lane = b.binary("sub", b.arange(x.shape[axis]), start)
        if count == 1:
            chosen = b.binary("eq", lane, 0)
        else:
            chosen = b.value("and", b.binary("ge", lane, 0), b.binary("lt", lane, count * step))
            if step > 1:
                chosen = b.value("and", chosen, b.binary("eq", b.binary("rem", lane, step), 0))
            part = _taken(b, part, axis, b.binary("quot", lane, step) if step > 1 else lane)
        inside = b.value("and", inside, along(b, chosen, axis, x.shape))
    return b.value("select", inside, b.broadcast(part, x.shape), x)


EXPANSIONS: dict[str, Callable[..., Value]] = {"extract_slice": extract_slice, "insert_slice": insert_slice}


def expand_slices(function: Function, keeps: Callable[[Op], bool] = lambda op: False) -> Function:
    @as_pass
    def expand(b: Rewriter, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name in EXPANSIONS and not keeps(op):
            return [EXPANSIONS[op.name](b, *operands, **op.attrs)]
        return b.copy(op, operands)

    return expand(function) if has_slices(function) else function
