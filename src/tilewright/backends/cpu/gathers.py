"""Moves a row a vector at a time, whatever its addresses and its mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.analysis.lanes import source_position
from tilewright.backends.c.scalars import c_type
from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.narrowing import low_words
from tilewright.backends.cpu.rows import RowAccess
from tilewright.backends.cpu.storage import ZERO, Dense, Index, Position, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Value, types

Part = tuple[Value, Position]


@dataclass(frozen=True)
class Addresses:
    """Of one vector's lanes: `base[lane]`; with `index`, `base[index[lane]]`; or else those in the array `far`."""

    position: Position
    active: str
    base: str = ""
    index: str = ""
    far: str = ""
    is_table: bool = False  # whether no index reaches past two vectors


def each_vector(access: RowAccess, row: Position, chunks: Iterable[Index]) -> Iterator[Addresses]:
    return (_addresses(access, moved_to(row, access.axis, chunk)) for chunk in chunks)


def down_the_columns(access: RowAccess) -> Iterator[Addresses]:
    """Takes each vector of every row in turn, so that what the rows have in common is worked out once."""
    for chunk in access.tiles.chunks(access.extent, unroll=False):
        with access.tiles.each(access.shape, but=access.axis) as row:
            yield _addresses(access, moved_to(row, access.axis, chunk))


def _addresses(access: RowAccess, position: Position) -> Addresses:
    tiles, code, chunk, typed = (
        access.tiles,
        access.code,
        position[access.axis],
        f"({c_type(access.dtype)} *)",
    )
    masks = [tiles.vector(access.mask, position)] if access.mask else []
    masks += [f"first_lanes({chunk.count})"] * (chunk.count != "W")
    active = code.declare("vi32", "active", " & ".join(masks) or "integers(-1)")
    if access.stride == 1:
        return Addresses(
            position, active, f"({typed}{_at_lane_0(tiles, access.pointer, position)} + {chunk.code})"
        )
    parts = _offsets(
        access, moved_to([ZERO] * len(position), access.axis, chunk) if access.has_pattern else position
    )
    if parts is None:
        far = code.fresh("at")
        code.line(f"SPILLED({far}, {tiles.vector(access.pointer, position)});")
        return Addresses(position, active, far=far)
    fixed, varying = parts
    find = partial(low_words, tiles) if access.op in tiles.narrow else tiles.variable
    index = " + ".join(tiles.as_vector(find(*part), types.i32).code for part in varying)
    if access.has_pattern:
        fixed, index = (
            [(access.pointer, position)],
            " - ".join([index, *(_at_lane_0(tiles, *part) for part in varying)]),
        )
    base = " + ".join(_at_lane_0(tiles, *part) for part in fixed)
    return Addresses(
        position,
        active,
        f"({typed}{base})",
        code.declare("vi32", "index", index, chunk.level if access.has_pattern else None),
        is_table=not access.has_pattern
        and sum(tiles.facts.ranges[x].high for x, _ in varying) < 2 * tiles.width,
    )


def _at_lane_0(tiles: Tiles, value: Value, position: Position) -> str:
    return tiles.scalar(value, [ZERO if index.count else index for index in position])


def _offsets(access: RowAccess, position: Position) -> tuple[list[Part], list[Part]] | None:
    """Takes a pointer apart into what is the same in every lane and what varies, if that is 32-bit offsets.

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
    fits = not is_summed and all(offset.dtype is types.i32 for offset, _ in varying)
    if not varying or not (fits or access.op in tiles.narrow):
        return None
    return [(pointer, position), *((offset, place) for offset, place, varies in steps if not varies)], varying


def gather_vectors(access: RowAccess, to: Dense, vectors: Iterable[Addresses]) -> None:
    tiles, code, dtype, bits = access.tiles, access.code, access.dtype, 8 * access.dtype.itemsize
    # Lanes that are computed from their own numbers, by `//` or `%`, often lie close together.
    is_computed = tiles.facts.runs.cone([access.pointer], access.axis) is not None
    is_near = is_computed and (
        access.view.kind(access.axis) != "affine" or abs(access.stride or 3 * (not access.has_pattern)) < 3
    )
    for at in vectors:
        given = access.op.other and lanes.to_memory(tiles.vector(access.op.other, at.position), dtype)
        place, count = to.address(at.position), at.position[access.axis].count
        rest = f"{at.active}, (vu{bits}){given or '{0}'}, {count}"
        if at.index:
            nearness = "TABLE" if at.is_table else int(is_near)
            code.line(f"gather_{bits}({place}, {at.base}, {at.index}, {rest}, {nearness});")
        elif at.far:
            code.line(f"gather_far_{bits}({place}, {at.far}, {rest}, {int(is_near)});")
        else:
            code.line(
                lanes.store(place, dtype, count, lanes.load_where(at.base, dtype, at.active, given or ""))
            )


def scatter_vectors(access: RowAccess, value: Value, vectors: Iterable[Addresses]) -> None:
    code, dtype, bits = access.code, access.dtype, 8 * access.dtype.itemsize
    for at in vectors:
        data = lanes.to_memory(access.tiles.vector(value, at.position), dtype)
        if at.index:
            code.line(f"scatter_{bits}({at.base}, {at.index}, {at.active}, (vu{bits}){data});")
        elif at.far:
            code.line(f"scatter_far_{bits}({at.far}, {at.active}, (vu{bits}){data});")
        else:
            code.line(lanes.store_where(at.base, dtype, at.active, data))
