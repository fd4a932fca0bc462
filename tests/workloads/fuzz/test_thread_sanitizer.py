"""Random workloads with the scheduler and the kernels built for ThreadSanitizer.

It reports any two accesses that nothing orders, whether or not they happened to collide.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.toolchain import c_compiler

ROOT = Path(__file__).parents[3]
FUZZER = """
from tilewright.workloads.executors import native
from tests.workloads.fuzz.__main__ import main

load = native.load_library
native.load_library = lambda source, flags: load(source.replace({old!r}, {new!r}), flags)
raise SystemExit(main())
"""


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    compiler, threads = c_compiler(), tmp_path_factory.mktemp("sanitizer") / "threads.so"
    version, library = (
        subprocess.run([*compiler, option], capture_output=True, text=True).stdout.strip()
        for option in ("--version", "-print-file-name=libtsan.so")
    )
    if "Free Software Foundation" not in version or not os.path.isabs(library):
        pytest.skip("needs gcc with libtsan")
    source = Path(__file__).with_name("plain_threads.c")
    subprocess.run([*compiler, "-shared", "-fPIC", "-pthread", source, "-o", threads], check=True)
    environment = os.environ | {
        "CC": shlex.join([*compiler, "-fsanitize=thread", "-g"]),
        "LD_PRELOAD": f"{library} {threads}",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def python(code, *arguments):
        code = f"import os; del os.environ['LD_PRELOAD']\n{code}"  # the compiler must not inherit it
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    if (probe := python("import numpy")).returncode:
        pytest.skip(f"ThreadSanitizer cannot run here: {probe.stderr.strip()[:200] or probe.returncode}")
    return lambda count, old="", new="": python(FUZZER.format(old=old, new=new), 0, count, "--runs", 2)


@pytest.mark.parametrize("count", [4, pytest.param(300, marks=pytest.mark.sweep)])
def test_no_two_threads_race(fuzz, count):
    result = fuzz(count)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"0 of {count} workloads differ" in result.stdout


def test_a_missing_fence_is_found(fuzz):
    """On x86 it changes no instruction, so only the sanitizer can find it."""
    assert "ThreadSanitizer: data race" in fuzz(4, "memory_order_acquire", "memory_order_relaxed").stderr
