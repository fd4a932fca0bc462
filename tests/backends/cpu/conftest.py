import pytest

from tests.backends.cpu import emulated
from tilewright.backends.cpu.isa import ISAS, supported_isas


def _using(name, monkeypatch):
    if ISAS[name] in supported_isas():
        monkeypatch.setenv("TILEWRIGHT_CPU_ISA", name)
        yield ISAS[name]
    elif ISAS[name].family == "neon" and emulated.IS_INSTALLED:
        with emulated.emulating(name):
            yield ISAS[name]
    else:
        pytest.skip(
            f"this CPU lacks {name}; Arm can be emulated with {emulated.COMPILER} and {emulated.EMULATOR}"
        )


@pytest.fixture(params=["avx512", "avx2", "neon", "portable"])
def isa(request, monkeypatch):
    yield from _using(request.param, monkeypatch)


@pytest.fixture(params=ISAS)
def isa_with_extensions(request, monkeypatch):
    yield from _using(request.param, monkeypatch)
