"""Indexing, map_elementwise, products, descriptors and the other functions of whole tiles."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.language.tiles import assert_equal, compiled_for, evaluate

RNG = np.random.default_rng(0)
X = RNG.integers(-99, 99, (4, 6, 8), np.int32)
ARRAYS = {"x": X, "n": np.array(-2, np.int32), "at": np.array([[5, 0], [-1, 2]], np.int64)}
INDICES = [
    "x[3]",
    "x[1:]",
    "x[-1, 2, 3]",
    "x[:, ::2, None, 7]",
    "x[..., :-3]",
    "x[::-1, 4:1:-2]",
    "x[2:99, ..., None]",
]
INDICES += ["x[n]", "x[1:3, at]", "x[0][n, 4:]", "(x > 0)[..., 1]", "x[0, 0, 0][None]", "x[None, ..., 0:1]"]
SLICED = {text: eval(text, {}, ARRAYS) for text in INDICES}
SLICED |= {
    "tl.load((x_ptr + tl.arange(0, 8))[5:])": X[0, 0, 5:],
    "tl.load((x_ptr + tl.arange(0, 8))[2])": X[0, 0, 2],
}
SLICED |= {"tl.cat(x, -x, dim=1)": np.concatenate([X, -X], 1), "tl.cat(x[:1], x)": np.concatenate([X[:1], X])}
SLICED |= {
    "tl.squeeze(x[:, :1], -2).unsqueeze(-1)": X[:, 0, :, None],
    "tl.topk(x, 2, descending=False)": np.sort(X)[..., :2],
}


def test_tiles_are_indexed_as_in_numpy(device):
    assert_equal(device, SLICED, **ARRAYS)


@pytest.mark.parametrize(
    ("text", "message"),
    {
        "x[4]": "index 4 is out of range for an axis of 4",
        "x[:, 9:]": "is empty",
        "x[n:]": "must be a compile-time integer",
        "x[0, 0, 0, 0]": "has no axis 3",
        "x[x > 0]": "tl.where takes a mask",
        "x[at, at]": "one tile",
        "x[0.5]": "not by 0.5",
        "tl.squeeze(x, 0)": "extent 1",
        "tl.cat(x, x[:, 1:])": "cannot cat",
        "tl.dot(x, x[0])": "same leading axes",
        "tl.load(x_ptr, mask=0.5)": "bools or integers",
    }.items(),
)
def test_what_cannot_work_is_refused(text, message):
    with pytest.raises(tw.CompileError, match=message):
        evaluate("cpu", {text: X}, **ARRAYS)


def test_a_run_time_index_out_of_range_is_a_fault():
    with tw.target("cpu_sim"), pytest.raises(tw.KernelFault, match="within 4 lanes"):
        evaluate("cpu", {"x[n * 3]": X[0]}, **ARRAYS)


def test_integer_masks(device):
    lanes = "x_ptr + tl.arange(0, 8)"
    expected = {f"tl.load({lanes}, tl.arange(0, 8) & 2, -1)": np.where(np.arange(8) & 2, X[0, 0], -1)}
    assert_equal(
        device,
        expected | {f"tl.load({lanes}, mask=n * 256)": X[0, 0], f"tl.load({lanes}, 0)": 0 * X[0, 0]},
        **ARRAYS,
    )


SCALAR_CODE = """
@tw.jit
def steps(x, limit, table):
    if x < 0:
        return tl.load(table - x), 0.5
    count = 0
    while x > 1:
        x = x // 2 if x % 2 == 0 else 3 * x + 1
        for i in range(x % 4, limit, -1):
            count += i
        if count > 200:
            break
    return count, 1.5

@tw.jit
def pairs(a0, a1, b0, b1):
    return a0 * b0, a1 * b1
"""
python = {"tl": type("tl", (), {"load": X.flat.__getitem__})}
exec(SCALAR_CODE.replace("@tw.jit", ""), python)
STEPS = np.vectorize(lambda x: python["steps"](int(x), -2, 0))(X)
MAPPED = {f"tl.map_elementwise(steps, x, n, x_ptr)[{k}]": STEPS[k] for k in (0, 1)}
MAPPED["tl.map_elementwise(pairs, x, x[0], pack=2)[0]"] = X * X[0]


def test_map_elementwise_branches_loops_and_loads_in_each_lane(device):
    assert_equal(device, MAPPED, SCALAR_CODE, **ARRAYS)


def test_map_elementwise_refuses_a_store():
    with pytest.raises(tw.CompileError, match="cannot have an effect") as caught:
        evaluate(
            "cpu",
            {"tl.map_elementwise(f, x_ptr)": X},
            "@tw.jit\ndef f(p):\n tl.store(p, 1)\n return 0",
            **ARRAYS,
        )
    assert "tl.store" in caught.value.text


def test_philox_gives_the_published_answers(device):
    ones, words = np.array([-1], np.int32), {"ones": np.array([-1], np.int32), "zero": np.zeros(1, np.int64)}
    narrow, wide = (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD), (0x16554D9ECA36314C, 0xDB20FE9D672D0FDC)
    expected = {
        f"tl.philox(-1, ones, ones, ones, ones)[{k}]": ones * 0 + np.int64(n) for k, n in enumerate(narrow)
    }
    expected |= {
        f"tl.philox(0, zero, zero, zero, zero)[{k}]": np.array([n], np.uint64).view(np.int64)
        for k, n in enumerate(wide)
    }
    assert_equal(device, expected, **words)


BYTES = {
    name: RNG.integers(0, 120, shape, np.uint8) for name, shape in {"a": (16, 64), "b": (32, 32)}.items()
}
BYTES["b"] |= RNG.integers(0, 2, (32, 32), np.uint8) << 7
BYTES |= {name: RNG.integers(124, 130, (rows, 2), np.uint8) for name, rows in {"s": 16, "t": 32}.items()}


def fp4(codes, axis):
    nibbles = np.stack([codes & 15, codes >> 4], axis + 1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return nibbles.reshape([n * (1 + (k == axis)) for k, n in enumerate(codes.shape)])


def products():
    a, b, s, t = BYTES.values()
    left, right = (np.repeat(2.0 ** (x - 127.0), 32, 1) for x in (s, t))
    e4m3, h = a.view(ml_dtypes.float8_e4m3fn).astype(np.float32), np.float32(a % 5).reshape(2, 2, 16, 16)
    fine = np.repeat(e4m3[:, :4], 16, 1)
    return {
        "tl.dot_scaled(a, s, 'e4m3', b, t, 'e2m1')": (e4m3 * left) @ (fp4(b, 0) * right.T),
        "tl.dot_scaled(a.to(tl.float16), None, 'fp16', b.T.reshape(64, 16), t, 'e2m1', rhs_k_pack=False)": a
        @ (fp4(b.T.reshape(64, 16), 1) * right.T),
        "tl.dot_scaled(b[:16], a[:, :4].to(tl.float8e4nv, bitcast=True), 'e2m1', b, None, 'e2m1')": (
            fp4(b[:16], 1) * fine
        )
        @ fp4(b, 0),
        "tl.dot(*[(a % 5).to(tl.float16).reshape(2, 2, 16, 16)] * 2)": h @ h,
    }


def test_scaled_products_and_any_rank(device):
    expected = {text: np.float32(x) for text, x in products().items()}
    for text, actual in evaluate(device, expected, **BYTES).items():
        np.testing.assert_allclose(
            actual, expected[text], atol=1e-5 * abs(expected[text]).max(), err_msg=text
        )


def test_a_scale_of_255_is_nan(device):
    text = "tl.dot_scaled(a, s | 255, 'e4m3', b, None, 'e2m1')"
    assert_equal(device, {text: np.full((16, 32), np.nan, np.float32)}, **BYTES)


@pytest.mark.parametrize("target", ["cuda", "ascend_npu", "amd_aie"])
def test_they_compile_or_are_refused_with_the_line(target):
    for cases, helpers, arrays in (
        (SLICED, "", ARRAYS),
        (MAPPED, SCALAR_CODE, ARRAYS),
        (products(), "", BYTES),
    ):
        try:
            compiled_for(target, cases, helpers, **arrays)
        except tw.CompileError as error:
            assert target != "cuda" and error.line


@tw.jit
def product(a, out, RUN: tl.constexpr = None, PRECISION: tl.constexpr = None):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    x = tl.load(a + at)
    tl.store(out + at, tl.dot(x, x, input_precision=PRECISION, max_num_imprecise_acc=RUN))


def test_the_environment_turns_tf32_off_and_is_part_of_the_key(monkeypatch):
    triton = pytest.importorskip("triton")
    a = torch.empty(0)

    def uses_tf32(**constants):
        seen = tw.runtime.arguments.specialize(product.named((a, a), constants), product.policy)
        seen.arguments.clear()
        return ".tf32" in product.variant(seen, "cuda", {}).executable.binary.asm["ptx"]

    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)
    assert uses_tf32()
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert not uses_tf32() and uses_tf32(PRECISION="tf32")
    monkeypatch.delenv("TRITON_F32_DEFAULT")
    assert uses_tf32()
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        assert not uses_tf32()


def test_imprecise_accumulation_is_limited_on_nvidia():
    pytest.importorskip("triton")
    signature = {"a": "*fp8e4nv", "out": "*fp32"}
    binaries = [product.compile("cuda", signature, {"RUN": run}).executable.binary for run in (None, 32)]
    assert ["add.f32" in binary.asm["ptx"] for binary in binaries] == [False, True]
    with pytest.raises(tw.CompileError, match=r"\(-1\) must be from 0 to K \(64\)"):
        product.lower(signature, {"RUN": -1})


@tw.jit
def updated(x, values, KIND: tl.constexpr):
    block = tl.load(values + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16))
    getattr(tl.make_tensor_descriptor(x, [10, 24], [24, 1], [8, 16]), f"atomic_{KIND}")(
        [4, 16], block + tl.program_id(0)
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.int32) for kind in ("add", "min", "and", "or", "xor")),
        ("max", torch.bfloat16),
        ("min", torch.half),
    ],
)
def test_a_descriptors_atomics(device, kind, dtype):
    x, values = (
        torch.from_numpy(RNG.integers(-50, 50, shape)).to(device, dtype) for shape in ((10, 24), (8, 16))
    )
    expected = x.clone()
    combine = getattr(torch, {"add": "add", "min": "minimum", "max": "maximum"}.get(kind, f"bitwise_{kind}"))
    for program in range(3):
        expected[4:, 16:] = combine(expected[4:, 16:], values[:6, :8] + program)
    updated[(3,)](x, values, kind)
    assert torch.equal(x, expected)


def test_a_descriptor_gathers_and_scatters_rows(device):
    @tw.jit
    def kernel(x, y, rows):
        source, result = [tl.make_tensor_descriptor(p, [10, 24], [24, 1], [1, 16]) for p in (x, y)]
        result.scatter(source.gather(tl.load(rows + tl.arange(0, 8)), 16) + 1, 3 + tl.arange(0, 8), 0)

    x, y = torch.arange(240.0, device=device).view(10, 24), torch.zeros(10, 24, device=device)
    kernel[(1,)](x, y, torch.tensor([9, 0, 10, -1, 4, 4, 2, 1], dtype=torch.int32, device=device))
    expected = torch.zeros_like(y)
    expected[3:, :16] = 1
    expected[[3, 4, 7, 8, 9], :8] += x[[9, 0, 4, 4, 2], 16:]
    assert torch.equal(y, expected)


def test_none_stands_for_no_option_of_a_block_pointer(device):
    pointer = "tl.make_block_ptr(x_ptr, (24, 8), (8, 1), (0, 0), (4, 8), None)"
    texts = [
        f"tl.load({pointer}, boundary_check={axes}, padding_option=None, cache_modifier=None)"
        for axes in (None, (0,))
    ]
    assert_equal(device, dict.fromkeys(texts, X[0, :4]), **ARRAYS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_atomics_order_nan_and_zero_as_a_gpu_does(device, dtype):
    ladder = np.array([-np.nan, -np.inf, -1, -0.0, 0, 2, np.inf, np.nan], dtype)
    i, j = np.indices((8, 8))
    for kind, pick in (("max", np.maximum), ("min", np.minimum)):
        at = "a_ptr + places((8, 8))"
        found = evaluate(
            device,
            {f"tl.atomic_{kind}({at}, b)": ladder[i], f"tl.atomic_load({at})": ladder[i]},
            a=ladder[i],
            b=ladder[j],
        )
        assert [x.tobytes() for x in found.values()] == [ladder[i].tobytes(), ladder[pick(i, j)].tobytes()]


@pytest.mark.parametrize(
    ("name", "theirs"), [("float8e4b8", "float8_e4m3fnuz"), ("float8e5b16", "float8_e5m2fnuz")]
)
def test_amds_eight_bit_floats(device, name, theirs):
    dtype, codes = getattr(ml_dtypes, theirs), np.arange(256, dtype=np.uint8).reshape(16, 16)
    numbers, limit = codes.view(dtype).astype(np.float32), float(ml_dtypes.finfo(dtype).max)
    x = np.stack([(numbers + np.roll(numbers, 1)) / 2, numbers * 1.3, numbers / 3, numbers]).astype(
        np.float32
    )
    coded, small = f"codes.to(tl.{name}, bitcast=True)", f"(codes % 5).to(tl.{name})"
    expected = {
        f"tl.abs({coded}).T": abs(numbers).T,
        f"x.to(tl.{name}).to(tl.uint8, bitcast=True)": np.clip(x, -limit, limit).astype(dtype).view(np.uint8),
        f"tl.load(codes_ptr.to(tl.pointer_type(tl.{name})) + 70, codes[0, 0] > 0, 1.5)": np.float32(1.5),
        f"tl.dot({small}, {small})": np.float32(codes % 5) @ np.float32(codes % 5),
    }
    assert_equal(device, expected, codes=codes, x=x)


def test_an_array_of_them_is_an_argument(device):
    @tw.jit
    def halved(x):
        tl.store(x + tl.arange(0, 2), tl.load(x + tl.arange(0, 2)).to(tl.float32) / 2)

    for dtype in (torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.float8_e5m2fnuz):
        x = torch.tensor([6.0, -1], device=device).to(dtype)
        for _ in range(2):
            halved[(1,)](x)
        assert x.float().tolist() == [1.5, -0.25]
