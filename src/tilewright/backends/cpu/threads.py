"""The library that spreads a grid over threads, and what it is told about this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from tilewright.backends.c.scalars import with_headers
from tilewright.toolchain import load_library

SOURCE = Path(__file__).with_name("runtime.c")
HEADERS = Path(__file__).with_name("headers")
INTERRUPTED = 2  # as in pacing.h
_OPENMP = (
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_num_threads",
    "omp_in_parallel",
    "omp_get_max_threads",
)
_PYTHON = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch", "PyErr_Restore")
_OPENMP_LIBRARIES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libomp.dylib")
_TORCH_THREADS = "_ZN2at15get_num_threadsEv"  # at::get_num_threads(), which a new thread has to ask


class KernelEntry(ctypes.Structure):
    """`Kernel` in pacing.h."""

    _fields_ = (
        ("body", ctypes.c_void_p),
        ("cost", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("arena_bytes", "group", "has_known_cost", "contends", "took")),
    )


class _Host(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in (*_OPENMP, *_PYTHON)), ("most_threads", ctypes.c_int64))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _torch_library() -> str | None:
    return getattr(sys.modules.get("torch._C"), "__file__", None)


def _openmp() -> ctypes.CDLL | None:
    """The one that torch uses, if it is loaded. Calling it directly asks nothing of the C compiler."""
    for name in (None, _torch_library(), *_OPENMP_LIBRARIES):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            if all(hasattr(library, function) for function in _OPENMP):
                return library
    warnings.warn(
        "there is no OpenMP library, so CPU kernels run on one thread; install libgomp", stacklevel=2
    )
    return None


@functools.cache
def _loaded() -> ctypes.CDLL:
    library = load_library(with_headers(SOURCE.read_text(), HEADERS), ["-O2", "-pthread"])
    host, openmp = _Host.in_dll(library, "host"), _openmp()
    for source, names in ((openmp, _OPENMP), (ctypes.pythonapi, _PYTHON)):
        for name in names if source else ():
            setattr(host, name, address_of(getattr(source, name)))
    host.most_threads = min([] if "OMP_NUM_THREADS" in os.environ else cpu_quotas(), default=0)
    return library


@functools.cache
def _follow_torch(path: str) -> None:
    with contextlib.suppress(OSError, AttributeError):
        _Host.in_dll(_loaded(), "host").omp_get_max_threads = address_of(ctypes.CDLL(path)[_TORCH_THREADS])


def runtime_library() -> ctypes.CDLL:
    if path := _torch_library():
        _follow_torch(path)
    return _loaded()


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The cores' worth of time that each control group around this process allows it, rounded up."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # "max", or another controller
                    texts = (
                        (root / "sys/fs/cgroup" / controllers / folder / name).read_text() for name in files
                    )
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def thread_count() -> int:
    """What OMP_NUM_THREADS or torch.set_num_threads has set, within a container's quota."""
    return int(runtime_library().thread_count())


def share_locks(kernel: ctypes.CDLL) -> None:
    """Gives a kernel that has atomics the process's locks."""
    if hasattr(kernel, "locks"):
        shared = ctypes.c_int32.in_dll(_loaded(), "atomic_locks")
        ctypes.c_void_p.in_dll(kernel, "locks").value = ctypes.addressof(shared)


def raise_interruption() -> NoReturn:
    """Raises what a signal's handler raised while this thread ran programs."""
    ctypes.PYFUNCTYPE(None)(address_of(_loaded().restore_interruption))()
    raise KeyboardInterrupt
