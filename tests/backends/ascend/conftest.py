import os

import pytest

from tilewright.backends import get_backend


@pytest.fixture(scope="session")
def simulator():
    """CI must not pass without it."""
    availability = get_backend("ascend_npu").availability()
    if availability.runs_on != "simulator":
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {availability.missing}")


@pytest.fixture(autouse=True)
def _expect_simulation(recwarn):
    """The first launch warns that no NPU is used."""
