"""`break`, `continue`, `return` and `elif` in random nests, against Python running the same text."""

import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.fuzz.differential import load
from tilewright.frontend import branches


class Writer:
    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), 0

    def fresh(self):
        self.names += 1
        return f"v{self.names}"

    def test(self, known):
        constant = self.rng.random() < 0.15
        return self.rng.choice(["True", "False"]) if constant else f"({self.mixed(known)}) % 3 == 0"

    def mixed(self, known):
        return f"(a * 3 + {self.rng.choice(known)} + {self.rng.randrange(9)}) % 101"

    def block(self, depth, known, exits):
        lines, known = [], list(known)
        for _ in range(self.rng.randint(1, 4)):
            kind = self.rng.choice(["set", "new"] + ["if", "if", "for", "unroll", "while"] * (depth < 3))
            name = self.fresh()
            if kind in ("set", "new"):
                lines.append(f"{'a' if kind == 'set' else name} = {self.mixed(known)}")
                known += [name] * (kind == "new")
            elif kind == "if":
                heads = [
                    f"{'el' * (k > 0)}if {self.test(known)}:" for k in range(self.rng.choice([1, 1, 2, 4]))
                ]
                for head in heads + ["else:"] * self.rng.randrange(2):
                    leaving = [f" {self.rng.choice(exits)}"] if self.rng.random() < 0.5 else []
                    lines += [head, self.block(depth + 1, known, exits), *leaving]
            else:
                lines += {
                    "for": [
                        f"for {name} in range({self.rng.choice(['a % 5', '7, a % 4, -2', '1, 9, 1 + a % 3'])}):"
                    ],
                    "unroll": [f"for {name} in tl.static_range(2):"],
                    "while": [f"{name} = 0", f"while {name} < a % 4 + 1:", f" {name} += 1"],
                }[kind]
                returns = [text for text in exits if kind == "unroll" and text.startswith("return")]
                lines.append(self.block(depth + 1, [*known, name], ["break", "continue", *returns]))
        return textwrap.indent("\n".join(lines), " ")


def check(seed, device="cpu"):
    helper = f"def helper(a, n):\n{Writer(seed).block(0, ['n'], ['return a + 1000'])}\n return a\n"
    kernel = "def fuzzed(out):\n n = tl.program_id(0)\n tl.store(out + n, helper(n, n * 7))\n"
    out, python = (
        torch.zeros(24, dtype=torch.int32, device=device),
        {"tl": SimpleNamespace(static_range=range)},
    )
    load(f"import tilewright as tw\nfrom tilewright import tl\n@tw.jit\n{helper}@tw.jit\n{kernel}")[(24,)](
        out
    )
    exec(helper, python)
    assert out.tolist() == [python["helper"](n, n * 7) for n in range(24)], helper


@pytest.mark.parametrize("flat_from", [0, 2, 16])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.sweep)], ids=str)
def test_random_exits(monkeypatch, flat_from, seeds):
    monkeypatch.setattr(branches, "_FLATTENING_DEPTH", flat_from)
    with tw.target("cpu_sim"):
        for seed in seeds:
            check(seed)


def test_exits_on_each_target(device):
    for seed in (3, 4):
        check(seed, device)


def test_a_break_ends_a_long_loop_and_its_test(target):
    @tw.jit
    def search(x, out, n):
        found, count, at = -1, 0, 0
        for i in range(0, n):
            if tl.load(x + i) < 0:
                found = i
                break
        for i in range(n - 10, n, 7):  # the index would overflow after the second
            count += 1
            if i < 0:
                break
        while tl.load(x + at) != 0:
            at += 1
            if at == 3:  # the next test would read past the end
                break
        tl.store(out + tl.arange(0, 1), found * 100 + count * 10 + at)

    device = "cuda" if target == "cuda" else "cpu"
    out = torch.zeros(1, dtype=torch.int32, device=device)
    search[(1,)](torch.tensor([5, 6, -1], device=device), out, np.iinfo(np.int32).max)
    assert out.item() == 223


def test_assigning_to_a_tuples_item(device):
    @tw.jit
    def kernel(out, n):
        sums = [0, (tl.arange(0, 2), 5)]
        kept = sums
        for i in range(n):
            sums[0] += i
            if i > 1:
                sums[1][0] = sums[1][0] * 2
        tl.store(out + tl.arange(0, 2), sums[1][0] + sums[0] * 10 + kept[0])

    out = torch.zeros(2, dtype=torch.int32, device=device)
    kernel[(1,)](out, 4)
    assert out.tolist() == [60, 64]
