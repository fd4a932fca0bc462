"""A quick slice of the fuzzer, and faults that it must find. The CPU's slice is in tests/backends/cpu."""

import pytest

from tests.fuzz.__main__ import main
from tests.fuzz.differential import Checker, difference
from tests.fuzz.generator import generate
from tests.fuzz.modes import MODES
from tests.fuzz.program import Program
from tests.fuzz.shrinking import shrink
from tilewright.backends.c import scalars

CPU = MODES["cpu"]


@pytest.mark.parametrize("name", ["retiled", "amd_aie"])
def test_a_slice_of_random_kernels(name):
    with Checker(MODES[name]) as checker:
        outcomes = {seed: checker.check(generate(seed, MODES[name].weights)) for seed in range(16)}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.is_failure}
    assert sum(outcome.kind == "agree" for outcome in outcomes.values()) >= 5


def test_under_the_sanitizers():
    assert main(["sanitized", "0", "9"]) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["cpu", "sanitized", "retiled", "ascend_npu", "amd_aie"])
def test_many_random_kernels(name, request):
    if name == "ascend_npu":  # without it, the interpreter would be compared with itself
        request.getfixturevalue("simulator")
    assert main([name, "100", "150"]) == 0


def test_a_planted_fault_is_found(monkeypatch):
    monkeypatch.setitem(scalars.INFIX, "div", "*")  # of floats, so that no address goes astray
    programs = (generate(seed, CPU.weights) for seed in range(200))
    assert any(difference(program, CPU) for program in programs if " / " in program.text())


def test_a_failure_is_shrunk_and_can_be_replayed():
    with Checker(CPU, {"TILEWRIGHT_CFLAGS": "-ffast-math"}) as checker:
        programs = (generate(seed, CPU.weights) for seed in range(60))
        program = next(program for program in programs if checker.check(program).kind == "differ")
        smaller, outcome = shrink(program, checker, seconds=2)
        assert outcome.kind == "differ" and len(smaller.body) < len(program.body)
        assert checker.check(Program.from_text(smaller.text())) == outcome


def test_every_form_of_address_mask_and_bound_is_written():
    written = {form for seed in range(400) for form in generate(seed, CPU.weights).forms}
    assert written >= {
        *("stride -1", "run-time stride", "rows in reverse", "split by // and %", "wrapped by %"),
        *("block pointer", "moving block pointer", "tensor descriptor", "overlapping views"),
        *("two bounds", "triangle", "periodic mask", "mask from data", "extreme limit"),
        *("loop up to an end of its type", "loop that carries tiles over overlapping memory"),
    }
