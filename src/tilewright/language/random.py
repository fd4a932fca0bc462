"""Counter-based random numbers (Philox 4x32), bit for bit those of Triton."""

from __future__ import annotations

import math
from typing import Any

from tilewright.ir import types
from tilewright.language.math import cos, log, maximum, sin, sqrt, umulhi, where
from tilewright.language.tensor import Tensor, cast, constant, to_tensor

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_TO_UNIT = 4.6566127342e-10  # the largest factor that keeps 2**31 - 1 below 1.0 in fp32


def _words(x: Tensor) -> tuple[Tensor, Tensor]:
    high = cast(x >> 32, types.u32) if x.dtype.bits > 32 else constant(0, types.u32, x.shape)
    return cast(x, types.u32), high


def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles of random uint32 for the price of one. They depend only on `seed` and each lane's `offset`."""
    key = _words(cast(seed, types.u64))
    a, b = _words(to_tensor(offset))
    c = d = constant(0, types.u32, a.shape)
    first, second = _MULTIPLIERS
    for _ in range(n_rounds):
        a, b, c, d = umulhi(c, second) ^ b ^ key[0], c * second, umulhi(a, first) ^ d ^ key[1], a * first
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return a, b, c, d


def randint(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A random uint32 for each lane, which depends only on `seed` and the lane's `offset`."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Tensor) -> Tensor:
    """Turns random bits into a float32 in [0, 1)."""
    signed = cast(x, types.i32, bitcast=True)
    return where(signed < 0, ~signed, signed) * _TO_UNIT


def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles like `rand`'s for the price of one."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def rand(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A float32 from [0, 1) for each lane, which depends only on `seed` and the lane's `offset`."""
    return rand4x(seed, offset, n_rounds)[0]


def _box_muller(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    radius, angle = sqrt(-2.0 * log(maximum(u, 1e-7))), math.tau * v
    return radius * cos(angle), radius * sin(angle)


def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles like `randn`'s for the price of one."""
    a, b, c, d = rand4x(seed, offset, n_rounds)
    return *_box_muller(a, b), *_box_muller(c, d)


def randn(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A standard normal float32 for each lane, which depends only on `seed` and the lane's `offset`."""
    return randn4x(seed, offset, n_rounds)[0]
