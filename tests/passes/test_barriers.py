import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.passes.barriers import insert_barriers


def in_place(x, y, n):
    i = n + tl.arange(0, 256)
    tl.store(x + i, tl.load(x + i) + tl.load(y + i + 1))


def in_place_but_narrower_than_the_threads(x, y, n):
    i = tl.arange(0, 16)
    tl.store(x + i, tl.load(x + i) + 1)


def shifted(x, y, n):
    i = tl.arange(0, 256)
    tl.store(x + i + 1, tl.load(x + i))


def disjoint_halves(x, y, n):
    i = n + tl.arange(0, 256)
    tl.store(x + i + 256, tl.load(x + i))


def read_back(x, y, n):
    tl.store(x + tl.arange(0, 256), 1)
    tl.store(y, tl.load(x + n))


def already_ordered(x, y, n):
    tl.store(x + tl.arange(0, 256), 1)
    tl.debug_barrier()
    tl.store(y, tl.load(x + n))


def streaming_loop(x, y, n):
    for start in range(0, n, 256):
        i = start + tl.arange(0, 256)
        tl.store(x + i, tl.load(x + i) + 1)


def overlapping_loop(x, y, n):
    for start in range(0, n, 100):
        tl.store(x + start + tl.arange(0, 256), start)


def through_either_pointer(x, y, n):
    tl.store((x if n > 0 else y) + tl.arange(0, 256), 1)
    tl.store(y + n, 2)


def commuting_atomics(x, y, n):
    for start in range(n):
        tl.atomic_add(x + start + tl.arange(0, 256), 1)


@pytest.mark.parametrize(
    ("body", "barriers"),
    [
        (in_place, 0),
        (in_place_but_narrower_than_the_threads, 1),
        (shifted, 1),
        (disjoint_halves, 0),
        (read_back, 1),
        (already_ordered, 1),
        (streaming_loop, 0),
        (overlapping_loop, 1),
        (through_either_pointer, 1),
        (commuting_atomics, 0),
    ],
)
def test_barriers_stand_only_where_threads_may_clash(body, barriers):
    function = insert_barriers(tw.jit(body).lower({"x": "*i32", "y": "*i32", "n": "i32"}), threads=128)
    assert sum(op.name == "barrier" for op in function.walk()) == barriers
