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


# These take long on the interpreter, an emulator or a further dtype. Their other cases stay in the quick suite.
SLOW_CASES = [
    r"test_attention_features\.py::test_(inv|a_block|an_fp8_cache|plan).*cpu_sim",
    r"test_attention\.py::test_random.*(cpu_sim|cpu-heads[45])",
    r"who_folds.*cpu-32",
    r"reference_plans.*cpu_sim",
    r"test_narrow_floats_are_as_close.*cpu-dtype0",
    r"test_narrow_matrices_differ.*stored1",
    r"layout_and_kernels\[(int4-256|int8-32)-.*-cpu\]",
    r"test_liger\.py::test_rms_norm\[cpu_sim-shape1",
    r"test_kinds\.py::test_(indices_taken_apart|writes_by_runs|a_walk_stores).*neon",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(case, item.nodeid) for case in SLOW_CASES):
            item.add_marker(pytest.mark.sweep)
