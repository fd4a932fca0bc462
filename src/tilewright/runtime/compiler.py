"""The one door to the back ends' compilers."""

from __future__ import annotations

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from tilewright.backends import get_backend
from tilewright.backends.base import Executable, Options
from tilewright.errors import recursion_reported
from tilewright.ir import Function
from tilewright.passes import dumps

T = TypeVar("T")
_counter_lock = threading.Lock()
_compiles = 0
_executables: weakref.WeakKeyDictionary[Function, dict[tuple[str, str], Executable]] = (
    weakref.WeakKeyDictionary()
)


class CacheInfo(NamedTuple):
    compiles: int  # variants that this process gave to a back end, whether or not the disk cache had them


def cache_info() -> CacheInfo:
    """Counts this process's compiles, so that a test can show that a launch caused none."""
    return CacheInfo(_compiles)


def compile_function(function: Function, target: str, options: Options) -> Executable:
    global _compiles
    with dumps.dumping(f"{function.name}-{target}"), recursion_reported(function.loc):
        dumps.write_ir("given", function)
        executable = get_backend(target).compile(function, options)
        dumps.write_files(executable.files)
    with _counter_lock:
        _compiles += 1
    return executable


def compiled_once(kernels: Sequence[tuple[Function, Options]], target: str) -> list[Executable]:
    """An executable is kept for as long as its function lives. Those that are missing compile side by side."""
    keys = [(function, (target, repr(sorted(options.items())))) for function, options in kernels]
    missing = {
        (function, variant): functools.partial(compile_function, function, target, options)
        for (function, variant), (_, options) in zip(keys, kernels)
        if variant not in _executables.setdefault(function, {})
    }
    for (function, variant), executable in zip(missing, side_by_side(missing.values())):
        _executables[function][variant] = executable
    return [_executables[function][variant] for function, variant in keys]


def side_by_side(jobs: Iterable[Callable[[], T]]) -> list[T]:
    """Compiles mostly wait for another process."""
    if len(jobs := list(jobs)) < 2:
        return [job() for job in jobs]
    with ThreadPoolExecutor() as pool:
        return [done.result() for done in [pool.submit(contextvars.copy_context().run, job) for job in jobs]]
