"""How far two back ends' floating-point results may differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.buffers import is_torch_tensor

# Relative to the element, and to the largest element: a reordered sum errs by a share of its terms.
TOLERANCES = {
    "float64": 1e-12,
    "float32": 2e-5,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float8_e4m3fn": 0.13,
    "float8_e5m2": 0.26,
}


def _exact(x: Any) -> np.ndarray[Any, Any]:
    if is_torch_tensor(x):
        return (x.detach().double() if x.is_floating_point() else x).cpu().numpy()
    array = np.asarray(x)
    return array.astype(np.float64) if array.dtype.name in TOLERANCES else array


def assert_close(actual: Any, expected: Any, slack: float = 1.0) -> None:
    """Compares arrays or tensors within the tolerance of `actual`'s dtype; integers must be equal."""
    tolerance = TOLERANCES.get(str(actual.dtype).removeprefix("torch."))
    ours, theirs = _exact(actual), _exact(expected)
    if ours.shape != theirs.shape:
        raise AssertionError(f"the shapes differ: {ours.shape} and {theirs.shape}")
    if tolerance is None:
        return np.testing.assert_array_equal(ours, theirs)
    scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    np.testing.assert_allclose(ours, theirs, rtol=tolerance * slack, atol=tolerance * slack * scale / 2)
