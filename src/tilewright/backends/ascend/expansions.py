"""Maths that vector units lack, written in float32 with exp, log, sqrt, arithmetic and selects."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import Value, types

Emit = Callable[..., Value]  # (op name, *values or numbers, **attrs)

_WHOLE = float(1 << 23)  # every float32 from here on is an integer


def _operator(name: str, reflected: bool = False) -> Callable[[Formula, Any], Formula]:
    return lambda x, y: x.apply(name, y, x) if reflected else x.apply(name, x, y)


@dataclass(frozen=True)
class Formula:
    """A value with Python's operators."""

    emit: Emit
    value: Value

    def apply(self, name: str, *operands: Any, **attrs: Any) -> Formula:
        values = [x.value if isinstance(x, Formula) else x for x in operands]
        return Formula(self.emit, self.emit(name, *values, **attrs))

    def then(self, name: str, *others: Any, **attrs: Any) -> Formula:
        return self.apply(name, self, *others, **attrs)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (_operator(name) for name in ("lt", "le", "gt", "ge"))
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Formula:
        return self * -1.0

    def __abs__(self) -> Formula:
        return self.then("abs")


def _where(condition: Formula, a: Formula | float, b: Formula | float) -> Formula:
    return condition.then("select", a, b)


def _series(x: Formula, coefficients: Sequence[float]) -> Formula:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _odd(x: Formula, magnitude: Formula) -> Formula:
    return _where(x < 0.0, -magnitude, magnitude)


def _trunc(x: Formula) -> Formula:
    small = abs(x) < _WHOLE
    whole = _where(small, x, 0.0).then("cast", to=types.i32, in_range=True).then("cast", to=types.fp32)
    return _where(small, whole, x)


def _floor(x: Formula) -> Formula:
    whole = _trunc(x)
    return _where(whole > x, whole - 1.0, whole)


def _rint(x: Formula) -> Formula:
    size = abs(x)
    return _where(size < _WHOLE, _odd(x, (size + _WHOLE) - _WHOLE), x)


def _round(x: Formula) -> Formula:
    whole = _trunc(x)
    return _where(abs(x - whole) >= 0.5, whole + _where(x < 0.0, -1.0, 1.0), whole)


def _expm1(x: Formula) -> Formula:
    near_zero = x * _series(x, [1 / math.factorial(k) for k in range(1, 9)])
    return _where(abs(x) < 0.35, near_zero, x.then("exp") - 1.0)


def _log1p(x: Formula) -> Formula:
    s = x / (x + 2.0)
    return _where(
        abs(x) < 0.3, s * _series(s * s, [2 / (2 * k + 1) for k in range(5)]), (x + 1.0).then("log")
    )


def _tanh(x: Formula) -> Formula:
    less_one = _expm1(abs(x) * -2.0)
    return _odd(x, -less_one / (less_one + 2.0))


def _sinh(x: Formula) -> Formula:
    half = (abs(x) * 0.5).then("exp")
    near_zero = x * _series(x * x, [1 / math.factorial(2 * k + 1) for k in range(6)])
    return _where(abs(x) < 1.0, near_zero, _odd(x, half * 0.5 * half - 0.5 / (half * half)))


def _cosh(x: Formula) -> Formula:
    half = (abs(x) * 0.5).then("exp")
    return half * 0.5 * half + 0.5 / (half * half)


def _erf(x: Formula) -> Formula:
    """Taylor's series near zero, and Abramowitz and Stegun's formula 7.1.26 beyond."""
    taylor = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(8)]
    t = 1.0 / (abs(x) * 0.3275911 + 1.0)
    tail = t * _series(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return _where(abs(x) < 0.75, x * _series(x * x, taylor), _odd(x, 1.0 - tail * (-(x * x)).then("exp")))


def _pieces_of_pi() -> list[float]:
    """Pieces of 7 bits each, so that their products with the count of half turns are exact."""
    pieces, rest = [], math.pi
    for _ in range(4):
        mantissa, exponent = math.frexp(rest)
        pieces.append(math.ldexp(round(mantissa * 128), exponent - 7))
        rest -= pieces[-1]
    return [*pieces, rest]


def _sine(x: Formula, shift: float) -> Formula:
    """sin(x + shift * pi)."""
    turns = _rint(x * (1 / math.pi) + shift)
    exact = turns - shift
    for piece in _pieces_of_pi():
        x = x - exact * piece
    sine = x * _series(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)])
    return _where(_is_odd(turns), -sine, sine)


def _is_odd(whole: Formula) -> Formula:
    return abs(whole - _trunc(whole * 0.5) * 2.0) > 0.0


def _atan(x: Formula) -> Formula:
    size = abs(x)
    t = _where(size > 1.0, 1.0 / size, size)
    t = t / ((t * t + 1.0).then("sqrt") + 1.0)  # halves the angle
    angle = t * _series(t * t, [2 * (-1) ** k / (2 * k + 1) for k in range(10)])
    return _odd(x, _where(size > 1.0, math.pi / 2 - angle, angle))


def _atan2(y: Formula, x: Formula) -> Formula:
    a, b = abs(y), abs(x) + 0.0  # not every abs clears the sign of zero
    slope = _where(a.then("eq", b), _where(a > 0.0, 1.0, 0.0), a / b)
    angle = _atan(slope)
    return _copysign(_where(_is_negative(x), math.pi - angle, angle), y)


def _is_negative(x: Formula) -> Formula:
    return (x < 0.0) | (1.0 / x < 0.0)


def _copysign(x: Formula, sign: Formula) -> Formula:
    return _where(_is_negative(sign), -abs(x), abs(x))


def _pow(x: Formula, y: Formula) -> Formula:
    size = _where(abs(x).then("eq", 1.0) | y.then("eq", 0.0), 1.0, (y * abs(x).then("log")).then("exp"))
    of_negative = _where(
        _trunc(y).then("eq", y), _where(_is_odd(y), -size, size), _where(x > -math.inf, math.nan, size)
    )
    return _where(x < 0.0, of_negative, size)


def _leg(x: Formula) -> Formula:
    return ((1.0 - x) * (x + 1.0)).then("sqrt")


EXPANSIONS: dict[str, Callable[..., Formula]] = {
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1.0 / x.then("sqrt"),
    "exp2": lambda x: (x * math.log(2)).then("exp"),
    "log2": lambda x: x.then("log") / math.log(2),
    "log10": lambda x: x.then("log") / math.log(10),
    "expm1": _expm1,
    "log1p": _log1p,
    "trunc": _trunc,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "rint": _rint,
    "round": _round,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "erf": _erf,
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 0.5),
    "tan": lambda x: _sine(x, 0.0) / _sine(x, 0.5),
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: _atan(x / _leg(x)),
    "acos": lambda x: _atan2(_leg(x), x),
    "pow": _pow,
    "copysign": _copysign,
}
