"""A quick slice of the fuzzer. The CPU's is in tests/backends/cpu."""

import pytest

from tests.fuzz.__main__ import main
from tests.fuzz.differential import Refused, difference, shrink
from tests.fuzz.generator import generate
from tilewright.backends.c import scalars


@pytest.mark.filterwarnings("ignore:.*host model")
@pytest.mark.parametrize("backend", ["retiled", "amd_aie"])
def test_a_slice_of_random_kernels(backend):
    compared = 0
    for seed in range(16):
        try:
            assert difference(generate(seed, simple=True, streamed=backend == "amd_aie"), backend) is None, (
                seed
            )
            compared += 1
        except Refused:
            pass
    assert compared >= 5


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(scalars.INFIX, "sub", "+")
    program = next(program for program in map(generate, range(20)) if difference(program, "cpu"))
    smaller = shrink(program, "cpu")
    assert difference(smaller, "cpu") and len(smaller.source()) < len(program.source())


def test_under_the_sanitizers(monkeypatch):
    monkeypatch.setattr("sys.argv", ["fuzz", "sanitized", "0", "10"])
    assert main() == 0
