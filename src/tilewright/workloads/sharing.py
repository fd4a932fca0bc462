"""Lets scratch tensors that are never in use at the same time share memory."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.workloads.batches import Batch
from tilewright.workloads.regions import Region
from tilewright.workloads.scratches import Scratch, Scratches, moved


@dataclass
class _Slot:
    first: Scratch  # whose own memory it is, if that has any
    nbytes: int


def share_memory(batches: Sequence[Batch]) -> tuple[int, int]:
    """Changes the batches' views. Returns how many scratch tensors they use, and the bytes that those take."""
    scratches, pinned = Scratches(), set()
    lives: dict[Scratch, tuple[int, int]] = {}
    for k, batch in enumerate(batches):
        given = [*(use.region for use in batch.bound.accesses), *batch.bound.arguments]
        for scratch in {scratches.of(x) for x in given if isinstance(x, Region)}:
            if scratch:
                lives[scratch] = lives.get(scratch, (k, k))[0], k
                pinned |= {scratch} if batch.host_call else set()  # foreign code knows its address
    slots: list[_Slot] = []
    slot_of: dict[Scratch, int] = {}
    busy: list[tuple[int, int]] = []  # a heap of the slots in use, by their last batch
    free: list[tuple[int, int]] = []  # by size
    for scratch, (first, last) in lives.items():
        while busy and busy[0][0] < first:
            slot = heapq.heappop(busy)[1]
            bisect.insort(free, (slots[slot].nbytes, slot))
        at = bisect.bisect_left(free, (scratch.nbytes, 0))
        at -= at == len(free) > 0 and not slots[free[-1][1]].first.has_memory  # the largest can still grow
        if scratch in pinned or at == len(free):
            slot_of[scratch] = len(slots)
            slots.append(_Slot(scratch, scratch.nbytes))
        else:
            slot_of[scratch] = slot = free.pop(at)[1]
            slots[slot].nbytes = max(slots[slot].nbytes, scratch.nbytes)
        if scratch not in pinned:
            heapq.heappush(busy, (last, slot_of[scratch]))
    memory = [scratches.memory(slot.first, slot.nbytes) for slot in slots]
    places = {s: (s.address, memory[k]) for s, k in slot_of.items() if memory[k].address != s.address}
    for batch in batches if places else ():
        batch.bound = moved(batch.bound, lambda region: places.get(scratches.of(region)))  # type: ignore[arg-type]
    return len(lives), sum(slot.nbytes for slot in slots)
