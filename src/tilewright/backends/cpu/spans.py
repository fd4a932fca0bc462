"""Bounds an index or a pointer over a whole row when the kernel runs, by the interval arithmetic of `runs.h`."""

from __future__ import annotations

from tilewright.analysis.lanes import source_position
from tilewright.analysis.runs import divisor_of
from tilewright.backends.cpu.storage import ZERO, Position
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Value, constant_of, types


def span_of(tiles: Tiles, value: Value, row: Position, axis: int) -> str:
    """Declares a `Span` that holds every lane, masked or not."""
    known, key = tiles.code.scopes[-1].known, (span_of, value, axis, *row)
    if key not in known:
        tiles.include("runs.h")
        dtype = types.i64 if value.dtype.is_ptr() else value.dtype
        limits = (dtype.lowest, dtype.highest) if value.dtype.is_ptr() else tiles.facts.ranges[value]
        whole = "(Span){{{}, {}}}".format(*map(float, limits))
        exact = _exact(tiles, value, row, axis)
        known[key] = tiles.code.declare("Span", "span", f"span_within({exact}, {whole})" if exact else whole)
    return known[key]


def _exact(tiles: Tiles, value: Value, row: Position, axis: int) -> str:
    """As if nothing wrapped."""
    op, runs = value.op, tiles.facts.runs
    if not runs.varies(value, axis):
        return f"just({tiles.scalar(value, row)})"
    if op is None or op not in tiles.plan.lazy:
        return ""
    if op.name == "arange":
        return f"(Span){{{op.attrs['start']}, {op.attrs['start'] + value.shape[0] - 1}}}"
    sources = runs.sources(value, axis)[op.name == "select" :]
    if not sources or not all(x.dtype.is_int() or x.dtype.is_ptr() for x, _ in sources):
        return ""
    position = source_position(op, row, ZERO) if op.traits.layout else row
    a, b = (span_of(tiles, x, position, along) for x, along in (sources[0], sources[-1]))
    if op.traits.layout or (op.name == "cast" and not value.dtype.is_bool()):
        return a
    match op.name:
        case "add" | "sub" | "mul" | "quot" | "rem":
            return f"span_{op.name}({a}, {b})"
        case "addptr":
            return f"span_add({a}, span_mul({b}, just({value.dtype.element_ty.itemsize})))"
        case "select" | "min" | "max":
            return f"span_of_both({a}, {b})"
        case "abs":
            return f"span_of_both({a}, span_sub(just(0), {a}))"
        case "shl" if (shift := constant_of(op.operands[1])) in range(value.dtype.bits):
            return f"span_mul({a}, just(0x1p{shift}))"
        case "shr" if divisor := divisor_of(op):  # which rounds down, not toward zero
            return f"span_add(span_quot({a}, just({divisor}.0)), (Span){{-({a}.low < 0), 0}})"
    return ""
