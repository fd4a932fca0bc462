"""Fetches tools from PyPI into the cache. A folder there is either complete or absent."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tilewright.cache import cache_dir
from tilewright.errors import LaunchError


def tool_folder(name: str) -> Path:
    return cache_dir() / "tools" / name


def install_once(name: str, fill: Callable[[Path], None]) -> Path:
    folder = tool_folder(name)
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            fill(draft)
            with contextlib.suppress(OSError):  # another process got there first
                draft.rename(folder)
    except OSError as error:
        raise LaunchError(f"cannot write to {folder.parent}: {error}; set TILEWRIGHT_CACHE_DIR") from None
    return folder


def run_installer(command: Sequence[str | Path], what: str) -> None:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise LaunchError(f"fetching {what} failed:\n{(result.stderr or result.stdout)[-1500:].strip()}")
