"""The comparison that the other tests rely on must be able to fail."""

import numpy as np
import pytest
import torch

from tilewright.tolerances import assert_close

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loss_gradient():
    """Five large elements among 25,000 small ones."""
    return (normal(5, 5000).softmax(-1) - torch.eye(5, 5000)) / 5


def zeroed(x, where):
    return torch.where(where, 0, x)


SCALES = torch.logspace(-2, 3, 64, dtype=torch.float64)
WRONG = {
    "all but the largest are zero": (loss_gradient(), lambda x: zeroed(x, x.abs() < 0.1)),
    "all but the largest are 10% off": (loss_gradient(), lambda x: torch.where(x.abs() < 0.1, x * 1.1, x)),
    "one typical element is zero": (loss_gradient(), lambda x: zeroed(x, x == x.median())),
    "the smallest row is zero": (
        normal(64, 64) * SCALES[:, None],
        lambda x: zeroed(x, SCALES[:, None] < 0.011),
    ),
    "the small columns are zero": (normal(64, 64) * SCALES, lambda x: zeroed(x, SCALES < 0.015)),
    "a zero row is not": (torch.zeros(2, 16).double(), lambda x: x + 1e-6),
    "a NaN": (normal(40), lambda x: torch.where(x > 1, torch.nan, x)),
    "a missing NaN": (normal(40).log(), torch.nan_to_num),
    "an infinity of the other sign": (torch.tensor(torch.inf), torch.neg),
    "a missing infinity": (torch.tensor([torch.inf, 1.0]), lambda x: x.clamp(max=1e4)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", WRONG)
def test_rounding_passes_and_a_fault_does_not(fault, dtype):
    expected, spoil = WRONG[fault]
    assert_close(expected.to(dtype), expected)
    with pytest.raises(AssertionError, match="outside the tolerance"):
        assert_close(spoil(expected).to(dtype), expected, slack=2)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_sum_that_cancels_passes(dtype):
    a, b = normal(2, 256, 256)
    assert_close(a.to(dtype) @ b.to(dtype), a @ b)


def test_integers_and_shapes_must_be_equal():
    assert_close(np.zeros((0, 3), np.float32), np.zeros((0, 3)))
    for actual, expected in (np.array([10**9]), np.array([10**9 + 1])), (np.ones(3), np.ones((1, 3))):
        with pytest.raises(AssertionError):
            assert_close(actual, expected)
