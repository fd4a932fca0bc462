"""libdevice's roundings against exact fractions, and its special functions against torch."""

import math
import operator
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.language.tiles import assert_equal, compiled_for, evaluate
from tilewright.backends.interpreter import InterpreterExecutable
from tilewright.buffers import describe
from tilewright.language.extra import libdevice

MODES = ("rn", "rz", "rd", "ru")


def floats(dtype, seed, tame):
    """Random bits, so that every exponent occurs; or, if `tame`, none whose products underflow or overflow."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    x = rng.integers(0, 256, 256 * info.bits // 8, np.uint8).view(dtype)
    x[:128] = rng.normal(size=128) * 2.0 ** rng.integers(-30, 30, 128)
    x[128:144] = rng.integers(-3, 4, 16)
    x[144:150] = rng.permutation([info.max, -info.max, info.tiny, info.smallest_subnormal, -0.0, 1.0])
    return np.resize(x[:144], 256) if tame else np.where(np.isfinite(x), x, 1)


def rounded(exact, dtype, mode):
    info = np.finfo(dtype)
    mode = mode if mode != "rz" else "rd" if exact > 0 else "ru"
    size = abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length() if size else 0
    unit = Fraction(2) ** (max(exponent - (Fraction(2) ** exponent > size), info.minexp) - info.nmant)
    result = {"rn": round, "rd": math.floor, "ru": math.ceil}[mode](exact / unit) * unit
    if abs(result) <= Fraction(float(info.max)):
        return float(result)
    return (float(info.max) if mode == ("rd" if exact > 0 else "ru") else math.inf) * (1 if exact > 0 else -1)


def root(x):
    scaled = abs(x) * 4**1200
    whole = math.isqrt(int(scaled))
    return Fraction(2 * whole + (whole * whole != scaled), 2**1201)


ARITHMETIC = {
    "add_{}(a, b)": lambda a, b, c: a + b,
    "sub_{}(a, b)": lambda a, b, c: a - b,
    "mul_{}(a, b)": lambda a, b, c: a * b,
    "div_{}(a, tl.where(b == 0, 1, b))": lambda a, b, c: a / (b or 1),
    "rcp_{}(tl.where(b == 0, 1, b))": lambda a, b, c: Fraction(1) / (b or 1),
    "sqrt_{}(tl.abs(a))": lambda a, b, c: root(a),
    "fma_{}(a, b, c)": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_rounding_is_exact(device, dtype):
    for text, exact in ARITHMETIC.items():
        tame = device == "cuda" or (
            text.startswith("fma") and dtype is np.float64
        )  # a GPU flushes subnormals
        a, b, c = (floats(dtype, seed, tame) for seed in range(3))
        c[::3] = -(a * b)[::3] if tame else c[::3]
        results = [exact(*(Fraction(float(x)) for x in lane)) for lane in zip(a, b, c)]
        expected = {
            f"libdevice.{text.format(m)}": np.array([rounded(x, dtype, m) for x in results], dtype)
            for m in MODES
        }
        assert_equal(device, expected, a=a, b=b, c=c)


def test_infinities_and_the_sign_of_an_exact_zero(device):
    a, b = np.array([1, np.inf, 0, np.nan], np.float32), np.array([-1, 2, 0, 1], np.float32)
    texts = ["add_rd(a, b)", "add_ru(a, b)", "mul_rz(a, b)", "div_rz(b, a - 1)", "fma_rd(a, a, b)"]
    found = evaluate(device, {f"libdevice.{text}": a for text in texts}, a=a, b=b)
    assert [" ".join(map(str, x)) for x in found.values()] == [
        *("-0.0 inf 0.0 nan", "0.0 inf 0.0 nan", "-1.0 inf 0.0 nan", "-inf 0.0 -0.0 nan", "-0.0 inf 0.0 nan")
    ]


def test_conversions_round_as_named(device):
    rng, d = np.random.default_rng(0), floats(np.float64, 0, tame=True)
    ll = rng.integers(-(2**63), 2**63, 256) >> rng.integers(0, 50, 256)
    ll[:3] = 2**63 - 1, -(2**63), -1
    whole = dict(zip(MODES, (np.rint, np.trunc, np.floor, np.ceil)))
    expected = {}
    for m in MODES:
        sources = {"ll2{}_{}(ll)": ll, "ull2{}_{}(ll.to(tl.uint64))": ll.view(np.uint64)}
        for name, to in (("float", np.float32), ("double", np.float64)):
            expected |= {
                text.format(name, m): np.array([rounded(int(n), to, m) for n in x], to)
                for text, x in sources.items()
            }
        expected[f"int2float_{m}(ll.to(tl.int32))"] = np.float32(
            [rounded(int(n), np.float32, m) for n in ll.astype(np.int32)]
        )
        expected[f"double2float_{m}(d)"] = np.float32([rounded(Fraction(x), np.float32, m) for x in d])
        expected[f"double2ll_{m}(d)"] = whole[m](d).astype(np.int64)
        expected[f"float2uint_{m}(d.to(tl.float32) * 9)"] = np.clip(
            whole[m](np.float32(d) * 9).astype(np.int64), 0, 2**32 - 1
        ).astype(np.int32)
    assert_equal(device, {f"libdevice.{text}": x for text, x in expected.items()}, ll=ll, d=d)


def on_torch(function):
    return lambda *xs: function(*map(torch.from_numpy, xs)).numpy()


SPECIAL = {
    **{f"{name}(x)": on_torch(getattr(torch.special, name)) for name in ("erfc", "erfcx")},
    "erfinv(u)": lambda u: on_torch(torch.erfinv)(u),
    "erfcinv(p)": lambda p: -on_torch(torch.special.ndtri)(p / 2) / math.sqrt(2),
    "normcdfinv(p)": on_torch(torch.special.ndtri),
    "normcdf(x)": lambda x: on_torch(torch.erfc)(-x / math.sqrt(2)) / 2,
    "cyl_bessel_i0(x)": on_torch(torch.special.i0),
    "cyl_bessel_i1(x)": on_torch(torch.special.i1),
    "lgamma(p)": on_torch(torch.lgamma),
    "tgamma(u + 3)": lambda u: on_torch(torch.lgamma)(u + 3).__rpow__(math.e),
    "j0(u)": on_torch(torch.special.bessel_j0),
    "jn(1, u)": on_torch(torch.special.bessel_j1),
    "y1(p + 0.5)": lambda p: on_torch(torch.special.bessel_y1)(p + 0.5),
    **{
        "asinh(x)": np.arcsinh,
        "atanh(u)": np.arctanh,
        "cbrt(x)": np.cbrt,
        "rcbrt(x)": lambda x: 1 / np.cbrt(x),
    },
    "sinpi(u)": lambda u: np.sin(np.pi * np.where(abs(u) > 0.5, np.sign(u) - u, u)),
    "cospi(u)": lambda u: np.sin(np.pi * (0.5 - abs(u))),
    "rnorm3d(x, u, p)": lambda x, u, p: 1 / np.sqrt(x * x + u * u + p * p),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
def test_special_functions(device, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=124) * 10.0 ** rng.uniform(-3, 1.5, 124), 0, 19.9, 25.1, np.nan]
    u = np.r_[rng.uniform(-1, 1, 100), 10.0 ** rng.uniform(-20, 0, 24), 0, 1, -1, 0.999999]
    p = np.r_[rng.uniform(0, 1, 100), 10.0 ** rng.uniform(-30, 0, 26), 0, 1]
    arrays = {name: a.astype(dtype) for name, a in {"x": x, "u": u, "p": p}.items()}
    expected = {
        f"libdevice.{text}": f(
            *(arrays[n].astype(np.float64) for n in re.findall(r"\b[xup]\b", text))
        ).astype(dtype)
        for text, f in SPECIAL.items()
    }
    for text, actual in evaluate(device, expected, **arrays).items():
        np.testing.assert_allclose(actual, expected[text], tolerance, 1e-37, err_msg=text)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_that_are_exact(device):
    rng, (x, y) = np.random.default_rng(0), (floats(np.float64, seed, tame=False) for seed in (4, 5))
    y[y == 0] = 2
    i, j, n = (rng.integers(-limit, limit, 256, np.int32) for limit in (2**31, 2**31, 2200))
    wide = i.astype(np.int64)
    expected = {
        "ldexp(x, n)": np.ldexp(x, n),
        "ilogb(y)": np.frexp(y)[1] - 1,
        "remainder(x, y)": np.array([*map(math.remainder, x, y)]),
        "nextafter(x, y)": np.nextafter(x, y),
        "fdim(x, y)": np.maximum(x - y, 0),
        "hiloint2double(libdevice.double2hiint(x), libdevice.double2loint(x))": x,
        "mulhi(i, j)": wide * j >> 32,
        "rhadd(i, j)": wide + j + 1 >> 1,
        "brev(i)": np.array([int(f"{k:032b}"[::-1], 2) for k in i.view(np.uint32)]).astype(np.int32),
        "byte_perm(i, j, 0x4567)": j.byteswap(),
        "sad(n, 7, 1)": abs(n - 7) + 1,
    }
    assert_equal(device, {f"libdevice.{text}": x for text, x in expected.items()}, x=x, y=y, i=i, j=j, n=n)


def test_every_function_of_tritons_libdevice_is_there():
    theirs = pytest.importorskip("triton.language.extra.libdevice")
    names = [
        name for name, value in vars(theirs).items() if getattr(value, "__module__", "") == theirs.__name__
    ]
    assert len(names) > 190 and [name for name in names if not hasattr(libdevice, name)] == []


UNFUSED = "libdevice.add_rn(libdevice.mul_rn(a, a), a)"


def test_rounded_steps_do_not_fuse(device):
    a = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    product = "tl.dot(a, a, input_precision='ieee')"
    found = evaluate(
        device, dict.fromkeys([UNFUSED, "libdevice.mul_rn(a, a) - a", "libdevice.sub_rn(a * a, a)"], a), a=a
    )
    assert all(map(np.array_equal, found.values(), [a * a + a, a * a - a, a * a - a]))
    (alone,) = evaluate(device, {product: a}, a=a).values()
    assert_equal(device, {f"libdevice.add_rn({product}, a)": operator.add(alone, a)}, a=a)


@pytest.mark.parametrize(
    ("target", "file", "fma"), [("cuda", "ptx", r"\bfma\."), ("rocm", "amdgcn", r"v_(pk_)?(fma|mad)\w*_f32")]
)
def test_rounded_steps_stay_apart_on_a_gpu(target, file, fma):
    pytest.importorskip("triton")
    a = np.zeros(512, np.float32)
    code = [
        compiled_for(target, {text: a}, a=a).executable.binary.asm[file] for text in ("a * a + a", UNFUSED)
    ]
    assert [bool(re.search(fma, text)) for text in code] == [True, False]


@pytest.mark.parametrize("target", ["cuda", "rocm"])
def test_they_compile_for_a_gpu(target):
    pytest.importorskip("triton")
    x, n = np.zeros(24, np.float32), np.zeros(24, np.int32)
    texts = [
        "erfinv(x)",
        "fma_rz(x, x, 1)",
        "float2uint_ru(x)",
        "ldexp(x, n)",
        "lgamma(x)",
        "sad(n, n, 1)",
        "j0(x)",
    ]
    source = compiled_for(target, {f"libdevice.{text}": x for text in texts}, x=x, n=n).source
    assert ("libdevice.erfinv" in source) == (target == "cuda")


def test_a_chip_without_float64_gets_them_in_float32():
    u = np.linspace(-0.999, 0.999, 64, dtype=np.float32)
    expected = {
        "libdevice.erfinv(u)": on_torch(torch.erfinv)(u),
        "libdevice.erfcx(u * 8 + 7)": on_torch(torch.special.erfcx)(u * 8 + 7),
        "libdevice.cyl_bessel_i1(u * 30)": on_torch(torch.special.i1)(u * 30),
    }
    function = compiled_for("ascend_npu", expected, u=u).function
    outs = [np.zeros_like(u) for _ in expected]
    InterpreterExecutable(function).launch((1, 1, 1), [*map(describe, (u, *outs))])
    np.testing.assert_allclose(outs, list(expected.values()), 2e-5)
