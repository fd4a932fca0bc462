"""Finds, before a builder kernel runs, exactly which rows and columns its loads and stores reach."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.builder.checking import tile_and_memref
from tilewright.builder.declarations import Statement, TileDecl, walk
from tilewright.workloads.limits import MOST_LISTED, check_count
from tilewright.workloads.series import expand
from tilewright.workloads.view_kernel import Transfers

Points = dict[Any, Any]  # an array per name, with one entry per execution of a statement
_TASK = None  # the entry that says which task an execution belongs to


def names_in(statements: tuple[Statement, ...], *attributes: str) -> set[str]:
    """The scalars and loop variables that these attributes of the statements use."""
    return {name for s in walk(statements) for a in attributes if a in s.attrs for name in s.attrs[a].names}


def control_names(statements: tuple[Statement, ...]) -> set[str]:
    return names_in(statements, "lb", "ub", "cond")


def accesses(
    statements: tuple[Statement, ...], tiles: Mapping[str, TileDecl], scalars: Mapping[str, Any], tasks: int
) -> Iterator[Transfers]:
    """`scalars` holds a number, or an array with an entry for each of the tasks."""
    points = {name: np.broadcast_to(value, tasks) for name, value in scalars.items()}
    return _visit(statements, tiles, {**points, _TASK: np.arange(tasks)})


def _visit(
    statements: tuple[Statement, ...], tiles: Mapping[str, TileDecl], points: Points
) -> Iterator[Transfers]:
    count = len(points[_TASK])
    for statement in statements if count else ():
        if statement.kind == "for_loop":
            yield from _visit(statement.body, tiles, _iterations(statement, points))
        elif statement.kind == "if_then":
            taken = np.broadcast_to(statement.attrs["cond"].at(points), count)
            for arm, chosen in ((statement.body, taken), (statement.orelse, ~taken)):
                yield from _visit(arm, tiles, {name: values[chosen] for name, values in points.items()})
        elif statement.kind in ("load", "store"):
            tile, memref = tile_and_memref(statement)
            row, col = (np.broadcast_to(statement.attrs[at].at(points), count) for at in ("row", "col"))
            yield Transfers(memref, points[_TASK], row, col, tiles[tile].shape, statement.loc)


def _iterations(loop: Statement, points: Points) -> Points:
    count, step = len(points[_TASK]), loop.attrs["step"]
    start, stop = (np.broadcast_to(loop.attrs[bound].at(points), count) for bound in ("lb", "ub"))
    trips = np.maximum(-((start - stop) // step), 0)
    # Offsets are affine, so the first and last iterations bound the rest, unless control depends on them.
    every = loop.attrs["iv"] in control_names(loop.body)
    checked = trips if every else np.minimum(trips, 2)
    what = "a loop's range is checked at each iteration where a branch or a bound depends on its variable"
    check_count(int(checked.sum(dtype=np.float64)), MOST_LISTED, what, loop.loc)
    parent, position = expand(checked)
    iteration = position if every else position * (trips[parent] - 1)
    inner = {name: values[parent] for name, values in points.items()}
    return {**inner, loop.attrs["iv"]: start[parent] + iteration * step}
