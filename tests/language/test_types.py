"""The type of each expression, compared with what the installed Triton's own front end infers."""

import itertools
import re

import pytest

import tilewright as tw
from tests.fuzz.differential import load

triton = pytest.importorskip("triton")

NAMES = {"b": "int1", "c": "int8", "s": "int16", "i": "int32", "l": "int64", "u": "uint32", "k": "uint8"}
NAMES |= {"w": "uint64", "e": "float8e5", "h": "float16", "g": "bfloat16", "f": "float32", "d": "float64"}
OPERATORS = ["+", "*", "/", "//", "%", "&", ">>", "<<", "<", "=="]
LITERALS = ["2", "300", "-1", "2**31", "0.5", "True", "1e300"]
OF_TWO = ["maximum", "minimum", "fdiv", "div_rn", "umulhi", "add", "join", "cdiv"]
ALONG = ["sum", "max", "min", "cumsum", "cumprod", "argmax", "xor_sum", "softmax", "flip", "sort"]
OF_ONE = [
    "tl.exp({})",
    "tl.sqrt({})",
    "tl.sigmoid({})",
    "tl.abs({})",
    "-{}",
    "~{}",
    "tl.topk({}, 2)",
    "tl.topk({}, 4)",
]
OF_ONE += [
    "tl.max({}, 0, return_indices=True)[0]",
    "tl.clamp({}, 0.0, 1.0)",
    "tl.clamp({}, 0, 1)",
    "{} * half()",
]
OF_ONE += [
    "tl.fma({0}, {0}, 1.0)",
    "tl.fma({}, 2, h)",
    "tl.where(b, {}, 0.0)",
    "tl.where(b, 1, {})",
    "max({}, 1)",
]
OF_ONE += ["{} + pair()[0]", "tl.rand(1, {})", "tl.philox(1, {0}, {0}, {0}, {0})[1]", "tl.sum({})"]
OTHERS = [
    *("tl.where(b, 1, 0.5)", "h ** 2", "i + 2**40", "tl.unsqueeze(i, 0)", "tl.squeeze(i[:, None], 1)"),
    *(
        "tl.cat(i, i, can_reorder=True)",
        "tl.dot(m, m, m)",
        "tl.dot(m, m, out_dtype=tl.float16)",
        "tl.maximum(1, 2.0)",
    ),
    *(
        "tl.dot(m[None, None], m[None, None])",
        "tl.expect_zero(h, b)",
        "tl.histogram(i, 4)",
        "tl.sum(b, dtype=tl.int1)",
    ),
]
MORE_LENIENT = r"fdiv|div_rn|umulhi|join|clamp\(., 0, 1|\be\b"  # Triton refuses more types there
KERNEL = """\
import {library}
import {library}.language as tl

@{library}.jit
def half():
    return 0.5

@{library}.jit
def pair():
    return 1, 2.0

@{library}.jit
def fuzzed():
    m = tl.full((16, 16), 1, tl.float16)
{variables}
    result = {expression}
    tl.static_print(result.dtype, result.shape)
"""


def expressions(names, pairs):
    return [
        *(f"{x} {op} {y}" for x, y in pairs for op in OPERATORS),
        *(f"tl.{function}({x}, {y})" for x, y in pairs for function in OF_TWO),
        *(f"{x} {op} {number}" for x in names for op in "+/<" for number in LITERALS),
        *(
            f"tl.{function}({x}, {number})"
            for x in names
            for function in OF_TWO[:5]
            for number in ("2", "0.5")
        ),
        *(f"tl.{function}({x}, 0)" for x in names for function in ALONG),
        *(text.format(x) for x in names for text in OF_ONE),
        *OTHERS,
    ]


def kernel(library, expression):
    used = [name for name in NAMES if re.search(rf"\b{name}\b", expression)]
    variables = "\n".join(f"    {name} = tl.full((4,), 1, tl.float32).to(tl.{NAMES[name]})" for name in used)
    return load(KERNEL.format(library=library, variables=variables, expression=expression))


@pytest.fixture
def outcome(capsys):
    def run(compile_it, error=tw.CompileError):
        try:
            compile_it()
        except error:
            capsys.readouterr()  # Triton refuses some kernels only after they have printed
            return None
        dtype, _, shape = capsys.readouterr().out.partition(" ")
        return dtype, re.findall(r"\d+", shape)

    return run


QUICK = expressions("chg", ["bi", "ci", "iu", "hg", "gg", "eh"])
EVERY = expressions(NAMES, [*itertools.product(NAMES, repeat=2)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "cases", [pytest.param(QUICK, id="some"), pytest.param(EVERY, id="all", marks=pytest.mark.sweep)]
)
def test_every_type_is_tritons(outcome, cases):
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    backend, context = triton.compiler.make_backend(target), ir.context()
    options = backend.parse_options({})
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    ir.load_dialects(context)
    differences = {}
    for expression in cases:
        jitted = kernel("triton", expression)
        source = triton.compiler.ASTSource(jitted, {})
        theirs = outcome(lambda: source.make_ir(target, options, *functions, context), Exception)  # noqa: B023
        ours = outcome(lambda: tw.jit(jitted).lower({}))  # noqa: B023
        if ours != theirs and not (theirs is None and re.search(MORE_LENIENT, expression)):
            differences[expression] = (ours, theirs)
    assert not differences


@pytest.mark.parametrize(
    ("expression", "dtypes"),
    {
        "h * half()": "fp32 fp16 fp16 fp16",
        "tl.dot(m, m, m)": "- - fp16 fp16",
        "tl.maximum(h, 0.0)": "fp32 fp32 fp32 fp16",
        "tl.cumsum(g, 0)": "fp32 fp32 fp32 bf16",
        "tl.cumprod(c, 0)": "int8 int8 int8 int32",
        "c < 300": "int1 int1 int1 -",
    }.items(),
)
def test_only_tritons_language_follows_its_release(monkeypatch, outcome, expression, dtypes):
    seen = {"triton": [], "tilewright": []}
    for version in ("3.6.0", "3.7.1", "3.8.0+git0a1b", "3.10.0"):
        monkeypatch.setattr(triton, "__version__", version)
        for library, found in seen.items():
            found.append((outcome(lambda: tw.jit(kernel(library, expression)).lower({})) or "-")[0])  # noqa: B023
    assert seen["triton"] == dtypes.split()
    assert seen["tilewright"] == dtypes.split()[:1] * 4
