"""The tasks that random workloads are made of. Each has a model in NumPy that shares no code with tilewright.

All are on int32, and depend on the order of any two that share memory, so results are compared exactly.
"""

from contextlib import contextmanager

import numpy as np

import tilewright as tw
from tests.workloads.kernels import fill, mix
from tilewright import DType, tl

BLOCK = 64


@tw.jit
def blend(out_ptr, x_ptr, y_ptr, n, salt, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < n) * 3 + (tl.load(y_ptr + i, i < n) ^ salt), i < n)


@tw.jit
def block_sums(out_ptr, x_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + i, i < n, 0)))


@tw.jit
def add_total(out_ptr, x_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + i, i < n, 0)))


@tw.jit
def rotate(out_ptr, x_ptr, n, BLOCK: tl.constexpr):
    """Each program reads what another program of the last task wrote."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + (i + n // 2) % n, i < n) + i, i < n)


row_sums = (
    tw.NPUFunctionBuilder("row_sums")
    .tile("x", 4, 4, DType.I32)
    .tile("sums", 4, 1, DType.I32)
    .memref("X", DType.I32, shape=(4, 4))
    .memref("S", DType.I32, shape=(4, 1))
    .load("x", "X")
    .rowsum("sums", "x")
    .store("sums", "S")
    .build()
)


def _on_host(x, y, salt):
    y[...] = y * 5 + x + salt


def _launcher(kernel):
    return lambda n, views, *scalars: kernel[(tw.cdiv(n, BLOCK),)](*views, n, *scalars, BLOCK=BLOCK)


REAL = {
    "P": tw.P,
    "fill": fill,
    "mix": mix,
    "row_sums": row_sums,
    "host": lambda x, y, salt, alone: tw.host_task(_on_host, x, y, args=[x, y, salt], exclusive=alone),
    **{kernel.name: _launcher(kernel) for kernel in (blend, block_sums, add_total, rotate)},
}


class IllFormed(Exception):
    """A view leaves its array, or the programs of one launch race."""


class Model:
    """Runs tasks at once on `memory`, and finds the loops whose iterations conflict.

    A task gets its views as arrays of positions in `memory`.
    """

    def __init__(self, memory):
        self.memory = memory
        self.conflicting = set()
        self.task_count = 0
        self._iterations = []  # what each open one has read, and written

    def loop(self, label, values):
        read, written = self._masks()
        for value in values:
            with self._iteration() as (reads, writes):
                yield value
            if (writes & (read | written)).any() or (reads & written).any():
                self.conflicting.add(label)
            read |= reads
            written |= writes

    def _masks(self):
        return np.zeros((2, len(self.memory)), bool)

    @contextmanager
    def _iteration(self):
        self._iterations.append(self._masks())
        try:
            yield self._iterations[-1]
        finally:
            self._iterations.pop()

    def _task(self, out, function, *inputs):
        self.task_count += 1
        self.memory[out] = function(*(self.memory[x] for x in inputs))
        for reads, writes in self._iterations:
            writes[out] = True
            for x in inputs:
                reads[x] = True

    def fill(self, y, value):
        self._task(y, lambda: value)

    def mix(self, x, y, salt):
        self._task(y, lambda x, y: y * 3 + x + salt, x, y)

    def row_sums(self, x, sums):
        self._task(sums, lambda x: x.sum(1, np.int32, keepdims=True), x)

    def host(self, x, y, salt, alone):
        _require_apart(y, x)
        self._task(y, lambda x, y: y * 5 + x + salt, x, y)

    def blend(self, n, views, salt):
        out, x, y = (view[:n] for view in views)
        for other in (x, y):
            if n > BLOCK and out[0] != other[0]:
                _require_apart(out, other)
        self._task(out, lambda x, y: x * 3 + (y ^ salt), x, y)

    def block_sums(self, n, views):
        out, x = views[0][: -(-n // BLOCK)], views[1][:n]
        _require_apart(out, x)
        self._task(out, lambda x: [x[k : k + BLOCK].sum(dtype=np.int32) for k in range(0, n, BLOCK)], x)

    def add_total(self, n, views):
        out, x = views[0][: min(n, 1)], views[1][:n]
        _require_apart(out, x)
        self._task(out, lambda out, x: out + x.sum(dtype=np.int32), out, x)

    def rotate(self, n, views):
        out, x = (view[:n] for view in views)
        _require_apart(out, x)
        self._task(out, lambda x: np.roll(x, -(n // 2)) + np.arange(n, dtype=np.int32), x)


def _require_apart(a, b):
    if np.isin(a, b).any():
        raise IllFormed


class Positions:
    """An array of positions in memory, which refuses a slice that NumPy would clip."""

    def __init__(self, positions):
        self.positions = positions

    def __getitem__(self, key):
        for part, extent in zip(key if isinstance(key, tuple) else [key], self.positions.shape):
            if not 0 <= part.start <= part.stop <= extent:
                raise IllFormed
        return self.positions[key]
