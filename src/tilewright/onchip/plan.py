"""Gives every storage an address, reusing the bytes of those that are dead."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ir import Block, Op
from tilewright.notes import Note
from tilewright.onchip.liveness import Life, Liveness
from tilewright.onchip.packing import extent_of, pack
from tilewright.onchip.report import BufferReport, MemoryReport
from tilewright.onchip.steps import WORKSPACE, Step, Storage, keep_only


def plan_memory(
    name: str, body: Block, target: str, capacity: Mapping[str, int], alignment: int, multibuffer: bool
) -> MemoryReport:
    """Places the storages of `body`, and drops the copies that this makes needless."""
    liveness = Liveness(body)
    liveness.coalesce()
    keep_only(body, lambda op: not _copies_onto_itself(op))
    rotate(liveness, multibuffer)
    peaks = {}
    for space in (*capacity, WORKSPACE):
        placed = {storage: life for storage, life in liveness.lives.items() if storage.space == space}
        intervals = [(life.first, life.last, s.nbytes * s.copies) for s, life in placed.items()]
        offsets = pack(intervals, alignment)
        peaks[space] = extent_of(intervals, offsets)
        for storage, offset in zip(placed, offsets):
            storage.offset = offset
    buffers = [describe_storage(s, life) for s, life in liveness.lives.items() if s.space != WORKSPACE]
    return MemoryReport(
        kernel=name,
        target=target,
        workspace_bytes=peaks.pop(WORKSPACE),
        peak_bytes=peaks,
        capacity_bytes=dict(capacity),
        buffers=tuple(sorted(buffers, key=lambda buffer: buffer.first_write)),
        notes=tuple(
            dict.fromkeys(Note(op.attrs["note"], op.loc) for op in body.walk() if "note" in op.attrs)
        ),
    )


def _copies_onto_itself(op: Op) -> bool:
    if not isinstance(op, Step) or op.name != "copy" or op.dst is None:
        return False
    return op.in_place and op.dst.storage.root is op.srcs[0].storage.root


def stages_of(loop: Op, multibuffer: bool) -> int:
    return loop.attrs.get("num_stages") or (2 if multibuffer and loop.name == "for" else 1)


def rotate(liveness: Liveness, multibuffer: bool) -> None:
    """Gives what a loop loads or stores a copy for each iteration in flight."""
    depths: dict[Op, int] = {}
    rotating = []
    for storage, life in liveness.lives.items():
        loop = next((l for l in reversed(life.loops) if not l.op.attrs.get("per_lane")), None)
        if loop is None or storage.kind != "tile":
            continue
        moved = life.moved_by.intersection(loop.op.attrs.get("overlap", ("load", "store")))
        depth = max(storage.copies, stages_of(loop.op, multibuffer) if moved else 1)
        if depth > 1:
            depths[loop.op] = max(depths.get(loop.op, 1), depth)
            rotating.append((storage, life, loop))
    for storage, life, loop in rotating:
        loop.op.attrs["depth"] = storage.copies = depths[loop.op]
        storage.rotating_loop, life.first, life.last = loop.op, loop.start, loop.end


def describe_storage(storage: Storage, life: Life) -> BufferReport:
    names = tuple(dict.fromkeys(member.name for member in life.members))
    named = next((member for member in life.members if not member.name.startswith("(")), storage)
    return BufferReport(
        name=named.name,
        space=storage.space,
        bytes=storage.nbytes * storage.copies,
        offset=storage.offset,
        first_write=life.first,
        last_read=life.last,
        source=named.loc,
        copies=storage.copies,
        kind=storage.kind,
        holds=tuple(name for name in names if not name.startswith("(")),
    )
