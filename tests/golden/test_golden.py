"""A change in generated code shows as a diff. After one that is meant, run with --update-golden."""

from pathlib import Path

import pytest

from tests.golden import KINDS, generated
from tests.golden.kernels import KERNELS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", KERNELS)
def test_the_generated_code_is_as_recorded(name, kind, request):
    kernel, *arguments = KERNELS[name]
    code, recorded = generated(kernel.lower(*arguments), kind), Path(__file__).with_name(f"{name}.{kind}.txt")
    if request.config.getoption("--update-golden"):
        recorded.write_text(code)
    assert code == recorded.read_text()
