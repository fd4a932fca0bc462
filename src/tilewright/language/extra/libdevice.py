"""libdevice's functions, on every target. NVIDIA's GPUs call their own."""

from __future__ import annotations

import functools
import math as _math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.ir import Block, ScalarType, types
from tilewright.language import bits, math, roundings, special
from tilewright.language.bits import clz as clz
from tilewright.language.bits import ffs as ffs
from tilewright.language.bits import popc as popc
from tilewright.language.context import builder, following, setting
from tilewright.language.math import where, wide_float
from tilewright.language.tensor import Tensor, binary, broadcast_all, cast, emit, promote_all, to_tensor
from tilewright.targets import ChipTarget

Function = Callable[..., Tensor]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Function: ...  # those that `_offer` defines


# Those that are ops of the IR, or a step away from one.


def _op(name: str, **hints: bool) -> Function:
    def apply(*args: Any) -> Tensor:
        return emit(name, *(wide_float(x, name) for x in promote_all(*map(to_tensor, args))), **hints)

    return apply


exp, exp2, expm1 = (_op(name, precise=True) for name in ("exp", "exp2", "expm1"))
log, log2, log10, log1p = (_op(name, precise=True) for name in ("log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh = (_op(name, precise=True) for name in ("sin", "cos", "tan", "sinh", "cosh"))
tanh, asin, acos, atan = (_op(name, precise=True) for name in ("tanh", "asin", "acos", "atan"))
sqrt, rsqrt, erf = (_op(name, precise=True) for name in ("sqrt", "rsqrt", "erf"))
floor, ceil, trunc, rint, round = map(_op, ("floor", "ceil", "trunc", "rint", "round"))
asinh, acosh, atanh, erfc, lgamma, tgamma = map(_op, ("asinh", "acosh", "atanh", "erfc", "lgamma", "tgamma"))
j0, j1, y0, y1, hypot, nextafter = map(_op, ("j0", "j1", "y0", "y1", "hypot", "nextafter"))
nearbyint, sqrt_rn, rsqrt_rn, fast_tanf, fast_log10f = rint, sqrt, rsqrt, tan, log10
fast_expf, fast_logf, fast_log2f, fast_sinf, fast_cosf = math.exp, math.log, math.log2, math.sin, math.cos
fast_tanhf, fast_dividef, div_rn = math.tanh, math.fdiv, math.div_rn
abs, fma, fma_rn = math.abs, math.fma, math.fma
max, min, fmax, fmin = math.maximum, math.minimum, math.maximum, math.minimum


def pow(x: Any, y: Any) -> Tensor:
    return _op("pow")(x, y)


def atan2(y: Any, x: Any) -> Tensor:
    return _op("atan2")(y, x)


def copysign(x: Any, y: Any) -> Tensor:
    return _op("copysign")(x, y)


def fmod(x: Any, y: Any) -> Tensor:
    return _op("rem")(x, y)


def exp10(x: Any) -> Tensor:
    return pow(10.0, x)


def rcp_rn(x: Any) -> Tensor:
    return div_rn(1.0, x)


def _unfused(name: str) -> Function:
    def apply(x: Any, y: Any, sanitize_overflow: bool = True) -> Tensor:
        a, b = promote_all(x, y)
        return emit(name, a, b, rounded=True) if a.dtype.is_floating() else binary(name, a, b)

    return apply


add_rn, sub_rn, mul_rn = map(_unfused, ("add", "sub", "mul"))


def saturatef(x: Any) -> Tensor:
    return math.clamp(x, 0.0, 1.0)


def isnan(x: Any) -> Tensor:
    return binary("ne", x, x)


def isinf(x: Any) -> Tensor:
    return abs(x) == _math.inf


def finitef(x: Any) -> Tensor:
    return abs(x) < _math.inf


def signbit(x: Any) -> Tensor:
    return cast(copysign(1.0, x) < 0, types.i32)


def llrint(x: Any) -> Tensor:
    return cast(rint(x), types.i64)


def llround(x: Any) -> Tensor:
    return cast(round(x), types.i64)


def float2int_rn(x: Any) -> Tensor:
    return cast(rint(x), types.i32)


def _same_bits(dtype: ScalarType) -> Function:
    return lambda x: cast(x, dtype, bitcast=True)


float_as_int, float_as_uint, int_as_float = map(_same_bits, (types.i32, types.u32, types.fp32))
double_as_longlong, longlong_as_double = map(_same_bits, (types.i64, types.fp64))
fast_powf, fast_exp10f, isfinited, uint_as_float = pow, exp10, finitef, int_as_float


# Those that take many ops.

_TYPES = {
    "float": types.fp32,
    "double": types.fp64,
    "int": types.i32,
    "uint": types.u32,
    "ll": types.i64,
    "ull": types.u64,
}
_COMMON = {
    "F": (types.fp32, types.fp64),
    "I": (types.i32, types.u32, types.i64, types.u64),
    "W": (types.i32, types.u32),
}


def _offer(name: str, parameters: str, portable: Function) -> None:
    """A parameter is a type's name in C, or a letter for those that share a type: floats, integers or words."""
    kinds = parameters.split()

    def function(*args: Any) -> Tensor:
        if len(args) != len(kinds):
            raise CompileError(f"libdevice.{name} takes {len(kinds)} arguments, not {len(args)}")
        with following(None):
            xs = broadcast_all(*_typed(name, kinds, args))
            if not setting().has_ptx:
                return portable(*xs)
            with builder().inside(Block()):
                dtype = portable(*xs).dtype
            return emit("libdevice", *xs, function=name, to=(dtype,))

    function.__name__ = function.__qualname__ = name
    globals().setdefault(name, function)


def _typed(name: str, kinds: Sequence[str], args: Sequence[Any]) -> list[Tensor]:
    sharing = [x for kind, x in zip(kinds, args) if kind in _COMMON]
    shared = iter(promote_all(*sharing) if sharing else ())
    xs = [next(shared) if kind in _COMMON else to_tensor(x) for kind, x in zip(kinds, args)]
    for kind, x in zip(kinds, xs):
        allowed = _COMMON.get(kind) or (_TYPES[kind],)
        if x.dtype not in allowed and not (kind in _TYPES and x.dtype.is_int() and allowed[0].is_int()):
            raise CompileError(f"libdevice.{name} takes {' or '.join(map(str, allowed))}, not {x.dtype}")
    return [cast(x, _TYPES.get(kind, x.dtype)) for kind, x in zip(kinds, xs)]


def _in_double(portable: Function, always: bool = False) -> Function:
    def apply(*xs: Tensor) -> Tensor:
        if isinstance(setting().target, ChipTarget) and not always:  # such a chip has no float64
            return portable(*xs)
        result = portable(*(cast(x, types.fp64) if x.dtype.is_floating() else x for x in xs))
        return (
            cast(result, next(x.dtype for x in xs if x.dtype.is_floating()))
            if result.dtype.is_floating()
            else result
        )

    return apply


def _converted(x: Tensor, to: ScalarType, mode: str) -> Tensor:
    """Triton gives an unsigned result the signed type."""
    result = roundings.convert(x, to, mode)
    return cast(result, types.integer_type(to.bits, signed=True)) if to.is_int() else result


def _of_order(name: str, n: Tensor, x: Tensor) -> Tensor:
    return where(n < 0, _math.nan, emit(name, cast(n, x.dtype), x))


def _upper_half(x: Tensor) -> Tensor:
    return longlong_as_double(double_as_longlong(x) >> 32 << 32)


_ARITHMETIC = {
    "add": "F F",
    "sub": "F F",
    "mul": "F F",
    "div": "F F",
    "rcp": "F",
    "sqrt": "F",
    "fma": "F F F",
}
for _mode in roundings.MODES:
    for _name, _parameters in _ARITHMETIC.items():
        _rounding = roundings.fused if _name == "fma" else getattr(roundings, _name)
        _offer(f"{_name}_{_mode}", _parameters, functools.partial(_rounding, mode=_mode))
    for _source, _from in _TYPES.items():
        for _target, _to in _TYPES.items():
            _is_exact = _to is types.fp64 and _from.bits == 32
            if _from.is_int() != _to.is_int() and (_mode == "rn" or not _is_exact):
                _offer(
                    f"{_source}2{_target}_{_mode}", _source, functools.partial(_converted, to=_to, mode=_mode)
                )
    _offer(f"double2float_{_mode}", "double", functools.partial(_converted, to=types.fp32, mode=_mode))

for _name in ("erfcx", "cyl_bessel_i0", "cyl_bessel_i1"):
    _offer(_name, "F", _in_double(getattr(special, _name)))
for _name in ("erfinv", "erfcinv", "normcdf", "normcdfinv", "sinpi", "cospi", "cbrt"):
    _offer(_name, "F", getattr(special, _name))
for _name, _parameters in {"hypot": "F F", "norm3d": "F F F", "norm4d": "F F F F"}.items():
    _offer(_name, _parameters, _in_double(special.norm))
    _offer(f"r{_name}", _parameters, _in_double(lambda *xs: 1 / special.norm(*xs)))
_offer("rcbrt", "F", _in_double(lambda x: 1 / special.cbrt(x)))
for _name, _parameters in {"remainder": "F F", "ldexp": "F int", "logb": "F", "ilogb": "F"}.items():
    _offer(_name, _parameters, _in_double(getattr(special, _name), always=True))
_offer("scalbn", "F int", _in_double(special.ldexp, always=True))
_offer("fdim", "F F", lambda x, y: where(x <= y, 0, x - y))
_offer("jn", "int F", functools.partial(_of_order, "jn"))
_offer("yn", "int F", functools.partial(_of_order, "yn"))
_offer("rcp64h", "double", lambda x: _upper_half(1 / _upper_half(x)))
_offer("double2loint", "double", lambda x: cast(double_as_longlong(x), types.i32))
_offer("double2hiint", "double", lambda x: cast(double_as_longlong(x) >> 32, types.i32))
_offer(
    "hiloint2double",
    "int int",
    lambda high, low: longlong_as_double(cast(high, types.i64) << 32 | bits.unsigned(low)),
)
_offer("byte_perm", "int int int", lambda x, y, s: cast(bits.permute_bytes(x, y, s & 0x7777), types.i32))
_offer("mulhi", "I I", bits.mulhi)
_offer("mul24", "W W", bits.mul24)
_offer("sad", "W W uint", bits.sad)
_offer("hadd", "W W", lambda x, y: (x & y) + ((x ^ y) >> 1))
_offer("rhadd", "W W", lambda x, y: (x | y) - ((x ^ y) >> 1))


def brev(x: Any) -> Tensor:
    return bits.brev(to_tensor(x))
