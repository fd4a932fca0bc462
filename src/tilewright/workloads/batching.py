"""Makes one launch of a batch: the kernel finds its task from its program id, and its arguments from that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.base import Argument, LaunchRecord
from tilewright.buffers import describe
from tilewright.ir import Block, Function, Names, Op, PointerType, Rewriter, TileType, Value, types
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify
from tilewright.runtime.compiler import compiled_once
from tilewright.workloads.batches import Batch
from tilewright.workloads.regions import Region
from tilewright.workloads.series import Series, bounds, table_steps, value_at

_functions: weakref.WeakKeyDictionary[Function, dict[Any, Function]] = weakref.WeakKeyDictionary()


class _Varying(NamedTuple):
    """How one argument differs between tasks. The sizes and steps themselves are run-time arguments."""

    position: int  # among the parameters, which the grid's three extents follow
    unit: (
        int  # what its steps count in: large where it is aligned, so that the compiler sees that it stays so
    )
    axes: tuple[int, ...]
    has_table: bool


class _Layout(NamedTuple):
    rank: int
    varying: tuple[_Varying, ...]
    one_program: bool  # a task has, along x
    many_tasks: bool  # 2**31 or more


def for_all_tasks(batch: Batch, upload: Any = None) -> tuple[Function, list[Argument]]:
    """Its parameters are the first task's, then those with these arguments, then the task to start from.

    Task t has the programs from t × width on, along x. `upload` copies a table of uneven steps to the device.
    """
    bound, origin = batch.bound, (0,) * len(batch.shape)
    function = bound.function
    assert function is not None
    arguments: list[Argument] = [bounds(bound.grid[0])[1], *batch.shape[1:]]
    varying = []
    for k, x in enumerate(
        [*(x.address if isinstance(x, Region) else x for x in bound.arguments), *bound.grid]
    ):
        if not isinstance(x, Series):
            continue
        parameter = function.params[k] if k < len(function.params) else None
        size = parameter.dtype.element_ty.itemsize if parameter and parameter.dtype.is_ptr() else 1
        unit = 16 if parameter and parameter.name in function.aligned else size
        axes = tuple(axis for axis, step in enumerate(x.steps) if step)
        varying.append(_Varying(k, unit // size, axes, x.table is not None))
        if not (parameter and parameter.dtype.is_ptr()):
            arguments.append(value_at(x, origin) // unit)
        arguments += [x.steps[axis] // unit for axis in axes]
        if x.table is not None:
            table = np.ascontiguousarray((x.table - x.table[origin]) // unit)
            arguments += [describe(upload(table)), *table_steps(table)]
    one_program = not any(op.traits.asks_grid for op in function.walk())
    layout = _Layout(len(origin), tuple(varying), one_program and bound.grid[0] == 1, batch.count >= 2**31)
    variants = _functions.setdefault(function, {})
    if layout not in variants:
        variants[layout] = run_passes(function, _Batcher(layout).run, simplify)
    return variants[layout], arguments


class BatchLaunch:
    def __init__(self, batch: Batch, target: str, upload: Callable[[Any], Any]) -> None:
        bound = batch.bound
        self.grid = [bounds(extent)[1] for extent in bound.grid]
        self.most_tasks = types.i32.highest // max(self.grid[0], 1)  # in one launch
        self.function, more = for_all_tasks(batch, upload)
        self._arguments = [*bound.record((0,) * len(batch.shape)).arguments, *more]
        (self.executable,) = compiled_once([(self.function, bound.options)], target)

    def record(self, first: int, count: int) -> LaunchRecord:
        """The launch of `count` tasks from the one at `first`."""
        x, y, z = self.grid
        return LaunchRecord(self.executable, (x * count, y, z), (*self._arguments, first))


class _Batcher(Rewriter):
    def __init__(self, layout: _Layout) -> None:
        super().__init__()
        self.layout = layout
        self.program_ids: list[Value] = []
        self.grid: list[Value] = []

    def _parameter(self, name: str, dtype: Any = types.i64) -> Value:
        self.block.params.append(Value(TileType(dtype), self.names.fresh(name)))
        return self.block.params[-1]

    def run(self, function: Function) -> Function:
        """Adds parameters in the order in which `for_all_tasks` lists their arguments."""
        layout, self.loc = self.layout, function.loc
        self.names = Names(p.name for p in function.params)
        self.block = Block([Value(p.type, p.name) for p in function.params])
        values, counting = list(self.block.params), types.i64 if layout.many_tasks else types.i32
        width = self._parameter("task_width", types.i32)
        width = self.const(1, types.i32) if layout.one_program else width
        extents = [self._parameter("extent", counting) for _ in range(layout.rank - 1)]
        first = Value(TileType(counting), self.names.fresh("first_task"))

        x, y, z = (self.value("program_id", axis=axis) for axis in range(3))
        self.program_ids = [self.value("rem", x, width), y, z]
        task, index = self.value("add", self.cast(self.value("quot", x, width), counting), first), []
        for extent in reversed(extents):
            index.append(self.value("rem", task, extent))
            task = self.value("quot", task, extent)
        index = [self.cast(at, types.i64) for at in reversed([*index, task])]

        values += [width, *(self.value("num_programs", axis=axis) for axis in (1, 2))]
        inside = None  # the launch is as large as the largest task's grid
        for varying in layout.varying:
            values[varying.position] = self._argument(values[varying.position], varying, index)
            if (axis := varying.position - len(function.params)) >= 0:
                below = self.value("lt", self.program_ids[axis], values[varying.position])
                inside = below if inside is None else self.value("and", inside, below)
        self.block.params.append(first)
        self.grid = values[-3:]
        if inside is None:
            self.inline(function.body, values[:-3])
        else:
            self.branch(inside, lambda: self.inline(function.body, values[:-3]), list)
        return replace(function, body=self.block)

    def _argument(self, original: Value, varying: _Varying, index: Sequence[Value]) -> Value:
        def plus_steps(total: Value, axes: Sequence[int]) -> Value:
            for axis in axes:
                total = self.value(
                    "add", total, self.value("mul", self._parameter(f"{name}_step"), index[axis])
                )
            return total

        name, zero = original.name or "grid", self.const(0, types.i64)
        total = plus_steps(
            zero if original.dtype.is_ptr() else self._parameter(f"{name}_start"), varying.axes
        )
        if varying.has_table:
            table = self._parameter(f"{name}_table", PointerType(types.i64))
            entry = self.value("addptr", table, plus_steps(zero, range(len(index))))
            total = self.value("add", total, self.value("load", entry))
        total = self.binary("mul", total, varying.unit)
        return (
            self.value("addptr", original, total)
            if original.dtype.is_ptr()
            else self.cast(total, original.dtype)
        )

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.asks_grid:
            return [(self.program_ids if op.name == "program_id" else self.grid)[op.attrs["axis"]]]
        return self.copy(op, operands)
