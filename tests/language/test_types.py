"""The type of each expression, compared with what Triton's own front end infers."""

import pytest

import tilewright as tw
from tests.fuzz.differential import load

triton = pytest.importorskip("triton")

NAMES = {"b": "int1", "c": "int8", "i": "int32", "l": "int64", "u": "uint32", "k": "uint8"}
NAMES |= {"h": "float16", "g": "bfloat16", "f": "float32", "d": "float64"}
PAIRS = ["bb", "bi", "cc", "ci", "iu", "ul", "kc", "hg", "hl", "gg", "gi", "hf", "fd", "ii"]
EXPRESSIONS = [
    *(f"{x} {op} {y}" for x, y in PAIRS for op in ["+", "/", "//", "%", "&", ">>", "<"] if x + op != "b/"),
    *(f"tl.{function}({x}, {y})" for x, y in PAIRS[2:] for function in ["maximum"]),
    *(
        f"{x} {op} {number}"
        for x in "ckiuhgd"
        for op in "+/<"
        for number in ["2", "300", "-1", "2**31", "0.5"]
    ),
    *(f"tl.{function}({x}, 0)" for x in "ckihgf" for function in ["sum", "max", "cumsum", "argmax"]),
    *(f"tl.{function}({x})" for x in "ihf" for function in ["exp", "sqrt", "sigmoid", "abs"]),
    *[
        "tl.sum(b)",
        "tl.maximum(h, 0.0)",
        "tl.where(b, h, 0.0)",
        "tl.where(b, 1, 0.5)",
        "tl.where(b, c, 1)",
        "-h",
        "~k",
    ],
    *[
        "h ** 2",
        "i[0]",
        "0 < i < 5",
        "tl.cdiv(c, 2)",
        "i + 2**40",
        "i * 1e300",
        "tl.clamp(g, 0.0, 1.0)",
        "tl.rand(1, i)",
    ],
]


def kernel(library, expression):
    variables = "".join(f"    {name} = tl.full((4,), 1, tl.{dtype})\n" for name, dtype in NAMES.items())
    header = f"import {library}\nimport {library}.language as tl\n@{library}.jit\ndef fuzzed():\n"
    return load(f"{header}{variables}    tl.static_print(({expression}).dtype)\n")


def test_every_type_is_tritons(capsys):
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    backend, context = triton.compiler.make_backend(target), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)

    def outcome(compile_it, error):
        try:
            compile_it()
        except error:
            return "an error"
        return tw.ir.types.parse_type(capsys.readouterr().out)

    differences = {}
    for expression in EXPRESSIONS:
        source = triton.compiler.ASTSource(kernel("triton", expression), {})
        functions = backend.get_codegen_implementation(options), backend.get_module_map()
        theirs = outcome(lambda: source.make_ir(target, options, *functions, context), Exception)  # noqa: B023
        ours = outcome(lambda: kernel("tilewright", expression).lower({}), tw.CompileError)  # noqa: B023
        if ours != theirs:
            differences[expression] = (ours, theirs)
    assert not differences
