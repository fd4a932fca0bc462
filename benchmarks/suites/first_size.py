"""Runs a script with each of its `triton.testing.Benchmark`s cut to the first size, as the rest are sized for a GPU."""

import runpy
import sys
from typing import Any

from triton.testing import Benchmark

_whole = Benchmark.__init__


def _cut(benchmark: Any, *args: Any, **kwargs: Any) -> None:
    _whole(benchmark, *args, **kwargs)
    benchmark.x_vals = benchmark.x_vals[:1]


if __name__ == "__main__":
    Benchmark.__init__ = _cut
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
