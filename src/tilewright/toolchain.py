"""Builds C with the system's compiler, through the disk cache."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilewright.cache import cached_file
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


def load_library(source: str, flags: Sequence[str], loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """`flags` must name every instruction set that they use: `-march=native` would poison a shared cache."""
    compiler = c_compiler()
    installed = os.stat(compiler[0])
    host = [platform.machine(), *platform.libc_ver(), str(installed.st_size), str(installed.st_mtime_ns)]
    for last_try in (False, True):  # another process may evict the file before it is loaded
        path = cached_file([source, *compiler, *flags, *host], ".so", lambda: _build(compiler, source, flags))
        try:
            return loader(str(path))
        except OSError as error:
            if last_try:
                raise LaunchError(f"cannot load compiled code: {error}") from error
    raise AssertionError("unreachable")


def _build(compiler: list[str], source: str, flags: Sequence[str]) -> bytes:
    language = "c++" if any(flag.startswith("-std=c++") for flag in flags) else "c"
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        library = Path(folder, "library.so")
        command = [*compiler, "-shared", "-fPIC", "-x", language, "-", "-o", str(library), *flags]
        result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        if result.returncode or not library.exists():
            raise CompileError(f"the C compiler {compiler[0]} failed:\n{result.stderr[:3000]}")
        return library.read_bytes()
