"""A test that hangs ends the run, and is named."""

import subprocess
import sys
from pathlib import Path

import pytest

DEADLOCK = """
import ctypes, pytest

@pytest.mark.time_limit(0.2)
def test_deadlock():
    libc, mutex = ctypes.{loader}(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="takes zeroed memory for a mutex")
@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def test_a_hang_in_native_code_is_ended(loader, tmp_path):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    (tmp_path / "test_it.py").write_text(DEADLOCK.format(loader=loader))
    command = [sys.executable, "-m", "pytest", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Timeout" in result.stderr and "in test_deadlock" in result.stderr
