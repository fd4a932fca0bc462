"""Builds C with the system's compiler, through the disk cache."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilewright.cache import any_cached_file, cached_file
from tilewright.errors import CompileError, LaunchError


def c_compiler() -> list[str]:
    """The command named by CC, or else the first usual one on the PATH."""
    configured = shlex.split(os.environ.get("CC", ""))
    for name in configured[:1] or ["cc", "gcc", "clang"]:
        if path := shutil.which(name):
            return [path, *configured[1:]]
    missing = (
        f"CC names '{configured[0]}', which was not found" if configured else "there is no cc, gcc or clang"
    )
    raise LaunchError(f"a C compiler is needed, but {missing}; install gcc, or use the target 'cpu_sim'")


def load_library(
    source: str, flags: Sequence[str], loader: type[ctypes.CDLL] = ctypes.CDLL, identity: str | None = None
) -> ctypes.CDLL:
    """`flags` must name every instruction set that they use: `-march=native` would poison a shared cache.

    `identity` stands for the source in the cache. Where there is no compiler, what any compiler built will do.
    """
    key = [identity or source, *flags, platform.machine(), *platform.libc_ver()]
    for last_try in (False, True):  # another process may evict the file before it is loaded
        path = _built(key, source, flags)
        try:
            return loader(str(path))
        except OSError as error:
            if last_try:
                raise LaunchError(f"cannot load compiled code: {error}") from error
    raise AssertionError("unreachable")


def _built(key: Sequence[str], source: str, flags: Sequence[str]) -> Path:
    try:
        compiler = c_compiler()
    except LaunchError:
        if path := any_cached_file(key, ".so"):
            return path
        raise
    installed = os.stat(compiler[0])
    maker = [*compiler, str(installed.st_size), str(installed.st_mtime_ns)]
    return cached_file(key, ".so", lambda: _build(compiler, source, flags), maker)


def _build(compiler: list[str], source: str, flags: Sequence[str]) -> bytes:
    language = "c++" if any(flag.startswith("-std=c++") for flag in flags) else "c"
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        library = Path(folder, "library.so")
        command = [*compiler, "-shared", "-fPIC", "-x", language, "-", "-o", str(library), *flags]
        command += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
        result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        if cause := _killer(result):
            raise CompileError(
                f"the C compiler {compiler[0]} was killed ({cause}); it may have run out of memory"
            )
        if result.returncode or not library.exists():
            raise CompileError(f"the C compiler {compiler[0]} failed:\n{result.stderr[:3000]}")
        return library.read_bytes()


def _killer(result: subprocess.CompletedProcess[str]) -> str | None:
    """The signal that ended the compiler, or the program that it or a wrapper script had started."""
    if result.returncode < 0 or result.returncode - 128 in (signal.SIGKILL, signal.SIGTERM):
        return signal.strsignal(-result.returncode if result.returncode < 0 else result.returncode - 128)
    found = re.search(
        r"(Killed|Terminated) signal terminated program|unable to execute command: (Killed|Terminated)",
        result.stderr,
    )
    return found[1] or found[2] if found and result.returncode else None
