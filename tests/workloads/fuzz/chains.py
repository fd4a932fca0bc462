"""Random chains of kernels over aliased views and scratch tensors, fused against unfused.

`python -m tests.workloads.fuzz.chains FIRST COUNT [TARGET]`. On `cpu_sim` they are fused as for `cpu`, so that its
checks of races and bounds see the fused kernels.
"""

import random
import sys
from collections import Counter
from unittest import mock

import numpy as np

import tilewright as tw
from tests.workloads.fuzz import chain_kernels as kernels
from tests.workloads.fuzz.differential import schedules_for
from tilewright import DType, In, Out, P, Tile, tl
from tilewright.workloads import plan
from tilewright.workloads.fusion.choice import Machine

ROWS, WIDTHS, POOL = 9, (8, 16, 24, 40), 4096


def line_kernel(width):
    @tw.jit_kernel
    def line(
        x: In[Tile[1, width, DType.I32]],
        y: In[Tile[1, width, DType.I32]],
        out: Out[Tile[1, width, DType.I32]],
    ):
        tl.store(out, x + y + y)

    return line


LINES = {width: line_kernel(width) for width in WIDTHS}


class View:
    """[ROWS, width], in the pool or in a scratch tensor."""

    def __init__(self, home, start, strides, width):
        self.home, self.start, self.strides, self.width = home, start, strides, width
        steps = np.add.outer(np.arange(ROWS) * strides[0], np.arange(width) * strides[1])
        self.cells = {(home, cell) for cell in (start + steps).ravel().tolist()}
        self.is_dense = strides == (width, 1)

    def columns(self, first, width):
        return View(self.home, self.start + first * self.strides[1], self.strides, width)


class Chain:
    def __init__(self, seed):
        self.rng, self.calls, self.scratch_widths, self.written = random.Random(seed), [], [], []
        self.width = self.one_of(*WIDTHS)
        for _ in range(self.rng.randint(2, 6)):
            forms = (
                [self.flat] * 3
                + [self.tiles] * 3
                + [self.by_row] * 2
                + [self.by_rows, self.looped, self.product]
            )
            self.one_of(
                *forms, *forms, self.gated, self.gated, self.lines, self.lines, self.scatter, self.host
            )()
        self.tiles(final=True)

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, p):
        return self.rng.random() < p

    def in_pool(self, width, dense=False):
        strides = (
            (width, 1) if dense else self.one_of(*[(width, 1)] * 4, (width + 8, 1), (1, ROWS), (2 * width, 2))
        )
        return View(
            None, self.one_of(*range(0, POOL - 1024, 400)) + self.one_of(*[0] * 6, 1, width), strides, width
        )

    def source(self, dense=False):
        for view in self.written[::-1]:
            if view.width >= self.width and self.chance(0.7):
                if view.width > self.width:
                    view = view.columns(self.one_of(0, view.width - self.width), self.width)
                if view.is_dense or not dense:
                    return view
        return self.in_pool(self.width, dense)

    def result(self, apart, in_place=None, dense=False, final=False, width=None):
        width = width or self.width
        if (
            in_place
            and self.chance(0.2)
            and all(x is in_place or x.cells.isdisjoint(in_place.cells) for x in apart[1:])
        ):
            if not any(x is in_place for x in apart[1:]):
                return self.note(in_place)
        if not final and self.chance(0.6):
            old = [
                k for k, w in enumerate(self.scratch_widths) if w == width and all(x.home != k for x in apart)
            ]
            if not old or self.chance(0.7):
                old = [len(self.scratch_widths)]
                self.scratch_widths.append(width)
            return self.note(View(self.one_of(*old), 0, (width, 1), width))
        for _ in range(100):
            view = self.in_pool(width, dense)
            if all(view.cells.isdisjoint(x.cells) for x in apart):
                return self.note(view)
        return self.note(View(None, POOL - ROWS * 80, (width, 1), width))

    def note(self, view):
        self.written.append(view)
        return view

    def partly_written(self, apart, dense=False):
        """Its other elements stay, so it is no scratch."""
        return self.result(apart, dense=dense, final=True)

    def flat(self):
        style = self.one_of(
            *["plain"] * 4, "rest", "reversed", "bias", "gather", "neighbour", "lanes", "index", "sometimes"
        )
        x, y, op, block, width = (
            self.source(True),
            self.source(True),
            self.one_of(0, 1, 2),
            self.one_of(16, 64, 512),
            self.width,
        )
        in_place = None if style == "reversed" else x
        out = (
            self.partly_written([x, y], True) if style == "sometimes" else self.result([x, y], in_place, True)
        )
        self.calls.append(
            lambda at, rows: kernels.flat[(tw.cdiv(rows * width, block),)](
                at(x), at(y), at(out), rows * width, width, op, style, block
            )
        )

    def tiles(self, final=False, given=None):
        style = self.one_of("plain", "plain", "split", "transposed", "blocks", "bias", "some")
        (x, y), op, width = given or (self.source(), self.source()), self.one_of(0, 1, 2), self.width
        out = self.partly_written([x, y]) if style == "some" or final else self.result([x, y], x)
        r, c = self.one_of(1, 2, 8, 16), self.one_of(8, 16, 64)

        def call(at, rows):
            down, across = tw.cdiv(rows, r), tw.cdiv(width, c)
            kernels.tiles[(down * across,) if style == "split" else (down, across)](
                at(x), at(y), at(out), rows, width, x.strides, y.strides, out.strides, op, style, r, c
            )

        self.calls.append(call)

    def row_arguments(self):
        x, y = self.source(), self.source()
        out = self.result([x, y], x)
        totals = None
        if self.chance(0.3):
            totals = self.result([x, y, out], dense=True, final=True)
            self.written.pop()
        block, width = tw.next_power_of_2(self.width) * self.one_of(1, 1, 1, 2), self.width
        strides, op = (x.strides, y.strides, out.strides), self.one_of(0, 1, 2)
        return lambda at, rows: (
            at(x),
            at(y),
            at(out),
            totals and at(totals),
            rows,
            width,
            *strides,
            op,
        ), block

    def by_row(self):
        (given, block), spare = self.row_arguments(), self.one_of(0, 0, 2)
        style = self.one_of("sum", "sum", "padded", "scan", "argmax", "twice")
        self.calls.append(lambda at, rows: kernels.by_row[(rows + spare,)](*given(at, rows), style, block))

    def by_rows(self):
        (given, block), r = self.row_arguments(), self.one_of(1, 2, 4, 16)
        self.calls.append(lambda at, rows: kernels.by_rows[(tw.cdiv(rows, r),)](*given(at, rows), r, block))

    def looped(self):
        x, style, block, width = (
            self.source(),
            self.one_of("once", "once", "again"),
            self.one_of(8, 16),
            self.width,
        )
        out, programs = self.result([x], x), self.one_of(None, None, 2)
        self.calls.append(
            lambda at, rows: kernels.looped[(programs or rows,)](
                at(x), at(out), rows, width, x.strides, out.strides, style, block
            )
        )

    def product(self, width=None):
        x, depth, width = self.source(), self.width, width or self.one_of(*WIDTHS)
        out, style, c = (
            self.result([x], width=width),
            self.one_of("masked", "wrapped"),
            self.one_of(16, 16, 32),
        )
        self.calls.append(
            lambda at, rows: kernels.product[tw.cdiv(width, c), tw.cdiv(rows, 16)](
                at(x), at(None), at(out), rows, width, depth, x.strides, out.strides, style, 16, c
            )
        )
        self.width = width
        return out

    def gated(self):
        both = self.product(2 * (half := self.one_of(16, 16, 8)))
        self.width = half
        self.tiles(given=(both.columns(0, half), both.columns(half, half)))

    def lines(self):
        """One task for each row, in one parallel loop or in several."""
        steps, width, together = [], self.width, self.chance(0.5)
        for _ in range(self.one_of(1, 2, 3)):
            x, y = self.source(), self.source()
            touched = [view for step in steps for view in step[:3]]
            others = [view for view in touched if view.strides != x.strides or view.start != x.start]
            steps.append((x, y, self.result([x, y, *others], x), self.one_of(None, 8, 64)))
        views = [view for step in steps for view in step[:3]]
        together &= all(
            a.cells.isdisjoint(b.cells) or (a.start, a.strides) == (b.start, b.strides)
            for a in views
            for b in views
        )

        def task(at, row, x, y, out, block):
            if block and all(view.strides[1] == 1 for view in (x, y, out)):
                kernels.flat[(tw.cdiv(width, block),)](
                    at(x)[row], at(y)[row], at(out)[row], width, width, 0, "plain", block
                )
            else:
                LINES[width](at(x)[row], at(y)[row], at(out)[row])

        def call(at, rows):
            for group in [steps] if together else [[step] for step in steps]:
                for row in P(rows):
                    for step in group:
                        task(at, row, *step)

        self.calls.append(call)

    def scatter(self):
        x, width = self.source(), self.width
        out = self.partly_written([x])
        self.calls.append(
            lambda at, rows: kernels.scatter[(rows,)](at(x), at(out), rows, width, x.strides, out.strides, 64)
        )

    def host(self):
        x = self.source()
        self.calls.append(
            lambda at, rows: tw.host_task(lambda array: array.__iadd__(1), writes=[at(x)[:rows]])
        )


class Run:
    """A chain as a program. `bind` gives it other memory and another number of rows."""

    def __init__(self, chain, target, schedule, **options):
        self.device, self.tensors = "cuda" if target == "cuda" else "cpu", {}
        self.pool, weights = (
            self.placed(np.zeros(POOL + 1, np.int32)),
            self.placed(np.arange(80 * 80, dtype=np.int32) % 7),
        )
        scratches = [tw.scratch((ROWS, width), np.int32, self.device) for width in chain.scratch_widths]

        def at(view):
            if view is None:
                return weights
            if view.home is not None:
                return scratches[view.home][:, view.start : view.start + view.width]
            return self.tensors.setdefault(view, tw.Tensor(self.array(view, 0)))

        @tw.workload
        def tasks():
            rows = tw.Symbol("rows")
            for call in chain.calls:
                call(at, rows)

        self.program = schedule(tasks()).compile(target, **options)

    def placed(self, array):
        if self.device == "cpu":
            return array
        import torch

        return torch.from_numpy(array).cuda()

    def array(self, view, shift):
        if self.device == "cuda":
            return self.pool.as_strided((ROWS, view.width), view.strides, view.start + shift)
        return np.lib.stride_tricks.as_strided(
            self.pool[view.start + shift :], (ROWS, view.width), [4 * s for s in view.strides]
        )

    def results(self, rows, shift, runs):
        self.program.bind(
            {tensor: self.array(view, shift) for view, tensor in self.tensors.items()}, rows=rows
        )
        for _ in range(runs):
            self.pool[:] = self.placed(np.random.default_rng(rows).integers(0, 100, POOL + 1, np.int32))
            self.program.execute()
        return self.pool.copy() if self.device == "cpu" else self.pool.cpu().numpy()


def compare(seed, target):
    """The fused program's explanation. Raises if its results differ. A GPU's third run replays a graph."""
    chain, rng = Chain(seed), random.Random(seed)
    schedule = rng.choice([*[lambda tasks: tasks] * 12, *schedules_for(seed).values()])
    pretended = mock.patch.object(plan, "machine_for", lambda *_: Machine.cpu(2))
    with pretended if target == "cpu_sim" else mock.patch.dict({}):
        fused, plain = Run(chain, target, schedule), Run(chain, target, lambda tasks: tasks, fuse=False)
        for rows, shift in [(ROWS, 0), (rng.choice([1, 4, 8]), rng.choice([0, 0, 1]))]:
            found, expected = (run.results(rows, shift, 1 + 2 * (target == "cuda")) for run in (fused, plain))
            assert fused.program.stats.task_count == plain.program.stats.task_count
            assert (found == expected).all(), f"with {rows} rows:\n{fused.program.explain()}"
        return fused.program.explain()


WAYS = (
    "as its epilogue",
    "as a prologue",
    "pairs of its programs",
    "after each of its programs",
    "never written",
)

if __name__ == "__main__":
    first, count, seen = int(sys.argv[1]), int(sys.argv[2]), Counter()
    for seed in range(first, first + count):
        try:
            explanation = compare(seed, [*sys.argv[3:], "cpu_sim"][0])
            seen.update(["compared", *(way for way in WAYS if way in explanation)])
        except Exception as error:
            seen["FAILED"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}"[:600], flush=True)
    print(dict(seen))
    sys.exit("FAILED" in seen)
