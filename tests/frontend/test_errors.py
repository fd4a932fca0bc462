import pytest

import tilewright as tw
from tests.fuzz.differential import load

PRELUDE = """\
import math
import tilewright as tw
import tilewright.language as tl

def plain(x):
    return x

@tw.jit
def helper(x):
    return x + tl.arange(0, 8)

@tw.jit
def forever(x):
    return forever(x)

@tw.jit
def fuzzed(p, n):
    x = tl.load(p + tl.arange(0, 4))
"""

# The line that is blamed ends in "#".
CASES = {
    "do not broadcast": "y = x + tl.arange(0, 8) #",
    "exp needs fp32 or fp64": "y = tl.exp(x.to(tl.float16)) #",
    "compile-time integer": "size = 16\ny = tl.arange(0, size) #",
    "limit is 1048576": "y = tl.zeros((2048, 1024), tl.float32) #",
    "'a' is i32 before this loop but fp32": "a = 0\nfor i in range(n): #\n    a += 0.5",
    "'x' is fp16.4. in one arm but fp32.4.": "if n > 0: #\n    x = x.to(tl.float16)",
    "does not outlive": "for i in range(n):\n    y = x\ntl.store(p, y) #",
    "one value, not a tile": "if x > 0: #\n    pass",
    "'y' is not defined here": "for i in tl.static_range(2):\n    if n > i:\n        continue\n    y = x\nx = y #",
    "inside a run-time loop": "while n > 0:\n    return #",
    "tiles are immutable": "x[0] = 1 #",
    "is @tw.jit missing": "y = plain(x) #",
    "math.exp is plain Python": "y = math.exp(n) #",
    "tl.async_task is not supported": "tl.async_task([0]) #",
    "the name 'typo' is not defined": "y = (x +\n     tl.sum(typo)) #",
    "unexpected keyword argument 'msk'": "tl.store(p, 0, msk=True) #",
    "is a tl.load": "p.to(tl.float32) #",
    "expected a pointer": "tl.load(n) #",
    "`other` needs a mask": "tl.load(p, other=0) #",
    "does not broadcast to": "tl.store(p, x) #",
    "static_assert failed: too big": "tl.static_assert(x.shape[0] < 4, 'too big') #",
    "ZeroDivisionError": "y = 1 // 0 #",
    "unrolling": "for i in tl.static_range(10**9): #\n    x += 1",
    "larger than 200000": "for i in tl.static_range(3000): #\n    for j in tl.static_range(3000):\n        x += j",
}


def error_of(body):
    source = PRELUDE + "".join(f"    {line}\n" for line in body.splitlines())
    with pytest.raises(tw.CompileError) as caught:
        load(source).lower({"p": "*fp32", "n": "i32"})
    return caught, source.splitlines()


@pytest.mark.parametrize("message", CASES)
def test_an_error_names_its_cause_and_line(message):
    caught, lines = error_of(CASES[message])
    caught.match(message)
    assert caught.value.text == lines[caught.value.line - 1].strip() and caught.value.text.endswith("#")
    assert f"{caught.value.file}:{caught.value.line}" in str(caught.value)


def test_an_error_in_a_helper_shows_the_call_too():
    text = str(error_of("y = helper(x)")[0].value)
    assert text.index("return x + tl.arange(0, 8)") < text.index("called from") < text.index("y = helper(x)")


def test_recursion():
    error_of("forever(x)")[0].match("does forever recurse")
