"""Each kind of operation, on the simulator against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tests.onchip.cases import assert_same, kernel_of, results, signature_of
from tilewright.backends.ascend import toolchain

rng = np.random.default_rng(7)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-10, np.inf, -np.inf, np.nan, 3e9, -3e9, 300.0]


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def agree(kernel, grid, arguments, target="ascend_npu", slack=1.0, options=(), **constexprs):
    compiled = kernel.compile(target, signature_of(kernel, arguments), constexprs, **dict(options))
    assert compiled.runs_on == "simulator"
    expected = results(kernel, "cpu_sim", grid, arguments, **constexprs)
    assert_same(results(compiled, target, grid, arguments), expected, slack)
    return compiled


def each_agrees(folder, expressions, x, y, target="ascend_npu"):
    lines = ["i = tl.arange(0, N)", "x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)"]
    lines += [f"tl.store(out_ptr + {k} * N + i, {text})" for k, text in enumerate(expressions)]
    kernel = kernel_of("x_ptr, y_ptr, out_ptr, N: tl.constexpr", lines, folder)
    arguments = [x, y, np.zeros((len(expressions), len(x)), x.dtype)]
    compiled = kernel.compile(target, signature_of(kernel, arguments), {"N": len(x)})
    assert compiled.runs_on == "simulator"
    ours, theirs = (
        results(compiled, target, (1,), arguments),
        results(kernel, "cpu_sim", (1,), arguments, N=len(x)),
    )
    for text, actual, expected in zip(expressions, ours[2], theirs[2]):
        if x.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-7, err_msg=text)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=text)
    return compiled


def test_maths_without_an_instruction_stays_on_the_vector_unit(simulator, tmp_path):
    names = "exp2 expm1 log2 log10 log1p rsqrt sin cos tan sinh cosh tanh erf "
    names += "floor ceil trunc rint round asin acos atan"
    expressions = [f"libdevice.{name}(x)" for name in names.split()]
    expressions += [f"libdevice.{name}(x, y)" for name in ("pow", "atan2", "copysign")]
    x = np.concatenate(
        [normal(50), normal(20) * 20, normal(12) * 1e-3, np.float32([*SPECIAL[:11], 3, -3, 2])]
    )
    assert not each_agrees(tmp_path, expressions, x, np.round(normal(96) * 4) / 2).memory.scalar_loops


def test_comparisons_and_extremes_of_special_values(simulator, tmp_path):
    x, y = (grid.ravel().astype(np.float32) for grid in np.meshgrid(SPECIAL, SPECIAL))
    expressions = [
        *(f"x {order} y" for order in ("<", "<=", "==", "!=", ">=")),
        "x == 0.0",
        "(x != 1e-10) & (y > 1) | ~(x < -1)",
        "tl.maximum(x, y)",
        "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)",
        "tl.maximum(x, 0.0)",
        "tl.max(tl.where(x > 1e9, -5.0, x), 0)",
        *(f"x.to(tl.{name})" for name in ("int32", "int8", "uint8", "int16", "float16")),
        "2.0 / x - (1.0 - y)",
    ]
    assert not each_agrees(tmp_path, expressions, x, y).memory.scalar_loops


@pytest.mark.parametrize(
    "dtype, target",
    [(np.int32, "ascend_npu"), (np.int32, "ascend_a5"), (np.int64, "ascend_npu"), (np.uint8, "ascend_npu")],
)
def test_integers_are_exact(simulator, tmp_path, dtype, target):
    limits = np.iinfo(dtype)
    x, y = (rng.integers(limits.min, limits.max, 32, dtype) for _ in range(2))
    y[:4], x[4] = [0, 1, 7, limits.max], 2**24 + 1 & limits.max
    expressions = [
        "x * y + (x - y)",
        "x // y + x % y",
        "(x & y) ^ (x >> 3) | (y << 2)",
        "tl.where(x > 100, x, y) + (x <= y)",
        "tl.maximum(x, y) - tl.min(x, 0) + tl.sum(y, 0)",
        "tl.cumsum(x, 0)",
        "tl.sort(x)",
        "tl.flip(x, 0) + tl.argmax(y, 0)",
        "tl.histogram((x & 63).to(tl.int32), N)",
        "tl.reshape(tl.trans(tl.join(*tl.split(tl.reshape(x, [N // 2, 2])))), [N])",
    ]
    notes = each_agrees(tmp_path, expressions, x, y, target).memory.scalar_loops
    assert any("x // y" in note.source.text for note in notes)
    assert any("x * y" in note.source.text for note in notes) == (dtype is not np.int32)


@tw.jit
def planes(x_ptr, index_ptr, out_ptr, m, n, M: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    inside = (rows < m) & (cols < n)
    x = tl.load(x_ptr + rows * n + cols, mask=inside, other=-3.0).to(tl.float32)
    picked = tl.load(x_ptr + tl.load(index_ptr + rows) * n + cols, mask=cols < n, other=1.0)
    turned = tl.load(x_ptr + rows + cols * m, mask=inside)
    causal = tl.where(cols > rows, -1.0, x - tl.max(x, 1)[:, None]) / tl.sum(x * x, 1)[:, None]
    y = tl.where(inside, causal + tl.sum(x, 0)[None, :], picked) + turned
    tl.store(out_ptr + rows * N + cols, y)
    tl.store(out_ptr + M * N + rows + cols * M, y, mask=cols <= rows + 2)
    cube = x[:, None, :] * tl.arange(0, 4).to(tl.float32)[None, :, None] + tl.min(x, 1)[:, None, None]
    tl.store(out_ptr + 2 * M * N + rows * N + cols, tl.sum(cube, 1) + tl.max(tl.sum(cube, 2), 1)[:, None])


@pytest.mark.parametrize(
    "M, N, dtype, target", [(16, 32, np.float32, "ascend_a5"), (5, 21, np.float16, "ascend_npu")]
)
def test_two_and_three_dimensions(simulator, M, N, dtype, target):
    m, n = M - 2, N - 3
    arguments = [normal(m, n, dtype=dtype), rng.integers(0, m, M, np.int32), normal(3, M, N), m, n]
    compiled = agree(planes, (1,), arguments, target, M=M, N=N)
    assert ("broadcast_scratch" in compiled.source) == (target == "ascend_npu")  # A5 has no such overload


@tw.jit
def wander(x_ptr, out_ptr, n, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b, steps = tl.load(x_ptr + i), tl.zeros([N], tl.float32), 0
    while tl.sum(b) < n:
        a, b = b + 1.0, a * a + b
        steps += 1
    pointers = out_ptr + tl.program_id(0) * 4 * N + i
    for k in range(2, -1, -1):
        if k == steps % 3:
            a = a - tl.exp(k * 0.5)
        tl.store(pointers, a + b)
        pointers += N
    tl.store(pointers, tl.load(pointers - 1 - N) + tl.load(pointers - 2 * N), mask=i % 3 == 1)


def test_control_flow_and_memory_order(simulator):
    agree(wander, (2,), [normal(24), normal(2, 4, 24), 500], N=24)


@tw.jit
def matmul(a_ptr, b_ptr, c_ptr, m, n, k, B: tl.constexpr, TRANSPOSED: tl.constexpr):
    rows, cols, inner = (
        tl.program_id(0) * B + tl.arange(0, B),
        tl.program_id(1) * B + tl.arange(0, B),
        tl.arange(0, 32),
    )
    total = tl.zeros([B, B], tl.int32 if a_ptr.dtype.element_ty.is_int() else tl.float32)
    a_ptrs = a_ptr + rows[:, None] * k + inner[None, :]
    for start in range(0, k, 32):
        a = tl.load(a_ptrs, mask=(rows[:, None] < m) & (inner[None, :] < k - start), other=0)
        at = start + inner[:, None]
        b = tl.load(
            b_ptr + (at + cols[None, :] * k if TRANSPOSED else at * n + cols[None, :]),
            mask=(at < k) & (cols[None, :] < n),
            other=0,
        )
        total += tl.dot(a, b, out_dtype=total.dtype)
        a_ptrs += 32
    tl.store(c_ptr + rows[:, None] * n + cols[None, :], total, mask=(rows[:, None] < m) & (cols[None, :] < n))


@pytest.mark.parametrize(
    "dtype, out, block, transposed, target",
    [
        (np.float32, np.float32, 24, False, "ascend_npu"),
        (np.float16, np.float16, 32, True, "ascend_a5"),
        (np.int8, np.int32, 32, False, "ascend_npu"),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, 32, False, "ascend_npu"),
    ],
)
def test_matmul_runs_on_the_cube_unit(simulator, dtype, out, block, transposed, target):
    if dtype is ml_dtypes.bfloat16 and not toolchain.find_compiler(bf16=True):
        pytest.skip("bf16 needs g++ 13 or later")
    a, b = ((normal(*shape) * 4).astype(dtype) for shape in ((37, 70), (70, 45)))
    arguments = [a, b, np.ones((37, 45), out), 37, 45, 70]
    compiled = agree(
        matmul, (2, 2), arguments, target, options={"multibuffer": True}, B=block, TRANSPOSED=transposed
    )
    assert "TMATMUL_ACC" in compiled.source and not compiled.memory.notes
    assert all(compiled.memory.peak_bytes[space] for space in ("L1", "L0A", "L0B", "L0C"))
    arguments[-1] = 0
    assert not results(compiled, target, (2, 2), arguments)[2].any()


@tw.jit
def attention(q_ptr, k_ptr, v_ptr, out_ptr, n, STEERED: tl.constexpr):
    rows, keys, dims = tl.arange(0, 16)[:, None], tl.arange(0, 32)[:, None], tl.arange(0, 48)[None, :]
    q = tl.load(q_ptr + rows * 48 + dims)
    top, total, out = (
        tl.full([16], -float("inf"), tl.float32),
        tl.zeros([16], tl.float32),
        tl.zeros([16, 48], tl.float32),
    )
    for start in range(0, n + (tl.max(q) > 1e9) if STEERED else n, 32):
        k = tl.load(k_ptr + (start + keys) * 48 + dims, mask=start + keys < n)
        scores = tl.where(start + tl.trans(keys) < n, tl.dot(q, tl.trans(k)) * 0.2, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        v = tl.load(v_ptr + (start + keys) * 48 + dims, mask=start + keys < n)
        top, total, out = (
            new_top,
            total * decay + tl.sum(weights, 1),
            tl.dot(weights, v, out * decay[:, None]),
        )
    tl.store(out_ptr + rows * 48 + dims, out / total[:, None])


@pytest.mark.parametrize("steered", [False, True])
def test_products_between_vector_work(simulator, steered):
    arguments = [normal(16, 48), normal(75, 48), normal(75, 48), normal(16, 48), 75]
    compiled = agree(attention, (1,), arguments, options={"multibuffer": True}, STEERED=steered)
    assert ("TMATMUL" in compiled.source) != steered
    assert any("dot on the vector unit" in note.message for note in compiled.memory.notes) == steered
    assert not compiled.memory.scalar_loops


def test_integer_tiles_stay_on_the_vector_unit(simulator, tmp_path):
    edges = np.int32([0, 1, -1, 7, -8, 2**24, 2**24 + 1, 2**31 - 1, -(2**31), 1 - 2**31])
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    unsigned = "x.to(tl.uint32), y.to(tl.uint32)"
    expressions = [
        *(
            f"x {order} {other}"
            for order in ("<", "<=", ">", ">=", "==", "!=")
            for other in ("y", "16777216")
        ),
        "x // 8 + (x % 8 ^ y)",
        f"tl.umulhi({unsigned}) + (x.to(tl.uint32) >> 5)",
        "tl.cumsum(x, 0) + tl.flip(y, 0) + tl.gather(x, y, 0)",
        "(x.to(tl.int64)).to(tl.int32)",
        "tl.load(x_ptr + 3 * i, mask=i < 30, other=5)",
    ]
    assert not each_agrees(tmp_path, expressions, x, y).memory.scalar_loops


@tw.jit
def pieces(x_ptr, out_ptr, flag_ptr, row, col):
    at = tl.arange(0, 6)[:, None] * 48 + tl.arange(0, 48)[None, :]
    x = tl.load(x_ptr + at)
    y = x.insert_slice(x.extract_slice([row, 16], [2, 21], [2, 1]), [row + 3, 0], [2, 21], [1, 1])
    y = y.insert_slice(x.extract_slice([0, col], [6, 9], [1, 3]), [0, col], [6, 9], [1, 1])
    tl.store(out_ptr + at, tl.cumsum(y, 0) + tl.flip(tl.cumsum(x, 1), 0) + x.get_element([row, col]))
    tl.store(out_ptr + 288 + tl.arange(0, 6) * col, tl.max(x, 1), mask=tl.arange(0, 6) < 5)
    tl.store(flag_ptr + at, (x > 0) & (at != col))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_slices_scans_and_strides(simulator, dtype):
    x = rng.integers(-9, 9, (6, 48)).astype(dtype)
    for row, col in ((1, 5), (2, 41)):  # the second reaches past the tile's edges
        compiled = agree(pieces, (1,), [x, np.zeros(500, dtype), np.zeros((6, 48), bool), row, col])
    assert not compiled.memory.scalar_loops


@tw.jit
def tally(x_ptr, sums_ptr, bins_ptr, tops_ptr, OTHERS: tl.constexpr):
    i = tl.arange(0, 24)
    x = tl.load(x_ptr + tl.program_id(0) * 24 + i)
    tl.atomic_add(sums_ptr + i, x, mask=i < 21)
    tl.atomic_add(sums_ptr + 23, tl.sum(x))
    tl.atomic_add(bins_ptr + (x.to(tl.int32) & 3), 1, mask=x > -1)
    if OTHERS:
        tl.store(x_ptr + tl.program_id(0) * 24 + i, tl.atomic_max(tops_ptr + i % 5, x, mask=i < 5))
        tl.atomic_xor(bins_ptr + 4 + i % 2, tl.atomic_add(bins_ptr + 6, 3))
        tl.atomic_cas(bins_ptr + 7, tl.program_id(0), tl.program_id(0) + 1)


@pytest.mark.parametrize("others", [False, True])
def test_atomics(simulator, others):
    arguments = [normal(3, 24) * 3, normal(24), np.zeros(8, np.int32), normal(5) - 1]
    compiled = agree(tally, (3,), arguments, OTHERS=others)
    assert any("one after another" in note for note in compiled.notes) == others
    assert ("programs < 1 ?" in compiled.executable.files()["tally_launch.cpp"]) == others


@tw.jit
def chatter(x_ptr):
    tl.device_print('50% "x"', tl.load(x_ptr + tl.arange(0, 3)), tl.program_id(0) - 1)
    tl.device_print("bits", tl.load(x_ptr), hex=True)


def test_printing(simulator, capsys):
    chatter.compile("ascend_npu", {"x_ptr": "*fp16"})[(2,)](np.float16([1, -2.5, 3]))
    assert capsys.readouterr().out.splitlines()[2:] == [
        'pid (1, 0, 0) 50% "x" 1 -2.5 3 0',
        "pid (1, 0, 0) bits 0x3c00",
    ]


@tw.jit
def number_programs(out_ptr):
    place = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    tl.store(out_ptr + place, tl.load(out_ptr + place) + place)


def test_a_large_grid_is_folded(simulator):
    (out,) = results(number_programs, "ascend_npu", (3, 11000, 2), [np.ones(66000, np.int32)])
    np.testing.assert_array_equal(out, 1 + np.arange(66000))
