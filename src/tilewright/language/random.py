"""Counter-based random numbers (Philox), bit for bit those of Triton."""

from __future__ import annotations

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import types
from tilewright.language.constants import static_int
from tilewright.language.context import setting
from tilewright.language.math import cos, log, maximum, sin, sqrt, umulhi, where
from tilewright.language.tensor import Tensor, cast, constant, to_tensor

# For counters of 32 and of 64 bits.
_MULTIPLIERS = {32: (0xD2511F53, 0xCD9E8D57), 64: (0xD2E7470EE14C6C93, 0xCA5A826395121157)}
_KEY_STEPS = {32: (0x9E3779B9, 0xBB67AE85), 64: (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)}
_TO_UNIT = {32: 4.6566127342e-10, 64: 1.0842020432385337e-19}  # the largest that keep fp32 below 1.0


def _words(x: Tensor) -> tuple[Tensor, Tensor]:
    high = cast(x >> 32, types.u32) if x.dtype.bits > 32 else constant(0, types.u32, x.shape)
    return cast(x, types.u32), high


def _width(x: Tensor, what: str) -> int:
    if x.dtype.bits not in (32, 64):
        raise CompileError(f"{what} must have 32 or 64 bits, not {x.dtype}")
    return int(x.dtype.bits)


def philox_impl(
    c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = 10
) -> tuple[Tensor, ...]:
    """Philox on four unsigned counters and a key of two words of their width."""
    bits = _width(c0, "the counters")
    first, second = (constant(m, c0.dtype) for m in _MULTIPLIERS[bits])
    for _ in range(static_int(n_rounds, "n_rounds")):
        c0, c1, c2, c3 = umulhi(c2, second) ^ c1 ^ k0, c2 * second, umulhi(c0, first) ^ c3 ^ k1, c0 * first
        k0, k1 = k0 + _KEY_STEPS[bits][0], k1 + _KEY_STEPS[bits][1]
    return c0, c1, c2, c3


def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles of random bits from a seed and four counters. The counters have 32 bits each, or 64."""
    if setting().triton and not to_tensor(seed).dtype.is_int():
        raise CompileError(f"the seed must be an integer, not {to_tensor(seed).dtype}")
    word, key = types.integer_type(_width(to_tensor(c0), "the counters"), signed=False), cast(seed, types.u64)
    a, b, c, d = (cast(counter, word, bitcast=True) for counter in (c0, c1, c2, c3))
    low, high = _words(key) if word.bits == 32 else (key, constant(0, word))
    return philox_impl(a, b, c, d, low, high, n_rounds)


def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles of random uint32 for the price of one. They depend only on `seed` and each lane's `offset`."""
    low, high = _words(to_tensor(offset))
    zeros = constant(0, types.u32, low.shape)
    return philox(seed, low, high, zeros, zeros, n_rounds)


def randint(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A random uint32 for each lane, which depends only on `seed` and the lane's `offset`."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Tensor) -> Tensor:
    """Turns random bits into a float32 in [0, 1)."""
    bits = _width(x, "random bits")
    signed = cast(x, types.integer_type(bits, signed=True), bitcast=True)
    return where(signed < 0, ~signed, signed) * _TO_UNIT[bits]


def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles like `rand`'s for the price of one."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def rand(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A float32 from [0, 1) for each lane, which depends only on `seed` and the lane's `offset`."""
    return rand4x(seed, offset, n_rounds)[0]


def pair_uniform_to_normal(u1: Tensor, u2: Tensor) -> tuple[Tensor, Tensor]:
    """The Box-Muller transform."""
    radius, angle = sqrt(-2.0 * log(maximum(u1, 1e-7))), math.tau * u2
    return radius * cos(angle), radius * sin(angle)


def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> tuple[Tensor, ...]:
    """Four tiles like `randn`'s for the price of one."""
    a, b, c, d = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(a, b), *pair_uniform_to_normal(c, d)


def randn(seed: Any, offset: Any, n_rounds: int = 10) -> Tensor:
    """A standard normal float32 for each lane, which depends only on `seed` and the lane's `offset`."""
    return randn4x(seed, offset, n_rounds)[0]
