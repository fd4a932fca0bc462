"""The kernels that hand out KV slots and take pages back.

None trusts its data: whatever the lengths say, nothing outside the arrays is touched, and a
token for which no page is left gets the slot -1. With a `cursor`, the free pages are those from
there on, and `owned` counts the owners of the others.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit


@jit
def _growth(
    lengths: Any, steps: Any, requests: Any, batch: Any, PAGE: tl.constexpr, COUNT: tl.constexpr
) -> Any:
    """Each request's new tokens, and the room in its open page."""
    before = tl.maximum(tl.load(lengths[0] + requests * steps[0], mask=requests < batch), 0)
    after = tl.maximum(tl.load(lengths[1] + requests * steps[1], mask=requests < batch), before)
    room = PAGE - 1 - (before.to(tl.uint64) + (PAGE - 1)) % PAGE
    return tl.minimum(after - before, 1 << (COUNT.primitive_bitwidth - 2)).to(COUNT), room.to(tl.int32)


@jit
def _needs(tokens: Any, room: Any, PAGE: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """The pieces of work, the tokens and the new pages of each request."""
    return tl.cdiv(tokens, BLOCK).to(tl.int32), tokens, (tokens - room + (PAGE - 1)) // PAGE


@jit
def _lanes(count: Any, most: tl.constexpr) -> Any:
    return tl.clamp(count, 0, most).to(tl.int32)


@jit
def _take(cursor: Any, pages: Any, free_count: Any) -> Any:
    """Where these many pages start in the free list: at its end if there are too few, and then none is taken."""
    first = tl.load(cursor)
    enough = pages <= free_count - first
    tl.store(cursor, first + pages, mask=enough)
    return tl.where(enough, first, free_count)


@jit(do_not_specialize=["lengths", "batch", "free_count"])
def scan_groups(
    lengths: Any, steps: Any, batch: Any, starts: Any, cursor: Any, free_count: Any,
    PAGE: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`starts` gets the first page to use, and then the pieces, tokens and pages before each group of requests."""
    pieces, tokens, pages = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for group in range(tl.cdiv(batch, GROUP)):
        tl.store(starts + 3 * group + 1, pieces)
        tl.store(starts + 3 * group + 2, tokens)
        tl.store(starts + 3 * group + 3, pages)
        requests = group * GROUP + tl.arange(0, GROUP)
        more = _needs(*_growth(lengths, steps, requests, batch, PAGE, starts.dtype.element_ty), PAGE, BLOCK)
        pieces, tokens, pages = pieces + tl.sum(more[0]), tokens + tl.sum(more[1]), pages + tl.sum(more[2])
    if cursor is not None:
        tl.store(starts, _take(cursor, pages, free_count))


@jit
def _fill(out: Any, pages: Any, owned: Any, place: Any, exists: Any, wanted: Any, PAGE: tl.constexpr) -> None:
    page = tl.load(pages + place // PAGE, mask=exists)
    slot = page.to(out.dtype.element_ty) * PAGE + (place % PAGE).to(tl.int32)
    tl.store(out, tl.where(exists, slot, -1), mask=wanted)
    if owned is not None:
        tl.store(owned + page, 1, mask=exists & (place % PAGE == 0))


@jit(do_not_specialize=["lengths", "batch", "halvings", "free_pages", "free_count", "out", "out_count"])
def extend_slots(
    lengths: Any, steps: Any, batch: Any, starts: Any, halvings: Any, free_pages: Any, free_count: Any, owned: Any,
    out: Any, out_count: Any, PAGE: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one piece of one request: BLOCK slots of the open page, and BLOCK of the new ones.

    `lengths` ends with the last slots. Every program scans its group again, so the counts take the
    narrowest type that holds them, which is that of `starts`.
    """
    COUNT: tl.constexpr = starts.dtype.element_ty
    group = tl.cast(0, tl.int32)
    for bit in range(halvings - 1, -1, -1):
        later = group + (1 << bit)
        exists = later < tl.cdiv(batch, GROUP)
        group = tl.where(
            exists and tl.load(starts + 3 * later + 1, mask=exists) <= tl.program_id(0), later, group
        )
    piece = tl.program_id(0) - tl.load(starts + 3 * group + 1, mask=group > 0).to(tl.int32)
    requests = group * GROUP + tl.arange(0, GROUP)
    pieces, tokens, pages = _needs(*_growth(lengths, steps, requests, batch, PAGE, COUNT), PAGE, BLOCK)
    earlier = tl.cumsum(pieces) <= piece
    # One reduction, so that the warps meet once.
    counts = tl.join(tl.join(tl.full([GROUP], 1, COUNT), pieces.to(COUNT)), tl.join(tokens, pages))
    first_two, last_two = tl.split(tl.sum(tl.where(earlier[:, None, None], counts, 0), 0))
    (requests_before, pieces_before), (tokens_before, pages_before) = tl.split(first_two), tl.split(last_two)
    request = group * GROUP + requests_before.to(tl.int32)
    if request < batch:
        done = (piece - pieces_before).to(COUNT) * BLOCK
        first_out = tl.load(starts + 3 * group + 2, mask=group > 0) + tokens_before + done
        first_page = tl.load(starts + 3 * group + 3, mask=group > 0) + pages_before
        if owned is not None:
            first_page += tl.load(starts)
        index, lane = first_page + done // PAGE, tl.arange(0, BLOCK)
        own_tokens, room = _growth(lengths, steps, request, batch, PAGE, COUNT)
        left = tl.maximum(tl.minimum(own_tokens - done, out_count - first_out), 0)
        left = tl.where(first_out >= 0 and index >= 0 and done >= 0, left, 0)
        skipped = 0 if BLOCK % PAGE == 0 else (done % PAGE).to(tl.int32)
        count = _lanes(left - room, BLOCK)
        paged = min(count, _lanes(free_count - index, BLOCK // PAGE + 2) * PAGE - skipped)
        new = (out + first_out + room + lane, free_pages + index, owned, (skipped + lane).to(tl.uint32))
        if paged == BLOCK:  # most pieces, for which the masks would be a third of the work
            _fill(*new, True, True, PAGE)
        else:
            _fill(*new, lane < paged, lane < count, PAGE)
        if room > done:  # the same piece of the open page
            following = tl.load(lengths[2] + request * steps[2]) + 1 + done
            tl.store(
                out + first_out + lane, following + lane, mask=lane < _lanes(min(left, room - done), BLOCK)
            )


@jit
def _opens_page(lengths: Any, PAGE: tl.constexpr) -> Any:
    return (lengths > 0) & ((lengths - 1) % PAGE == 0)


@jit(do_not_specialize=["lengths", "batch", "free_pages", "free_count", "out"])
def decode_slots(
    lengths: Any, steps: Any, batch: Any, free_pages: Any, free_count: Any, cursor: Any, owned: Any, out: Any,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. `lengths` is (the lengths with the new token, the last slots)."""
    taken = tl.cast(0, tl.int64)
    if cursor is not None:
        for start in range(0, batch, BLOCK):
            requests = start + tl.arange(0, BLOCK)
            taken += tl.sum(
                _opens_page(tl.load(lengths[0] + requests * steps[0], mask=requests < batch), PAGE)
            )
        taken = _take(cursor, taken, free_count)
    for start in range(0, batch, BLOCK):
        requests = start + tl.arange(0, BLOCK)
        length = tl.load(lengths[0] + requests * steps[0], mask=requests < batch)
        opens = _opens_page(length, PAGE)
        index = taken + tl.cumsum(opens.to(tl.int32)) - 1
        exists = opens & (index < free_count)
        page = tl.load(free_pages + index, mask=exists).to(tl.int64)
        following = tl.load(lengths[1] + requests * steps[1], mask=requests < batch) + 1
        slot = tl.where(opens, tl.where(exists, page * PAGE, -1), tl.where(length > 0, following, 0))
        tl.store(out + requests, slot, mask=requests < batch)
        taken += tl.sum(opens)
        if owned is not None:
            tl.store(owned + page, 1, mask=exists)


@jit
def _pages_of(
    numbers: Any, step: Any, count: Any, page_count: Any, PER_PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    number = tl.load(numbers + at * step, mask=at < count, other=-1)
    return number // PER_PAGE, (number >= 0) & (number // PER_PAGE < page_count)


@jit(do_not_specialize=["numbers", "count", "page_count"])
def name_pages(
    numbers: Any, step: Any, count: Any, page_count: Any, named: Any, PER_PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    page, known = _pages_of(numbers, step, count, page_count, PER_PAGE, BLOCK)
    tl.store(named + page, 1, mask=known)


@jit(do_not_specialize=["numbers", "count", "page_count", "change"])
def change_owners(
    numbers: Any, step: Any, count: Any, page_count: Any, named: Any, free_pages: Any, cursor: Any, owned: Any,
    change: Any, PER_PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Of all the lanes that name a page, only the one that clears its mark counts. A free page stays as it is."""
    page, known = _pages_of(numbers, step, count, page_count, PER_PAGE, BLOCK)
    owners = tl.load(
        owned + page, mask=known & (tl.atomic_xchg(named + page, 0, mask=known, sem="relaxed") != 0)
    )
    tl.store(owned + page, owners + change, mask=owners > 0)
    is_freed = (owners > 0) & (owners + change == 0)
    freed = tl.cumsum(is_freed.to(tl.int32))
    end = tl.atomic_add(cursor, -tl.max(freed), sem="relaxed")
    tl.store(free_pages + end - tl.max(freed) + freed - 1, page, mask=is_freed)
