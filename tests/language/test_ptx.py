"""Translated PTX against its meaning in Python. On a GPU the same cases check that meaning against the hardware."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.language.tiles import assert_equal, compiled_for, evaluate

RNG, ALL = np.random.default_rng(0), 2**32 - 1
A, B = (RNG.integers(0, 2**32, 128) >> RNG.choice([0, 0, 8, 27], 128) for _ in "ab")
C = RNG.integers(0, 40, 128) | RNG.integers(0, 2, 128) * RNG.integers(0, 2**16, 128)
A[:4], B[:4], C[:4] = (0, ALL, 2**31, 5), (3, ALL, 2**31, 5), (0, 32, 31, 33)
WORDS = {name: x.astype(np.uint32).view(np.int32) for name, x in zip("abc", (A, B, C))}


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permuted(a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> 4 * k & 7) & 255, c >> 4 * k & 8) for k in range(4)]
    return sum((255 * (byte >> 7) if fills else byte) << 8 * k for k, (byte, fills) in enumerate(picked))


def call(asm, constraints, args, dtype, pack=1):
    return f"tl.inline_asm_elementwise({asm!r}, {constraints!r}, [{args}], {dtype}, True, {pack})"


INTEGERS = {
    "mad.lo.s32 $0, $1, $2, $3;": lambda a, b, c: a * b + c,
    "mul.hi.s32 $0, $1, $2;": lambda a, b, c: signed(a) * signed(b) >> 32,
    "{ .reg .b64 w; mul.wide.u32 w, $1, $2; mov.b64 {_, $0}, w; }": lambda a, b, c: a * b >> 32,
    "mul24.lo.s32 $0, $1, $2;": lambda a, b, c: signed(a, 24) * signed(b, 24),
    "add.sat.s32 $0, $1, $2;": lambda a, b, c: min(max(signed(a) + signed(b), -(2**31)), 2**31 - 1),
    "max.u32 $0, $1, $2; min.s32 $0, $0, 0x70000000;": lambda a, b, c: min(signed(max(a, b)), 0x70000000),
    "shr.s32 $0, $1, $3;": lambda a, b, c: signed(a) >> c,
    "shl.b32 $0, $1, $3;": lambda a, b, c: a << min(c, 32),
    "shf.l.wrap.b32 $0, $1, $2, $3;": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 $0, $1, $2, $3;": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,
    "lop3.b32 $0, $1, 0x000f000f, $2, (0xf0 & 0xcc) ^ ~0xaa & 255;": lambda a, b, c: a & 0x000F000F ^ ~b,
    "prmt.b32 $0, $1, $2, $3;": permuted,
    "bfe.u32 $0, $1, $3, 5;": lambda a, b, c: a >> (c & 255) & 31,
    "bfe.s32 $0, $1, $3, 4;": lambda a, b, c: signed(signed(a) >> (c & 255), 4),
    "bfi.b32 $0, $1, $2, $3, 8;": lambda a, b, c: b & ~(255 << (c & 255)) | (a & 255) << (c & 255),
    "bfind.u32 $0, $1;": lambda a, b, c: a.bit_length() - 1,
    "popc.b32 $0, $1; clz.b32 $0, $0;": lambda a, b, c: 32 - a.bit_count().bit_length(),
    "dp4a.s32.u32 $0, $1, $2, $3;": lambda a, b, c: (
        c + sum(signed(a >> k, 8) * (b >> k & 255) for k in (0, 8, 16, 24))
    ),
    "{ .reg .s8 t; cvt.sat.s8.s32 t, $1; cvt.s32.s8 $0, t; }": lambda a, b, c: min(max(signed(a), -128), 127),
    "cvt.pack.sat.u8.s32.b32 $0, $3, $1, $2;": lambda a, b, c: (
        b << 16 | min(c, 255) << 8 | min(max(signed(a), 0), 255)
    ),
    "{ .reg .b16 l, h; mov.b32 {l, h}, $1; /* swapped */ mov.b32 $0, {h, l}; }": lambda a, b, c: (
        a >> 16 | a << 16
    ),
    "{ .reg .pred p<2>; setp.lo.u32 p0|p1, $1, $2; selp.b32 $0, 010, -1, p0; @p1 not.b32 $0, $3; }": lambda a, b, c: (
        8 if a < b else ~c
    ),
    "set.ge.u32.s32 $0, $1, $2;": lambda a, b, c: -(signed(a) >= signed(b)),
    "{ .reg .pred p; mov.b32 $0, 1; setp.lt.s32 p, $1, 0; @p bra END;"
    "add.s32 $0, $0, $2; END: add.s32 $0, $0, 7; }": lambda a, b, c: 8 + b * (a < 2**31),
}
INTEGER_CASES = {
    call(asm, "=&r,r,r,r", "a, b, c", "tl.int32"): np.array(
        [signed(f(*map(int, x))) for x in zip(A, B, C)], np.int32
    )
    for asm, f in INTEGERS.items()
}

X, Y = (np.float32(RNG.normal(size=128) * 4.0 ** RNG.integers(-2, 3, 128)) for _ in "xy")
X[:7], Y[:3] = (0.25, 0.75, 2.5, 5, -1e6, 500, 1 + 2**-11), (0.25, -7, 1e-40)
H, G = np.float16(X / 1024), np.float16(Y)
FLOATS = {"x": X, "y": Y, "h": H, "g": G}


def via(dtype, x, limit=np.inf):
    return np.clip(x, -limit, limit).astype(dtype).astype(np.float32)


def on_floats(asm):
    return call(asm, "=&f,f,f", "x, y", "tl.float32")


def on_halves(asm):
    return call(asm, "=r,r,r", "h, g", "tl.float16", pack=2)


E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
UPPER = """{{ .reg .b{bits} t; .reg .b32 w; .reg .b16 l, u; cvt.rn.satfinite.{0}x2.f32 t, $1, $2;
    cvt.rn.f16x2.{0}x2 w, t; mov.b32 {{l, u}}, w; cvt.f32.f16 $0, u; }}"""
FLOAT_CASES = {
    on_floats("mul.rn.f32 $0, $1, $2; add.rn.f32 $0, $0, 0f3F800000;"): X * Y + 1,
    on_floats("mul.rn.ftz.f32 $0, $2, 1e10;"): np.where(abs(Y) < 1e-38, 0, Y * np.float32(1e10)),
    on_floats("add.sat.f32 $0, $1, -.5;"): np.clip(X - np.float32(0.5), 0, 1),
    on_floats("max.NaN.xorsign.abs.f32 $0, $1, $2;"): np.maximum(abs(X), abs(Y)) * np.sign(X) * np.sign(Y),
    on_floats("copysign.f32 $0, $1, $2;"): np.copysign(Y, X),
    on_floats("cvt.rmi.f32.f32 $0, $1;"): np.floor(X),
    call("cvt.rni.sat.s8.f32 $0, $1;", "=r,f", "x", "tl.int32"): np.clip(np.rint(X), -128, 127),
    call("cvt.rna.tf32.f32 $0, $1;", "=r,r", "x", "tl.float32"): (
        X.view(np.uint32) + 0x1000 >> 13 << 13
    ).view(np.float32),
    call("cvt.rz.bf16.f32 $0, $1;", "=h,f", "x", "tl.bfloat16"): (X.view(np.uint32) >> 16 << 16).view(
        np.float32
    ),
    call("cvt.rn.relu.bf16x2.f32 $0, $2, $1;", "=r,f,f", "x", "tl.bfloat16", 2): via(
        ml_dtypes.bfloat16, np.maximum(X, 0)
    ),
    on_floats(UPPER.format("e4m3", bits=16)): via(E4M3, X, 448),
    on_halves("fma.rn.f16x2 $0, $1, $2, $1;"): np.float16(np.float64(H) * G + H),
    on_halves("min.f16x2 $0, $1, $2; neg.f16x2 $0, $0;"): -np.minimum(H, G),
}
AFTER_HOPPER = {
    on_floats(UPPER.format("e2m1", bits=8)): via(E2M1, X, 6),
    call(
        "{ .reg .b64 p, q; mov.b64 p, {$2, $3}; mov.b64 q, {$4, $5}; mul.f32x2 p, p, q; mov.b64 {$0, $1}, p; }",
        "=r,=r,r,r,r,r",
        "x, y",
        "tl.float32",
        2,
    ): X * Y,
}


def test_integer_instructions(device):
    assert_equal(device, INTEGER_CASES, **WORDS)


def test_float_instructions(device):
    assert_equal(device, FLOAT_CASES | (AFTER_HOPPER if device == "cpu" else {}), **FLOATS)


def test_approximations_and_predicates(device):
    softplus = """{ .reg .pred big; setp.gt.f32 big, $1, 15.;
        @big mov.f32 $0, $1;  // ex2 would overflow
        @!big ex2.approx.ftz.f32 $0, $1; @!big add.f32 $0, $0, 1.0; @!big lg2.approx.f32 $0, $0; }"""
    expected = {on_floats(softplus): np.logaddexp2(0, X), on_floats("tanh.approx.f32 $0, $1;"): np.tanh(X)}
    for text, actual in evaluate(device, expected, **FLOATS).items():
        np.testing.assert_allclose(actual, expected[text], 1e-3, 1e-4)


def test_packs_and_several_results(device):
    k = np.arange(-32, 32, dtype=np.int8).reshape(4, 16)
    spread = call(
        "prmt.b32 $0, $3, 0, 0x4140; prmt.b32 $1, $3, 0, 0x4342; not.b32 $2, $3;",
        "=&r,=&r,=r,r",
        "k",
        "(tl.int16, tl.int8)",
        4,
    )
    odd = call("and.b32 $0, $1, 0x0f0f0f0f;", "=r,r", "k[0, :3]", "tl.int8", 4)
    assert_equal(
        device, {f"{spread}[0]": np.int16(k.view(np.uint8)), f"{spread}[1]": ~k, odd: k[0, :3] & 15}, k=k
    )


@tw.jit
def through_memory(x, y, total):
    i = tl.arange(0, 128)
    asm: tl.constexpr = """{ .reg .f32 a, b; .reg .pred p; ld.global.nc.v2.f32 {a, b}, [$1]; setp.ne.b32 p, $4, 3;
        @p st.global.f32 [$2+4], b; red.relaxed.gpu.global.add.f32 [$3], a; fence.acq_rel.gpu; mov.b32 $0, 0; }"""
    tl.inline_asm_elementwise(asm, "=r,l,l,l,r", [x + 2 * i, y + i, total, i], tl.int32, False, 1)


def test_global_memory(device):
    x, y, total = (
        torch.arange(256.0, device=device),
        torch.zeros(129, device=device),
        torch.zeros(1, device=device),
    )
    assert through_memory[(1,)](x, y, total).written >= {"y", "total"}
    assert y.tolist() == [0] + [0 if k == 3 else 2 * k + 1 for k in range(128)] and total == 127 * 128


def test_nvidia_gets_the_text_itself_and_amd_its_translation():
    pytest.importorskip("triton")
    cases, arrays = INTEGER_CASES | FLOAT_CASES, WORDS | FLOATS
    assert "shf.r.clamp.b32" in compiled_for("cuda", cases, **arrays).executable.binary.asm["ptx"]
    assert "inline_asm" not in compiled_for("rocm", cases, **arrays).source
    assert (
        "ld.global.nc.v2"
        in through_memory.compile("cuda", dict.fromkeys(("x", "y", "total"), "*fp32")).source
    )


REFUSED = {
    "'shfl.sync.bfly.b32 .*' is not supported here: it is passed through": "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;",
    "the special register %laneid": "mov.u32 $0, %laneid;",
    "with .cc": "add.cc.u32 $0, $1, $1;",
    "with .f4e": "prmt.b32.f4e $0, $1, $1, $1;",
    "'ld.shared.u32": "ld.shared.u32 $0, [$1];",
    "PTX that loops": "{ AGAIN: mov.b32 $0, $1; bra AGAIN; }",
    "'t' is no declared register": "{ .reg .b32 t; } mov.b32 t, $1;",
    "read before it is written": "add.s32 $0, $0, $1;",
    "takes 3 operands, not 2": "add.s32 $0, $1;",
    "not PTX": "v_mov_b32 $0, $1",
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_rest_is_refused_with_the_instruction_and_the_line(message):
    with tw.target("cpu_sim"), pytest.raises(tw.CompileError, match=message) as caught:
        evaluate("cpu", {call(REFUSED[message], "=r,r", "a", "tl.int32"): WORDS["a"]}, **WORDS)
    assert "inline_asm_elementwise" in caught.value.text


def test_constraints_must_match_the_operands():
    with pytest.raises(tw.CompileError, match="2 outputs and then 2 inputs"):
        evaluate("cpu", {call("mov.b32 $0, $1;", "=r,r", "a", "tl.int32", 2): WORDS["a"]}, **WORDS)
