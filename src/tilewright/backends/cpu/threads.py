"""The library that spreads a grid over threads."""

from __future__ import annotations

import ctypes
import functools
import warnings
from pathlib import Path

from tilewright.errors import CompileError
from tilewright.toolchain import load_library

SOURCE = Path(__file__).with_name("runtime.c")


class KernelEntry(ctypes.Structure):
    """`Kernel` in runtime.c."""

    _fields_ = (("body", ctypes.c_void_p), ("arena_bytes", ctypes.c_int64), ("cost", ctypes.c_double))


@functools.cache
def runtime_library() -> ctypes.CDLL:
    try:
        return load_library(SOURCE.read_text(), ["-O2", "-fopenmp", "-pthread"])
    except CompileError:
        library = load_library(SOURCE.read_text(), ["-O2", "-pthread"])
    warnings.warn("the C compiler lacks OpenMP, so CPU kernels run on one thread", stacklevel=2)
    return library


def thread_count() -> int:
    """What OMP_NUM_THREADS or torch.set_num_threads has set for this thread."""
    return int(runtime_library().thread_count())
