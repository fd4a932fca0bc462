import functools
import os
import tempfile
from pathlib import Path

import pytest

os.environ["TILEWRIGHT_VERIFY"] = "1"
os.environ.setdefault(
    "TILEWRIGHT_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"tilewright-tests-{os.getuid()}")
)

import tilewright as tw


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu_sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    with tw.target(request.param):
        yield request.param


@pytest.fixture
def device(target):
    return "cuda" if target == "cuda" else "cpu"


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("TILEWRIGHT_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TILEWRIGHT_SHARED does not name the folder of reference data")
    return Path(folder)
