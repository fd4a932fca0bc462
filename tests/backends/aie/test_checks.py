"""The resource check, the parser and the simulator, on designs that are broken on purpose."""

import random
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.backends.aie import kernels
from tests.backends.aie.generic_form import generic_form
from tilewright.backends.aie.design import Fifo, Tile, Wait
from tilewright.backends.aie.resources import check_resources
from tilewright.backends.aie.simulator import simulate
from tilewright.backends.aie.syntax import format_design, parse_design
from tilewright.backends.base import LaunchRecord
from tilewright.buffers import describe

SHIM, CORE = Tile(0, 0), Tile(0, 2)


@pytest.fixture(scope="module")
def text():
    return kernels.sample_design()


def test_a_sound_design_passes_and_prints_as_it_was_read(text):
    check_resources(parse_design(text))
    assert format_design(parse_design(text)) == text


@pytest.mark.parametrize(
    ("rule", "old", "new"),
    [
        ("the grid: tile .8, 2", "aie.tile(0, 2)", "aie.tile(8, 2)"),
        ("the grid: tile .0, 1", "aie.tile(0, 2)", "aie.tile(0, 1)"),
        ("memory: .* has 65,536", "3 : i32", "30 : i32"),
        ("descriptors: .* needs 17", "3 : i32", "15 : i32"),
        ("descriptors: number 0", "id = 1 ", "id = 0 "),
        ("descriptors: number 16", "id = 1 ", "id = 16 "),
        ("access patterns: .* exceed 1023", "[1, 1, 1, 1024][0, 0, 0, 1]", "[1, 1, 2, 1024][0, 0, 1024, 1]"),
        ("access patterns: .* must step", "[1, 1, 1, 1024][0, 0, 0, 1]", "[1, 1, 2, 512][0, 0, 0, 1]"),
        ("access patterns: .* leave", "[0, 0, 0, 0]", "[0, 0, 0, 9000]"),
        ("names: .* @nowhere", "release @in0_0_2", "release @nowhere"),
        (
            "names: .* calls @move0",
            "aie.objectfifo.acquire @in0_0_2(Consume",
            "aie.objectfifo.acquire @in0_0_2(Consume, 1) : memref<512xi32>\n"
            "aie.objectfifo.release @in0_0_2(Consume, 1) //",
        ),
        ("balance: .* does not release", "aie.objectfifo.release @in0_0_2(Consume, 1)", ""),
        ("balance: 2,560 words enter", "[1, 1, 1, 1024]", "[1, 1, 1, 512]"),
        ("balance: no transfer gives", "issue_token = true", "issue_token = false"),
    ],
)
def test_each_rule_fails(text, rule, old, new):
    with pytest.raises(tw.CompileError, match=rule):
        check_resources(parse_design(text.replace(old, new, 1)))


@pytest.mark.parametrize(
    ("rule", "ends", "count"),
    [
        ("input channels", (Tile(5, 0), CORE), 2),
        ("output channels", (CORE, Tile(5, 0)), 2),
        ("locks", (CORE, Tile(0, 3)), 7),
    ],
)
def test_too_many_fifos(text, rule, ends, count):
    design = parse_design(text)
    design.fifos |= {f"more{k}": Fifo(*ends, 1, 4) for k in range(count - 1)}
    check_resources(design)
    design.fifos["last"] = Fifo(*ends, 1, 4)
    with pytest.raises(tw.CompileError, match=f"{rule}: tile .0, 2. needs"):
        check_resources(design)


def test_the_simulator_finds_deadlocks_and_missing_waits():
    built = kernels.builder("spread", tw.DType.I32, "X", x=(1, 8)).for_loop("i", 0, 2)
    built.load("x", "X", row="i").store("x", "X", row="i + 1").end_for().double_buffer("x")
    executable, x = built.build().compile("amd_aie").executable, np.zeros((3, 8), np.int32)
    design, addresses = executable.design([(0, LaunchRecord(executable, (1, 1, 1), (describe(x), 8)))], False)

    def last_rows(sequence):
        for seed in range(30):
            x[:] = [[1], [2], [3]]
            simulate(replace(design, sequence=sequence), executable.library, addresses, seed)
            yield x[2, 0]

    transfers = [command for command in design.sequence if not isinstance(command, Wait)]
    assert set(last_rows(design.sequence)) == {1}
    assert set(last_rows(transfers)) == {1, 2}  # the second load may overtake the first store
    with pytest.raises(tw.KernelFault, match=r"deadlock.*core on tile \(0, 2\) waits for data from @in0_0_2"):
        next(last_rows(design.sequence[1:2] + design.sequence[3:]))


def test_mangled_text_gives_only_our_errors(text):
    rng, refused = random.Random(0), 0
    pieces = [
        "",
        "}",
        "{",
        "%",
        "@",
        "-1",
        "0",
        "9" * 19,
        "9" * 5000,
        "\n",
        ", ",
        "é",
        "٣",
        "\0",
        "%zero",
        "i64",
        *text.split()[:200],
    ]
    for _ in range(1500):
        start = rng.randrange(len(text))
        mangled = text[:start] + rng.choice(pieces) + text[start + rng.choice([0, 1, 1, 3, 80, 900]) :]
        try:
            check_resources(parse_design(mangled))
        except tw.CompileError:
            refused += 1
    assert 1200 < refused < 1500


def test_xdsl_accepts_the_generic_form(text):
    pytest.importorskip("xdsl")
    from xdsl.context import Context
    from xdsl.dialects import arith, builtin, func, scf
    from xdsl.parser import Parser

    def verified(source):
        context = Context(allow_unregistered=True)
        for dialect in (builtin.Builtin, func.Func, arith.Arith, scf.Scf):
            context.load_dialect(dialect)
        module = Parser(context, source).parse_module()
        module.verify()
        return module

    generic = generic_form(text)
    operations = [line for line in text.splitlines() if line.strip() != "}"]
    assert len(list(verified(generic).walk())) == len(operations) + text.count("scf.for")  # each has a yield
    with pytest.raises(Exception, match="nobody"):
        verified(generic.replace("func.call @move0", "func.call @nobody"))


@pytest.mark.skipif(
    not shutil.which("aie-opt"), reason="aie-opt is not installed, so AMD's tools have not seen this"
)
def test_aie_opt_accepts_the_design(text):
    subprocess.run(["aie-opt", "--aie-objectFifo-stateful-transform"], input=text, text=True, check=True)
