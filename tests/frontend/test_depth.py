"""Generated kernels with long chains work, and those that nest too deeply are refused with the limit."""

import inspect
import sys
import textwrap

import numpy as np
import pytest

import tilewright as tw
from tests.fuzz.differential import load

# A body computes `y` from the tile `x` and the scalar `n`. It means the same in NumPy, which is the reference.
KERNEL = """\
import tilewright as tw
import tilewright.language as tl

@tw.jit
def computed(x, n, p, MODE: tl.constexpr):
    y = x
{body}
    return y

@tw.jit
def fuzzed(p, out, n, MODE: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + at, computed(tl.load(p + at), n + tl.program_id(0), p, MODE))
"""


def repeated(text, count, between="\n"):
    return between.join(text.format(k=k) for k in range(count))


def nested(header, depth, body="y = y + 1"):
    return "\n".join(" " * k + line.format(k=k) for k, line in enumerate([header] * depth + [body]))


CHAINS = {
    "elifs": lambda n: repeated("if n == {k}:\n z = x + {k}\n", n, "el") + "else:\n z = -x\ny = z",
    "constexpr elifs": lambda n: repeated("if MODE == {k}:\n y = x + {k}\n", n, "el"),
    "mixed elifs": lambda n: repeated(
        "if n < {k}:\n y = x + {k}\nelif MODE == {k}:\n y = x - {k}\n", n // 2, "el"
    ),
    "elifs that load": lambda n: repeated("if tl.load(p + {k} % 16) + n < {k}:\n y = x + {k}\n", n, "el"),
    "elifs that return": lambda n: repeated("if n == {k}:\n return x + {k}\n", n, "el"),
    "early returns": lambda n: repeated("y = y + 1\nif n == {k}:\n return y", n),
    "inner returns": lambda n: repeated("if n < {k}:\n y = y + 1\n if n + 2 == {k}:\n  return y", n),
    "continues": lambda n: "for i in range(2):\n" + repeated(" y = y + 1\n if n + i == {k}:\n  continue", n),
    "conditional expressions": lambda n: "y = " + repeated("x + {k} if n == {k} else ", n, "") + "x",
    "constexpr conditionals": lambda n: "y = " + repeated("x + {k} if MODE == {k} else ", n, "") + "x",
    "a sum": lambda n: "y = " + repeated("x * {k}", n, " + "),
    "an offset": lambda n: "y = x + tl.load(p + (" + repeated("(n > {k}) * 1", n, " + ") + ") % 16)",
    "an address": lambda n: "y = x + tl.load(p" + repeated(" + n - n", n // 2, "") + ")",
    "a mask": lambda n: "i = tl.arange(0, 16)\nm = " + repeated("(i < n + {k})", n, " & ") + "\ny = x * m",
    "a moving tile": lambda n: (
        "q = p + tl.arange(0, 16)\n" + repeated("q = q + n\nq = q - n", n) + "\ny = tl.load(q)"
    ),
    "pointers between returns": lambda n: repeated(
        "q = p + {k} % 9\nif n == {k}:\n return y\ny = y + tl.load(q)", n
    ),
    "ands": lambda n: "if " + repeated("n != 2 * {k}", n, " and ") + ":\n y = -x",
    "ors": lambda n: "while " + repeated("n == 2 * {k}", n, " or ") + ":\n y, n = -x, n + 1",
    "statements": lambda n: repeated("y = y * 1.0 + {k}", n),
    "a polynomial": lambda n: "y = " + "1 + 0 * x * (" * min(n, 150) + "x" + ")" * min(n, 150),
    "nested branches": lambda n: nested("if n != 3 * {k}:", min(n, 64)),
}


def source_of(body):
    return KERNEL.format(body=textwrap.indent(body, "    "))


def expected(body, x, first, mode):
    class tl:
        constexpr, arange, load = None, np.arange, lambda at: x.flat[at]

    namespace = {"tl": tl}
    exec(source_of(body).split("@tw.jit")[1], namespace)
    return np.array([namespace["computed"](row, first + k, 0, mode) for k, row in enumerate(x)])


def check(body, length, target):
    kernel, x = load(source_of(body)), np.arange(6 * 16, dtype=np.float32).reshape(6, 16)
    for first in (-2, 14, length // 3, length - 3):
        out = np.zeros_like(x)
        with tw.target(target):
            kernel[(len(x),)](x, out, first, length // 2 - 5)
        np.testing.assert_array_equal(out, expected(body, x, first, length // 2 - 5))


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_works(name):
    check(CHAINS[name](200), 200, "cpu_sim")


@pytest.mark.parametrize("name", ["elifs", "early returns", "a sum", "nested branches"])
def test_a_long_chain_compiles_to_c(name):
    check(CHAINS[name](200), 200, "cpu")


REFUSED = {
    "branches and loops are nested more than 64 deep": nested("if n != {k}:", 90),
    "loops are nested more than 12 deep": nested("for i in range(n):", 7, "y = computed(y, n, p, MODE)"),
    "calls are nested more than 40 deep": "if n > 0:\n y = computed(y, n - 1, p, MODE)",
    "recursion limit of": "y = x" + ".to(tl.float32)" * 700,
    "nested or chained too deeply": "for k in tl.static_range(5000):\n y = (y,)",
}


@pytest.mark.parametrize("message", REFUSED)
def test_too_deep_is_refused_with_the_limit_and_the_line(message):
    with pytest.raises(tw.CompileError, match=message) as caught:
        load(source_of(REFUSED[message])).lower({"p": "*fp32", "out": "*fp32", "n": "i32"}, {"MODE": 0})
    assert caught.value.text in REFUSED[message]


@pytest.mark.parametrize("room", [150, 250, 400])
def test_a_caller_whose_own_stack_is_deep_gets_no_recursion_error(room):
    kernel, limit = load(source_of(CHAINS["nested branches"](30))), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + room)
    try:
        kernel.compile("cpu", {"p": "*fp32", "out": "*fp32", "n": "i32"}, {"MODE": 0})
    except tw.CompileError as error:
        assert "recursion limit" in error.message and error.line and room < 400
    finally:
        sys.setrecursionlimit(limit)
