"""Which addresses lie in the elements of a strided array, as opposed to the gaps between them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.buffers import Buffer
from tilewright.ir.arithmetic import Array


def holds(buffer: Buffer, addresses: Array) -> Array:
    low, high = buffer.extent
    axes = sorted((abs(stride), n) for n, stride in zip(buffer.shape, buffer.strides) if stride and n > 1)
    inside = (addresses >= low) & (addresses < high)
    inside[inside] = _reachable((addresses[inside] - low) // buffer.dtype.itemsize, axes)
    return inside


def _reachable(offsets: Array, axes: Sequence[tuple[int, int]]) -> Array:
    """Whether each offset is a sum of index * stride. The axes are (stride, extent), the longest step last."""
    if not axes:
        return offsets == 0
    *inner, (stride, extent) = axes
    reach = sum(s * (n - 1) for s, n in inner)
    index, found = np.minimum(offsets // stride, extent - 1), np.zeros(len(offsets), bool)
    # Only where axes overlap, as in a sliding window, is there more than one index to try.
    while (trying := ~found & (index >= 0) & (offsets - index * stride <= reach)).any():
        found[trying] = _reachable((offsets - index * stride)[trying], inner)
        index = index - 1
    return found
