"""The vector forms of mathematical functions and of casts, against the errors that docs/targets.md states."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

# In units of the last place.
ERRORS = dict.fromkeys(["exp2", "expm1", "log", "log2", "log10", "log1p", "sinh", "cosh", "tanh", "atanh"], 4)
ERRORS |= dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "asinh", "acosh", "atan2", "hypot"], 4)
ERRORS |= {"exp": 8, "erf": 8, "erfc": 8, "pow": 8, "round": 0, "fmod": 0}
# A Bessel function's unit is no smaller than that of 1.
SPECIAL_ERRORS = {"lgamma": 16, "tgamma": 16} | dict.fromkeys(["j0", "j1", "y0", "y1"], 16)
SPECIAL_ERRORS |= dict.fromkeys(["erfinv", "erfcinv", "normcdf", "normcdfinv", "cbrt", "sinpi", "cospi"], 8)
OF_TWO = ("atan2", "hypot", "pow", "fmod")
EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, 0.49999997, np.inf, -np.inf, np.nan, 1000, 1e6, 3e38]
EDGES += [88.7, 89.3, -103, 709.7, 710.4, -744, 1e-40, 1e-310]
REFERENCES = {
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(float)),
    "round": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "pow": np.power,
}


def numbers(rng, dtype, count=2048):
    bits = f"u{np.dtype(dtype).itemsize}"
    anything = rng.integers(0, np.iinfo(bits).max, 2 * count, dtype=bits).view(dtype)
    ranges = [(-1, 1), (0, 2), (-6, 6), (-110, 110), (-750, 750), (-2e6, 2e6)]
    return np.concatenate([anything, *(rng.uniform(*ends, count) for ends in ranges)], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_keep_to_their_errors(isa, dtype):
    @tw.jit
    def apply(x, y, out, n, NAMES: tl.constexpr, OF_TWO: tl.constexpr):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        a, b = tl.load(x + i), tl.load(y + i)
        for k in tl.static_range(len(NAMES)):
            function = getattr(libdevice, NAMES[k])
            tl.store(out + k * n + i, function(a, b) if NAMES[k] in OF_TWO else function(a))

    rng, pairs = np.random.default_rng(0), len(EDGES) ** 2
    x, y = numbers(rng, dtype), rng.permutation(numbers(rng, dtype))
    x[:pairs], y[:pairs] = np.repeat(EDGES, len(EDGES)), np.tile(EDGES, len(EDGES))
    x[pairs : pairs + 400] = range(-200, 200)
    results = np.empty((len(ERRORS), len(x)), dtype)
    assert apply[(len(x) // 1024,)](x, y, results, len(x), tuple(ERRORS), OF_TWO).notes == []
    for name, ours in zip(ERRORS, results):
        reference = REFERENCES.get(name) or getattr(np, name if hasattr(np, name) else f"arc{name[1:]}")
        exact = reference(*(v.astype(np.longdouble) for v in (x, y)[: 1 + (name in OF_TWO)]))
        rounded = exact.astype(dtype)
        is_same = (ours == rounded) & (np.signbit(ours) == np.signbit(rounded)) | np.isnan(ours) & np.isnan(
            rounded
        )
        is_flushed = dtype is np.float32 and name in ("exp", "exp2") and (exact < 3e-38) & (ours < 3e-38)
        errors = np.where(ours == rounded, np.inf, abs(ours - exact) / np.spacing(abs(rounded)))
        (wrong,) = np.nonzero(~(is_same | is_flushed | (errors <= ERRORS[name])))
        assert not len(wrong), (name, x[wrong[0]], y[wrong[0]], ours[wrong[0]], rounded[wrong[0]])
        if name == "exp2":
            assert is_same[pairs : pairs + 400].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_special_functions_keep_to_their_errors(isa, dtype):
    @tw.jit
    def apply(x, out, n, NAMES: tl.constexpr):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        a = tl.load(x + i)
        for k in tl.static_range(len(NAMES)):
            tl.store(out + k * n + i, getattr(libdevice, NAMES[k])(a))
        tl.store(out + len(NAMES) * n + i, libdevice.nextafter(a, tl.load(x + n - 1 - i)))

    x = numbers(np.random.default_rng(0), dtype, 512)
    x[: len(EDGES)], names = EDGES, tuple(SPECIAL_ERRORS)
    results, exact = np.empty((len(names) + 1, len(x)), dtype), np.empty((len(names) + 1, len(x)))
    assert apply[(len(x) // 1024,)](x, results, len(x), names).notes == []
    with tw.target("cpu_sim"):
        apply[(len(x) // 1024,)](x.astype(float), exact, len(x), names)
    np.testing.assert_array_equal(results[-1], np.nextafter(x, x[::-1]))
    for name, ours, wanted in zip(names, results, exact):
        rounded = wanted.astype(dtype)
        unit = np.spacing(np.maximum(abs(rounded), dtype(name[0] in "jy")))
        is_close = (
            (ours == rounded)
            | np.isnan(ours) & np.isnan(rounded)
            | (abs(ours - wanted) <= SPECIAL_ERRORS[name] * unit)
        )
        assert is_close.all(), (name, x[~is_close][0], ours[~is_close][0], rounded[~is_close][0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_small_constant_powers(dtype):
    @tw.jit
    def apply(x, out, n, EXPONENTS: tl.constexpr):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        for k in tl.static_range(len(EXPONENTS)):
            tl.store(out + k * n + i, libdevice.pow(tl.load(x + i), EXPONENTS[k]))

    x, exponents = numbers(np.random.default_rng(0), dtype), (0.5, 1, 2, 3.0, 4, -0.5, -1, -2, -3, -4.0)
    x[: len(EDGES)], results = EDGES, np.empty((len(exponents), len(x)), dtype)
    assert "pow_fp" not in apply[(len(x) // 1024,)](x, results, len(x), exponents).source
    for exponent, ours in zip(exponents, results):
        wanted = np.power(x.astype(np.longdouble), np.full(len(x), exponent)).astype(dtype)
        is_close = (ours == wanted) | (abs(ours - wanted) <= ERRORS["pow"] * np.spacing(abs(wanted)))
        assert np.where(
            np.isnan(wanted), np.isnan(ours), is_close & (np.signbit(ours) == np.signbit(wanted))
        ).all()


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16])
def test_every_code_of_a_small_float(isa, dtype):
    @tw.jit
    def convert(x, out):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, tl.load(x + i))

    codes = np.arange(256 ** np.dtype(dtype).itemsize, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    halfway = (np.arange(2**20, dtype=np.uint32)[:: 1 if dtype is np.float16 else 16] << 12).view(np.float32)
    for x, to in (
        (codes, np.float32),
        (halfway[: 2**16 : 1] if dtype is not np.float16 else halfway[::17][:61440], dtype),
    ):
        ours, expected = np.empty(len(x), to), np.empty(len(x), to)
        convert[(len(x) // 256,)](x.copy(), ours)
        with tw.target("cpu_sim"):
            convert[(len(x) // 256,)](x.copy(), expected)
        np.testing.assert_array_equal(ours.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.int8])
def test_division_by_one_number(isa, dtype):
    @tw.jit
    def divide(x, divisors, out):
        k, i = tl.program_id(0), tl.arange(0, 256)
        a, b = tl.load(x + i), tl.load(divisors + k)
        tl.store(out + k * 512 + i, a // b)
        tl.store(out + k * 512 + 256 + i, a % b)

    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(info.min, info.max, 256, dtype) >> np.sort(rng.integers(0, info.bits, 256, dtype))
    x[:9] = np.array([info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 7, 64], dtype)
    x[9:11] = np.array([-1, -2]).astype(dtype)
    ours, expected = np.empty((2, 256, 512), dtype)
    divide[(256,)](x, x, ours)
    with tw.target("cpu_sim"):
        divide[(256,)](x, x, expected)
    np.testing.assert_array_equal(ours, expected)


def test_a_long_running_sum_does_not_drift(isa):
    @tw.jit
    def accumulate(x):
        tl.store(x + tl.arange(0, 65536), tl.cumsum(tl.load(x + tl.arange(0, 65536))))

    x = np.full(65536, 0.1, np.float32)
    exact = np.cumsum(x, dtype=np.float64)
    accumulate[(1,)](x)
    np.testing.assert_allclose(x, exact, rtol=3e-7)
