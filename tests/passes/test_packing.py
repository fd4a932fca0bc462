import itertools
import random

import pytest

from tilewright.onchip.packing import extent_of, pack


@pytest.mark.parametrize("count", [0, 5, 60, 500])
def test_live_buffers_never_overlap(count):
    rng = random.Random(count)
    buffers = [
        (first := rng.randrange(200), first + rng.randrange(30), rng.randrange(1, 999)) for _ in range(count)
    ]
    offsets = pack(buffers, 32)
    assert all(offset % 32 == 0 for offset in offsets)
    for (a, at), (b, there) in itertools.combinations(zip(buffers, offsets), 2):
        assert a[1] < b[0] or b[1] < a[0] or at + a[2] <= there or there + b[2] <= at


def test_space_is_reused():
    buffers = [(0, 1, 64), (1, 2, 64), (2, 3, 64)]
    assert extent_of(buffers, pack(buffers, 64)) == 128
