"""The disk cache of compiled code. It is disposable, and safe across threads and processes.

An entry appears by an atomic rename and ends in its own checksum, so a damaged one is rebuilt.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tilewright.errors import LaunchError

_DEFAULT_LIMIT_MB = 1024
_ABANDONED_AFTER_SECONDS = 3600
_TRAILER_BYTES = len("\n# \n") + 64


def cache_dir() -> Path:
    """The configured folder, or a temporary one if other users could put code into that."""
    configured = os.environ.get("TILEWRIGHT_CACHE_DIR")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(configured or os.path.join(home, "tilewright")).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return _temporary_dir()
    if _is_private(folder):
        return folder
    warnings.warn(f"not using the cache {folder}: other users can write to it", stacklevel=2)
    return _temporary_dir()


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _temporary_dir() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="tilewright-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def any_cached_file(key_parts: Iterable[str], suffix: str) -> Path | None:
    """A sound file for this key, whatever its maker."""
    return next(
        filter(_is_sound, sorted((cache_dir() / "code").glob(f"{_digest(key_parts)}-*{suffix}"))), None
    )


def cached_file(
    key_parts: Iterable[str], suffix: str, build: Callable[[], bytes], maker: Sequence[str] = ()
) -> Path:
    """The file for this key and this maker, holding what `build` returns and then a `#` comment line."""
    name = _digest(key_parts) + f"-{_digest(maker)[:16]}" * bool(maker) + suffix
    content = None
    for folder in (cache_dir, _temporary_dir):  # the second serves when the first is read-only or full
        path = folder() / "code" / name
        if _is_sound(path):
            with contextlib.suppress(OSError):
                path.touch()  # eviction takes the least recently used
            return path
        content = build() if content is None else content
        try:
            _publish(path, content + _trailer(content))
        except OSError as error:
            failure = error
            continue
        _evict(path)
        return path
    raise LaunchError(f"cannot write compiled code to the cache or to a temporary folder: {failure}")


def _trailer(content: bytes) -> bytes:
    return f"\n# {hashlib.sha256(content).hexdigest()}\n".encode()


def _is_sound(path: Path) -> bool:
    try:
        data = path.read_bytes()
        trusted = _is_private(path) and _is_private(path.parent)
    except OSError:
        return False
    return trusted and data[-_TRAILER_BYTES:] == _trailer(data[:-_TRAILER_BYTES])


def _publish(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(path.parent):
        raise PermissionError(f"other users can write to {path.parent}")
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise


def _size_limit() -> float:
    setting = os.environ.get("TILEWRIGHT_CACHE_SIZE_MB") or _DEFAULT_LIMIT_MB
    try:
        return float(setting) * 2**20
    except ValueError:
        raise LaunchError(f"TILEWRIGHT_CACHE_SIZE_MB must be a number, not {setting!r}") from None


def _evict(newest: Path) -> None:
    """Removes the oldest entries beyond the size limit, and what killed processes left half written."""
    entries = []
    for entry in os.scandir(newest.parent):
        with contextlib.suppress(OSError):  # another process may be evicting too
            status = entry.stat()
            if not entry.name.endswith(".partial"):
                entries.append((status.st_mtime, status.st_size, entry.path))
            elif time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                os.unlink(entry.path)
    excess = sum(size for _, size, _ in entries) - _size_limit()
    for _, size, path in sorted(entries):
        if excess > 0 and path != str(newest):
            excess -= size
            with contextlib.suppress(OSError):
                os.unlink(path)
