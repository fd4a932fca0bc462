"""Keeps OpenMP usable in a forked child, which would otherwise wait for threads that it does not have."""

from __future__ import annotations

import contextlib
import ctypes
import os

_SOFT_PAUSE = 1


def pause_openmp() -> None:
    """Whoever started the threads: torch's are the same ones. The parent starts new ones when it needs them."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
