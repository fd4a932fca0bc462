import os
import signal
import stat
import subprocess
import sys
import time

import pytest

import tilewright as tw
from tilewright import cache
from tilewright.backends.cpu.isa import supported_isas
from tilewright.toolchain import load_library

PROGRAM = """\
import numpy as np, tilewright as tw, tilewright.language as tl
OFFSET = tl.constexpr({offset})
@tw.jit
def helper(x):
    return x * {factor}
@tw.jit
def kernel(p):
    tl.store(p, helper(tl.load(p)) + OFFSET)
x = np.ones(1, np.int32)
kernel[(1,)](x)
print(x[0])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(tmp_path, folder):
    def launch(offset=1, factor=2, **environment):
        script = tmp_path / "program.py"
        if not script.exists() or script.read_text() != PROGRAM.format(offset=offset, factor=factor):
            script.write_text(PROGRAM.format(offset=offset, factor=factor))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [sys.executable, script], env=os.environ | environment, start_new_session=True, **pipes
        )

    return launch


def printed(process):
    return process.communicate(timeout=120)[0].strip()


def test_eight_processes_fill_an_empty_cache(start):
    assert [printed(process) for process in [start() for _ in range(8)]] == ["3"] * 8


def test_damaged_entries_are_rebuilt_and_edits_are_seen(start, folder):
    assert printed(start()) == "3"
    for k, entry in enumerate((folder / "code").iterdir()):
        entry.write_bytes(b"garbage" if k % 2 else entry.read_bytes()[:5000])
    assert [printed(start(*edit)) for edit in [(1, 2), (1, 5), (7, 5)]] == ["3", "6", "12"]


def test_each_instruction_set_has_its_own_entry(start, folder):
    isas = {isa.family: isa for isa in supported_isas()}.values()
    for isa in isas:
        assert printed(start(TILEWRIGHT_CPU_ISA=isa.name)) == "3"
    assert len(list((folder / "code").iterdir())) == len(isas) + 2  # and the runtime and the launcher


def test_a_warm_cache_needs_no_compiler(start):
    assert printed(start()) == "3"
    assert printed(start(PATH="/nowhere", CC="")) == "3"
    assert "a C compiler is needed" in printed(start(2, PATH="/nowhere", CC=""))


@pytest.mark.parametrize(
    "ending", ["kill -9 $$", "echo 'cc: fatal error: Killed signal terminated program cc1' >&2; exit 1"]
)
def test_a_compiler_that_was_killed_is_reported_so(folder, tmp_path, monkeypatch, ending):
    (tmp_path / "cc").write_text(f"#!/bin/sh\n{ending}\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with pytest.raises(tw.CompileError, match="was killed"):
        load_library("int x;", [])


def test_a_kill_in_the_middle_of_a_compile(start, tmp_path):
    stalling = tmp_path / "cc"
    stalling.write_text(
        f'#!/bin/sh\ncc "$@"\n[ -e {tmp_path}/built ] || {{ touch {tmp_path}/built; sleep 60; }}\n'
    )
    stalling.chmod(0o755)
    process = start(CC=str(stalling), TMPDIR=str(tmp_path))
    while not (tmp_path / "built").exists():
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGKILL)
    printed(process)
    assert printed(start(CC=str(stalling))) == "3"


def test_a_missing_compiler(start):
    assert "LaunchError: a C compiler is needed" in printed(start(PATH="/nowhere", CC=""))
    assert printed(start(PATH="/nowhere", CC="", TILEWRIGHT_TARGET="cpu_sim")) == "3"


@pytest.mark.parametrize("code", [28, 30], ids=["full", "read-only"])
def test_a_cache_that_cannot_be_written(folder, monkeypatch, code):
    kept, replace = cache.cached_file(["old"], ".txt", lambda: b"old"), os.replace

    def failing(source, destination):
        if folder in destination.parents:
            raise OSError(code, os.strerror(code))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", failing)
    assert load_library(f"int answer(void) {{ return {code}; }}", []).answer() == code
    assert cache.cached_file(["old"], ".txt", None) == kept and list(kept.parent.iterdir()) == [kept]


def test_the_cache_is_private(folder):
    entry = cache.cached_file(["key"], ".txt", lambda: b"first")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        other = cache.cached_file(["key"], ".txt", lambda: b"second")
    assert other != entry and other.read_bytes().startswith(b"second")


def test_the_size_limit_evicts_the_least_recently_used(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE_MB", "0.35")
    for key in "abcad":
        time.sleep(0.02)
        cache.cached_file([key], f".{key}", lambda: bytes(2**20 // 10))
    assert sorted(entry.suffix for entry in (folder / "code").iterdir()) == [".a", ".c", ".d"]
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE_MB", "lots")
    with pytest.raises(tw.Error, match="must be a number"):
        cache.cached_file(["e"], ".e", bytes)
