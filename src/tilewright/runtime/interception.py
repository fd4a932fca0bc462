"""Sends the launches of `@triton.jit` kernels through tilewright."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilewright.errors import LaunchError
from tilewright.frontend import KernelSource
from tilewright.runtime.adoption import kernel_of
from tilewright.runtime.arguments import placeholders
from tilewright.runtime.kernel import CompiledKernel

Observer = Callable[[CompiledKernel, tuple[int, int, int]], None]

_lock = threading.Lock()
_patches = contextlib.ExitStack()
_depth = 0
_observers: list[Observer] = []


@contextlib.contextmanager
def intercept_triton(record: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Holds for the whole process. `record` names a JSON file for `tilewright check --launches`."""
    if record is not None and not os.access(Path(record).absolute().parent, os.W_OK):
        raise LaunchError(f"cannot record launches in {record}: its folder is missing or read-only")
    launches: dict[CompiledKernel, dict[str, Any]] = {}

    def note(compiled: CompiledKernel, grid: tuple[int, int, int]) -> None:
        if compiled not in launches:
            launches[compiled] = describe_launch(compiled) | {"grid": list(grid)}

    try:
        with intercepting(None if record is None else note):
            yield
    finally:
        if record is not None:
            _write_whole(Path(record), json.dumps(list(launches.values()), indent=1))


@contextlib.contextmanager
def intercepting(observer: Observer | None) -> Iterator[None]:
    global _depth
    watching = [observer] if observer else []
    with _lock:
        if _depth == 0:
            _install()
        _depth += 1
        _observers.extend(watching)
    try:
        yield
    finally:
        with _lock:
            for each in watching:
                _observers.remove(each)
            _depth -= 1
            if _depth == 0:
                _patches.close()


def describe_launch(compiled: CompiledKernel) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, KernelSource):
            return value.name
        return value if value is None or isinstance(value, int | float | str) else str(value)

    return {
        "kernel": compiled.name,
        "file": compiled.kernel.source.file,
        "signature": {name: str(dtype) for name, dtype in compiled.signature.items()},
        "constexprs": {name: plain(value) for name, value in compiled.constants.items()},
    }


def _write_whole(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.absolute().parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def _install() -> None:
    try:
        from triton.runtime import Autotuner, Heuristics, JITFunction
    except ImportError:
        raise LaunchError("intercept_triton needs Triton: pip install 'tilewright[torch]'") from None
    from triton.runtime.interpreter import InterpretedFunction

    for kind in (JITFunction, InterpretedFunction, Autotuner, Heuristics):
        _patch(kind, "run", _run)
        _patch(kind, "warmup", _warm_up)
        _patch(kind, "__getitem__", _with_grid)


def _patch(kind: type, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        ours = self.__dict__.get("_tilewright")
        if ours is None:
            ours = self.__dict__.setdefault("_tilewright", kernel_of(self))
        if ours.source.fn.__module__ == "tilewright_generated":  # what our GPU back end hands to Triton
            return original(self, *args, **kwargs)
        return replacement(ours, *args, **kwargs)

    if name in vars(kind):
        _patches.callback(setattr, kind, name, original)
    else:
        _patches.callback(delattr, kind, name)
    setattr(kind, name, method)


def _with_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
    if not _observers:
        return kernel[grid]
    return lambda *args, **kwargs: _run(kernel, *args, grid=grid, **kwargs)


def _warm_up(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
    return _run(kernel, *args, grid=grid, warmup=True, **kwargs)


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    if warmup:
        args, kwargs = placeholders(args, kwargs)
    if warmup or _observers:
        compiled, record = kernel.prepare(grid, args, kwargs)
        for observe in list(_observers):
            observe(compiled, record.grid)
        if warmup:
            return compiled
    return kernel[grid](*args, **kwargs)
