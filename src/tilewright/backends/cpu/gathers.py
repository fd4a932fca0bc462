"""Moves a row a vector at a time, whatever its addresses and its mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.analysis.lanes import source_position
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.rows import RowAccess
from tilewright.backends.cpu.storage import ZERO, Dense, Position, moved_to
from tilewright.ir import Value, types


@dataclass(frozen=True)
class Addresses:
    """Of one vector's lanes: `base[lane]`; with `index`, `base[index[lane]]`; or else those in the array `far`."""

    position: Position
    active: str
    base: str = ""
    index: str = ""
    far: str = ""


def each_vector(access: RowAccess, row: Position) -> Iterator[Addresses]:
    tiles, code = access.tiles, access.code
    for chunk in tiles.chunks(access.extent, unroll=False):
        position = moved_to(row, access.axis, chunk)
        masks = [tiles.vector(access.mask, position)] if access.mask else []
        masks += [f"first_lanes({chunk.count})"] * (chunk.count != "W")
        active = code.declare("vi32", "active", " & ".join(masks) or "integers(-1)")
        typed = f"({c_type(access.dtype)} *)"
        if access.stride == 1:
            yield Addresses(position, active, f"({typed}{tiles.scalar(access.pointer, row)} + {chunk.code})")
        elif parts := _base_and_index(access, position):
            yield Addresses(position, active, f"({typed}{parts[0]})", code.declare("vi32", "index", parts[1]))
        else:
            far = code.fresh("at")
            code.line(f"SPILLED({far}, {tiles.vector(access.pointer, position)});")
            yield Addresses(position, active, far=far)


def _base_and_index(access: RowAccess, position: Position) -> tuple[str, str] | None:
    """Takes a pointer apart, if all that varies is 32-bit offsets.

    Their sum fits 32 bits too, since offsets into an array of 2**31 elements have been widened.
    """
    tiles, runs, pointer, axis = access.tiles, access.tiles.facts.runs, access.pointer, access.axis
    steps: list[tuple[Value, Position, bool]] = []
    while runs.varies(pointer, axis):
        op = pointer.op
        if op is None or op not in tiles.plan.lazy or not (op.traits.layout or op.name == "addptr"):
            return None
        if op.traits.layout:
            ((_, axis),), position = runs.sources(pointer, axis), source_position(op, position, ZERO)
        else:
            offset = op.operands[1]
            if (cast := offset.made_by("cast")) in tiles.plan.lazy and cast and offset.dtype is types.i64:
                offset = cast.operands[0] if cast.operands[0].dtype is types.i32 else offset
            steps.append((offset, position, runs.varies(offset, axis)))
        pointer = op.operands[0]
    varying = [(offset, place) for offset, place, varies in steps if varies]
    is_summed = len(varying) > 1 and None in tiles.facts.footprint.through(access.op)
    if not varying or is_summed or any(offset.dtype is not types.i32 for offset, _ in varying):
        return None

    def first_lane(value: Value, place: Position) -> str:
        return tiles.scalar(value, [ZERO if index.count else index for index in place])

    base = [first_lane(pointer, position), *(first_lane(x, at) for x, at, varies in steps if not varies)]
    return " + ".join(base), " + ".join(tiles.vector(offset, place) for offset, place in varying)


def gather_row(access: RowAccess, row: Position, to: Dense) -> None:
    tiles, code, dtype, bits = access.tiles, access.code, access.dtype, 8 * access.dtype.itemsize
    # Lanes that are computed from their own numbers, by `//` or `%`, often lie close together.
    is_computed = tiles.facts.runs.cone([access.pointer], access.axis) is not None
    is_near = is_computed and (access.view.kind(access.axis) != "affine" or abs(access.stride or 3) < 3)
    for at in each_vector(access, row):
        given = access.op.other and lanes.to_memory(tiles.vector(access.op.other, at.position), dtype)
        place, count = to.address(at.position), at.position[access.axis].count
        rest = f"{at.active}, (vu{bits}){given or '{0}'}, {count}"
        if at.index:
            code.line(f"gather_{bits}({place}, {at.base}, {at.index}, {rest}, {int(is_near)});")
        elif at.far:
            code.line(f"gather_far_{bits}({place}, {at.far}, {rest}, {int(is_near)});")
        else:
            code.line(
                lanes.store(place, dtype, count, lanes.load_where(at.base, dtype, at.active, given or ""))
            )


def scatter_row(access: RowAccess, row: Position, value: Value) -> None:
    code, dtype, bits = access.code, access.dtype, 8 * access.dtype.itemsize
    for at in each_vector(access, row):
        data = lanes.to_memory(access.tiles.vector(value, at.position), dtype)
        if at.index:
            code.line(f"scatter_{bits}({at.base}, {at.index}, {at.active}, (vu{bits}){data});")
        elif at.far:
            code.line(f"scatter_far_{bits}({at.far}, {at.active}, (vu{bits}){data});")
        else:
            code.line(lanes.store_where(at.base, dtype, at.active, data))
