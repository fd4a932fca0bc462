"""What mypy, and so an editor, makes of a user's program."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tests import api_pin
from tilewright.language.tensor import _METHODS

pytest.importorskip("mypy")

PROGRAM = """\
from typing import Any
import numpy as np
import tilewright as tw
import tilewright.language as tl
from pto_wsp import *
from tilewright.language.extra import libdevice

WIDTH = tl.constexpr(64)

@tw.jit
def squared(x: tl.tensor) -> tl.tensor:
    return x * x

@tw.autotune([tw.Config({"BLOCK": 64}, num_warps=8)], key=["n"])
@tw.heuristics({"EVEN": lambda args: args["n"] % 64 == 0})
@tw.jit(do_not_specialize=["n"])
def norms(x_ptr: tl.const, out_ptr, n, EVEN: tl.constexpr, BLOCK: tl.constexpr = 128):
    HALF: tl.constexpr = BLOCK // 2
    total, row = 0.0, tl.program_id(0)
    for start in range(row, tl.cdiv(n, HALF)):
        at = 2 + start * HALF + tl.arange(0, HALF)
        x = tl.load(x_ptr + at[None, :], mask=(at < n) & (at != WIDTH), other=0).to(tl.float32)
        total += (2.0 * libdevice.exp(squared(x))).sum()
    for k in tl.static_range(2):
        tl.store(out_ptr + k, tl.sqrt(total).to(out_ptr.dtype.element_ty))

@tw.workload
def twice(n: int) -> None:
    for i in P(n):
        pass

x = np.ones(256, np.float32)
with tw.target("cpu"):
    compiled = norms[lambda meta: (tw.cdiv(256, meta["BLOCK"]),)](x, x, 256, num_warps=4)
tile = tl.arange(0, 4)
"""
REVEALED = {
    "squared": "Kernel",
    "norms": "Autotuner",
    "compiled": "CompiledKernel",
    "compiled.source": "str",
    "tw.analyze(squared).fits": "bool",
    "tw.ops.rms_norm(x, x)": "ndarray",
    "tw.ops.PagedKVAllocator(8, 16).available_pages": "int",
    "tw.serving.Engine.from_pretrained('m').submit('hi')": "Request",
    "twice(4).compile()": "Program",
    "tw.NPUFunctionBuilder('f').build()": "NPUFunction",
    "1 + tile.to(tl.float32).exp().sum(0)": "Tensor",
    "tl.float32": "ScalarType",
}
MISTAKES = [
    "tw.jti",
    "tw.ops.rms_nrom",
    "tl.lod",
    "tile.sun()",
    "tl.arange(4)",
    "tw.ops.softmax(x, 1, 2)",
    "twice('4')",
]
NAMES = [f"{m}.{name}" for m in api_pin.MODULES for name in importlib.import_module(m).__all__]
NAMES += [f"tile.{name}" for name in _METHODS]


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """mypy's messages, by the text of the line that they are about."""
    lines = [*PROGRAM.splitlines(), *(f"import {m}" for m in api_pin.MODULES), *MISTAKES]
    lines = [line.replace("import pto.", "import pto.rt.npu as npu  # ") for line in lines]
    lines += [f"reveal_type({text.replace('pto.rt.', '')})" for text in [*REVEALED, *NAMES]]
    folder, source = tmp_path_factory.mktemp("typing"), Path(tw.__file__).parents[1]
    (folder / "user.py").write_text("\n".join(lines))
    (folder / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {source}\nfollow_imports = silent\nimplicit_reexport = False\n"
        "[mypy-torch.*,triton.*,huggingface_hub.*,transformers.*,rich.*]\nfollow_imports = skip\n"  # they take minutes
    )
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "user.py"]
    run = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
    )
    found = re.findall(r"^user.py:(\d+): (error: .*|note: Revealed.*)", run.stdout, re.MULTILINE)
    assert found, run.stdout + run.stderr
    return {lines[int(number) - 1]: message for number, message in reversed(found)}


def test_only_the_mistakes_are_errors(said):
    errors = {line: message for line, message in said.items() if message.startswith("error")}
    assert sorted(errors) == sorted(MISTAKES), errors


@pytest.mark.parametrize("text", REVEALED)
def test_a_revealed_type(said, text):
    assert re.search(rf'is "([\w.]+\.)?{REVEALED[text]}["\[]', said[f"reveal_type({text})"])


def test_only_a_constexpr_is_any(said):
    assert [line for line, message in said.items() if message.endswith('is "Any"')] == [
        "reveal_type(tilewright.language.constexpr)"
    ]


def test_the_import_is_still_lazy():
    heavy = [
        "torch",
        "triton",
        "tilewright.ops",
        "tilewright.serving",
        "tilewright.workloads",
        "tilewright.builder",
    ]
    script = f"import sys, tilewright; assert not sys.modules.keys() & {heavy}"
    subprocess.run([sys.executable, "-c", script], check=True)
