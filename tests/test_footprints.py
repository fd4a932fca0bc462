"""Ops and workloads share one test of overlap. NumPy's exact one is the reference."""

import random

import numpy as np
import pytest

from tilewright.ops.arrays import address_of, layout_of, overlap


def random_view(rng, array):
    parts = []
    for extent in array.shape:
        start, stop = sorted(rng.randrange(extent + 1) for _ in "ab") if rng.random() < 0.6 else (0, extent)
        parts.append(slice(start, stop, rng.choice([1, 1, 1, 2, 3, 7, extent // 3 + 1])))
    view = np.flip(array[tuple(parts)], rng.sample(range(array.ndim), rng.randrange(2)))
    return view.transpose(rng.sample(range(array.ndim), array.ndim))


@pytest.mark.parametrize("count", [1500, pytest.param(100_000, marks=pytest.mark.sweep)])
def test_views_overlap_exactly_when_numpy_says_so(count):
    rng, memory, verdicts = random.Random(count), np.empty(1 << 26, np.uint8), set()
    for _ in range(count):
        shape = rng.choice([(10**7,), (4096, 3000), (300, 3, 40, 128), (50, 2, 16, 8, 96), (7, 5, 3)])
        array = memory.view(rng.choice([np.uint8, np.float16, np.float32]))[: np.prod(shape)].reshape(shape)
        a, b = random_view(rng, array), random_view(rng, array)
        found = overlap(layout_of("a", a), address_of(a), layout_of("b", b), address_of(b))
        assert found == np.shares_memory(a, b), (a.__array_interface__, b.__array_interface__)
        verdicts.add(found)
    assert verdicts == {True, False}
