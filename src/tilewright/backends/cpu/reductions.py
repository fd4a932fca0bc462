"""Reductions, a vector at a time."""

from __future__ import annotations

from tilewright.backends.c.scalars import c_type, literal
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.masks import with_and_without_masks
from tilewright.backends.cpu.storage import Dense, Index, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, ScalarType, TileType
from tilewright.ir.arithmetic import identity_of

_ACCUMULATORS = 4  # enough to hide the latency of an addition


def fold_lanes(tiles: Tiles, kind: str, dtype: ScalarType, vector: str) -> str:
    """Combines a vector's lanes, halving their number at each step."""
    distance = tiles.isa.lanes
    while distance := distance // 2:
        partner = tiles.code.declare(
            lanes.vector_type(dtype), "partner", f"EXCHANGE({lanes.bits_type(dtype)}, {vector}, {distance})"
        )
        vector = tiles.code.declare(
            lanes.vector_type(dtype), "folded", lanes.combine(kind, dtype, partner, vector)
        )
    return f"{vector}[0]{' != 0' * dtype.is_bool()}"


def only_active(vector: str, chunk: Index, dtype: ScalarType, filler: str) -> str:
    return (
        vector if chunk.count == "W" else lanes.select(dtype, f"LANE_NUMBERS < {chunk.count}", vector, filler)
    )


def reduce(tiles: Tiles, op: Op) -> None:
    (x,), result, axis = op.operands, op.result, op.attrs["axis"]
    identity = lanes.splat(literal(identity_of(op.attrs["kind"], x.dtype), x.dtype), x.dtype)
    along = tiles.natural_axis(x)
    if not result.shape:
        tiles.scalars[result] = total = tiles.code.declare(c_type(x.dtype), result.name)
        return _along_lanes(tiles, op, Dense(f"&{total}", TileType(x.dtype, (1,)), (0,)), identity)
    tiles.storage[result] = out = tiles.allocate(result.type, result.name, tiles.plan.last_use(result))
    kept = TileType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    out = Dense(out.pointer, kept, (*out.strides[:axis], 0, *out.strides[axis:]))
    if along == axis:
        _along_lanes(tiles, op, out, identity)
    else:
        _across_rows(tiles, op, out, identity, along)


def _along_lanes(tiles: Tiles, op: Op, out: Dense, identity: str) -> None:
    (x,), kind, axis, code = op.operands, op.attrs["kind"], op.attrs["axis"], tiles.code
    dtype, declared = x.dtype, lanes.vector_type(x.dtype)
    count = _ACCUMULATORS if x.shape[axis] >= 4 * _ACCUMULATORS * tiles.isa.lanes else 1
    with tiles.nest(), tiles.each(x.shape, but=axis) as row:
        totals = [code.declare(declared, "total", identity) for _ in range(count)]
        for _ in with_and_without_masks(tiles, x, row, axis):
            for chunk in tiles.chunks(x.shape[axis]):
                part = tiles.vector(x, moved_to(row, axis, chunk))
                if chunk.count != "W":
                    part = code.declare(declared, "part", only_active(part, chunk, dtype, identity))
                updated = code.declare(declared, "sum", lanes.combine(kind, dtype, part, totals[0]))
                # Rotating the accumulators spreads the work over them without repeating the loop's body.
                code.line(" ".join(f"{to} = {source};" for to, source in zip(totals, [*totals[1:], updated])))
        for other in totals[1:]:
            code.line(f"{totals[0]} = {lanes.combine(kind, dtype, other, totals[0])};")
        code.line(f"*{out.address(row)} = {fold_lanes(tiles, kind, dtype, totals[0])};")


def _across_rows(tiles: Tiles, op: Op, out: Dense, identity: str, along: int) -> None:
    (x,), code = op.operands, tiles.code
    with tiles.nest(), tiles.each(out.type.shape, but=along) as row:
        for chunk in tiles.chunks(x.shape[along]):
            tiles.write(out, moved_to(row, along, chunk), identity)
    with tiles.nest(), tiles.each(x.shape, but=along) as row:
        for chunk in tiles.chunks(x.shape[along]):
            position = moved_to(row, along, chunk)
            here = moved_to(position, op.attrs["axis"], Index("0", code.level))
            total = lanes.combine(
                op.attrs["kind"], x.dtype, tiles.vector(x, position), tiles.read(out, here).code
            )
            tiles.write(out, position, total)
