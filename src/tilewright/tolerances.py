"""How far two back ends' floating-point results may differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.buffers import is_torch_tensor

Array = np.ndarray[Any, Any]

TOLERANCES = {
    "float64": 1e-12,
    "float32": 2e-5,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float8_e4m3fn": 0.13,
    "float8_e5m2": 0.26,
}
# The error of underflow: one step between subnormals, or all of their range where a target may flush them.
_UNDERFLOW = {
    "float64": 2.0**-1021,
    "float32": 2.0**-125,
    "float16": 2.0**-24,
    "bfloat16": 2.0**-125,
    "float8_e4m3fn": 2.0**-9,
    "float8_e5m2": 2.0**-16,
}
_SHORTEST_ROW = 16  # the median of fewer elements says little


def _exact(x: Any) -> Array:
    if is_torch_tensor(x):
        return (x.detach().double() if x.is_floating_point() else x).cpu().numpy()
    array = np.asarray(x)
    return array.astype(np.float64) if array.dtype.name in TOLERANCES else array


def _typical(sizes: Array) -> Array:
    """For each element, the median of the sizes in its row that are not 0. Short rows count as one."""
    width = sizes.shape[-1] if sizes.shape[-1] >= _SHORTEST_ROW else sizes.size
    rows = np.sort(sizes.reshape(-1, width))
    middle = width - 1 - np.count_nonzero(rows, axis=1, keepdims=True) // 2
    return np.broadcast_to(np.take_along_axis(rows, middle, 1), rows.shape).reshape(sizes.shape)


def _errors_and_sizes(ours: Array, theirs: Array, dtype: str) -> tuple[Array, Array]:
    with np.errstate(invalid="ignore"):
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        errors = np.where(same, 0, np.abs(ours - theirs) - _UNDERFLOW[dtype])
    return errors, np.where(np.isfinite(theirs), np.abs(theirs), 0)


def differing(actual: Array, expected: Array, before: Array, slack: float) -> Array:
    """Which elements of two flat results differ. Only those that changed from `before` count as typical."""
    if (dtype := actual.dtype.name) not in TOLERANCES:
        return np.asarray(actual != expected)
    with np.errstate(invalid="ignore"):
        errors, sizes = _errors_and_sizes(_exact(actual), _exact(expected), dtype)
        written = sizes[(expected != before) & (sizes > 0)]
    return np.asarray(
        ~(errors <= TOLERANCES[dtype] * slack * (sizes + (np.median(written) if len(written) else 0)))
    )


def assert_close(actual: Any, expected: Any, slack: float = 1.0) -> None:
    """Compares arrays or tensors within `slack` tolerances of `actual`'s dtype; integers must be equal.

    A sum errs by a share of its terms, however small it comes out. So an element's error is measured against
    its own size plus its row's typical size, and only a few elements may be lost in that second part.
    """
    dtype = str(actual.dtype).removeprefix("torch.")
    ours, theirs = _exact(actual), _exact(expected)
    if ours.shape != theirs.shape:
        raise AssertionError(f"the shapes differ: {ours.shape} and {theirs.shape}")
    if dtype not in TOLERANCES or not ours.size:
        return np.testing.assert_array_equal(ours, theirs)
    ours, theirs = np.atleast_1d(ours, theirs.astype(np.float64))
    tolerance, (errors, sizes) = TOLERANCES[dtype] * slack, _errors_and_sizes(ours, theirs, dtype)
    wrong = ~(errors <= tolerance * (sizes + _typical(sizes)))
    lost = errors > max(tolerance, 0.5) * sizes
    if not wrong.any() and np.count_nonzero(lost) > 2 + max(tolerance, 0.02) * ours.size:
        wrong = lost
    if wrong.any():
        first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        raise AssertionError(
            f"{np.count_nonzero(wrong)} of {ours.size} elements are outside the tolerance of {tolerance:g}; "
            f"the first, at {list(first)}, is {ours[first]:.9g} instead of {theirs[first]:.9g}"
        )
