"""The ops that put a tile's lanes in another order: `sort` and `gather`."""

from __future__ import annotations

from typing import Any

from tilewright.backends.cpu import lanes
from tilewright.backends.cpu.storage import ZERO, Index, last_long_axis, moved_to
from tilewright.backends.cpu.tiles import Tiles
from tilewright.ir import Op, TileType, types


def gather(tiles: Tiles, op: Op) -> None:
    (x, indices), axis, code = op.operands, op.attrs["axis"], tiles.code
    source, out, along = tiles.dense(x), tiles.place(op.result), last_long_axis(op.result.shape)
    last, bounds, bits = x.shape[axis] - 1, tiles.facts.ranges[indices], 8 * x.dtype.itemsize
    step = (
        tiles.facts.forms[indices].constant_stride(along) if bounds.low >= 0 and bounds.high <= last else None
    )
    if step is not None:
        step = step * source.strides[axis] + source.strides[along] * (along != axis)
    with tiles.nest([indices], along), tiles.each(indices.shape, but=along) as row:
        for chunk in tiles.chunks(indices.shape[along], unroll=False):
            position = moved_to(row, along, chunk)
            first = moved_to(row, along, Index(chunk.code, chunk.level))
            if step in (1, -1):
                start = source.address(moved_to(first, axis, Index(tiles.scalar(indices, first))))
                vector = tiles.shuffler(x.dtype).load(start, step, chunk.count)
                code.line(lanes.store(out.address(position), x.dtype, chunk.count, vector))
                continue
            index = _clamped(tiles, tiles.vector(indices, position), indices.dtype, last)
            index = f"{index} * {source.strides[axis]}" + f" + LANE_NUMBERS * {source.strides[along]}" * (
                along != axis
            )
            base, rest = source.address(moved_to(first, axis, ZERO)), f"(vu{bits}){{0}}, {chunk.count}, 1"
            code.line(
                f"gather_{bits}({out.address(position)}, {base}, {index}, first_lanes({chunk.count}), {rest});"
            )


def _clamped(tiles: Tiles, index: str, dtype: Any, last: int) -> str:
    wide = types.i32 if dtype.highest <= types.i32.highest else types.i64
    index = lanes.resize(index, dtype, wide)
    for kind, bound in (("max", 0), ("min", last)):
        index = tiles.code.declare(
            lanes.vector_type(wide), "k", lanes.combine(kind, wide, index, lanes.splat(str(bound), wide))
        )
    return lanes.resize(index, wide, types.i32)


def sort(tiles: Tiles, op: Op) -> None:
    """Sorts integer keys that are ordered as the numbers are, with NaN above everything."""
    (x,), code, axis = op.operands, tiles.code, len(op.result.shape) - 1
    key, extent, wanted = (
        types.i64 if x.dtype.bits == 64 else types.i32,
        x.shape[axis],
        _lanes_used(tiles, op),
    )
    in_register, flip = tiles.isa.register_bytes // key.itemsize, "" if op.attrs["descending"] else "~"
    tiles.include("sorting.h", KEY_BITS=key.bits, LANES=in_register)
    padded, kept = (max(1 << (n - 1).bit_length(), in_register, tiles.width) for n in (extent, wanted))
    keys, out = tiles.allocate(TileType(key, (padded,)), "keys", padding=kept), tiles.place(op.result, axis)
    lowest = lanes.splat(f"INT{key.bits}_MIN", key)
    with tiles.nest([x], axis), tiles.each(x.shape, but=axis) as row:
        with code.loop("j", padded, tiles.width, start=extent - extent % tiles.width) as j:
            code.line(f"STORE({keys.pointer} + {j}, {lowest});")
        for chunk in tiles.chunks(extent):
            vector = tiles.vector(x, moved_to(row, axis, chunk))
            if x.dtype.is_floating():
                is_nan = lanes.compare("ne", x.dtype, vector, vector)
                vector = lanes.select(key, is_nan, lanes.splat(f"INT{key.bits}_MAX", key), vector)
            vector = code.declare(lanes.vector_type(key), "bits", lanes.resize(vector, x.dtype, key))
            code.line(
                lanes.store(
                    keys.address([chunk]), key, chunk.count, f"({flip}{_reordered(vector, x.dtype, key)})"
                )
            )
        arguments = f"(keys_{key.bits} *){keys.pointer}, {padded // in_register}"
        if kept < padded:
            code.line(f"select_{key.bits}({arguments}, {kept // in_register}, {wanted});")
        else:
            code.line(f"sort_{key.bits}({arguments});")
        for chunk in tiles.chunks(wanted):
            vector = _reordered(f"({flip}{tiles.read(keys, [chunk]).code})", x.dtype, key)
            tiles.write(out, moved_to(row, axis, chunk), lanes.resize(vector, key, x.dtype))


def _reordered(bits: str, dtype: Any, key: Any) -> str:
    """Turns a number's bits into its key, or back."""
    if dtype.is_floating():
        return f"({bits} ^ ({bits} >> {key.bits - 1} & INT{key.bits}_MAX))"
    return f"({bits} ^ INT{key.bits}_MIN)" if dtype.highest > key.highest else bits


def _lanes_used(tiles: Tiles, op: Op) -> int:
    """How many of each sorted row's first lanes are read: `topk` gathers only those."""
    extent, axis, wanted = op.result.shape[-1], len(op.result.shape) - 1, 1
    for user in tiles.facts.uses.users(op.result):
        if (
            not isinstance(user, Op)
            or user.name != "gather"
            or user.attrs["axis"] != axis
            or user.operands[1] is op.result
        ):
            return extent
        wanted = max(wanted, tiles.facts.ranges[user.operands[1]].high + 1)
    return int(min(wanted, extent))
