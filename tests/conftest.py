import faulthandler
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

os.environ["TILEWRIGHT_VERIFY"] = "1"
os.environ.setdefault(
    "TILEWRIGHT_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"tilewright-tests-{os.getuid()}")
)

import tilewright as tw

TEST_SECONDS, SWEEP_SECONDS = 300, 3600
UNCAPTURED_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="record the generated code in tests/golden")


def pytest_configure(config):
    config.addinivalue_line("markers", "time_limit(seconds): replaces the usual limit on a test's time")
    config.stash[UNCAPTURED_STDERR] = os.dup(sys.__stderr__.fileno())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Prints each thread's stack and ends the process if a test overruns.

    faulthandler's watchdog is a native thread, so it also ends a hang in C, with or without the GIL.
    """
    seconds = SWEEP_SECONDS if item.get_closest_marker("sweep") else TEST_SECONDS
    if marker := item.get_closest_marker("time_limit"):
        (seconds,) = marker.args
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[UNCAPTURED_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These take long on the interpreter or in a second dtype. Their other cases stay in the quick suite."""
    slow = re.compile(
        r"(attention_features\.py::test_(inv|a_block|an_fp8_cache_t|plan)|test_attention\.py::test_random|reference_plans)"
        r".*cpu_sim|test_narrow_floats_are_as_close.*cpu-dtype0|who_folds.*cpu-32"
    )
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.sweep)
