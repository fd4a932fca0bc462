"""Whatever text a user gives, only tilewright's own errors come out."""

import random
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli import main

ODD = [
    "",
    " ",
    "\n",
    "\0",
    "\\",
    "é",
    "٣",
    "²",
    "\ud800",
    "9" * 5000,
    "(" * 300,
    "-" * 9000,
    "1e999",
    "0x",
    "'",
    '"',
]


def texts(words, count):
    rng = random.Random(0)
    for _ in range(count):
        yield "".join(rng.choice(ODD if rng.random() < 0.08 else words) for _ in range(rng.randrange(1, 8)))


@pytest.mark.filterwarnings("ignore:the memref")
def test_offsets_and_conditions():
    words = [
        "i",
        "n",
        "x",
        "i*32",
        "7",
        "2**31",
        "4294967296",
        "1.5",
        "True",
        "__import__('os')",
        *"+-*/()<[].,",
        "==",
        " and ",
    ]
    accepted = 0
    for text in texts(words, 4000):
        for use in (lambda b: b.load("x", "X", row=text), lambda b: b.if_then(text).end_if()):  # noqa: B023
            built = tw.NPUFunctionBuilder("f").tile("x", 2, 2, tw.DType.F32).memref("X", tw.DType.F32)
            try:
                use(built.scalar("n", tw.DType.I32).for_loop("i", 0, "n")).end_for().build().lower()
                accepted += 1
            except tw.Error:
                pass
    assert 100 < accepted < 4000


def test_signatures_and_constants():
    file = Path(__file__).parents[2] / "examples" / "row_gather.py"
    types = "table_ptr=*fp32,index_ptr=*i64,out_ptr=*fp32,n_rows=i32,width="
    words = [
        "i32",
        "i64",
        "fp32",
        "64",
        "None",
        "True",
        "-1",
        "1.5",
        "{[]}",
        "{1}",
        "b''",
        "1j",
        "...",
        "constexpr",
        *"*,=()[]",
    ]
    outcomes = set()
    for text in texts(words, 500):
        for width, block in ((text, "64"), ("i32", text)):
            options = [f"--sig={types}{width}", f"--const=ROWS=4,BLOCK={block}"]
            outcomes.add(main(["emit", str(file), "--target", "cpu_sim", *options]))
    assert outcomes == {0, 2}
