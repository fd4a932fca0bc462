"""The special functions that neither C's library nor every GPU has. Most are given float64 where there is any."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir import types
from tilewright.language.math import abs, clamp, cos, erf, exp, log, minimum, sin, sqrt_rn, where
from tilewright.language.tensor import Tensor, cast, constant, emit, negated

_HALF_ROOT_PI = math.sqrt(math.pi) / 2
_HALF_ROOT_2 = 2896 / 4096, math.sqrt(0.5) - 2896 / 4096
# For x = erfinv(z) and w = -log(1 - z * z): x / z in powers of w - 2.5, and x / sqrt(w) in those of w**-0.5 - 0.25.
_NEAR: tuple[float, ...] = (1.5014094, 0.24664028, -0.004177393, -0.0012527264, 0.00021834939)
_NEAR += (-4.97242e-06, -3.4639852e-06, 4.6813136e-07, 2.3335968e-08, -8.931926e-09)
_FAR: tuple[float, ...] = (0.9599459, -0.19819705, 0.08023455, 0.5541519, -0.8748379)
_FAR += (0.81282514, -3.279149, 1.2440141, -9.985257, 75.59192)


def _signed_as(magnitude: Tensor, x: Tensor) -> Tensor:
    return emit("copysign", magnitude, x)


def _series(x: Tensor, ratio: Callable[[int], float], terms: int) -> Tensor:
    """1 + ratio(1) * x * (1 + ratio(2) * x * (...))."""
    total = constant(1, x.dtype, x.shape)
    for k in range(terms, 0, -1):
        total = 1 + ratio(k) * x * total
    return total


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = constant(coefficients[-1], x.dtype, x.shape)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def erfcx(x: Tensor) -> Tensor:
    far = _series(1 / (x * x), lambda k: 0.5 - k, 8) / x / math.sqrt(math.pi)
    return where(x > (25 if x.dtype is types.fp64 else 8), far, exp(x * x) * emit("erfc", x))


def _inverse_erf(z: Tensor, rest: Tensor) -> Tensor:
    """Newton's method from Winitzki's guess, for z >= 0. Of z and `rest` = 1 - z, the smaller one is exact."""
    spread = -log(rest * (1 + z))
    if z.dtype is types.fp32:  # for which a polynomial is close enough
        root = sqrt_rn(spread)
        near, far = z * _polynomial(spread - 2.5, _NEAR), root * _polynomial(1 / root - 0.25, _FAR)
        return where(spread < 5, near, far)
    middle = 2 / (math.pi * 0.147) - spread / 2
    x = where(z < 0.1, z * _HALF_ROOT_PI, sqrt_rn(sqrt_rn(middle * middle + spread / 0.147) - middle))
    for _ in range(3):
        scaled = erfcx(x)  # the tail solves for the logarithm of erfc, which is nearly a parabola
        x += _HALF_ROOT_PI * where(
            z < 0.5, (z - erf(x)) * exp(x * x), (log(scaled) - x * x - log(rest)) * scaled
        )
    return where(rest == 0, math.inf, x)


def erfinv(x: Tensor) -> Tensor:
    return _signed_as(_inverse_erf(abs(x), 1 - abs(x)), x)


def erfcinv(x: Tensor) -> Tensor:
    return _signed_as(_inverse_erf(abs(1 - x), where(x > 1, 2 - x, x)), 1 - x)


def normcdf(x: Tensor) -> Tensor:
    scaled = x * -math.sqrt(0.5)
    if x.dtype is not types.fp32:
        return emit("erfc", scaled) / 2
    # The tail multiplies the rounding of that product by x * x. Split into short parts, it gives that rounding back.
    near = clamp(x, -16, 0)
    high = (near + 49152) - 49152
    lost = (high * -_HALF_ROOT_2[0] - near * -math.sqrt(0.5)) - (near - high) * _HALF_ROOT_2[0]
    lost -= near * _HALF_ROOT_2[1]
    return emit("erfc", scaled) * (0.5 + lost * near * math.sqrt(0.5))


def normcdfinv(x: Tensor) -> Tensor:
    return 0 - erfcinv(2 * x) * math.sqrt(2)


def _modified_bessel(order: int, x: Tensor) -> Tensor:
    size = where(abs(x) > 1000, 1000, abs(x))  # where it has long overflowed
    near = _series(size * size / 4, lambda k: 1 / (k * (k + order)), 36) * (size / 2 if order else 1)
    far = _series(1 / size, lambda k: ((2 * k - 1) ** 2 - 4 * order) / (8 * k), 20) / sqrt_rn(math.tau * size)
    return where(size < 20, near, exp(size / 2) * far * exp(size / 2))


def cyl_bessel_i0(x: Tensor) -> Tensor:
    return _modified_bessel(0, x)


def cyl_bessel_i1(x: Tensor) -> Tensor:
    return _signed_as(_modified_bessel(1, x), x)


def _turned(x: Tensor, quarters: int) -> Tensor:
    """sin(pi * x + quarters * pi / 2), for x >= 0."""
    turn = emit("rem", x, constant(2, x.dtype, x.shape))
    nearest = emit("rint", 2 * turn)
    angle, quadrant = (turn - nearest / 2) * math.pi, cast(nearest, types.i32) + quarters
    wave = where((quadrant & 1) == 0, sin(angle), cos(angle))
    return where((quadrant & 2) == 0, wave, 0 - wave)


def sinpi(x: Tensor) -> Tensor:
    return _turned(abs(x), 0) * _signed_as(where(True, 1, x), x)


def cospi(x: Tensor) -> Tensor:
    return _turned(abs(x), 1)


def cbrt(x: Tensor) -> Tensor:
    root = emit("pow", abs(x), constant(1 / 3, x.dtype, x.shape))
    better = root - (root - abs(x) / (root * root)) / 3
    return _signed_as(where(better == better, better, root), x)


def norm(*xs: Tensor) -> Tensor:
    return xs[0] if len(xs) == 1 else emit("hypot", xs[0], norm(*xs[1:]))


def remainder(x: Tensor, y: Tensor) -> Tensor:
    """Takes away the nearest multiple of y, and the even one in a tie."""
    step = abs(y)
    rest = emit("rem", abs(x), 2 * step)
    once = rest - step
    rest = where(rest > step - rest, where(once >= step - once, once - step, once), rest)
    return where(cast(x, types.i64, bitcast=True) < 0, negated(rest), rest)


def _power_of_two(n: Tensor) -> Tensor:
    return cast(cast(n + 1023, types.i64) << 52, types.fp64, bitcast=True)


def ldexp(x: Tensor, n: Tensor) -> Tensor:
    for _ in range(2):  # -969 leaves a result that will be subnormal whole until the last product
        step = where(n > 1023, 1023, where(n < -1022, -969, 0))
        x, n = x * _power_of_two(step), n - step
    return x * _power_of_two(clamp(n, -1022, 1023))


def logb(x: Tensor) -> Tensor:
    lifted = abs(x) < 1
    exponent = (cast(abs(where(lifted, x * 2.0**64, x)), types.i64, bitcast=True) >> 52) - where(
        lifted, 1087, 1023
    )
    return where(x == 0, -math.inf, where(abs(x) < math.inf, cast(exponent, x.dtype), abs(x)))


def ilogb(x: Tensor) -> Tensor:
    return where(x != x, types.i32.lowest, cast(minimum(logb(x), 2.0**31), types.i32))
